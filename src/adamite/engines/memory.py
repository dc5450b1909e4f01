"""Descriptions of memory, and of the work that an engine is handed."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from math import prod
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from adamite.ops import ITEMSIZE, Array
from adamite.program import Program

Dims = tuple[int, ...]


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

    def permuted(self, order: Dims) -> "View":
        if order == tuple(range(len(order))):
            return self
        shape, strides = permute(self.shape, order), permute(self.strides, order)
        return View(self.address, shape, strides, self.dtype, self.device)


def permute(values: Dims, order: Dims) -> Dims:
    return tuple(values[dim] for dim in order)


def inverse(order: Dims) -> Dims:
    return tuple(order.index(dim) for dim in range(len(order)))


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


class Sparse(NamedTuple):
    """A real sparse gradient in host memory. Indices are in range, and may repeat."""

    indices: NDArray[np.int64]  # (leading dimensions, entries)
    values: NDArray[Any]  # (entries, *other dimensions), float32 or float64


@dataclass(slots=True, eq=False)
class Task:
    """The share of a step of one or more *twins*: parameters that differ only in address."""

    program: Program
    views: Mapping[str, View]  # the first twin's weight, state and scalars, permuted by `order`
    addresses: NDArray[np.int64]  # a row for each twin, and a column for each view
    indices: list[int]  # of their gradients, rising
    groups: list[int]
    order: Dims = (0,)  # elements are numbered along these dimensions, slowest first
    lazy: bool = False
    differentiable: bool = False
    capturable: bool = False
    weights: Sequence[Array] = ()


class Tables(NamedTuple):
    """What a plan keeps current for its engines."""

    gradients: NDArray[np.int64]  # the address of each, or zero
    numbers: NDArray[np.float64]  # a row of hyperparameters for each group
    values: Sequence[Mapping[str, Array]]  # the same as given, which may be tensors


class Batch(Protocol):
    """The tasks that one engine runs on one device."""

    def bind(
        self,
        task: Task,
        twins: slice,
        gradient: Array,
        layout: View | Sparse | None,
        state: Mapping[str, Array],
    ) -> bool:
        """Take the gradient and the state of the first of these twins.

        True if from now on, for all of them, one with its layout need come only as an address.
        """

    def norm(self) -> Array:
        """The gradients' 2-norm: a float, or a float64 scalar that stays on the device."""

    def step(self, scale: Array) -> None:
        """Step, with gradients multiplied by `scale`. A NaN on the device skips the step."""

    def release(self) -> None:
        """Let go of this step's gradients."""
