"""ADOPT: normalise by the previous v, then take the momentum."""

from dataclasses import dataclass
from types import SimpleNamespace as Values
from typing import ClassVar

from adamite.ops import Array, Ops, Slot
from adamite.rules.base import Rule, blend, squarable


@dataclass(frozen=True)
class Adopt(Rule):
    """The first step only sets v = g². After it, with n steps already taken:

        m = β1·m + (1 - β1)·clip(g / max(√v, eps), ±n^¼)
        w = w - lr·m
        v = β2·v + (1 - β2)·g²

    Taniguchi et al., "ADOPT: Modified Adam Can Converge with Any β2", arXiv 2411.02853.
    """

    nesterov: bool = False

    numbers: ClassVar[tuple[str, ...]] = ("beta1", "beta2", "eps", "eps_root")
    keeps_momentum = True

    @property
    def slots(self) -> tuple[Slot, ...]:
        return Slot("exp_avg_sq", squared=True), Slot("exp_avg", signed=True)

    def clip_limit(self, xp: Ops, h: Values, t: Array) -> Array:
        return xp.sqrt(xp.sqrt(t - 1))

    def coefficients(self, xp: Ops, h: Values, t: Array, scalars: Values) -> Values:
        c = Values(lr=h.lr, eps=h.eps, eps_root=h.eps_root)
        c.limit = xp.where(t > 1, self.clip_limit(xp, h, t), 0.0)
        c.rate1 = 1 - h.beta1
        c.rate2 = xp.where(t > 1, 1 - h.beta2, t)
        return c

    def descent(self, xp: Ops, c: Values, g: Array, s: Values) -> Array:
        g = squarable(xp, c, g)
        size = xp.maximum(xp.sqrt(s.exp_avg_sq + c.eps_root), c.eps)
        normalised = xp.clip(g / size, c.limit)
        s.exp_avg = blend(s.exp_avg, normalised, c.rate1)
        s.exp_avg_sq = blend(s.exp_avg_sq, xp.square(g), c.rate2)
        momentum = blend(s.exp_avg, normalised, c.rate1) if self.nesterov else s.exp_avg
        return c.lr * self.heeded(xp, momentum, g)

    def gain(self, xp: Ops, h: Values, t: Array, s: Values) -> Array:
        # m averages gradients that are already normalised, from the second step on.
        return s.exp_avg / (1 - h.beta1 ** max(t - 1, 1))
