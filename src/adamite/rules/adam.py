"""Adam, and the relatives that differ from it only in their coefficients."""

from collections.abc import Mapping
from dataclasses import dataclass
from types import SimpleNamespace as Values
from typing import Any, ClassVar, Self

from adamite.ops import Array, Ops, Slot
from adamite.rules.base import Rule, blend, quotient, squarable

SECOND = Slot("exp_avg_sq", squared=True)
FIRST = Slot("exp_avg", signed=True, bounded_by=SECOND)
PEAK = Slot("max_exp_avg_sq", squared=True, role="maximum")


@dataclass(frozen=True)
class Adam(Rule):
    """At step t, with gradient g:

        m = β1·m + (1 - β1)·g            m̂ = m / (1 - β1^t)
        v = β2·v + (1 - β2)·g²           v̂ = v / (1 - β2^t)
        w = w - lr·m̂ / (√(v̂ + eps_root) + eps)

    Kingma and Ba, "Adam: A Method for Stochastic Optimization", arXiv 1412.6980.
    """

    amsgrad: bool = False
    peak_of_corrected: bool = False  # AMSGrad's maximum is of v̂ (optax), not of v (PyTorch)
    nesterov: bool = False
    eps_before_correction: bool = False  # eps is added to √v, not to √v̂
    correct_first: bool = True
    correct_second: bool = True

    numbers: ClassVar[tuple[str, ...]] = ("beta1", "beta2", "eps", "eps_root")
    keeps_momentum = recalls_gradients = True

    @classmethod
    def from_options(cls, options: Mapping[str, Any]) -> Self:
        return cls(amsgrad=bool(options.get("amsgrad")))

    @property
    def slots(self) -> tuple[Slot, ...]:
        return (SECOND._replace(role="maximised"), FIRST, PEAK) if self.amsgrad else (SECOND, FIRST)

    def coefficients(self, xp: Ops, h: Values, t: Array, scalars: Values) -> Values:
        c = Values(rate1=1 - h.beta1, rate2=1 - h.beta2, eps=h.eps, eps_root=h.eps_root)
        c.correction = 1 / (1 - h.beta2**t) if self.correct_second else 1.0
        c.of_moment = h.lr / (1 - h.beta1**t) if self.correct_first else h.lr
        if self.nesterov:
            c.lr, c.of_gradient = h.lr, c.rate1 / (1 - h.beta1**t)
            c.of_moment = h.beta1 / (1 - h.beta1 ** (t + 1))
        if self.eps_before_correction:
            c.eps = h.eps * xp.sqrt(c.correction)
        return c

    def descent(self, xp: Ops, c: Values, g: Array, s: Values) -> Array:
        g = squarable(xp, c, g)
        s.exp_avg = blend(s.exp_avg, g, c.rate1)
        s.exp_avg_sq = blend(s.exp_avg_sq, xp.square(g), c.rate2)
        v_hat = s.exp_avg_sq * c.correction
        if self.amsgrad and self.peak_of_corrected:
            v_hat = s.max_exp_avg_sq = xp.maximum(v_hat, s.max_exp_avg_sq)
        elif self.amsgrad:
            s.max_exp_avg_sq = xp.maximum(s.exp_avg_sq, s.max_exp_avg_sq)
            v_hat = s.max_exp_avg_sq * c.correction
        size = xp.sqrt(v_hat + c.eps_root) + c.eps
        rate, momentum = self.momentum(xp, c, g, s)
        return rate * (self.heeded(xp, momentum, g) / size)

    def momentum(self, xp: Ops, c: Values, g: Array, s: Values) -> tuple[Array, Array]:
        """A rate, and what it multiplies."""
        if self.nesterov:
            return c.lr, c.of_moment * s.exp_avg + c.of_gradient * g
        return c.of_moment, s.exp_avg

    def gain(self, xp: Ops, h: Values, t: Array, s: Values) -> Array:
        corrections = (1 - h.beta2**t) ** 0.5 / (1 - h.beta1**t)
        return quotient(xp, s.exp_avg, xp.sqrt(s.exp_avg_sq)) * corrections


@dataclass(frozen=True)
class SparseAdam(Adam):
    """Adam's m and v, but only for the entries that a sparse gradient has:

        w = w - lr·√(1 - β2^t) / (1 - β1^t) · m / (√v + eps)

    Kingma and Ba, "Adam: A Method for Stochastic Optimization", arXiv 1412.6980.
    """

    eps_before_correction: bool = True

    lazy = True


@dataclass(frozen=True)
class NAdam(Adam):
    """With Adam's m and v̂, and Π(t) the product of μ(1) to μ(t):

        μ(t) = β1·(1 - 0.96^(t·momentum_decay) / 2)
        n = μ(t+1)·m / (1 - Π(t+1)) + (1 - μ(t))·g / (1 - Π(t))
        w = w - lr·n / (√(v̂ + eps_root) + eps)

    Dozat, "Incorporating Nesterov Momentum into Adam", ICLR workshop 2016.
    """

    nesterov: bool = True

    numbers = (*Adam.numbers, "momentum_decay")
    corrected_by = ("beta2",)
    scalars: ClassVar[Mapping[str, float]] = {"mu_product": 1.0}

    def coefficients(self, xp: Ops, h: Values, t: Array, scalars: Values) -> Values:
        c = super().coefficients(xp, h, t, scalars)
        mu, mu_next = (h.beta1 * (1 - 0.5 * 0.96 ** (n * h.momentum_decay)) for n in (t, t + 1))
        scalars.mu_product = scalars.mu_product * mu
        c.of_gradient = (1 - mu) / (1 - scalars.mu_product)
        c.of_moment = mu_next / (1 - scalars.mu_product * mu_next)
        return c


@dataclass(frozen=True)
class RAdam(Adam):
    """With Adam's m̂ and v, it takes plain momentum until v rests on over 5 samples:

        N = 2 / (1 - β2) - 1             n = N - 2t·β2^t / (1 - β2^t)
        r = √((n - 4)(n - 2)·N / ((N - 4)(N - 2)·n))
        w = w - lr·m̂·r·√(1 - β2^t) / (√v + eps),  or w - lr·m̂ while n ≤ 5

    Liu et al., "On the Variance of the Adaptive Learning Rate and Beyond", arXiv 1908.03265.
    """

    eps_before_correction: bool = True

    def has_enough(self, h: Values, samples: Array) -> Array:
        return samples > 5

    def coefficients(self, xp: Ops, h: Values, t: Array, scalars: Values) -> Values:
        c = super().coefficients(xp, h, t, scalars)
        limit = 2 / (1 - h.beta2) - 1
        samples = limit - 2 * t * h.beta2**t / (1 - h.beta2**t)
        samples = xp.minimum(samples, t)  # float32 could round it past that
        adaptive = self.has_enough(h, samples)
        kept = (samples - 4) * (samples - 2) * limit
        whole = xp.where(adaptive, (limit - 4) * (limit - 2) * samples, 1.0)
        damping = xp.sqrt(xp.where(adaptive, kept / whole, 1.0))
        c.of_moment = c.of_moment * damping
        if self.nesterov:
            c.of_gradient = c.of_gradient * damping
        # Until then the divisor is √(0·v + 1) + 0.
        zero = 0 * samples
        c.correction = xp.where(adaptive, c.correction, zero)
        c.eps_root = xp.where(adaptive, c.eps_root, zero + 1)
        c.eps = xp.where(adaptive, c.eps, zero)
        return c
