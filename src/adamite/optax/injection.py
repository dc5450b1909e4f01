"""`inject_hyperparams`, without rounding them to the weights' half precision."""

from collections.abc import Callable, Iterable
from functools import wraps
from inspect import signature
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import lax

from adamite.ops import HALVES
from adamite.optax.links import Tree

_FORMAT_OPTIONS = {"state_bits", "residual_bits"}


def inject_hyperparams(
    inner_factory: Callable[..., Any],
    static_args: str | Iterable[str] = (),
    hyperparam_dtype: Any = None,
) -> Callable[..., Any]:
    """optax's, but beside half-precision weights the hyperparameters are float32.

    optax gives them the weights' dtype, and in bfloat16 a β2 of 0.999 is 1.
    """
    static = {static_args} if isinstance(static_args, str) else set(static_args)
    static |= _FORMAT_OPTIONS & signature(inner_factory).parameters.keys()

    @wraps(inner_factory)
    def with_weak_types(**options: Any) -> Any:
        """Like a Python number, a weakly typed value leaves an update's dtype as it is."""
        return inner_factory(**{k: x if k in static else _weak(x) for k, x in options.items()})

    usual = optax.inject_hyperparams(inner_factory, static, hyperparam_dtype)
    widened = optax.inject_hyperparams(with_weak_types, static, jnp.float32)

    @wraps(inner_factory)
    def make(*arguments: Any, **options: Any) -> Any:
        plain, wide = usual(*arguments, **options), widened(*arguments, **options)

        def suited_to(params: Tree) -> Any:
            is_half = jnp.dtype(optax.tree.dtype(params, "highest")).name in HALVES
            return wide if is_half and hyperparam_dtype is None else plain

        def update(updates: Tree, state: Any, params: Tree = None, **extra_args: Any) -> Any:
            return suited_to(params).update(updates, state, params, **extra_args)

        return optax.GradientTransformationExtraArgs(lambda p: suited_to(p).init(p), update)

    return make


def _weak(x: Any) -> Any:
    is_wide = isinstance(x, jax.Array) and x.dtype == jnp.float32 and not x.ndim
    return lax.full_like(1.0, x) if is_wide else x
