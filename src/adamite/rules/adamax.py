"""Adam under the infinity norm."""

from dataclasses import dataclass
from types import SimpleNamespace as Values

from adamite.ops import Array, Ops, Slot
from adamite.rules.base import Rule, blend, quotient

NORM = Slot("exp_inf")


@dataclass(frozen=True)
class Adamax(Rule):
    """At step t, with gradient g:

        m = β1·m + (1 - β1)·g            u = max(β2·u, |g| + eps)
        w = w - lr·m / ((1 - β1^t)·u)

    Kingma and Ba, "Adam: A Method for Stochastic Optimization", arXiv 1412.6980.
    """

    keeps_momentum = True
    numbers = ("beta1", "beta2", "eps")
    corrected_by = ("beta1",)

    @property
    def slots(self) -> tuple[Slot, ...]:
        return NORM, Slot("exp_avg", signed=True, bounded_by=NORM)

    def coefficients(self, xp: Ops, h: Values, t: Array, scalars: Values) -> Values:
        return Values(rate1=1 - h.beta1, beta2=h.beta2, eps=h.eps, lr=h.lr / (1 - h.beta1**t))

    def descent(self, xp: Ops, c: Values, g: Array, s: Values) -> Array:
        s.exp_avg = blend(s.exp_avg, g, c.rate1)
        s.exp_inf = xp.maximum(xp.modulus(g) + c.eps, c.beta2 * s.exp_inf)
        return c.lr * (self.heeded(xp, s.exp_avg, g) / s.exp_inf)

    def gain(self, xp: Ops, h: Values, t: Array, s: Values) -> Array:
        return quotient(xp, s.exp_avg / (1 - h.beta1**t), s.exp_inf)
