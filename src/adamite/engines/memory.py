"""Descriptions of memory, and of the work that an engine is handed."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum
from functools import lru_cache
from math import prod
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from adamite.engines.stages import Reduction, Stages
from adamite.ops import ITEMSIZE, Array
from adamite.program import Program
from adamite.spec import Dims, permute

Rows = list[int]
"""A plan has a row for each parameter, in the order of the groups."""


UNREADABLE = 2**60
"""Where a device hides its addresses, they are made up from here, to tell what overlaps."""


class View(NamedTuple):
    """Where an array's elements lie. A complex array is real, with a last dimension of 2."""

    address: int
    shape: Dims
    strides: Dims  # in bytes
    dtype: str
    device: str

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def contiguous(self) -> bool:
        return _contiguous(self.shape, self.strides, ITEMSIZE[self.dtype])

    @property
    def order(self) -> Dims:
        """The dimensions, from the one that moves slowest in memory to the fastest."""
        dims = range(len(self.shape))
        return tuple(dims if self.contiguous else sorted(dims, key=lambda d: -abs(self.strides[d])))

    @property
    def reach(self) -> tuple[int, int]:
        """The first byte, and the one past the last, as offsets from `address`."""
        return _reach(self.shape, self.strides, ITEMSIZE[self.dtype])

    @property
    def is_readable(self) -> bool:
        return 0 < self.address < UNREADABLE

    def permuted(self, order: Dims) -> View:
        if order == tuple(range(len(order))):
            return self
        shape, strides = permute(self.shape, order), permute(self.strides, order)
        return View(self.address, shape, strides, self.dtype, self.device)


@lru_cache(maxsize=4096)
def _contiguous(shape: Dims, strides: Dims, itemsize: int) -> bool:
    for length, stride in zip(reversed(shape), reversed(strides), strict=True):
        if length != 1 and stride != itemsize:
            return 0 in shape
        itemsize *= length
    return True


@lru_cache(maxsize=4096)
def _reach(shape: Dims, strides: Dims, itemsize: int) -> tuple[int, int]:
    if 0 in shape:
        return 0, 0
    spans = [(length - 1) * stride for length, stride in zip(shape, strides, strict=True)]
    return sum(min(span, 0) for span in spans), sum(max(span, 0) for span in spans) + itemsize


def dense_view(shape: Dims, dtype: str) -> View:
    strides = tuple(ITEMSIZE[dtype] * prod(shape[dim + 1 :]) for dim in range(len(shape)))
    return View(0, shape, strides, dtype, "cpu")


class Sparse(NamedTuple):
    """A real sparse gradient in contiguous host memory. Its indices may repeat, or be wrong."""

    leading: int  # how many dimensions the indices cover
    count: int  # type: ignore[assignment]
    indices: int  # the address of int64 (leading, count)
    values: int  # the address of (count, *other dimensions)
    value_bytes: int
    dtype: str  # float32 or float64
    memory: object  # what owns the two


@dataclass(slots=True, eq=False)
class Task:
    """What an engine needs of one bucket: parameters with one program and one kind of layout.

    They differ only in address, or if all their arrays are `contiguous`, also in shape.
    """

    program: Program
    rows: Rows
    views: Mapping[str, View]  # the first one's weight, state and scalars, permuted by `order`
    addresses: NDArray[np.int64]  # a row for each parameter, and a column for each view
    sizes: NDArray[np.int64]
    contiguous: bool = True
    order: Dims = (0,)  # elements are numbered along these dimensions, slowest first
    paired: bool = False  # the last dimension holds the parts of complex numbers
    lazy: bool = False
    differentiable: bool = False

    def of_shape(self, shape: Dims) -> Task:
        """With the views of a member that has this shape, in `order`."""
        if shape == self.views["weight"].shape:
            return self
        views = {name: dense_view(shape, view.dtype) for name, view in self.views.items()}
        return replace(self, views=views)


@dataclass(slots=True)
class Tables:
    """What a plan keeps current for its engines. An array has an item for each row."""

    parameters: list[Array]
    groups: NDArray[np.int64]
    sizes: NDArray[np.int64]  # a guess, until a row is placed
    numbers: NDArray[np.float64]  # each group's hyperparameters
    values: Sequence[Mapping[str, Array]]  # the same as given, which may be tensors
    stage_counts: NDArray[np.int64]
    overall: Sequence[Reduction]
    total_count: int  # the most reductions over one tensor that any row has
    last_stage: int
    gradients: NDArray[np.int64]  # the address of each, or zero
    absent: Any = field(default_factory=lambda: np.zeros(1, np.int64).data)  # rows without one
    last_pause: int = 2**30  # the last stage after which engines stop, to pool their sums

    @classmethod
    def of(
        cls,
        parameters: list[Array],
        groups: NDArray[np.int64],
        sizes: NDArray[np.int64],
        numbers: NDArray[np.float64],
        values: Sequence[Mapping[str, Array]],
        stages: Sequence[Stages],
        chosen: NDArray[np.int64],
    ) -> Tables:
        """`chosen` says which of the `stages` each row has, unless it has fewer."""
        counts = np.array([len(each.stages) for each in stages])
        overall = max((each.overall for each in stages), key=len)
        widths = max(len(each.totals) for each in stages), int(counts.max()) - 1
        given = parameters, groups, sizes, numbers, values
        return cls(*given, counts[chosen], overall, *widths, np.zeros(len(groups), np.int64))

    def present(self) -> NDArray[np.intp]:
        return (self.gradients != 0).nonzero()[0]  # several times faster on booleans


class Line(NamedTuple):
    """A reduction over rows or columns. Its array is `store[reduction]`."""

    row: int
    reduction: Reduction
    store: dict[Reduction, Array]


class Binding(Enum):
    BY_ADDRESS = 1  # from now on, a gradient with this layout need come only as an address
    ONCE = 2
    DECLINED = 3  # the portable engine is to take this step


class Engine(ABC):
    """Steps the rows that it has been given, on one device.

    A step is `reduce` for each run of stages after which engines or processes must pool their
    sums, and then `finish`. `scale` multiplies the gradients, and NaN skips the step.
    """

    takes_entries = False  # it has `bind_entries`
    finds_arrays = False  # it has `find_arrays`, and reads no memory through an address
    joins_alone = False  # given `joining`, it first pools the last stage's `parts` by itself

    parts: Array
    """float64, for each row: its part of each reduction over all tensors."""
    totals: Array
    """float64, for each row: each reduction over its tensor."""
    overall: Array
    """float64: each finished reduction over all tensors."""

    def place(self, task: Task) -> None:  # noqa: B027
        """Take up these rows. They run once they have been bound."""

    def drop(self, rows: Rows) -> None:  # noqa: B027
        """Give up these rows."""

    @abstractmethod
    def bind(
        self, task: Task, rows: Rows, gradient: Array, view: View | None, state: Any
    ) -> Binding:
        """Take the first row's gradient and state. `view` is None for a sparse gradient."""

    def bind_entries(self, task: Task, row: int, shape: Sequence[int], given: Sparse) -> bool:
        """True if the row's last gradient was of another kind."""
        raise NotImplementedError

    def find_arrays(
        self, state: Mapping[Any, Any], keys: Sequence[Any], gradients: Sequence[Array]
    ) -> None:
        """After the last `bind`: take this step's arrays. `keys` find each row's state."""
        raise NotImplementedError

    def check_entries(self) -> int | None:
        """After the last `bind_entries`: a row that has an index out of range."""
        return None

    @property
    def idle(self) -> bool:
        """Whether it has no tables for this step."""
        return False

    def lines(self, stage: int) -> list[Line]:
        return []

    @abstractmethod
    def reduce(self, first: int, last: int, scale: Array, joining: bool) -> None: ...

    @abstractmethod
    def finish(self, first: int, scale: Array, joining: bool) -> None: ...

    @abstractmethod
    def report(self, row: int | None, column: int) -> Array:
        """One of the program's reports, from this row or any. None if there was no such step."""

    @abstractmethod
    def release(self) -> None:
        """Let go of this step's gradients."""
