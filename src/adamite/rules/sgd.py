"""Stochastic gradient descent."""

from collections.abc import Mapping
from dataclasses import dataclass
from types import SimpleNamespace as Values
from typing import Any, Self

from adamite.ops import Array, Ops, Slot
from adamite.rules.base import Rule


@dataclass(frozen=True)
class SGD(Rule):
    """With gradient g. The first step is not dampened:

        b = momentum·b + (1 - dampening)·g
        w = w - lr·b,  or with Nesterov w - lr·(g + momentum·b)

    Sutskever et al., "On the Importance of Initialization and Momentum", ICML 2013.
    """

    momentum: bool = False
    dampened: bool = False
    nesterov: bool = False

    numbers = ("momentum", "dampening")
    may_lack_count = True
    keeps_momentum = True

    @classmethod
    def from_options(cls, options: Mapping[str, Any]) -> Self:
        momentum, dampened = (bool(options[name] != 0) for name in ("momentum", "dampening"))
        return cls(momentum, momentum and dampened, bool(options["nesterov"]))

    def check_options(self, options: Mapping[str, Any]) -> None:
        if self.nesterov and (self.dampened or not self.momentum):
            raise ValueError("Nesterov momentum requires a momentum and zero dampening")
        if self.cautious and not self.momentum:
            raise ValueError("cautious steps require a momentum")

    @property
    def counts_steps(self) -> bool:
        return self.dampened

    @property
    def slots(self) -> tuple[Slot, ...]:
        return (Slot("momentum_buffer", signed=True),) * self.momentum

    def coefficients(self, xp: Ops, h: Values, t: Array, scalars: Values) -> Values:
        intake = xp.where(t > 1, 1 - h.dampening, t) if self.dampened else 1.0
        return Values(lr=h.lr, momentum=h.momentum, intake=intake)

    def descent(self, xp: Ops, c: Values, g: Array, s: Values) -> Array:
        if not self.momentum:
            return c.lr * g
        s.momentum_buffer = c.momentum * s.momentum_buffer + c.intake * g
        momentum = g + c.momentum * s.momentum_buffer if self.nesterov else s.momentum_buffer
        return c.lr * self.heeded(xp, momentum, g)
