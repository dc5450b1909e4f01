"""Keeps the part of an array's type that says how it is sharded."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import PartitionSpec

from adamite.ops import Array
from adamite.spec import Dims


def _is_explicit(x: Array) -> bool:
    return bool(jax.typeof(x).sharding.mesh.explicit_axes)


def _axes_beyond(x: Array, other: Array) -> tuple[str, ...]:
    """Under `shard_map`: the mesh axes along which `x` varies, and `other` does not."""
    return tuple(jax.typeof(x).mat.varying - jax.typeof(other).mat.varying)


def _varying_like(x: Array, model: Array) -> Array:
    axes = _axes_beyond(model, x)
    return lax.pcast(x, axes, to="varying") if axes else x


def typed_like(x: Array, model: Array) -> Array:
    """For the result of a foreign call, which has lost its sharding."""
    x = jax.sharding.reshard(x, jax.typeof(model).sharding) if _is_explicit(model) else x
    return _varying_like(x, model)


def summed_like(x: Array, model: Array) -> Array:
    """Summed over the shards on which `model` is the same."""
    axes = _axes_beyond(x, model)
    return _varying_like(lax.psum(x, axes) if axes else x, model)


def zeros_beside(model: Array, shape: Dims, dtype: str, stacked: bool) -> Array:
    """Sharded like `model` on the leading dimensions that they share, after any stack's."""
    if shape == model.shape and not stacked:
        return jnp.zeros_like(model, dtype)
    placed = None
    if _is_explicit(model):
        whole = jax.typeof(model).sharding
        kept = whole.spec[: len(shape) - stacked - 1]
        placed = whole.update(spec=PartitionSpec(*[None] * stacked, *kept))
    return _varying_like(jnp.zeros(shape, dtype, out_sharding=placed), model)


def freely(function: Callable[..., Any], like: Any, reshapes: bool) -> Callable[..., Any]:
    """For a function whose results are sharded `like` a tree.

    An explicit mesh refuses to cut an array into blocks across its shards. XLA is left to do so.
    """
    if not reshapes or not any(map(_is_explicit, jax.tree.leaves(like))):
        return function
    mesh = next(jax.typeof(x).sharding.mesh for x in jax.tree.leaves(like) if _is_explicit(x))
    specs = jax.tree.map(lambda x: jax.typeof(x).sharding.spec, like)

    def wrapped(*arguments: Any) -> Any:
        with jax.sharding.use_abstract_mesh(mesh):
            automatic = jax.sharding.auto_axes(
                function, axes=mesh.explicit_axes, out_sharding=specs
            )
            return automatic(*arguments)

    return wrapped
