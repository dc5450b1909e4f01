"""RMSprop."""

from collections.abc import Mapping
from dataclasses import dataclass
from types import SimpleNamespace as Values
from typing import Any, Self

from adamite.ops import Array, Ops, Slot
from adamite.rules.base import Rule, blend, squarable

SQUARE = Slot("square_avg", squared=True, initial="initial_scale")
MEAN = Slot("grad_avg", signed=True, bounded_by=SQUARE)
VELOCITY = Slot("momentum_buffer", signed=True)


@dataclass(frozen=True)
class RMSprop(Rule):
    """With gradient g. Centered, it divides by the gradient's variance in place of v:

        v = alpha·v + (1 - alpha)·g²
        b = momentum·b + g / (√(v + eps_root) + eps)
        w = w - lr·b

    Tieleman and Hinton, "Neural Networks for Machine Learning", lecture 6.5, 2012.
    """

    centered: bool = False
    momentum: bool = False
    nesterov: bool = False
    corrected: bool = False  # bias correction, as in Adam
    lr_before_momentum: bool = False  # as optax has it, whose buffer also has the sign of an update

    numbers = ("alpha", "eps", "eps_root", "momentum")

    @classmethod
    def from_options(cls, options: Mapping[str, Any]) -> Self:
        return cls(centered=bool(options["centered"]), momentum=bool(options["momentum"] > 0))

    @property
    def slots(self) -> tuple[Slot, ...]:
        moments = [slot._replace(role="subtracted") for slot in (SQUARE, MEAN)]
        return (*(moments if self.centered else [SQUARE]), *[VELOCITY] * self.momentum)

    def coefficients(self, xp: Ops, h: Values, t: Array, scalars: Values) -> Values:
        c = Values(rate=1 - h.alpha, eps=h.eps, eps_root=h.eps_root, momentum=h.momentum, lr=h.lr)
        c.correction = 1 / (1 - h.alpha**t) if self.corrected else 1.0
        return c

    def descent(self, xp: Ops, c: Values, g: Array, s: Values) -> Array:
        g = squarable(xp, c, g)
        s.square_avg = blend(s.square_avg, xp.square(g), c.rate)
        spread = s.square_avg * c.correction
        if self.centered:
            s.grad_avg = blend(s.grad_avg, g, c.rate)
            mean = s.grad_avg * c.correction
            # Below this floor the difference is rounding error, and may be negative.
            spread = xp.maximum(spread - xp.square(mean), c.resolution * spread)
        step = g / (xp.sqrt(spread + c.eps_root) + c.eps)
        if self.lr_before_momentum:
            step = -c.lr * step
        if self.momentum:
            s.momentum_buffer = c.momentum * s.momentum_buffer + step
            step = step + c.momentum * s.momentum_buffer if self.nesterov else s.momentum_buffer
        return -step if self.lr_before_momentum else c.lr * step
