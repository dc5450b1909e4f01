"""Prodigy: Adam that finds its rate from how far the weights have come."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from numbers import Integral
from types import SimpleNamespace as Values
from typing import Any, ClassVar, Self

from adamite.ops import Array, Ops, Slot
from adamite.rules.adam import FIRST, SECOND
from adamite.rules.base import Rule, blend, quotient, squarable


@dataclass(frozen=True)
class Prodigy(Rule):
    """m and v are Adam's, of d·g. The sums cover all weights, and w0 is where they started:

        r = β3·r + Σ (d/d0)·d·lr·g·(w0 - w)      s = β3·s + (d/d0)·d·lr·g
        new d = max(d, d_coef·r / Σ|s|)
        w = w - d·lr·(m / (√v + new d·eps) + weight_decay·w)

    Mishchenko and Defazio, "Prodigy: An Expeditiously Adaptive Parameter-Free Learner", arXiv
    2306.06101.
    """

    momentum: bool = False
    decouple: bool = True
    corrected: bool = False
    safeguarded: bool = False  # s leaves out lr, which a warm-up would make too small
    slice_p: int = 1
    pools_ranks: bool = False

    numbers: ClassVar[tuple[str, ...]] = (
        "beta1",
        "beta2",
        "beta3",
        "eps",
        "d0",
        "d_coef",
        "growth_rate",
    )
    shared: ClassVar[Mapping[str, float]] = {
        **dict.fromkeys(("d", "d_max", "d_hat"), 1e-6),
        **dict.fromkeys(("d_numerator", "d_denom", "k"), 0.0),
    }
    can_be_lazy = False

    @classmethod
    def spelled(cls, options: Mapping[str, Any]) -> dict[str, Any]:
        own = super().spelled(options)
        return own | ({"beta3": own["beta2"] ** 0.5} if options["beta3"] is None else {})

    @classmethod
    def shared_at_start(cls, options: Mapping[str, Any]) -> dict[str, Any]:
        return {name: options["d0"] if x else x for name, x in cls.shared.items()}

    @classmethod
    def from_options(cls, options: Mapping[str, Any]) -> Self:
        if not isinstance(every := options["slice_p"], Integral) or not 0 < int(every) < 2**31:
            raise ValueError(f"slice_p must be a positive integer, not {every!r}")
        flags = ("decouple", "use_bias_correction", "safeguard_warmup")
        beta1 = options["betas"][0]
        return cls(
            hasattr(beta1, "numel") or bool(beta1 != 0),
            *(bool(options[name]) for name in flags),
            slice_p=int(every),  # type: ignore[misc]
            pools_ranks=bool(options.get("fsdp_in_use")),
        )

    def unsampled(self) -> Self:
        return replace(self, slice_p=1)

    @property
    def decay(self) -> Any:  # type: ignore[override]
        return "own" if self.decouple else None

    @property
    def slots(self) -> tuple[Slot, ...]:
        s = Slot("s", signed=True, role="exact", every=self.slice_p)
        return SECOND, *[FIRST] * self.momentum, s, s._replace(name="p0", initial="weight")

    def coefficients(self, xp: Ops, h: Values, t: Array, scalars: Values) -> Values:
        # At a rate of zero, nothing is learnt from the gradient.
        return self.rates(xp, h, h.k + 1, xp.where(h.lr > 0, 1.0, 0.0))

    def rates(self, xp: Ops, h: Values, t: Array, live: Array) -> Values:
        rate = live * h.d * h.lr
        if self.corrected:
            rate = rate * xp.sqrt(1 - h.beta2**t) / (1 - h.beta1**t)
        c = Values(rate=rate, live=live, eps=h.eps, beta3=h.beta3, of_progress=h.d / h.d0 * rate)
        c.rate1, c.rate2, c.rate3 = (live * (1 - beta) for beta in (h.beta1, h.beta2, h.beta3))
        c.into_s = live * h.d / h.d0 * h.d if self.safeguarded else c.of_progress
        c.d0, c.d_coef, c.growth_rate = h.d0, h.d_coef, h.growth_rate
        return c

    def descent(self, xp: Ops, c: Values, g: Array, s: Values) -> Array:
        s.s = (s.s - c.rate3 * s.s) + c.into_s * g
        progress, size = self.sums(xp, c, g * (s.p0 - s.weight), s)
        old, dtype = c.wide, xp.dtype(g)
        numerator = old.beta3 * old.d_numerator + progress
        for name, x in self.estimates(xp, old, numerator, size).items():
            setattr(s, name, xp.where(size == 0, getattr(old, name), x))
        scaled, m = squarable(xp, c, c.d * g), xp.cast(s.d, dtype) * g
        s.exp_avg_sq = blend(s.exp_avg_sq, xp.square(scaled), c.rate2)
        if self.momentum:
            m = s.exp_avg = blend(s.exp_avg, scaled, c.rate1)
        rate = xp.cast(xp.where(size == 0, 0.0, old.rate), dtype)
        u = m / (xp.sqrt(s.exp_avg_sq) + xp.cast(s.d * old.eps, dtype))
        return rate * (u + c.decay * s.weight if self.decouple else u)

    def sums(self, xp: Ops, c: Values, progress: Array, s: Values) -> list[Array]:
        """What r gains, and Σ|s|. Each group has its own factors."""
        parts = [c.of_progress * progress, c.live * abs(s.s)]
        if self.slice_p > 1:
            parts = [xp.where(s.p0 == s.p0, part, 0.0) for part in parts]
        return [xp.reduce("sum", "all", part) for part in parts]

    def estimates(self, xp: Ops, old: Values, numerator: Array, size: Array) -> dict[str, Array]:
        """The new shared values."""
        d_hat = old.d_coef * quotient(xp, numerator, size)
        # No limit on its growth holds d back until it has left d0.
        d = xp.where(old.d == old.d0, xp.maximum(old.d, d_hat), old.d)
        d_max = xp.maximum(old.d_max, d_hat)
        found = {"d": xp.minimum(d_max, d * old.growth_rate), "d_max": d_max, "d_hat": d_hat}
        return found | {"d_numerator": numerator, "d_denom": size, "k": old.k + 1}
