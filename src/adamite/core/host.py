"""What the shared code needs from the library that owns the arrays."""

from abc import abstractmethod
from collections.abc import Callable, Hashable, Sequence
from typing import Any, ClassVar, Protocol

import numpy as np
from numpy.typing import NDArray

from adamite.core.groups import Roster
from adamite.engines.extents import Extents
from adamite.engines.memory import Engine, Line, Rows, Sparse, Tables, View
from adamite.engines.portable.arrays import MutableOps
from adamite.ops import Array, Operand
from adamite.program import Program
from adamite.snapshots.base import Snapshot
from adamite.snapshots.layouts import Layout
from adamite.snapshots.public import Attributes, PublicSnapshot
from adamite.snapshots.structs import StructSnapshot
from adamite.spec import Dims, Settings

PORTABLE = ("portable", "whole")
"""The second takes one tensor at a time, and is given its rows afresh at each step."""


class Shards(Protocol):
    """The processes that hold the other parts of a plan's parameters."""

    rows: Rows  # those that are cut
    weights: Array  # for each row, one over the number of processes that hold a copy
    like: Array  # an array on the device that they communicate from

    def all_reduce(
        self, is_max: bool, vectors: Sequence[Array], lines: Sequence[Line]
    ) -> list[Array]:
        """The vectors, pooled over all processes. Lines are pooled in place, where they are cut."""


class Host(MutableOps):
    """Methods that take a `name` refuse bad input with an error that begins with it."""

    array_type: ClassVar[Any]
    attributes: ClassVar[Attributes]

    @abstractmethod
    def struct_layout(self) -> Layout | None:
        """How compiled code can read this host's arrays, if it can."""

    def snapshot(
        self, tables: Tables, keys: list[Any], containers: Sequence[Any], extents: Extents
    ) -> Snapshot:
        if layout := self.struct_layout():
            return StructSnapshot(layout, tables, keys, containers, extents)
        return PublicSnapshot(self.attributes, tables, keys, containers, extents)

    @abstractmethod
    def engine_for(self, parameter: Array, settings: Settings, program: Program) -> str:
        """The name of this parameter's engine: "cpu", "triton", or one of `PORTABLE`."""

    @abstractmethod
    def engine(self, name: str, tables: Tables, like: Array) -> Engine: ...

    # Checking one array.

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
    def is_sparse(self, gradient: Array) -> bool: ...

    @abstractmethod
    def sparse(self, gradient: Array, parameter: Array, name: str) -> Sparse:
        """The entries of a sparse gradient in host memory. It checks all but their indices."""

    @abstractmethod
    def scalar_dtype(self, value: object, parameter: Array, on_device: bool) -> str | None:
        """The dtype of `value`, if it is one number that this parameter's engine can update."""

    def is_writable(self, x: Array) -> bool:
        return True

    def is_wide_like(self, x: Any, parameter: Array) -> bool:
        """Whether this is a plain array like the parameter, with 32 bits or more."""
        alike = type(x) is self.array_type and (x.shape, x.dtype) == (
            parameter.shape,
            parameter.dtype,
        )
        return alike and self.dtype(x) in ("float32", "float64")

    # Many arrays at once.

    def keys(self, roster: Roster) -> list[Any]:
        return [self.key(parameter, name) for _, parameter, name in roster]

    @abstractmethod
    def kind(self, x: Any, shape: Sequence[int] | None) -> Hashable:
        """Equal for sound, plain arrays that one check serves, and None for anything else.

        Real, contiguous ones that have their parameter's `shape` are equal whatever that is.
        """

    def kind_to_copy(self, x: Any, shape: Sequence[int]) -> Hashable:
        """As `kind`, for an array that only the host's own operations will read."""
        return self.kind(x, shape)

    @abstractmethod
    def sizes(self, arrays: Sequence[Array]) -> NDArray[np.int64]:
        """How many real numbers each holds."""

    @abstractmethod
    def addresses(self, arrays: Sequence[Array]) -> list[int]: ...

    @abstractmethod
    def can_copy(self, source: Any, target: Array) -> bool:
        """Whether `new_like` can make arrays like `target` from arrays like `source`."""

    @abstractmethod
    def new_like(
        self, models: Sequence[Array], dtype: Any, sources: Sequence[Array] | None
    ) -> list[Array]:
        """Arrays shaped and laid out as dense, plain ones: copies of `sources`, or zeros."""

    @abstractmethod
    def any_negative(self, arrays: Sequence[Array]) -> bool:
        """Whether any of these has a value that is negative or NaN."""

    # Making and moving arrays.

    @abstractmethod
    def zeros(self, shape: Dims, dtype: str, order: Dims, like: Array) -> Array:
        """A real array on the device of `like`, laid out in `order`."""

    def empty(self, shape: Dims, dtype: str, order: Dims, like: Array) -> Array:
        """As `zeros`, for an array that is about to be filled."""
        return self.zeros(shape, dtype, order, like)

    @abstractmethod
    def as_parameter(self, x: Array, parameter: Array) -> Array:
        """A real array, made complex and sharded as far as the parameter is."""

    @abstractmethod
    def scalar(self, value: Array, parameter: Array, on_device: bool) -> Array:
        """A new scalar for a parameter's state, in the widest float that it can have there."""

    @abstractmethod
    def integers(self, values: Sequence[int]) -> Array:
        """An array in host memory."""

    def wrap(self, x: Array) -> Array:
        """This host's view of its own array, or of NumPy's."""
        return x

    def detached(self, x: Array) -> Array:
        return x

    @abstractmethod
    def plain(self, x: Array) -> Array:
        """This process's part of a dense array, in 32 bits or more. It may be the same array."""

    def assign(self, parameter: Array, values: Array) -> None:
        parameter[...] = values

    def will_write(self, parameters: Sequence[Array]) -> None:
        """Hear that these are about to be changed through their addresses."""

    # The rest matters only to a host that has devices, or shards arrays across processes.

    def to_device(self, x: Array, like: Array) -> Array:
        return x

    def keeps_scalars_on_device(self, parameter: Array, settings: Settings) -> bool:
        """Whether a parameter's counts are to be beside it, rather than in host memory."""
        return False

    def has_float64(self, like: Array) -> bool:
        return True

    def must_stay(self, x: Array) -> bool:
        """Whether reading an array would wait for a device, or cut a derivative or a trace."""
        return False

    def can_fetch(self, x: Array) -> bool:
        return True

    def fetch(self, x: Array) -> Callable[[], Any]:
        """Start to read an array. The function gives its `tolist()`, or None until it has come."""
        return np.asarray(x).tolist

    @abstractmethod
    def non_finite(self, gradients: Sequence[Array]) -> Array:
        """For each gradient, whether it holds NaN or infinity."""

    def shard_like(self, x: Array, parameter: Array, line: Operand | None = None) -> Array:
        """This process's piece of state, as part of a whole that is sharded like the parameter."""
        return x

    def keeps_blocks_whole(self, parameter: Array) -> bool:
        return True

    def can_sample(self, parameter: Array) -> bool:
        """Whether its state may be a flat array for some of its elements."""
        return True

    def check_placement(
        self, x: Array, parameter: Array, name: str, line: Operand | None = None
    ) -> None:
        """Refuse state that is sharded otherwise than its parameter."""

    def shards(self, parameters: Sequence[Array], all_differ: bool) -> Shards | None:
        """`all_differ` says that even plain arrays are each process's own part of the model."""
        return None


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
