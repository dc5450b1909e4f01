"""What the shared code needs from the library that owns the arrays."""

from abc import abstractmethod
from collections.abc import Callable, Hashable, Sequence
from math import hypot
from typing import TYPE_CHECKING, Any

import numpy as np

from adamite.engines.array import ArrayOps
from adamite.engines.cpu.objects import Reader
from adamite.engines.memory import Batch, Dims, Sparse, Tables, Task, View
from adamite.ops import Array

if TYPE_CHECKING:
    from adamite.core.options import Settings


NormJoiner = Callable[[Sequence[tuple[Hashable, Array]]], Array]
"""Gives the global norm, from the scope and the norm of each batch."""


class Host(ArrayOps):
    """Methods that take a `name` refuse bad input with an error that begins with it."""

    @property
    @abstractmethod
    def reader(self) -> Reader: ...

    @abstractmethod
    def key(self, parameter: Array, name: str) -> Hashable:
        """Under what a parameter's state is filed."""

    @abstractmethod
    def parameter(self, parameter: Array, name: str) -> View:
        """Check that a parameter can be written, and describe it."""

    @abstractmethod
    def gradient(self, gradient: Array, parameter: Array, name: str) -> Array:
        """Check a gradient against its parameter, and return it as a plain or sparse array."""

    @abstractmethod
    def view(self, x: Array, name: str) -> View: ...

    @abstractmethod
    def dtype(self, x: Array) -> str:
        """The dtype that `view` would give."""

    @abstractmethod
    def is_sparse(self, gradient: Array) -> bool: ...

    @abstractmethod
    def sparse(self, gradient: Array) -> Sparse:
        """The entries of a checked sparse gradient in host memory."""

    @abstractmethod
    def zeros(self, shape: Dims, dtype: str, order: Dims, like: Array) -> Array:
        """A real array on the device of `like`, laid out in `order`."""

    @abstractmethod
    def zeros_like(self, model: Array, count: int) -> list[Array]:
        """New arrays with the shape, dtype and strides of a plain one that this host made."""

    @abstractmethod
    def filled_like(self, model: Array, sources: Sequence[Array]) -> list[Array]:
        """As `zeros_like`, with the values of `sources`."""

    @abstractmethod
    def as_parameter(self, x: Array, parameter: Array) -> Array:
        """A real array, made complex and sharded as far as the parameter is."""

    @abstractmethod
    def scalar(self, value: Array, parameter: Array) -> Array:
        """A new float64 scalar for a parameter's state."""

    @abstractmethod
    def scalar_dtype(self, value: object, parameter: Array) -> str | None:
        """The dtype of `value`, if it is one number that this parameter's engine can update."""

    @abstractmethod
    def integers(self, values: Sequence[int]) -> Array:
        """An array in host memory."""

    @abstractmethod
    def any_negative(self, arrays: Sequence[Array]) -> bool:
        """Whether any of these arrays of one shape has a value that is negative or NaN."""

    @abstractmethod
    def copy(self, x: Array) -> Array: ...

    @abstractmethod
    def engine(self, parameter: Array, settings: "Settings") -> str:
        """The name of the engine for this parameter: "cpu", "triton" or "array"."""

    @abstractmethod
    def batch(self, engine: str, tasks: Sequence[Task], tables: Tables) -> Batch: ...

    def empty(self, shape: Dims, dtype: str, order: Dims, like: Array) -> Array:
        """As `zeros`, for an array that is about to be filled."""
        return self.zeros(shape, dtype, order, like)

    def is_writable(self, x: Array) -> bool:
        return True

    def assign(self, parameter: Array, values: Array) -> None:
        parameter[...] = values

    def beside(self, x: Array, like: Array) -> Array:
        """`x` on the device of `like`."""
        return x

    def hypot(self, norms: Sequence[Array]) -> Array:
        return hypot(*norms)

    def can_fetch(self, x: Array) -> bool:
        return True

    def fetch(self, x: Array) -> Callable[[], Any]:
        """Start to read an array. The function gives its `tolist()`, or None until it has come."""
        return np.asarray(x).tolist

    def non_finite(self, gradients: Sequence[Array]) -> Array:
        """For each gradient, whether it holds NaN or infinity."""
        values = (g.data if self.is_sparse(g) else g for g in gradients)
        return [not np.isfinite(x).all() for x in values]

    def will_write(self, parameters: Sequence[Array]) -> None:
        """Hear that these are about to be changed through their addresses."""

    # The rest matters only to a host whose arrays can be sharded across processes.

    def spread(self, x: Array, parameter: Array) -> Array:
        """This process's piece of state, as part of a whole that is sharded like the parameter."""
        return x

    def keeps_blocks_whole(self, parameter: Array) -> bool:
        return True

    def check_placement(self, x: Array, parameter: Array, name: str) -> None:
        """Refuse state that is sharded otherwise than its parameter."""

    def scope(self, parameter: Array) -> Hashable:
        """Equal for parameters whose shards lie on the same processes."""
        return None

    def norm_joiner(self, parameters: Sequence[Array]) -> NormJoiner:
        return lambda norms: self.hypot([norm for _, norm in norms])


def check_indices(indices: Array, shape: Sequence[int], name: str) -> None:
    """Refuse a sparse gradient that names an entry outside its parameter."""
    for dim, (along, length) in enumerate(zip(indices, shape, strict=False)):
        for index in (int(along.min()), int(along.max())) if len(along) else ():
            if not 0 <= index < length:
                raise IndexError(
                    f"{name}: its sparse gradient has index {index} in dimension {dim}, "
                    f"whose length is {length}"
                )


def check_gradient(
    gradient: Array, parameter: Array, is_complex: Sequence[bool], name: str
) -> None:
    if gradient.shape != parameter.shape:
        raise ValueError(
            f"{name} has shape {tuple(parameter.shape)}, "
            f"but its gradient has shape {tuple(gradient.shape)}"
        )
    if any(is_complex) and not all(is_complex):
        raise TypeError(
            f"{name} is {parameter.dtype}, but its gradient is {gradient.dtype}: "
            "they must be both real or both complex"
        )
