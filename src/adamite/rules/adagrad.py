"""AdaGrad."""

from dataclasses import dataclass
from types import SimpleNamespace as Values

from adamite.ops import Array, Ops, Slot
from adamite.rules.base import Rule, squarable


@dataclass(frozen=True)
class Adagrad(Rule):
    """At step t, with gradient g:

        sum = sum + g²
        w = w - lr / (1 + (t - 1)·lr_decay) · g / (√(sum + eps_root) + eps)

    Duchi, Hazan and Singer, "Adaptive Subgradient Methods", JMLR 12, 2011.
    """

    still_at_zero: bool = False  # no step, rather than 0/0, while the sum is zero (optax)

    numbers = ("lr_decay", "eps", "eps_root")

    @property
    def slots(self) -> tuple[Slot, ...]:
        return (Slot("sum", squared=True, initial="initial_accumulator_value"),)

    def coefficients(self, xp: Ops, h: Values, t: Array, scalars: Values) -> Values:
        return Values(lr=h.lr / (1 + (t - 1) * h.lr_decay), eps=h.eps, eps_root=h.eps_root)

    def descent(self, xp: Ops, c: Values, g: Array, s: Values) -> Array:
        g = squarable(xp, c, g)
        s.sum = xp.minimum(s.sum + xp.square(g), c.largest * c.largest)
        step = c.lr * (g / (xp.sqrt(s.sum + c.eps_root) + c.eps))
        return xp.where(s.sum == 0, 0.0, step) if self.still_at_zero else step
