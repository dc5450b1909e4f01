"""Compiles functions of 64-bit words with Numba, and gives them access to raw memory."""

import ctypes
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from hashlib import sha256
from pathlib import Path
from types import FunctionType
from typing import Any

import llvmlite.binding as llvm
import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.codegen import get_host_cpu_features
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import CPUDispatcher
from numba.extending import intrinsic
from numpy.typing import NDArray

from adamite.engines.cpu.cache import verified_cache
from adamite.engines.cpu.instructions import call_llvm, scratch

WORD = ir.IntType(64)
BYTES = ir.IntType(8).as_pointer()

_OPTIONS = {"error_model": "numpy", "_nrt": False}


def helper(function: Callable[..., Any]) -> Any:
    """Marks a function that native code may call. Unlike `njit`, it ignores NUMBA_DISABLE_JIT."""
    bare = {"no_cfunc_wrapper": True, "no_cpython_wrapper": True}
    return CPUDispatcher(
        function, targetoptions=_OPTIONS | bare | {"nopython": True, "forceinline": True}
    )


@contextmanager
def _compiler_enabled() -> Iterator[None]:
    """People set NUMBA_DISABLE_JIT to debug their own code. Ours cannot run as Python."""
    with global_compiler_lock:
        disabled, numba.config.DISABLE_JIT = numba.config.DISABLE_JIT, False
        try:
            yield
        finally:
            numba.config.DISABLE_JIT = disabled


def keep_for_ever(*items: object) -> None:
    """For what compiled code may still be using when the interpreter frees its modules."""
    for item in items:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(item))


class Native:
    """A compiled function whose arguments and result are int64."""

    def __init__(self, function: Any, variant: str = "") -> None:
        # Numba's cache misses edits to other files, and processes that compile two variants
        # of one function at once can cross its entries. A name for each avoids both.
        digest = sha256((toolchain() + variant).encode()).hexdigest()
        named = FunctionType(function.__code__, function.__globals__, closure=function.__closure__)
        named.__qualname__ = f"{function.__name__}_{digest[:24]}"

        arity = function.__code__.co_argcount
        signature = types.int64(*[types.int64] * arity)
        with _compiler_enabled():
            try:
                with verified_cache(named):
                    self._code = numba.cfunc(signature, cache=True, **_OPTIONS)(named)
            except RuntimeError, OSError:  # no cache folder can be written
                self._code = numba.cfunc(signature, **_OPTIONS)(named)
        keep_for_ever(self._code)
        self.address: int = self._code.address
        words = [ctypes.c_int64] * (arity + 1)
        self.call: Callable[..., int] = ctypes.CFUNCTYPE(*words)(self.address)
        self.call_holding_gil: Callable[..., int] = ctypes.PYFUNCTYPE(*words)(self.address)

    def with_argument(self, argument: int) -> Callable[[], int]:
        """A call with nothing left to convert, which halves its cost."""
        return partial(ctypes.CFUNCTYPE(ctypes.c_int64)(self.address), ctypes.c_int64(argument))


compiled = cache(Native)
"""The `Native` for a function, compiled on first use."""


def target_features() -> str:
    chosen = numba.config.CPU_FEATURES
    return str(get_host_cpu_features() if chosen is None else chosen)


@cache
def toolchain() -> str:
    """All that compiled code depends on."""
    package = Path(__file__).parents[2]
    paths = sorted(package.rglob("*.py"))
    sources = b"".join(path.read_bytes() for path in paths)
    target = numba.config.CPU_NAME, target_features(), llvm.get_host_cpu_name()
    # Numba also goes by the times of files, and would rewrite an entry behind its checksum.
    times = [path.stat().st_mtime_ns for path in paths]
    return repr((sha256(sources).hexdigest(), times, sys.version, numba.__version__, target))


def struct(words: str, floats: str = "") -> np.dtype[np.void]:
    """A record type with these int64 fields, then these float64 fields."""
    fields = [(name, "i8") for name in words.split()] + [(name, "f8") for name in floats.split()]
    return np.dtype(fields, align=True)


def offset_of(record_type: Any, field: str) -> int:
    return int(record_type.fields[field][1])


def address_of(array: NDArray[Any]) -> int:
    try:  # the quicker way needs a contiguous, writable array
        return ctypes.addressof(ctypes.c_char.from_buffer(array))
    except TypeError, ValueError:
        return int(array.ctypes.data)


def c_address(function: Any) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0


@intrinsic
def pointer(_: Any, address: Any, element: Any) -> Any:
    """Index memory as an array of a NumPy scalar type."""
    result = types.CPointer(element.instance_type)

    def build(context: Any, builder: Any, _: Any, args: Any) -> Any:
        return builder.inttoptr(args[0], context.get_value_type(result))

    return result(types.int64, element), build


@intrinsic
def word(_: Any, address: Any) -> Any:
    """The int64 at an address."""

    def build(context: Any, builder: Any, _: Any, args: Any) -> Any:
        return builder.load(builder.inttoptr(args[0], WORD.as_pointer()))

    return types.int64(types.int64), build


@intrinsic
def record(_: Any, address: Any, dtype: Any, index: Any) -> Any:
    """The record at `index` in an array of a `struct`."""

    def build(context: Any, builder: Any, _: Any, args: Any) -> Any:
        place = builder.add(args[0], builder.mul(args[2], WORD(dtype.dtype.size)))
        return builder.inttoptr(place, context.get_value_type(dtype.dtype))

    return dtype.dtype(types.int64, dtype, types.int64), build


@intrinsic
def call(_: Any, function: Any, arguments: Any) -> Any:
    """Call the C function at an address with a tuple of words."""
    words = types.UniTuple(types.int64, len(arguments)) if len(arguments) else arguments

    def build(context: Any, builder: Any, _: Any, args: Any) -> Any:
        kind = ir.FunctionType(WORD, [WORD] * len(arguments))
        values = cgutils.unpack_tuple(builder, args[1], len(arguments))
        return builder.call(builder.inttoptr(args[0], kind.as_pointer()), values)

    return types.int64(types.int64, words), build


@intrinsic(prefer_literal=True)
def stack(_: Any, size: Any) -> Any:
    """The address of a constant number of bytes that last until the function returns."""

    def build(context: Any, builder: Any, _: Any, args: Any) -> Any:
        return builder.ptrtoint(scratch(builder, ir.IntType(8), size.literal_value), WORD)

    return types.int64(size), build


@intrinsic(prefer_literal=True)
def symbol(_: Any, name: Any) -> Any:
    """The address given to `llvm.add_symbol`. Unlike a constant, it can be cached."""

    def build(context: Any, builder: Any, _: Any, args: Any) -> Any:
        return builder.ptrtoint(
            cgutils.add_global_variable(builder.module, WORD, name.literal_value), WORD
        )

    return types.int64(name), build


def _atomic(operation: str) -> Any:
    @intrinsic
    def atomic(_: Any, address: Any, value: Any) -> Any:
        def build(context: Any, builder: Any, _: Any, args: Any) -> Any:
            place = builder.inttoptr(args[0], WORD.as_pointer())
            return builder.atomic_rmw(operation, place, args[1], "seq_cst")

        return types.int64(types.int64, types.int64), build

    return atomic


fetch_add, exchange = _atomic("add"), _atomic("xchg")
"""These change the word at an address atomically, and return its old value."""


@intrinsic
def copy_bytes(_: Any, target: Any, source: Any, size: Any) -> Any:
    def build(context: Any, builder: Any, _: Any, args: Any) -> None:
        to, start = (builder.inttoptr(arg, BYTES) for arg in args[:2])
        cgutils.raw_memcpy(builder, to, start, args[2], 1)

    return types.void(types.int64, types.int64, types.int64), build


@intrinsic
def differ(_: Any, a: Any, b: Any, size: Any) -> Any:
    """Whether two runs of bytes do."""

    def build(context: Any, builder: Any, _: Any, args: Any) -> Any:
        kind = ir.FunctionType(ir.IntType(32), [BYTES, BYTES, WORD])
        compare = cgutils.get_or_insert_function(builder.module, kind, "memcmp")
        order = builder.call(
            compare, [*(builder.inttoptr(arg, BYTES) for arg in args[:2]), args[2]]
        )
        return builder.icmp_signed("!=", order, order.type(0))

    return types.boolean(types.int64, types.int64, types.int64), build


@intrinsic
def add_in_any_order(_: Any, a: Any, b: Any) -> Any:
    """For a running sum that LLVM may then keep in vectors."""

    def build(context: Any, builder: Any, _: Any, args: Any) -> Any:
        return builder.fadd(*args, flags=("reassoc", "nsz"))

    return types.float64(types.float64, types.float64), build


def _extreme(name: str) -> Any:
    @intrinsic
    def extreme(_: Any, a: Any, b: Any) -> Any:
        def build(context: Any, builder: Any, _: Any, args: Any) -> Any:
            return call_llvm(builder, f"{name}.i64", WORD, args)

        return types.int64(types.int64, types.int64), build

    return extreme


smaller, larger = _extreme("smin"), _extreme("smax")
"""For integers. `min` and `max` would each cost a compilation of their own."""


@intrinsic
def fill_bytes(_: Any, target: Any, value: Any, size: Any) -> Any:
    def build(context: Any, builder: Any, _: Any, args: Any) -> None:
        cgutils.memset(builder, builder.inttoptr(args[0], BYTES), args[2], args[1])

    return types.void(types.int64, types.uint8, types.int64), build


def emit_prefetch(builder: Any, address: Any) -> None:
    """Ask for a cache line. The address is never read, so it may lie anywhere."""
    small = ir.IntType(32)
    args = [builder.inttoptr(address, BYTES), small(0), small(3), small(1)]
    call_llvm(builder, "prefetch.p0", ir.VoidType(), args)


@intrinsic
def prefetch(_: Any, address: Any) -> Any:
    def build(context: Any, builder: Any, _: Any, args: Any) -> None:
        emit_prefetch(builder, args[0])

    return types.void(types.int64), build
