"""The optimizers of optax.contrib that need less tuning than Adam, or fewer steps."""

from collections import namedtuple
from collections.abc import Mapping
from dataclasses import dataclass
from types import SimpleNamespace as Values
from typing import Any, ClassVar

import jax.numpy as jnp
import optax
from optax import ScalarOrSchedule

from adamite import rules
from adamite.core.docstrings import documented
from adamite.core.options import EngineName, ResidualBits, StateBits, with_caution
from adamite.ops import Array, Ops
from adamite.optax.links import Links
from adamite.optax.transformation import Transformation, transformation
from adamite.rules.base import quotient

# optax's states, with one more field for an `ExtraState`.
ProdigyState = namedtuple("ProdigyState", (*optax.contrib.ProdigyState._fields, "extra"))  # type: ignore[misc]
ScheduleFreeState = namedtuple(  # type: ignore[misc]
    "ScheduleFreeState", (*optax.contrib.ScheduleFreeState._fields, "extra")
)


@dataclass(frozen=True)
class _Prodigy(rules.Prodigy):
    numbers = (*rules.Prodigy.numbers, "k")
    shared: ClassVar[Mapping[str, float]] = {"d": 1e-6, "d_numerator": 0.0}

    def coefficients(self, xp: Ops, h: Values, t: Array, scalars: Values) -> Values:
        return self.rates(xp, h, h.k + 1, 1.0)

    def sums(self, xp: Ops, c: Values, progress: Array, s: Values) -> list[Array]:
        """XLA would make a whole array of a factor inside a sum."""
        total, size = (xp.reduce("sum", "all", part) for part in (progress, abs(s.s)))
        return [c.wide.of_progress * total, size]

    def estimates(self, xp: Ops, old: Values, numerator: Array, size: Array) -> dict[str, Array]:
        d = xp.maximum(old.d_coef * quotient(xp, numerator, size), old.d)
        return {"d": d, "d_numerator": numerator}


@dataclass(frozen=True)
class _ScheduleFreeAdamW(rules.ScheduleFreeAdamW):
    """The average is weighted by the rate of the step after."""

    numbers = ("beta1", "beta2", "eps", "weight_lr_power", "next_lr")
    shared: ClassVar[Mapping[str, float]] = {"weight_sum": 0.0, "lr_max": 0.0}

    @property
    def counts_steps(self) -> bool:
        return True

    def progress(self, xp: Ops, h: Values, t: Array, scalars: Values) -> tuple[Array, Array, Array]:
        return t, h.lr, self.weight_for(xp, h, h.next_lr, scalars)


@documented(
    rules.Prodigy,
    learning_rate="Multiplies the rate that it finds. Leave it at 1, or schedule it down from 1.",
    estim_lr0="What d starts from.",
    estim_lr_coef="Multiplies the estimate of d.",
)
def prodigy(
    learning_rate: ScalarOrSchedule = 1.0,
    betas: tuple[float, float] = (0.9, 0.999),
    beta3: float | None = None,
    eps: float = 1e-8,
    estim_lr0: float = 1e-6,
    estim_lr_coef: float = 1.0,
    weight_decay: ScalarOrSchedule = 0.0,
    safeguard_warmup: bool = False,
    weight_decay_mask: Any = None,
    *,
    state_bits: StateBits = None,
    residual_bits: ResidualBits = None,
    engine: EngineName = None,
) -> Transformation:
    """Adam that finds its own learning rate, which is the state's `estim_lr`.

    >>> import jax.numpy as jnp
    >>> tx, w = prodigy(estim_lr0=0.1), jnp.ones(1)
    >>> round(tx.step(2 * w, tx.init(w), w)[0].item(), 3)
    0.9
    """
    rule = _Prodigy(momentum=True, corrected=True, safeguarded=safeguard_warmup)
    numbers = {"lr": learning_rate, "beta1": betas[0], "beta2": betas[1], "eps": eps}
    numbers |= {"beta3": betas[1] ** 0.5 if beta3 is None else beta3, "weight_decay": weight_decay}
    numbers |= {"d": estim_lr0, "d0": estim_lr0, "d_coef": estim_lr_coef, "k": lambda count: count}
    links = Links(rule, optax.contrib.prodigy(), extended=ProdigyState)
    storage = state_bits, residual_bits, engine
    return transformation(rule, numbers, links, *storage, mask=weight_decay_mask)


@documented(
    rules.ScheduleFreeAdamW,
    learning_rate="The learning rate, or a schedule.",
    b1="β1: the share of the average in the weight.",
    state_dtype="The dtype of z. The default has 32 bits or more.",
)
def schedule_free_adamw(
    learning_rate: ScalarOrSchedule = 0.0025,
    warmup_steps: int | None = None,
    b1: float = 0.9,
    b2: float = 0.999,
    eps: float = 1e-8,
    weight_decay: ScalarOrSchedule = 0.0,
    weight_lr_power: float = 2.0,
    state_dtype: Any = None,
    *,
    state_bits: StateBits = None,
    residual_bits: ResidualBits = None,
    engine: EngineName = None,
) -> Transformation:
    """AdamW that needs no schedule. Evaluate `schedule_free_eval_params(state, params)`.

    >>> import jax.numpy as jnp
    >>> tx, w = schedule_free_adamw(0.1), jnp.ones(1)
    >>> round(tx.step(2 * w, tx.init(w), w)[0].item(), 3)
    0.9
    """
    if warmup_steps is not None:
        learning_rate = optax.warmup_constant_schedule(0, learning_rate, warmup_steps)
    numbers = {"lr": learning_rate, "next_lr": learning_rate, "beta1": b1, "beta2": b2, "eps": eps}
    numbers |= {"weight_decay": weight_decay, "weight_lr_power": weight_lr_power}
    twin = optax.contrib.schedule_free_adamw(learning_rate, weight_decay=weight_decay)
    constants = {"b1": jnp.asarray(b1, jnp.result_type(float))}
    links = Links(rule := _ScheduleFreeAdamW(), twin, constants, ScheduleFreeState)
    storage = state_bits, residual_bits, engine
    return transformation(rule, numbers, links, *storage, signed_dtype=state_dtype)


@documented(
    rules.AdEMAMix,
    b3="β3: the share of the slow average that a step keeps, or a schedule of it.",
    alpha="How much of the slow average a step takes, or a schedule of it.",
    mu_dtype="The dtype of the two averages of the gradient.",
)
def ademamix(
    learning_rate: ScalarOrSchedule,
    b1: float = 0.9,
    b2: float = 0.999,
    b3: ScalarOrSchedule = 0.9999,
    alpha: ScalarOrSchedule = 5.0,
    eps: float = 1e-8,
    eps_root: float = 0.0,
    mu_dtype: Any = None,
    weight_decay: ScalarOrSchedule = 0.0,
    mask: Any = None,
    *,
    state_bits: StateBits = None,
    residual_bits: ResidualBits = None,
    cautious: bool = False,
    cautious_decay: bool = False,
    engine: EngineName = None,
) -> Transformation:
    """AdamW that also remembers gradients from thousands of steps ago, for long runs.

    >>> import jax.numpy as jnp
    >>> tx, w = ademamix(0.1), jnp.ones(1)
    >>> round(tx.step(2 * w, tx.init(w), w)[0].item(), 3)
    0.9
    """
    numbers = {"lr": learning_rate, "beta1": b1, "beta2": b2, "beta3": b3, "mix": alpha}
    numbers |= {"eps": eps, "eps_root": eps_root, "weight_decay": weight_decay}
    rule = with_caution(rules.AdEMAMix(), cautious, cautious_decay)
    twin = optax.contrib.ademamix(learning_rate, weight_decay=weight_decay, mask=mask)
    storage = state_bits, residual_bits, engine
    return transformation(rule, numbers, twin, *storage, signed_dtype=mu_dtype, mask=mask)
