"""Small leaves that stand for one flat array, and share that array's state."""

from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import jax
import jax.numpy as jnp

from adamite.ops import Array
from adamite.optax.leaf import Leaf, Result


@jax.tree_util.register_dataclass
@dataclass
class Pieces:
    """The fused kernel steps them where they lie. jax.numpy has to join them first."""

    arrays: list[Array]

    @property
    def offsets(self) -> list[int]:
        """Where each starts in the flat array, then where the last ends."""
        return [0, *accumulate(x.size for x in self.arrays)]

    @property
    def shape(self) -> tuple[int]:
        return (self.offsets[-1],)

    @property
    def dtype(self) -> Any:
        return self.arrays[0].dtype

    def joined(self) -> Array:
        return jnp.concatenate([x.ravel() for x in self.arrays])

    def like(self, flat: Array) -> Pieces:
        """`flat`, cut into the shapes of these."""
        parts = zip(jnp.split(flat, self.offsets[1:-1]), self.arrays, strict=True)
        return Pieces([part.reshape(x.shape) for part, x in parts])


def joined(leaf: Leaf) -> Leaf:
    """A leaf for code that knows nothing of pieces."""
    if not isinstance(leaf.gradient, Pieces):
        return leaf
    return Leaf(leaf.gradient.joined(), leaf.weight and leaf.weight.joined(), leaf.state)


def cut_like(result: Result, leaf: Leaf) -> Result:
    """The reverse of `joined`, for that code's result."""
    if not isinstance(leaf.gradient, Pieces):
        return result
    return result._replace(value=leaf.gradient.like(result.value))
