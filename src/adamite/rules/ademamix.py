"""AdEMAMix: Adam, with a second and much slower average of the gradient."""

from collections.abc import Mapping
from dataclasses import dataclass
from math import log2
from types import SimpleNamespace as Values
from typing import Any, Self

from adamite.ops import Array, Ops, Slot
from adamite.rules.adam import FIRST, SECOND, Adam
from adamite.rules.base import blend, ramp


@dataclass(frozen=True)
class AdEMAMix(Adam):
    """With Adam's m̂ and v̂. The slow average n has no bias correction:

        n = β3·n + (1 - β3)·g
        w = w - lr·((m̂ + alpha·n) / (√(v̂ + eps_root) + eps) + weight_decay·w)

    In a warm-up, alpha rises linearly from 0, and the half-life of n from that of m.

    Pagliardini et al., "The AdEMAMix Optimizer: Better, Faster, Older", arXiv 2409.03137.
    """

    warms_beta3: bool = False

    numbers = (
        *Adam.numbers,
        *("beta3", "mix", "alpha_warmup", "beta3_warmup", "first_half_life", "last_half_life"),
    )
    decay = "decoupled"

    @classmethod
    def spelled(cls, options: Mapping[str, Any]) -> dict[str, Any]:
        try:
            beta1, beta2, beta3 = options["betas"]
        except TypeError, ValueError:
            raise ValueError(f"betas must be three numbers, not {options['betas']!r}") from None
        own = {"beta1": beta1, "beta2": beta2, "beta3": beta3, "mix": options["alpha"]}
        own |= {name: options.get(name) or 0.0 for name in ("alpha_warmup", "beta3_warmup")}
        for name, beta in (("first_half_life", beta1), ("last_half_life", beta3)):
            own[name] = -1 / log2(beta) if own["beta3_warmup"] and 0 < beta < 1 else 0.0
        return own

    @classmethod
    def from_options(cls, options: Mapping[str, Any]) -> Self:
        return cls(warms_beta3=bool(options.get("beta3_warmup")))

    @property
    def slots(self) -> tuple[Slot, ...]:
        return SECOND, FIRST, Slot("exp_avg_slow", signed=True, role="slow")

    def coefficients(self, xp: Ops, h: Values, t: Array, scalars: Values) -> Values:
        c = super().coefficients(xp, Values(**vars(h) | {"lr": 1.0}), t, scalars)
        c.lr, c.mix, c.rate3 = h.lr, h.mix * ramp(xp, t, h.alpha_warmup), 1 - h.beta3
        if self.warms_beta3:
            done = ramp(xp, t, h.beta3_warmup)
            half_life = blend(h.first_half_life, h.last_half_life, done)
            c.rate3 = xp.where(done < 1, 1 - 0.5 ** (1 / xp.maximum(half_life, 1e-3)), c.rate3)
        return c

    def momentum(self, xp: Ops, c: Values, g: Array, s: Values) -> tuple[Array, Array]:
        s.exp_avg_slow = blend(s.exp_avg_slow, g, c.rate3)
        return c.lr, c.of_moment * s.exp_avg + c.mix * s.exp_avg_slow
