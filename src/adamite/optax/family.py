"""The optax optimizers. Signatures, defaults and mathematics are those of optax."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from math import inf
from types import SimpleNamespace as Values
from typing import Any, Literal

from optax import ScalarOrSchedule

from adamite import rules
from adamite.ops import Array, Ops
from adamite.optax.transformation import Transformation, transformation

StateBits = Literal[8, 16, 32] | None
ResidualBits = Literal[0, 8, 16] | None
"""None means 8. `inject_hyperparams` would turn an integer default into an array."""


@dataclass(frozen=True)
class _RAdam(rules.RAdam):
    eps_before_correction: bool = False

    numbers = (*rules.RAdam.numbers, "threshold")

    def has_enough(self, h: Values, samples: Array) -> Array:
        return samples >= h.threshold


@dataclass(frozen=True)
class _Adopt(rules.Adopt):
    numbers = (*rules.Adopt.numbers, "clip_value")

    def clip_limit(self, xp: Ops, h: Values, t: Array) -> Array:
        return h.clip_value


def adam(
    learning_rate: ScalarOrSchedule,
    b1: float = 0.9,
    b2: float = 0.999,
    eps: float = 1e-8,
    eps_root: float = 0.0,
    mu_dtype: Any = None,
    *,
    nesterov: bool = False,
    state_bits: StateBits = None,
    residual_bits: ResidualBits = None,
) -> Transformation:
    """Adam."""
    numbers = {"lr": learning_rate, "beta1": b1, "beta2": b2, "eps": eps, "eps_root": eps_root}
    return transformation(
        rules.Adam(nesterov=nesterov), numbers, state_bits, residual_bits, mu_dtype
    )


nadam = partial(adam, nesterov=True)


def adamw(
    learning_rate: ScalarOrSchedule,
    b1: float = 0.9,
    b2: float = 0.999,
    eps: float = 1e-8,
    eps_root: float = 0.0,
    mu_dtype: Any = None,
    weight_decay: ScalarOrSchedule = 1e-4,
    mask: Any = None,
    *,
    nesterov: bool = False,
    state_bits: StateBits = None,
    residual_bits: ResidualBits = None,
) -> Transformation:
    """Adam with decoupled decay, on the leaves that `mask` selects."""
    numbers = {"lr": learning_rate, "beta1": b1, "beta2": b2, "eps": eps, "eps_root": eps_root}
    numbers["weight_decay"] = weight_decay
    return transformation(
        rules.Adam(nesterov=nesterov), numbers, state_bits, residual_bits, mu_dtype, mask
    )


def amsgrad(
    learning_rate: ScalarOrSchedule,
    b1: float = 0.9,
    b2: float = 0.999,
    eps: float = 1e-8,
    eps_root: float = 0.0,
    mu_dtype: Any = None,
    bias_correction_mu: bool = True,
    bias_correction_nu: bool = True,
    *,
    state_bits: StateBits = None,
    residual_bits: ResidualBits = None,
) -> Transformation:
    """Adam that divides by the largest v̂ so far."""
    rule = rules.Adam(
        amsgrad=True,
        peak_of_corrected=True,
        correct_first=bias_correction_mu,
        correct_second=bias_correction_nu,
    )
    numbers = {"lr": learning_rate, "beta1": b1, "beta2": b2, "eps": eps, "eps_root": eps_root}
    return transformation(rule, numbers, state_bits, residual_bits, mu_dtype)


def adamax(
    learning_rate: ScalarOrSchedule,
    b1: float = 0.9,
    b2: float = 0.999,
    eps: float = 1e-8,
    *,
    state_bits: StateBits = None,
    residual_bits: ResidualBits = None,
) -> Transformation:
    """Adam with a decaying maximum of |g| in place of √v."""
    numbers = {"lr": learning_rate, "beta1": b1, "beta2": b2, "eps": eps}
    return transformation(rules.Adamax(), numbers, state_bits, residual_bits)


def radam(
    learning_rate: ScalarOrSchedule,
    b1: float = 0.9,
    b2: float = 0.999,
    eps: float = 1e-8,
    eps_root: float = 0.0,
    threshold: float = 5.0,
    *,
    nesterov: bool = False,
    state_bits: StateBits = None,
    residual_bits: ResidualBits = None,
) -> Transformation:
    """Rectified Adam, which warms up by itself."""
    numbers = {"lr": learning_rate, "beta1": b1, "beta2": b2, "eps": eps, "eps_root": eps_root}
    return transformation(
        _RAdam(nesterov=nesterov), numbers | {"threshold": threshold}, state_bits, residual_bits
    )


def adopt(
    learning_rate: ScalarOrSchedule,
    b1: float = 0.9,
    b2: float = 0.9999,
    eps: float = 1e-6,
    mu_dtype: Any = None,
    *,
    nesterov: bool = False,
    use_clipping: bool = True,
    clip_value_fn: Callable[[Array], Array] = lambda count: count**0.25,
    state_bits: StateBits = None,
    residual_bits: ResidualBits = None,
) -> Transformation:
    """ADOPT, as `optax.contrib.adopt`. Its first step only measures the gradient."""
    numbers = {"lr": learning_rate, "beta1": b1, "beta2": b2, "eps": eps}
    numbers["clip_value"] = clip_value_fn if use_clipping else lambda _: inf
    return transformation(_Adopt(nesterov), numbers, state_bits, residual_bits, mu_dtype)


def rmsprop(
    learning_rate: ScalarOrSchedule,
    decay: float = 0.9,
    eps: float = 1e-8,
    initial_scale: float = 0.0,
    eps_in_sqrt: bool = True,
    centered: bool = False,
    momentum: float | None = None,
    nesterov: bool = False,
    bias_correction: bool = False,
    *,
    state_bits: StateBits = None,
    residual_bits: ResidualBits = None,
) -> Transformation:
    """RMSprop."""
    _check_nesterov(nesterov, momentum)
    rule = rules.RMSprop(
        centered, momentum is not None, nesterov, bias_correction, lr_before_momentum=True
    )
    numbers = {"lr": learning_rate, "alpha": decay, "eps_root" if eps_in_sqrt else "eps": eps}
    numbers |= {"momentum": momentum, "initial_scale": initial_scale}
    return transformation(rule, numbers, state_bits, residual_bits)


def adagrad(
    learning_rate: ScalarOrSchedule,
    initial_accumulator_value: float = 0.1,
    eps: float = 1e-7,
    *,
    state_bits: StateBits = None,
    residual_bits: ResidualBits = None,
) -> Transformation:
    """AdaGrad, with eps inside the root."""
    numbers = {"lr": learning_rate, "eps_root": eps}
    numbers["initial_accumulator_value"] = initial_accumulator_value
    return transformation(rules.Adagrad(still_at_zero=True), numbers, state_bits, residual_bits)


def sgd(
    learning_rate: ScalarOrSchedule,
    momentum: float | None = None,
    nesterov: bool = False,
    accumulator_dtype: Any = None,
    *,
    state_bits: StateBits = None,
    residual_bits: ResidualBits = None,
) -> Transformation:
    """Stochastic gradient descent, with optional momentum."""
    _check_nesterov(nesterov, momentum)
    rule = rules.SGD(momentum=momentum is not None, nesterov=nesterov)
    numbers = {"lr": learning_rate, "momentum": momentum}
    return transformation(rule, numbers, state_bits, residual_bits, accumulator_dtype)


def _check_nesterov(nesterov: bool, momentum: float | None) -> None:
    if nesterov and momentum is None:
        raise ValueError("nesterov=True needs a momentum")
