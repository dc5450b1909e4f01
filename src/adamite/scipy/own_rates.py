"""Adam in which each variable finds its own rate, for `minimize` without an `lr`."""

from dataclasses import dataclass
from math import exp
from types import SimpleNamespace as Values
from typing import Any, ClassVar

from adamite import rules
from adamite.numpy import family
from adamite.ops import Array, Ops, Slot

RATE = "rate"

# As shares of a variable's size.
_FIRST_RATE, _LARGEST_RATE, _SMALLEST_RATE = 0.01, 0.3, 1e-17

# Where noise alone decides the signs, a rate has to fall slowly, to leave time for averaging.
_EXACT = {"growth": exp(0.05), "shrinkage": exp(-0.06), "betas": (0.9, 0.9)}
_NOISY = {"growth": exp(0.05), "shrinkage": exp(-0.053), "betas": (0.9, 0.99)}


@dataclass(frozen=True)
class OwnRates(rules.Adam):
    """A rate grows while the gradient agrees with the momentum, and shrinks when it does not."""

    numbers = (*rules.Adam.numbers, "growth", "shrinkage")

    @property
    def slots(self) -> tuple[Slot, ...]:
        return *super().slots, Slot(RATE, role="exact")

    def coefficients(self, xp: Ops, h: Values, t: Array, scalars: Values) -> Values:
        c = super().coefficients(xp, h, t, scalars)
        c.growth, c.shrinkage = h.growth, h.shrinkage
        return c

    def descent(self, xp: Ops, c: Values, g: Array, s: Values) -> Array:
        agreement, size = xp.sign(g) * s.exp_avg, abs(s.weight)
        factor = xp.where(agreement > 0, c.growth, xp.where(agreement < 0, c.shrinkage, 1.0))
        first = _FIRST_RATE * xp.where(size == 0, 1.0, size)
        rate = xp.maximum(xp.where(s.rate == 0, first, s.rate * factor), _SMALLEST_RATE * size)
        s.rate = xp.minimum(rate, _LARGEST_RATE * xp.maximum(size, 1.0))
        return s.rate * super().descent(xp, c, g, s)


class AdamWithOwnRates(family.Adam):
    rule = OwnRates
    family: ClassVar[dict[str, Any]] = {}

    def __init__(self, x: Any, is_noisy: bool, options: dict[str, Any]) -> None:
        tuning = dict(_NOISY if is_noisy else _EXACT)
        betas = tuning.pop("betas")
        # The rates take out the scale of the gradients, so eps has only to keep 0/0 away.
        own: dict[str, Any] = {"lr": 1.0, "betas": betas, "eps": 1e-100}
        super().__init__(x, **own | options)
        self.param_groups[0].update(tuning)
