"""Reads Python lists and the hosts' arrays from compiled code, which must hold the GIL.

It only ever compares an array with one that Python has checked, so it interprets next to nothing.
Helpers take `api`, any record that has the `FIELDS`.
"""

import ctypes
from functools import cache
from typing import Any

import numpy as np

from adamite.engines.cpu.native import c_address, call, helper, pointer, prefetch, word
from adamite.snapshots.layouts import (
    DTYPE_AND_DEVICE,
    HEAD,
    HEADER_WORDS,
    INLINE_RANK,
    TYPE,
    WRITEABLE,
    Layout,
)

_FUNCTIONS = "PyDict_Next PyDict_GetItem PyList_Append PyType_GetFlags PyType_IsSubtype"
FIELDS = f"none {' '.join(Layout._fields)} {_FUNCTIONS}"

_AHEAD = 6
_MOST_DIMENSIONS = 64
DATA, OFFSET, CAPACITY, OWNERSHIP, LAYOUT = range(5)
"""The words of a description. Those from `LAYOUT` on are alike for like arrays."""

LONGEST = LAYOUT + 4 + 2 * _MOST_DIMENSIONS


@cache
def fields(layout: Layout) -> dict[str, int]:
    values = {name: c_address(getattr(ctypes.pythonapi, name)) for name in _FUNCTIONS.split()}
    for name, value in layout._asdict().items():
        values[name] = id(value) if isinstance(value, type) else value or 0
    return values | {"none": id(None)}


@helper
def list_size(items: int) -> int:
    return word(items + HEAD)  # PyList_GET_SIZE


@helper
def list_item(items: int, index: int) -> int:
    return word(word(items + HEAD + 8) + 8 * index)  # PyList_GET_ITEM


@helper
def _is_plain(api: Any, item: int) -> bool:
    return bool((word(item + TYPE) == api.array_type) | (word(item + TYPE) == api.parameter_type))


@helper
def look_ahead(api: Any, items: int, index: int) -> None:
    """Training evicts these objects from the cache, and misses cost more than the checks."""
    if index + 3 * _AHEAD < list_size(items):
        prefetch(list_item(items, index + 3 * _AHEAD))
        if api.to_impl == 0:
            return
        later, sooner = list_item(items, index + 2 * _AHEAD), list_item(items, index + _AHEAD)
        if _is_plain(api, later):
            impl = word(later + api.to_impl)
            prefetch(impl + api.to_storage)
            for line in range(0, 8 * HEADER_WORDS, 56):
                prefetch(impl + api.to_rank + line)
        if _is_plain(api, sooner):
            storage = word(word(sooner + api.to_impl) + api.to_storage)
            prefetch(storage + api.to_data)
            prefetch(storage + api.to_size)


@helper
def describe(api: Any, item: int, address: int) -> int:
    """Write an array's description, and return its length. It is zero for anything else."""
    out, array, placement = pointer(address, np.int64), item, np.int64(0)
    if word(item + TYPE) == api.wrapper_type:
        array, placement = word(item + api.inner), word(item + api.placement)
    if array == 0:
        return 0
    if not _is_plain(api, array) and not np.int32(
        call(api.PyType_IsSubtype, (word(array + TYPE), api.array_type))
    ):
        return 0
    if api.to_impl == 0:
        header = pointer(array + HEAD, np.int64)  # PyArrayObject
        rank, shape, strides = header[1] & 0xFFFFFFFF, header[2], header[3]
        out[DATA], out[OFFSET], out[CAPACITY] = header[0], 0, -1
        out[OWNERSHIP], out[LAYOUT + 1], out[LAYOUT + 2] = header[6] & WRITEABLE, header[5], 0
    else:
        impl = word(array + api.to_impl)
        storage, header = word(impl + api.to_storage), pointer(impl + api.to_rank, np.int64)
        if storage == 0:
            return 0
        rank, shape = header[0], impl + api.to_rank + 8
        strides = shape + 8 * INLINE_RANK
        if rank > INLINE_RANK:
            shape, strides = header[1], header[1] + 8 * rank
        out[DATA], out[OFFSET] = word(storage + api.to_data), header[HEADER_WORDS - 4]
        # The word after the address is its deleter, which changes when torch shares it lazily.
        out[CAPACITY], out[OWNERSHIP] = word(storage + api.to_size), word(storage + api.to_data + 8)
        # The dispatch keys tell of a lazy negation or conjugation, and of a wrapper.
        out[LAYOUT + 1] = header[HEADER_WORDS - 2] & DTYPE_AND_DEVICE
        out[LAYOUT + 2] = header[HEADER_WORDS - 1]
    if rank > _MOST_DIMENSIONS:
        return 0
    out[LAYOUT], out[LAYOUT + 3] = word(array + TYPE), placement
    for dim in range(rank):
        out[LAYOUT + 4 + 2 * dim], out[LAYOUT + 5 + 2 * dim] = (
            word(shape + 8 * dim),
            word(strides + 8 * dim),
        )
    return int(LAYOUT + 4 + 2 * rank)
