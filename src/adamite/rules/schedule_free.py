"""Schedule-free AdamW: an average of the iterates takes the place of a falling rate."""

from collections.abc import Mapping
from dataclasses import dataclass
from types import SimpleNamespace as Values
from typing import Any, ClassVar

from adamite.ops import Array, Ops, Slot
from adamite.rules.adam import SECOND
from adamite.rules.base import Rule, blend, quotient, ramp, squarable


@dataclass(frozen=True)
class ScheduleFreeAdamW(Rule):
    """The weight w lies between an iterate z and its average x: w = β1·x + (1 - β1)·z.

    With Adam's v̂, and c this step's share of the sum of t^r·(largest lr)^weight_lr_power:

        u = g / (√v̂ + eps) + weight_decay·w
        w = w - c·(w - z) - lr·(1 - β1·(1 - c))·u
        z = z - lr·u

    Defazio et al., "The Road Less Scheduled", arXiv 2405.15682.
    """

    numbers: ClassVar[tuple[str, ...]] = (
        *("beta1", "beta2", "eps"),
        *("warmup_steps", "r", "weight_lr_power"),
    )
    shared: ClassVar[Mapping[str, float]] = {
        "k": 0.0,
        "weight_sum": 0.0,
        "lr_max": -1.0,
        "scheduled_lr": 0.0,
    }
    shared_by = "group"
    decay = "own"
    can_be_lazy = False
    corrected_by = ("beta2",)

    def check_options(self, options: Mapping[str, Any]) -> None:
        if options["beta1"] == 0:
            raise ValueError("betas[0] must be positive, or the weights would hold no average")

    @property
    def counts_steps(self) -> bool:
        return False

    @property
    def slots(self) -> tuple[Slot, ...]:
        return SECOND, Slot("z", signed=True, initial="weight", role="exact")

    def progress(self, xp: Ops, h: Values, t: Array, scalars: Values) -> tuple[Array, Array, Array]:
        """The step from 1, its rate, and its weight in the average."""
        t = scalars.k = scalars.k + 1
        rate = scalars.scheduled_lr = h.lr * ramp(xp, t, h.warmup_steps)
        return t, rate, t**h.r * self.weight_for(xp, h, rate, scalars)

    def weight_for(self, xp: Ops, h: Values, rate: Array, scalars: Values) -> Array:
        scalars.lr_max = xp.maximum(rate, scalars.lr_max)
        power = xp.maximum(scalars.lr_max, 0.0) ** h.weight_lr_power
        return xp.where(h.weight_lr_power == 0, 1.0, power)

    def coefficients(self, xp: Ops, h: Values, t: Array, scalars: Values) -> Values:
        t, rate, weight = self.progress(xp, h, t, scalars)
        scalars.weight_sum = scalars.weight_sum + weight
        share = quotient(xp, weight, scalars.weight_sum)
        c = Values(lr=rate, share=share, of_update=rate * (1 - h.beta1) * (1 - share), eps=h.eps)
        c.rate2, c.correction = 1 - h.beta2, 1 / (1 - h.beta2**t)
        return c

    def descent(self, xp: Ops, c: Values, g: Array, s: Values) -> Array:
        g = squarable(xp, c, g)
        s.exp_avg_sq = blend(s.exp_avg_sq, xp.square(g), c.rate2)
        u = g / (xp.sqrt(s.exp_avg_sq * c.correction) + c.eps) + c.decay * s.weight
        # In terms of the new z, as XLA would have to copy the old one.
        s.z = s.z - c.lr * u
        return c.share * (s.weight - s.z) + c.of_update * u
