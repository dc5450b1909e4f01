"""The optax optimizers. Signatures, defaults and mathematics are those of optax."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from math import inf
from types import SimpleNamespace as Values
from typing import Any, Self

import jax.numpy as jnp
import numpy as np
import optax
from optax import ScalarOrSchedule

from adamite import rules
from adamite.core.docstrings import documented
from adamite.core.options import EngineName, ResidualBits, StateBits, with_caution
from adamite.ops import Array, Ops
from adamite.optax.transformation import Transformation, transformation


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


@dataclass(frozen=True)
class _Adafactor(rules.Adafactor):
    """It factors a leaf along its two longest dimensions."""

    shortest_factored: float = inf
    dims: tuple[int, int] = (-2, -1)

    squeezed = True
    decay = "own"

    @property
    def line_dims(self) -> tuple[int, int]:
        return self.dims

    def for_shape(self, shape: Sequence[int]) -> Self:
        longest = (np.argsort(shape)[-2:] - len(shape)).tolist()
        if len(longest) < 2 or shape[longest[0]] < self.shortest_factored:
            return self
        return replace(self, factored=True, dims=tuple(longest))

    def descent(self, xp: Ops, c: Values, g: Array, s: Values) -> Array:
        return super().descent(xp, c, g, s) + c.decay * s.weight


@documented(rules.Adam)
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
    cautious: bool = False,
    engine: EngineName = None,
) -> Transformation:
    """Adam.

    >>> import jax.numpy as jnp
    >>> tx, w = adam(0.1), jnp.ones(1)
    >>> round(tx.step(2 * w, tx.init(w), w)[0].item(), 3)
    0.9
    """
    numbers = {"lr": learning_rate, "beta1": b1, "beta2": b2, "eps": eps, "eps_root": eps_root}
    rule = with_caution(rules.Adam(nesterov=nesterov), cautious, False)
    twin = optax.adam(learning_rate)
    return transformation(
        rule, numbers, twin, state_bits, residual_bits, engine, signed_dtype=mu_dtype
    )


nadam = partial(adam, nesterov=True)
nadam.__doc__ = "`adam` with `nesterov=True`. Dozat, ICLR workshop 2016."


@documented(rules.Adam)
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
    cautious: bool = False,
    cautious_decay: bool = False,
    engine: EngineName = None,
) -> Transformation:
    """Adam with decoupled decay, on the leaves that `mask` selects.

    >>> import jax.numpy as jnp
    >>> tx, w = adamw(0.1), jnp.ones(1)
    >>> round(tx.step(2 * w, tx.init(w), w)[0].item(), 3)
    0.9
    """
    numbers = {"lr": learning_rate, "beta1": b1, "beta2": b2, "eps": eps, "eps_root": eps_root}
    numbers["weight_decay"] = weight_decay
    rule = with_caution(rules.Adam(nesterov=nesterov), cautious, cautious_decay)
    twin = optax.adamw(learning_rate, weight_decay=weight_decay, mask=mask)
    return transformation(
        rule, numbers, twin, state_bits, residual_bits, engine, signed_dtype=mu_dtype, mask=mask
    )


nadamw = partial(adamw, nesterov=True)
nadamw.__doc__ = "`adamw` with `nesterov=True`."


@documented(rules.Adam)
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
    cautious: bool = False,
    engine: EngineName = None,
) -> Transformation:
    """Adam that divides by the largest v̂ so far.

    >>> import jax.numpy as jnp
    >>> tx, w = amsgrad(0.1), jnp.ones(1)
    >>> round(tx.step(2 * w, tx.init(w), w)[0].item(), 3)
    0.9
    """
    rule = rules.Adam(
        amsgrad=True,
        peak_of_corrected=True,
        correct_first=bias_correction_mu,
        correct_second=bias_correction_nu,
    )
    numbers = {"lr": learning_rate, "beta1": b1, "beta2": b2, "eps": eps, "eps_root": eps_root}
    rule = with_caution(rule, cautious, False)
    twin = optax.amsgrad(learning_rate)
    return transformation(
        rule, numbers, twin, state_bits, residual_bits, engine, signed_dtype=mu_dtype
    )


@documented(rules.Adamax)
def adamax(
    learning_rate: ScalarOrSchedule,
    b1: float = 0.9,
    b2: float = 0.999,
    eps: float = 1e-8,
    *,
    state_bits: StateBits = None,
    residual_bits: ResidualBits = None,
    cautious: bool = False,
    engine: EngineName = None,
) -> Transformation:
    """Adam with a decaying maximum of |g| in place of √v.

    >>> import jax.numpy as jnp
    >>> tx, w = adamax(0.1), jnp.ones(1)
    >>> round(tx.step(2 * w, tx.init(w), w)[0].item(), 3)
    0.9
    """
    numbers = {"lr": learning_rate, "beta1": b1, "beta2": b2, "eps": eps}
    rule = with_caution(rules.Adamax(), cautious, False)
    twin = optax.adamax(learning_rate)
    return transformation(rule, numbers, twin, state_bits, residual_bits, engine)


@documented(rules.Adamax)
def adamaxw(
    learning_rate: ScalarOrSchedule,
    b1: float = 0.9,
    b2: float = 0.999,
    eps: float = 1e-8,
    weight_decay: ScalarOrSchedule = 1e-4,
    mask: Any = None,
    *,
    state_bits: StateBits = None,
    residual_bits: ResidualBits = None,
    cautious: bool = False,
    cautious_decay: bool = False,
    engine: EngineName = None,
) -> Transformation:
    """Adamax with decoupled decay, on the leaves that `mask` selects.

    >>> import jax.numpy as jnp
    >>> tx, w = adamaxw(0.1), jnp.ones(1)
    >>> round(tx.step(2 * w, tx.init(w), w)[0].item(), 3)
    0.9
    """
    numbers = {"lr": learning_rate, "beta1": b1, "beta2": b2, "eps": eps}
    numbers["weight_decay"] = weight_decay
    rule = with_caution(rules.Adamax(), cautious, cautious_decay)
    twin = optax.adamaxw(learning_rate, weight_decay=weight_decay, mask=mask)
    return transformation(rule, numbers, twin, state_bits, residual_bits, engine, mask=mask)


@documented(rules.RAdam)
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
    cautious: bool = False,
    engine: EngineName = None,
) -> Transformation:
    """Rectified Adam, which warms up by itself.

    >>> import jax.numpy as jnp
    >>> tx, w = radam(0.1), jnp.ones(1)
    >>> round(tx.step(2 * w, tx.init(w), w)[0].item(), 3)
    0.8
    """
    numbers = {"lr": learning_rate, "beta1": b1, "beta2": b2, "eps": eps, "eps_root": eps_root}
    rule = with_caution(_RAdam(nesterov=nesterov), cautious, False)
    twin = optax.radam(learning_rate)
    return transformation(
        rule, numbers | {"threshold": threshold}, twin, state_bits, residual_bits, engine
    )


@documented(rules.Adopt)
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
    cautious: bool = False,
    engine: EngineName = None,
) -> Transformation:
    """ADOPT, as `optax.contrib.adopt`. Its first step only measures the gradient.

    >>> import jax.numpy as jnp
    >>> tx, w = adopt(0.1), jnp.ones(1)
    >>> round(tx.step(2 * w, tx.init(w), w)[0].item(), 3)
    1.0
    """
    numbers = {"lr": learning_rate, "beta1": b1, "beta2": b2, "eps": eps}
    numbers["clip_value"] = clip_value_fn if use_clipping else lambda _: inf
    rule = with_caution(_Adopt(nesterov), cautious, False)
    twin = optax.contrib.adopt(learning_rate)
    return transformation(
        rule, numbers, twin, state_bits, residual_bits, engine, signed_dtype=mu_dtype
    )


@documented(rules.Lamb)
def lamb(
    learning_rate: ScalarOrSchedule,
    b1: float = 0.9,
    b2: float = 0.999,
    eps: float = 1e-6,
    eps_root: float = 0.0,
    weight_decay: ScalarOrSchedule = 0.0,
    mask: Any = None,
    *,
    state_bits: StateBits = None,
    residual_bits: ResidualBits = None,
    cautious: bool = False,
    cautious_decay: bool = False,
    engine: EngineName = None,
) -> Transformation:
    """Adam whose step on each leaf is in proportion to that leaf, for large batches.

    >>> import jax.numpy as jnp
    >>> tx, w = lamb(0.1), jnp.ones(1)
    >>> round(tx.step(2 * w, tx.init(w), w)[0].item(), 3)
    0.9
    """
    numbers = {"lr": learning_rate, "beta1": b1, "beta2": b2, "eps": eps, "eps_root": eps_root}
    numbers["weight_decay"] = weight_decay
    rule = with_caution(rules.Lamb(), cautious, cautious_decay)
    twin = optax.lamb(learning_rate, weight_decay=weight_decay, mask=mask)
    return transformation(rule, numbers, twin, state_bits, residual_bits, engine, mask=mask)


@documented(rules.Lion)
def lion(
    learning_rate: ScalarOrSchedule,
    b1: float = 0.9,
    b2: float = 0.99,
    mu_dtype: Any = None,
    weight_decay: ScalarOrSchedule = 1e-3,
    mask: Any = None,
    *,
    state_bits: StateBits = None,
    residual_bits: ResidualBits = None,
    cautious: bool = False,
    cautious_decay: bool = False,
    engine: EngineName = None,
) -> Transformation:
    """Steps by the sign of the momentum, with half of Adam's state.

    >>> import jax.numpy as jnp
    >>> tx, w = lion(0.1), jnp.ones(1)
    >>> round(tx.step(2 * w, tx.init(w), w)[0].item(), 3)
    0.9
    """
    numbers = {"lr": learning_rate, "beta1": b1, "beta2": b2, "weight_decay": weight_decay}
    rule = with_caution(rules.Lion(), cautious, cautious_decay)
    twin = optax.lion(learning_rate, weight_decay=weight_decay, mask=mask)
    return transformation(
        rule, numbers, twin, state_bits, residual_bits, engine, signed_dtype=mu_dtype, mask=mask
    )


@documented(rules.RMSprop)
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
    engine: EngineName = None,
) -> Transformation:
    """RMSprop.

    >>> import jax.numpy as jnp
    >>> tx, w = rmsprop(0.1), jnp.ones(1)
    >>> round(tx.step(2 * w, tx.init(w), w)[0].item(), 3)
    0.684
    """
    _check_nesterov(nesterov, momentum)
    rule = rules.RMSprop(
        centered, momentum is not None, nesterov, bias_correction, lr_before_momentum=True
    )
    numbers = {"lr": learning_rate, "alpha": decay, "eps_root" if eps_in_sqrt else "eps": eps}
    numbers |= {"momentum": momentum, "initial_scale": initial_scale}
    twin = optax.rmsprop(
        learning_rate, centered=centered, momentum=momentum, bias_correction=bias_correction
    )
    return transformation(rule, numbers, twin, state_bits, residual_bits, engine)


@documented(rules.Adagrad)
def adagrad(
    learning_rate: ScalarOrSchedule,
    initial_accumulator_value: float = 0.1,
    eps: float = 1e-7,
    *,
    state_bits: StateBits = None,
    residual_bits: ResidualBits = None,
    engine: EngineName = None,
) -> Transformation:
    """AdaGrad, with eps inside the root.

    >>> import jax.numpy as jnp
    >>> tx, w = adagrad(0.1), jnp.ones(1)
    >>> round(tx.step(2 * w, tx.init(w), w)[0].item(), 3)
    0.901
    """
    numbers = {"lr": learning_rate, "eps_root": eps}
    numbers["initial_accumulator_value"] = initial_accumulator_value
    twin = optax.adagrad(learning_rate)
    return transformation(
        rules.Adagrad(still_at_zero=True), numbers, twin, state_bits, residual_bits, engine
    )


@documented(rules.SGD)
def sgd(
    learning_rate: ScalarOrSchedule,
    momentum: float | None = None,
    nesterov: bool = False,
    accumulator_dtype: Any = None,
    *,
    state_bits: StateBits = None,
    residual_bits: ResidualBits = None,
    cautious: bool = False,
    engine: EngineName = None,
) -> Transformation:
    """Stochastic gradient descent, with optional momentum.

    >>> import jax.numpy as jnp
    >>> tx, w = sgd(0.1), jnp.ones(1)
    >>> round(tx.step(2 * w, tx.init(w), w)[0].item(), 3)
    0.8
    """
    _check_nesterov(nesterov, momentum)
    if cautious and momentum is None:
        raise ValueError("cautious steps require a momentum")
    rule = rules.SGD(momentum=momentum is not None, nesterov=nesterov)
    numbers = {"lr": learning_rate, "momentum": momentum}
    rule = with_caution(rule, cautious, False)
    twin = optax.sgd(learning_rate, momentum)
    return transformation(
        rule, numbers, twin, state_bits, residual_bits, engine, signed_dtype=accumulator_dtype
    )


@documented(
    rules.Adafactor,
    decay_rate="The negated power of the step count that gives the share of g² in v.",
    eps="Added to g².",
    momentum="Keep an average of the steps, with this share kept at each.",
)
def adafactor(
    learning_rate: ScalarOrSchedule | None = None,
    min_dim_size_to_factor: int = 128,
    decay_rate: float = 0.8,
    decay_offset: int = 0,
    multiply_by_parameter_scale: bool = True,
    clipping_threshold: float | None = 1.0,
    momentum: float | None = None,
    dtype_momentum: Any = jnp.float32,
    weight_decay_rate: ScalarOrSchedule | None = None,
    eps: float = 1e-30,
    factored: bool = True,
    weight_decay_mask: Any = None,
    *,
    state_bits: StateBits = None,
    residual_bits: ResidualBits = None,
    engine: EngineName = None,
) -> Transformation:
    """Keeps v by rows and columns, and so has almost no state. Its rate is lr as it is, or 1.

    >>> import jax.numpy as jnp
    >>> tx, w = adafactor(0.1), jnp.ones(1)
    >>> round(tx.step(2 * w, tx.init(w), w)[0].item(), 3)
    0.9
    """
    if momentum is None and state_bits is not None:
        raise ValueError("state_bits narrows only Adafactor's momentum, and there is none")
    rule = _Adafactor(
        momentum=momentum is not None,
        clipped=clipping_threshold is not None,
        scaled=multiply_by_parameter_scale,
        rate="lr",
        eps="added",
        shortest_factored=int(min_dim_size_to_factor) if factored else inf,
    )
    numbers = {"lr": 1.0 if learning_rate is None else learning_rate, "momentum": momentum}
    numbers |= {"beta2_decay": -decay_rate, "offset": decay_offset, "eps1": eps, "eps2": 1e-3}
    numbers |= {"d": clipping_threshold if rule.clipped else 1.0, "weight_decay": weight_decay_rate}
    twin = optax.adafactor(
        learning_rate,
        multiply_by_parameter_scale=multiply_by_parameter_scale,
        clipping_threshold=clipping_threshold,
        momentum=momentum,
        weight_decay_rate=weight_decay_rate,
        weight_decay_mask=weight_decay_mask,
    )
    narrowed = state_bits is not None and jnp.result_type(dtype_momentum) == jnp.float32
    return transformation(
        rule,
        numbers,
        twin,
        state_bits,
        residual_bits,
        engine,
        signed_dtype=None if narrowed else dtype_momentum,
        mask=weight_decay_mask,
    )


def _check_nesterov(nesterov: bool, momentum: float | None) -> None:
    if nesterov and momentum is None:
        raise ValueError("nesterov=True needs a momentum")
