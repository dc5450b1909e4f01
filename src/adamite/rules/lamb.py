"""LAMB: Adam, with each tensor's step in proportion to the tensor."""

from collections.abc import Mapping
from dataclasses import dataclass
from types import SimpleNamespace as Values
from typing import Any, Self

from adamite.ops import Array, Ops
from adamite.rules.adam import Adam
from adamite.rules.base import quotient


@dataclass(frozen=True)
class Lamb(Adam):
    """With Adam's m̂ and v̂, and norms over the whole tensor:

        u = m̂ / (√(v̂ + eps_root) + eps) + weight_decay·w
        w = w - lr·u·‖w‖/‖u‖,  or w - lr·u if either norm is 0

    You et al., "Large Batch Optimization for Deep Learning", arXiv 1904.00962.
    """

    decay = "own"

    @classmethod
    def from_options(cls, options: Mapping[str, Any]) -> Self:
        return cls()

    def coefficients(self, xp: Ops, h: Values, t: Array, scalars: Values) -> Values:
        c = super().coefficients(xp, Values(**vars(h) | {"lr": 1.0}), t, scalars)
        c.lr = h.lr
        return c

    def descent(self, xp: Ops, c: Values, g: Array, s: Values) -> Array:
        u = super().descent(xp, c, g, s)
        u = u + c.decay * self.decaying(xp, u, s.weight)
        trust = quotient(xp, xp.norm(s.weight), xp.norm(u))
        return c.lr * xp.where(trust == 0, 1.0, trust) * u
