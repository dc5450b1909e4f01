"""Where CPython, NumPy and torch keep things in their structs, and whether they still do here."""

import ctypes
import sys
import sysconfig
import warnings
from functools import cache
from types import MemberDescriptorType
from typing import Any, NamedTuple

import numpy as np

HEAD = object.__basicsize__
TYPE = HEAD - 8
WRITEABLE = 0x400
INLINE_RANK = 5
HEADER_WORDS = 1 + 2 * INLINE_RANK + 4
"""A tensor's rank, shape, strides, then its offset, size, dtype and device, and dispatch keys."""

DTYPE_AND_DEVICE = 2**40 - 1


class Unfamiliar(Exception):
    """A struct is not as expected."""


class Layout(NamedTuple):
    """How compiled code reads a host's arrays. Offsets are in bytes, and are zero for NumPy."""

    array_type: type
    parameter_type: type
    to_impl: int = 0  # in the Python object
    to_storage: int = 0  # these two are in the TensorImpl
    to_rank: int = 0
    to_data: int = 0  # these two are in the StorageImpl
    to_size: int = 0
    wrapper_type: type | None = None  # its instances keep their array in a slot
    inner: int = 0  # that slot
    placement: int = 0  # a slot whose value must stay the same object


def words(address: int, count: int) -> list[int]:
    return list((ctypes.c_int64 * count).from_address(address))


def expect(condition: bool, what: str) -> None:
    if not condition:
        raise Unfamiliar(what)


def offset_of(owner: int, value: int, count: int) -> int:
    """Where a known value lies among a struct's first words."""
    expect(value in (found := words(owner, count)), "a field has moved")
    return 8 * found.index(value)


def slot_offset(owner: type, name: str) -> int:
    """Where instances keep one of their `__slots__`."""
    descriptor = getattr(owner, name, None)
    expect(isinstance(descriptor, MemberDescriptorType), f"{owner.__name__} has no slot {name!r}")
    sample = type("Sample", (), {"__slots__": ("a", "b")})

    def read(member: Any) -> int:
        return words(words(id(member) + HEAD + 24, 1)[0] + 16, 1)[0]  # d_member->offset

    expect(read(vars(sample)["b"]) == HEAD + 8, "slots have moved")
    return read(descriptor)


def check_python() -> None:
    expect(sys.implementation.name == "cpython" and sys.maxsize > 2**32, "it is not 64-bit CPython")
    expect(not sysconfig.get_config_var("Py_GIL_DISABLED"), "Python is free-threaded")
    sample = [None, int, "a"]
    kind, size, items = words(id(sample) + TYPE, 3)
    expect((kind, size) == (id(list), 3), "Python's lists have changed")
    expect(words(items, 3) == [*map(id, sample)], "Python's lists have changed")
    mapping = dict.fromkeys(range(7))
    expect(words(id(mapping) + HEAD, 1) == [7], "Python's dicts have changed")


@cache
def numpy_layout() -> Layout | None:
    try:
        check_python()
        sample = np.zeros((7, 3, 5), np.float32)[1:, :, ::2]
        for writeable in (True, False):
            sample.flags.writeable = writeable
            data, rank, shape, strides, _, dtype, flags = words(id(sample) + HEAD, 7)
            found = data, rank & 0xFFFFFFFF, dtype, bool(flags & WRITEABLE)
            expect(
                found == (sample.ctypes.data, 3, id(sample.dtype), writeable), "a field has moved"
            )
            expect(
                (*words(shape, 3), *words(strides, 3)) == sample.shape + sample.strides,
                "a field has moved",
            )
    except Unfamiliar as error:
        return give_up(f"NumPy {np.__version__}", error)  # type: ignore[func-returns-value]
    return Layout(np.ndarray, np.ndarray)


def give_up(library: str, cause: Exception) -> None:
    warnings.warn(
        f"adamite cannot read the structs of {library} here ({cause}). It uses public attributes "
        "instead, which gives the same results, and is slower on small tensors",
        stacklevel=2,
    )
