"""Small leaves that stand for one flat array, and share that array's state."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import jax
import jax.numpy as jnp

from adamite.ops import Array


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

    def like(self, flat: Array) -> "Pieces":
        """`flat`, cut into the shapes of these."""
        parts = zip(jnp.split(flat, self.offsets[1:-1]), self.arrays, strict=True)
        return Pieces([part.reshape(x.shape) for part, x in parts])


def on_joined(
    run: Callable[[Array, Array, Any], tuple[Array, Any]], gradient: Any, weight: Any, state: Any
) -> tuple[Any, Any]:
    """Call a function of a leaf's gradient, weight and state, which knows nothing of pieces."""
    if not isinstance(gradient, Pieces):
        return run(gradient, weight, state)
    result, state = run(gradient.joined(), weight and weight.joined(), state)
    return gradient.like(result), state
