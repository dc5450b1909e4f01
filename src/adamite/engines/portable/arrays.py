"""What the portable engine needs of a host's arrays, and how NumPy's provide it."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from adamite.ops import Array, Ops
from adamite.spec import Dims


class ArrayOps(Ops):
    """`Ops` on a host's arrays. A block is the last dimension.

    Where a device has no float64, that name stands for float32.
    """

    @abstractmethod
    def real(self, x: Array) -> Array:
        """This process's elements of `x`, with complex ones viewed as pairs."""

    @abstractmethod
    def permute(self, x: Array, order: Dims) -> Array: ...

    @abstractmethod
    def padded(self, x: Array, length: int) -> Array:
        """A new flat array: `x`, then zeros up to `length`."""

    @abstractmethod
    def positions(self, start: int, shape: Dims, like: Array) -> Array:
        """int32 values that count from `start` in row-major order, and wrap past its range."""

    @abstractmethod
    def broadcast(self, x: Array, shape: Dims) -> Array: ...

    @abstractmethod
    def reduce_dims(self, op: str, x: Array, dims: Dims) -> Array:
        """The "sum" or the "max", in float64. It keeps `dims`."""

    @abstractmethod
    def exp(self, x: Array) -> Array: ...

    @abstractmethod
    def expm1(self, x: Array) -> Array: ...

    @abstractmethod
    def upload(self, x: NDArray[Any] | np.generic, like: Array) -> Array:
        """NumPy's values as an array that can meet `like`. It does not wait for a device."""

    def at_least(self, x: Array, limit: Array) -> Array:
        """`maximum`, for a limit that is a number or has one value for each tensor."""
        return self.maximum(x, limit)

    def at_most(self, x: Array, limit: Array) -> Array:
        return self.minimum(x, limit)

    def dtype_for_products(self, x: Array) -> str:
        """The dtype in which the device is fastest to multiply matrices such as `x`."""
        return self.dtype(x)

    def add_product(self, a: float, x: Array, b: float, left: Array, right: Array) -> Array:
        """a·x + b·left·right, for stacks of matrices."""
        return a * x + b * (left @ right)

    def flat(self, x: Array, order: Dims) -> Array:
        return self.permute(self.real(x), order).reshape(-1)


class MutableOps(ArrayOps):
    """For arrays that can be written in place."""

    chunk: int
    """How many elements go through a step together. No temporary has more."""

    @abstractmethod
    def table(self, shape: Dims, like: Array, dtype: str = "float64") -> Array:
        """Zeros on the device of `like`."""

    @abstractmethod
    def window(self, flat: Array, start: int, shape: Dims, strides: Dims) -> Array:
        """A view of part of a flat array. `strides` count elements."""

    @abstractmethod
    def is_contiguous(self, x: Array) -> bool: ...

    @abstractmethod
    def concatenate(self, arrays: Sequence[Array]) -> Array: ...

    @abstractmethod
    def copy(self, x: Array) -> Array: ...

    @abstractmethod
    def copy_all(self, targets: Sequence[Array], sources: Sequence[Array]) -> None:
        """Copy each source to its target, converting the dtype, in as few operations as may be."""

    @abstractmethod
    def fill(self, target: Array, value: Array) -> None:
        """Set an array from another, or from a number."""

    @abstractmethod
    def entries(self, gradient: Array) -> tuple[tuple[Array, ...], Array]:
        """A sparse gradient's distinct indices, and their real sums in 32 bits or more."""

    def settled(self, x: Array) -> Array:
        """A few numbers as NumPy's, unless that would wait for a device or cut a derivative."""
        return x

    def beside(self, x: Array, like: Array) -> Array:
        """An array that is not `settled`, as float64 on the device of `like`."""
        return x

    def densified(
        self, where: tuple[Array, ...], values: Array, shape: Dims, marked: bool
    ) -> dict[str, Array]:
        """From `entries`, the operand "gradient"; and if `marked`, the operand "present"."""
        dense = {"gradient": self.table(shape, values, self.dtype(values))}
        dense["gradient"][where] = values
        if marked:
            dense["present"] = self.table(shape, values, "uint8")
            dense["present"][where] = 1
        return dense

    def on_whole(self, function: Callable[[Array], Array], x: Array, parameter: Array) -> Array:
        """This process's part of a function of a whole array, which is sharded like `parameter`."""
        return function(x)

    def recording(self, on: bool) -> AbstractContextManager[Any]:
        """In which operations are, or are not, differentiable."""
        return nullcontext()

    def keep_for_replay(self, memory: object) -> None:
        """Keep this for good if a device is recording the step, to run it again."""


# bfloat16 state is kept as its bits: that needs no ml_dtypes, and survives np.savez.
_STORED_AS = {"bfloat16": "uint16"}


class NumpyOps(MutableOps):
    chunk = 2**16  # so that temporaries stay in cache

    def sqrt(self, x: Array) -> Array:
        return np.sqrt(x)

    def exp(self, x: Array) -> Array:
        return np.exp(x)

    def expm1(self, x: Array) -> Array:
        return np.expm1(x)

    def where(self, condition: Array, a: Array, b: Array) -> Array:
        return np.where(condition, a, b)

    def at_least(self, x: Array, limit: Array) -> Array:
        return np.maximum(x, limit)

    def at_most(self, x: Array, limit: Array) -> Array:
        return np.minimum(x, limit)

    def cast(self, x: Array, dtype: str) -> Array:
        return np.asarray(x).astype(dtype, copy=False)[()]

    def bitcast(self, x: Array, dtype: str) -> Array:
        return x.view(_STORED_AS.get(dtype, dtype))

    def dtype(self, x: Array) -> str:
        return str(x.dtype.name)

    def block_max(self, x: Array) -> Array:
        return x.max(axis=-1, keepdims=True)

    def block_min(self, x: Array) -> Array:
        return x.min(axis=-1, keepdims=True)

    def real(self, x: Array) -> Array:
        x = np.asarray(x)
        return x[..., None].view(x.real.dtype) if x.dtype.kind == "c" else x

    def permute(self, x: Array, order: Dims) -> Array:
        return x.transpose(order)

    def padded(self, x: Array, length: int) -> Array:
        result = np.zeros(length, x.dtype)
        result[: len(x)] = x
        return result

    def positions(self, start: int, shape: Dims, like: Array) -> Array:
        return np.arange(start, start + prod(shape)).astype(np.int32).reshape(shape)

    def broadcast(self, x: Array, shape: Dims) -> Array:
        return np.broadcast_to(x, shape)

    def reduce_dims(self, op: str, x: Array, dims: Dims) -> Array:
        if op == "max":
            return x.max(dims, keepdims=True, initial=-np.inf)
        return x.sum(dims, np.float64, keepdims=True)

    def upload(self, x: NDArray[Any] | np.generic, like: Array) -> Array:
        return x

    def table(self, shape: Dims, like: Array, dtype: str = "float64") -> Array:
        return np.zeros(shape, _STORED_AS.get(dtype, dtype))

    def window(self, flat: Array, start: int, shape: Dims, strides: Dims) -> Array:
        size = flat.itemsize
        return np.ndarray(shape, flat.dtype, flat, start * size, [n * size for n in strides])

    def settled(self, x: Array) -> Array:
        return x if isinstance(x, np.ndarray | np.generic) else np.float64(x.item())

    def is_contiguous(self, x: Array) -> bool:
        return bool(x.flags.c_contiguous)

    def concatenate(self, arrays: Sequence[Array]) -> Array:
        return np.concatenate(arrays)

    def copy(self, x: Array) -> Array:
        return np.array(x)

    def copy_all(self, targets: Sequence[Array], sources: Sequence[Array]) -> None:
        for target, source in zip(targets, sources, strict=True):
            self.fill(target, source)

    def fill(self, target: Array, value: Array) -> None:
        if target.itemsize == 2 == value.itemsize:  # bfloat16 may come as its bits
            target, value = target.view(np.uint16), value.view(np.uint16)
        target[...] = value

    def entries(self, gradient: Array) -> tuple[tuple[Array, ...], Array]:
        leading, values = gradient.shape[: len(gradient.coords)], gradient.data
        places = np.ravel_multi_index(gradient.coords, leading)
        distinct, owners = np.unique(places, return_inverse=True)
        wide = np.promote_types(values.dtype, np.float32)
        np.add.at(sums := np.zeros((len(distinct), *values.shape[1:]), wide), owners, values)
        return np.unravel_index(distinct, leading), self.real(sums)


NUMPY = NumpyOps()
