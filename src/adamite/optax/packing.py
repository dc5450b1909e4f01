"""Packs small leaves' state, as a jitted call costs microseconds for each array that it gives."""

from typing import Any

import jax
import jax.numpy as jnp

from adamite.engines.stages import stages_of
from adamite.ops import Array
from adamite.optax.links import Tree
from adamite.optax.pieces import Pieces
from adamite.optax.transformation import Transformation
from adamite.spec import Settings

_LARGEST_PACKED = 16384


class _Packing:
    """Packs trees like `model` as (large leaves, {dtype: all small leaves of that dtype})."""

    def __init__(self, model: Tree) -> None:
        leaves, self._tree = jax.tree.flatten(model)
        self._shapes = [jnp.shape(leaf) for leaf in leaves]
        self._large: list[int] = []
        self._small: dict[str, list[int]] = {}
        for index, leaf in enumerate(leaves):
            if jnp.size(leaf) > _LARGEST_PACKED:
                self._large.append(index)
            else:
                self._small.setdefault(jnp.result_type(leaf).name, []).append(index)

    def pack(self, tree: Tree) -> Tree:
        leaves = self._tree.flatten_up_to(tree)
        for index, (leaf, shape) in enumerate(zip(leaves, self._shapes, strict=True)):
            if jnp.shape(leaf) != shape:
                raise ValueError(
                    f"leaf {index} has shape {shape}, but its gradient {jnp.shape(leaf)}"
                )
        small = {}
        for name, part in self._small.items():
            dtype = jnp.result_type(*(leaves[index] for index in part))
            small[name] = Pieces([jnp.asarray(leaves[index], dtype) for index in part])
        return [leaves[index] for index in self._large], small

    def unpack(self, packed: Tree) -> Tree:
        leaves = dict(zip(self._large, packed[0], strict=True))
        for name, part in self._small.items():
            leaves.update(zip(part, packed[1][name].arrays, strict=True))
        return self._tree.unflatten(leaves[index] for index in sorted(leaves))


class Packed:
    def __init__(self, inner: Transformation) -> None:
        self._inner = inner

    def init(self, params: Tree) -> Any:
        large, small = _Packing(params).pack(params)
        return self._inner.init((large, {name: part.joined() for name, part in small.items()}))

    def update(self, updates: Tree, state: Any, params: Tree = None, **_: Any) -> tuple[Tree, Any]:
        packing = _Packing(updates if params is None else params)
        weights = None if params is None else packing.pack(params)
        updates, state = self._inner.update(packing.pack(updates), state, weights)
        return packing.unpack(updates), state

    def step(self, grads: Tree, state: Any, params: Tree, scale: Array = 1.0) -> tuple[Tree, Any]:
        packing, inner = _Packing(params), self._inner.update.__self__
        params, state = inner.step(packing.pack(grads), state, packing.pack(params), scale)
        return packing.unpack(params), state


def packed(tx: Transformation) -> Transformation:
    """`tx` with the state of all small leaves in one array, which is faster when there are many.

    The state no longer has the parameters' structure, so it cannot be masked or sharded by leaf.
    """
    if not isinstance(tx, Transformation) or getattr(tx.update.__self__, "mask", None) is not None:
        raise ValueError("packed takes one of adamite.optax's own optimizers, without a mask")
    if rule := getattr(tx.update.__self__, "rule", None):
        stages = stages_of(Settings(rule).program("float32", 0), True)
        if stages.totals or stages.needs_shape or rule.scalars or len(rule.forms) > 1:
            raise ValueError(
                "packed would join small leaves, but this rule works on each as a whole"
            )
    wrapper = Packed(tx)
    return Transformation(wrapper.init, wrapper.update)
