"""NumPy arrays and SciPy sparse arrays, as the shared code needs them."""

import sys
from collections.abc import Hashable, Sequence
from math import prod
from typing import Any

import numpy as np

from adamite.core.host import Host, check_gradient, check_indices
from adamite.core.options import Settings
from adamite.engines.cpu.batch import CpuBatch
from adamite.engines.cpu.objects import Reader
from adamite.engines.memory import Batch, Dims, Sparse, Tables, Task, View, inverse, permute
from adamite.ops import FLOATS, ITEMSIZE, Array

_REAL = {"complex64": "float32", "complex128": "float64"}
_COMPLEX = {real: whole for whole, real in _REAL.items()}
# bfloat16 state is kept as its bits: that needs no ml_dtypes, and survives np.savez.
_STORED_AS = {"bfloat16": "uint16"}
_MEANS = {"uint16": "bfloat16", **_REAL}
_CACHE_LINE = 64


class NumpyHost(Host):
    @property
    def reader(self) -> Reader:
        return Reader(np.ndarray, (np.ndarray,))

    def sqrt(self, x: Array) -> Array:
        return np.sqrt(x)

    def where(self, condition: Array, a: Array, b: Array) -> Array:
        return np.where(condition, a, b)

    def cast(self, x: Array, dtype: str) -> Array:
        return np.asarray(x).astype(dtype, copy=False)

    def bitcast(self, x: Array, dtype: str) -> Array:
        return x.view(_STORED_AS.get(dtype, dtype))

    def block_max(self, x: Array) -> Array:
        return x.max(axis=1, keepdims=True)

    def block_min(self, x: Array) -> Array:
        return x.min(axis=1, keepdims=True)

    def real(self, x: Array) -> Array:
        x = np.asarray(x)
        return x[..., None].view(x.real.dtype) if x.dtype.kind == "c" else x

    def permute(self, x: Array, order: Dims) -> Array:
        return x.transpose(order)

    def padded(self, x: Array, length: int) -> Array:
        result = np.zeros(length, x.dtype)
        result[: len(x)] = x
        return result

    def arange(self, start: int, stop: int, like: Array) -> Array:
        return np.arange(start, stop).astype(np.int32)

    def key(self, parameter: Array, name: str) -> Hashable:
        return name

    def parameter(self, parameter: Array, name: str) -> View:
        if not isinstance(parameter, np.ndarray) or _is_masked(parameter):
            raise TypeError(
                f"{name} is a {type(parameter).__name__}, which cannot be updated in place. "
                "Use a plain NumPy array; for one number, np.array(1.0)"
            )
        if _REAL.get(_name(parameter.dtype), _name(parameter.dtype)) not in FLOATS:
            raise TypeError(
                f"{name} is {parameter.dtype}, but must be float64, float32, float16, bfloat16, "
                "complex128 or complex64"
            )
        if not self.is_writable(parameter):
            raise ValueError(f"{name} is read-only")
        return self.view(parameter, name)

    def gradient(self, gradient: Array, parameter: Array, name: str) -> Array:
        if _is_masked(gradient):
            raise TypeError(f"{name}: its gradient is a masked array. Fill it first")
        sparse = self.is_sparse(gradient)
        if sparse and gradient.format != "coo":
            if hasattr(gradient, "check_format"):
                _check_compressed(gradient, name)
            gradient = gradient.tocoo(copy=False)
        elif not sparse and not isinstance(gradient, np.ndarray):
            gradient = np.asarray(gradient)

        kind, dtype = gradient.dtype.kind, _name(gradient.dtype)
        if kind not in "biufc" and dtype not in FLOATS:
            raise TypeError(f"{name}: its gradient is {gradient.dtype}, which is not a number")
        if kind != "c" and parameter.dtype.kind == "c":
            gradient = gradient.astype(parameter.dtype)
        elif _REAL.get(dtype, dtype) not in FLOATS or not gradient.dtype.isnative:
            gradient = gradient.astype(np.complex128 if kind == "c" else np.float64)
        check_gradient(
            gradient, parameter, [np.iscomplexobj(x) for x in (gradient, parameter)], name
        )
        if sparse:
            if any(along.shape != gradient.data.shape for along in gradient.coords):
                raise ValueError(f"{name}: its sparse gradient has not one index for each value")
            check_indices(gradient.coords, parameter.shape, name)
        return gradient

    def view(self, x: Array, name: str) -> View:
        if not isinstance(x, np.ndarray):
            raise TypeError(f"{name} is a {type(x).__name__}, not an array")
        if not x.dtype.isnative:
            raise TypeError(f"{name} is {x.dtype}, which is not in this machine's byte order")
        x = self.real(x)
        return View(x.ctypes.data, x.shape, x.strides, self.dtype(x), "cpu")

    def dtype(self, x: Array) -> str:
        name = _name(x.dtype)
        return _MEANS.get(name, name)

    def is_writable(self, x: Array) -> bool:
        return bool(x.flags.writeable)

    def is_sparse(self, gradient: Array) -> bool:
        scipy_sparse = sys.modules.get("scipy.sparse")
        return scipy_sparse is not None and scipy_sparse.issparse(gradient)

    def sparse(self, gradient: Array) -> Sparse:
        values = self.real(gradient.data)
        values = values if values.itemsize >= 4 else values.astype(np.float32)
        return Sparse(np.array(gradient.coords, np.int64), values)

    def zeros(self, shape: Dims, dtype: str, order: Dims, like: Array) -> Array:
        flat = self.bitcast(_zero_bytes(prod(shape) * ITEMSIZE[dtype]), dtype)
        return flat.reshape(permute(shape, order)).transpose(inverse(order))

    def zeros_like(self, model: Array, count: int) -> list[Array]:
        shape, dtype, strides, size = model.shape, model.dtype, model.strides, model.nbytes
        return [np.ndarray(shape, dtype, _zero_bytes(size), 0, strides) for _ in range(count)]

    def filled_like(self, model: Array, sources: Sequence[Array]) -> list[Array]:
        arrays = self.zeros_like(model, len(sources))
        for array, source in zip(arrays, sources, strict=True):
            array[...] = source
        return arrays

    def as_parameter(self, x: Array, parameter: Array) -> Array:
        if parameter.dtype.kind == "c" and _name(x.dtype) in _COMPLEX:
            return x.view(_COMPLEX[_name(x.dtype)])[..., 0]
        return x

    def scalar(self, value: Array, parameter: Array) -> Array:
        return np.array(np.asarray(value).item(), np.float64)

    def scalar_dtype(self, value: object, parameter: Array) -> str | None:
        if not isinstance(value, np.ndarray) or value.size != 1 or not value.flags.writeable:
            return None
        return _name(value.dtype) if value.dtype.isnative and value.flags.aligned else None

    def integers(self, values: Sequence[int]) -> Array:
        return np.array(values, np.int64)

    def any_negative(self, arrays: Sequence[Array]) -> bool:
        def values(x: Array) -> Array:
            return (x.astype(np.uint32) << 16).view(np.float32) if x.dtype == np.uint16 else x

        return not all(values(self.real(x)).min(initial=0) >= 0 for x in arrays)

    def copy(self, x: Array) -> Array:
        return np.array(x)

    def engine(self, parameter: Array, settings: Settings) -> str:
        return "cpu"

    def batch(self, engine: str, tasks: Sequence[Task], tables: Tables) -> Batch:
        return CpuBatch(tasks, tables, beside_torch=False)


def _zero_bytes(size: int) -> Array:
    if size < 4 * _CACHE_LINE:
        return np.zeros(size, np.uint8)
    # A vector that straddles two cache lines costs two accesses.
    memory = np.zeros(size + _CACHE_LINE, np.uint8)
    start = -memory.ctypes.data % _CACHE_LINE
    return memory[start : start + size]


_NAMES: dict[Any, str] = {}


def _name(dtype: Any) -> str:
    # `dtype.name` takes microseconds.
    return _NAMES.get(dtype) or _NAMES.setdefault(dtype, dtype.name)


def _is_masked(x: Any) -> bool:
    return type(x) is not np.ndarray and isinstance(x, np.ma.MaskedArray)


def _check_compressed(gradient: Any, name: str) -> None:
    """SciPy trusts these indices when it converts, and may write out of bounds."""
    try:
        gradient.check_format(full_check=True)
    except ValueError as error:
        raise IndexError(f"{name}: its sparse gradient is malformed: {error}") from None


HOST = NumpyHost()
