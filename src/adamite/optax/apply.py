"""Applies any transformation to the parameters, with our fused step where a chain ends in it."""

import warnings
from collections.abc import Callable, Sequence
from functools import cache
from inspect import getclosurevars
from typing import Any

import jax
import jax.numpy as jnp
import optax

from adamite.ops import Array
from adamite.optax.links import Tree
from adamite.optax.packing import Packed
from adamite.optax.transformation import Optimizer

Update = Callable[..., tuple[Tree, Any]]


def apply_gradients(
    tx: Any, params: Tree, state: Any, grads: Tree, **extra_args: Any
) -> tuple[Tree, Any]:
    """The new `(params, state)`, as from `tx.update` and `apply_updates`.

    If `tx` is one of our optimizers, or a chain that ends in one, that link takes its whole step in
    one pass. A `clip_by_global_norm` just before it becomes part of the pass. `extra_args` go to
    the other links. Under `jax.jit`, donate `params` and `state`.

    >>> import jax.numpy as jnp
    >>> from adamite.optax import chain, clip_by_global_norm, sgd
    >>> tx, w = chain(clip_by_global_norm(1.0), sgd(0.25)), jnp.ones(1)
    >>> apply_gradients(tx, w, tx.init(w), 8 * w)[0].item()
    0.75
    """
    return _apply(tx.update, params, state, grads, extra_args)


def _apply(update: Update, params: Tree, state: Any, grads: Tree, extra: Any) -> tuple[Tree, Any]:
    if ours := _optimizer(update):
        return ours.step(grads, state, params)
    if not _can_look_inside() or not (links := _links(update)) or len(links) != len(state):
        updates, state = update(grads, state, params, **extra)
        return optax.apply_updates(params, updates), state

    states, ours = [*state], _optimizer(links[-1])
    limit = _clip_limit(links[-2]) if ours and len(links) > 1 else None
    for k, link in enumerate(links[: -1 if limit is None else -2]):
        grads, states[k] = link(grads, states[k], params, **extra)
    if ours and limit is not None:
        params, states[-1] = ours.step(grads, states[-1], params, _clip_scale(grads, limit))
    else:
        params, states[-1] = _apply(links[-1], params, states[-1], grads, extra)
    return params, tuple(states)


def _optimizer(update: Update) -> Optimizer | Packed | None:
    owner = getattr(update, "__self__", None)
    return owner if isinstance(owner, Optimizer | Packed) else None


def _clip_scale(grads: Tree, limit: Array) -> Array:
    """The squares are summed in 32 bits or more."""
    wide = (jnp.asarray(g, jnp.promote_types(g.dtype, "float32")) for g in jax.tree.leaves(grads))
    squares = sum(jnp.sum((g * g.conj()).real) for g in wide)
    is_small = jnp.sqrt(squares) < limit
    # The root has no derivative at zero.
    return jnp.where(is_small, 1.0, limit / jnp.sqrt(jnp.where(is_small, 1.0, squares)))


# optax builds a transformation as a closure, and has no public way to see what is in one.


def _enclosed(function: Any, model: Any, name: str) -> Any:
    """A variable of `function`, if it was made by the same code as `model`."""
    is_alike = getattr(function, "__code__", None) is model.__code__
    return getclosurevars(function).nonlocals[name] if is_alike else None


def _links(update: Update) -> Sequence[Update] | None:
    return _enclosed(update, optax.chain(optax.identity()).update, "update_fns")


def _clip_limit(link: Update) -> Array:
    clip = optax.clip_by_global_norm(1.0)
    inner = _enclosed(link, optax.with_extra_args_support(clip).update, "tx")
    return _enclosed(inner.update if inner else link, clip.update, "max_norm")


@cache
def _can_look_inside() -> bool:
    last = optax.with_extra_args_support(optax.identity())
    try:
        clip, found = _links(optax.chain(optax.clip_by_global_norm(0.75), last).update) or ()
        if found is last.update and (_clip_limit(clip), _clip_limit(found)) == (0.75, None):
            return True
    except AttributeError, KeyError, TypeError, ValueError:
        pass
    warnings.warn(
        f"adamite cannot see inside the chains of optax {optax.__version__}. apply_gradients calls "
        "their `update` instead, which gives the same results more slowly",
        stacklevel=4,
    )
    return False
