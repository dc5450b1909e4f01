"""NumPy arrays and SciPy sparse arrays, as the shared code needs them."""

import sys
from collections.abc import Hashable, Iterator, Sequence
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from adamite.core.host import Host, check_gradient, check_indices
from adamite.engines.cpu.engine import CpuEngine
from adamite.engines.cpu.native import address_of
from adamite.engines.memory import Engine, Sparse, Tables, View
from adamite.engines.portable.arrays import NumpyOps
from adamite.engines.portable.engine import PortableEngine
from adamite.engines.stages import stages_of
from adamite.numpy.rows import RowEntries, RowGradient
from adamite.ops import FLOATS, ITEMSIZE, Array
from adamite.program import Program
from adamite.snapshots.layouts import Layout, numpy_layout
from adamite.snapshots.public import Attributes
from adamite.spec import Dims, Settings, inverse, permute

_REAL = {"complex64": "float32", "complex128": "float64"}
_COMPLEX = {real: whole for whole, real in _REAL.items()}
_MEANS = {"uint16": "bfloat16", **_REAL}
_CACHE_LINE = 64
_WIDE = np.dtype(np.float32), np.dtype(np.float64)


def _of_written(x: Array) -> tuple[Any, ...]:
    return type(x), x.shape, x.strides, x.dtype, x.flags.writeable, address_of(x)


def _of_gradient(x: Array) -> tuple[Any, int, int]:
    return (type(x), x.shape, x.strides, x.dtype), address_of(x), sys.maxsize


class NumpyHost(NumpyOps, Host):
    array_type = np.ndarray
    attributes = Attributes(_of_written, _of_written, _of_gradient)

    def struct_layout(self) -> Layout | None:
        return numpy_layout()

    def engine_for(self, parameter: Array, settings: Settings, program: Program) -> str:
        return "portable" if settings.portable or stages_of(program, True).has_matrices else "cpu"

    def engine(self, name: str, tables: Tables, like: Array) -> Engine:
        return CpuEngine(tables, False) if name == "cpu" else PortableEngine(self, tables, like)

    def key(self, parameter: Array, name: str) -> Hashable:
        return name

    def parameter(self, parameter: Array, name: str) -> View:
        if not isinstance(parameter, np.ndarray) or _is_masked(parameter):
            raise TypeError(f"{name} is a {type(parameter).__name__}, {_advice(parameter)}")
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
        if isinstance(gradient, RowGradient):
            gradient = gradient.as_entries(parameter.shape, name)
        elif sparse and gradient.format not in ("coo", "rows"):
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
            _check_entries(gradient, parameter, name)
            check_indices(gradient.coords, parameter.shape, name)
        return gradient

    def view(self, x: Array, name: str) -> View:
        if not isinstance(x, np.ndarray):
            raise TypeError(f"{name} is a {type(x).__name__}, not an array")
        if not x.dtype.isnative:
            raise TypeError(f"{name} is {x.dtype}, which is not in this machine's byte order")
        x = self.real(x)
        return View(address_of(x), x.shape, x.strides, self.dtype(x), "cpu")

    def dtype(self, x: Array) -> str:
        name = _name(x.dtype)
        return _MEANS.get(name, name)

    def is_writable(self, x: Array) -> bool:
        return bool(x.flags.writeable)

    def is_sparse(self, gradient: Array) -> bool:
        if isinstance(gradient, RowGradient | RowEntries):
            return True
        scipy_sparse = sys.modules.get("scipy.sparse")
        return scipy_sparse is not None and scipy_sparse.issparse(gradient)

    def sparse(self, gradient: Array, parameter: Array, name: str) -> Sparse:
        if isinstance(gradient, RowGradient):
            gradient = gradient.as_entries(parameter.shape, name)
        usual = gradient.format in ("coo", "rows") and gradient.shape == parameter.shape
        if not usual or gradient.data.dtype not in _WIDE or parameter.dtype.kind == "c":
            gradient = self.gradient(gradient, parameter, name)
        _check_entries(gradient, parameter, name)
        indices, values = np.array(gradient.coords, np.int64), self.real(gradient.data)
        values = np.ascontiguousarray(values if values.itemsize >= 4 else values.astype(np.float32))
        addresses = address_of(indices), address_of(values)
        return Sparse(
            indices.shape[0],
            indices.shape[1],
            *addresses,
            values.nbytes,
            _name(values.dtype),
            (indices, values),
        )

    def kind(self, x: Any, shape: Sequence[int] | None) -> Hashable:
        if type(x) is not np.ndarray or not x.size:
            return None
        own, flags = x.shape, x.flags
        fit: Any = own == shape or shape is None
        fit = (own, fit) if x.size == 1 or x.dtype.kind == "c" else fit or (own, shape)
        strides = None if flags.c_contiguous else (own, x.strides)
        return x.dtype, flags.writeable, fit, strides

    def sizes(self, arrays: Sequence[Array]) -> NDArray[np.int64]:
        return np.array(
            [x.size << (x.dtype.kind == "c") if isinstance(x, np.ndarray) else 0 for x in arrays],
            np.int64,
        )

    def addresses(self, arrays: Sequence[Array]) -> list[int]:
        return [*map(address_of, arrays)]

    def zeros(self, shape: Dims, dtype: str, order: Dims, like: Array) -> Array:
        flat = self.bitcast(_zero_bytes(prod(shape) * ITEMSIZE[dtype]), dtype)
        return flat.reshape(permute(shape, order)).transpose(inverse(order))

    def can_copy(self, source: Any, target: Array) -> bool:
        return type(source) is np.ndarray and (source.shape, source.dtype) == (
            target.shape,
            target.dtype,
        )

    def new_like(
        self, models: Sequence[Array], dtype: Any, sources: Sequence[Array] | None
    ) -> list[Array]:
        strides = None if models[0].flags.c_contiguous else models[0].strides
        arrays = [
            np.ndarray(x.shape, dtype, _zero_bytes(x.size * dtype.itemsize), 0, strides)
            for x in models
        ]
        for array, source in zip(arrays, sources or (), strict=False):
            array[...] = source
        return arrays

    def as_parameter(self, x: Array, parameter: Array) -> Array:
        if parameter.dtype.kind == "c" and _name(x.dtype) in _COMPLEX:
            return x.view(_COMPLEX[_name(x.dtype)])[..., 0]
        return x

    def scalar(self, value: Array, parameter: Array, on_device: bool) -> Array:
        return np.array(np.asarray(value).item(), np.float64)

    def scalar_dtype(self, value: object, parameter: Array, on_device: bool) -> str | None:
        if not isinstance(value, np.ndarray) or value.size != 1 or not value.flags.writeable:
            return None
        return _name(value.dtype) if value.dtype.isnative and value.flags.aligned else None

    def integers(self, values: Sequence[int]) -> Array:
        return np.array(values, np.int64)

    def any_negative(self, arrays: Sequence[Array]) -> bool:
        return not all(self.plain(self.real(x)).min(initial=0) >= 0 for x in arrays)

    def copy(self, x: Array) -> Array:
        if isinstance(x, RowGradient):
            return RowGradient(x.indices, np.array(x.rows))
        return x.copy() if self.is_sparse(x) else np.array(x)

    def plain(self, x: Array) -> Array:
        if x.dtype == np.uint16:
            return (x.astype(np.uint32) << 16).view(np.float32)
        return x.astype(np.float32) if x.itemsize < 4 else x

    def non_finite(self, gradients: Sequence[Array]) -> Array:
        def values(x: Array) -> Array:
            if isinstance(x, RowGradient | RowEntries):
                return x.rows if isinstance(x, RowGradient) else x.data
            return x.tocoo().data if self.is_sparse(x) else x

        return [not np.isfinite(values(x)).all() for x in gradients]


def _advice(parameter: object) -> str:
    """For a parameter that is not a plain array."""
    libraries = {cls.__module__.partition(".")[0] for cls in type(parameter).__mro__}
    # That is how `model.parameters()` comes.
    if "torch" in libraries or (isinstance(parameter, Iterator) and "torch" in sys.modules):
        return "but this optimizer is for NumPy arrays. For tensors, import it from adamite.torch"
    if libraries & {"jax", "jaxlib"}:
        return "but this optimizer is for NumPy arrays. For JAX, use adamite.optax"
    return "which cannot be updated in place. Use a NumPy array; for one number, np.array(1.0)"


def _zero_bytes(size: int) -> Array:
    if size < 4 * _CACHE_LINE:
        return np.zeros(size, np.uint8)
    # A vector that straddles two cache lines costs two accesses.
    memory = np.zeros(size + _CACHE_LINE, np.uint8)
    start = -address_of(memory) % _CACHE_LINE
    return memory[start : start + size]


_NAMES: dict[Any, str] = {}


def _name(dtype: Any) -> str:
    # `dtype.name` takes microseconds.
    return _NAMES.get(dtype) or _NAMES.setdefault(dtype, dtype.name)


def _is_masked(x: Any) -> bool:
    return type(x) is not np.ndarray and isinstance(x, np.ma.MaskedArray)


def _check_entries(gradient: Any, parameter: Array, name: str) -> None:
    leading = 1 if isinstance(gradient, RowEntries) else parameter.ndim
    if len(gradient.coords) != leading:
        raise ValueError(f"{name}: its sparse gradient has not one index for each dimension")
    for along in gradient.coords:
        if along.ndim != 1 or along.shape + parameter.shape[leading:] != gradient.data.shape:
            raise ValueError(f"{name}: its sparse gradient has not one index for each value")


def _check_compressed(gradient: Any, name: str) -> None:
    """SciPy trusts these indices when it converts, and may write out of bounds."""
    try:
        gradient.check_format(full_check=True)
    except ValueError as error:
        raise IndexError(f"{name}: its sparse gradient is malformed: {error}") from None


HOST = NumpyHost()
