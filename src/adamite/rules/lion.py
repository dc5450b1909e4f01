"""Lion: steps by a sign, and keeps one moment."""

from collections.abc import Mapping
from dataclasses import dataclass
from types import SimpleNamespace as Values
from typing import Any, Self

from adamite.ops import Array, Ops, Slot
from adamite.rules.base import Rule, blend


@dataclass(frozen=True)
class Lion(Rule):
    """The weight moves by the same amount whatever the size of the gradient:

        w = w - lr·(sign(β1·m + (1 - β1)·g) + weight_decay·w)
        m = β2·m + (1 - β2)·g

    Chen et al., "Symbolic Discovery of Optimization Algorithms", arXiv 2302.06675.
    """

    per_first_lr: bool = False  # the decay is divided by the first learning rate

    numbers = ("beta1", "beta2", "first_lr")
    corrected_by = ()
    decay = "decoupled"
    keeps_momentum = True

    @classmethod
    def from_options(cls, options: Mapping[str, Any]) -> Self:
        return cls(per_first_lr=bool(options.get("first_lr")))

    @property
    def counts_steps(self) -> bool:
        return False

    @property
    def slots(self) -> tuple[Slot, ...]:
        return (Slot("exp_avg", signed=True),)

    def decay_rate(self, h: Values) -> Array:
        return h.weight_decay / h.first_lr if self.per_first_lr else h.weight_decay

    def coefficients(self, xp: Ops, h: Values, t: Array, scalars: Values) -> Values:
        return Values(lr=h.lr, rate1=1 - h.beta1, rate2=1 - h.beta2)

    def descent(self, xp: Ops, c: Values, g: Array, s: Values) -> Array:
        direction = xp.sign(blend(s.exp_avg, g, c.rate1))
        s.exp_avg = blend(s.exp_avg, g, c.rate2)
        return c.lr * self.heeded(xp, direction, g)
