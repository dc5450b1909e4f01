"""Reads Python lists and the hosts' arrays from compiled code, which must hold the GIL.

Helpers take `api`, any record that has the `FIELDS`.
"""

import ctypes
from types import MemberDescriptorType
from typing import Any, NamedTuple

import numpy as np

from adamite.engines.cpu.native import c_address, call, helper, pointer, prefetch, stack, word


class Offsets(NamedTuple):
    """Where torch keeps things, in bytes."""

    to_impl: int = 0  # in the Python object
    to_storage: int = 0  # in the TensorImpl
    to_data: int = 0  # these two are in the StorageImpl
    to_size: int = 0
    to_rank: int = 0  # these two are in the TensorImpl
    to_keys: int = 0


_FUNCTIONS = "PyDict_Next PyDict_Size PyList_Append PyType_GetFlags PyType_IsSubtype PyErr_Clear"
_OBJECTS = "array_type parameter_type wrapper_type none"
FIELDS = f"dlpack inner placement {_OBJECTS} {' '.join(Offsets._fields)} {_FUNCTIONS}"

_HEAD = object.__basicsize__
TYPE = _HEAD - 8
_WRITEABLE = 0x400
_AHEAD = 6
MOST_DIMENSIONS = 64

INLINE_RANK, _TAIL = 5, 4
HEADER_WORDS = 1 + 2 * INLINE_RANK + _TAIL
"""A tensor's rank, shape, strides, then its offset, size, dtype and device, and dispatch keys."""


class Reader(NamedTuple):
    """How compiled code reads one of a host's arrays."""

    array_type: type
    plain_types: tuple[type, ...]  # these change nothing in how an array behaves
    dlpack: int = 0  # the address of `dltensor_from_py_object_no_sync`; zero for NumPy
    offsets: Offsets = Offsets()
    wrapper_type: type | None = None  # its instances keep their array in a slot
    inner: str = ""  # that slot
    placement: str = ""  # a slot whose value must stay the same object

    def fields(self) -> dict[str, int]:
        """The values of `FIELDS`. They hold for as long as this reader lives."""
        values = {name: c_address(getattr(ctypes.pythonapi, name)) for name in _FUNCTIONS.split()}
        values.update(self.offsets._asdict(), dlpack=self.dlpack)
        values.update(array_type=id(self.array_type), none=id(None))
        values.update(parameter_type=id(self.plain_types[-1]))
        if wrapper := self.wrapper_type:
            values.update(wrapper_type=id(wrapper), inner=_slot_offset(wrapper, self.inner))
            values.update(placement=_slot_offset(wrapper, self.placement))
        return values


def words_for(rank: int) -> int:
    """The length of the description of an array."""
    return 6 + 2 * rank


LONGEST = words_for(MOST_DIMENSIONS)


def _slot_offset(owner: type, name: str) -> int:
    """Where instances keep one of their `__slots__`."""
    descriptor = getattr(owner, name, None)
    if not isinstance(descriptor, MemberDescriptorType):
        raise NotImplementedError(f"{owner.__name__} has no slot {name!r}. Upgrade adamite")
    member = ctypes.c_int64.from_address(id(descriptor) + _HEAD + 24).value  # d_member
    return ctypes.c_int64.from_address(member + 16).value  # PyMemberDef.offset


@helper
def list_size(items: int) -> int:
    return word(items + _HEAD)  # PyList_GET_SIZE


@helper
def list_items(items: int) -> int:
    return word(items + _HEAD + 8)


@helper
def list_item(items: int, index: int) -> int:
    return word(list_items(items) + 8 * index)  # PyList_GET_ITEM


@helper
def look_ahead(api: Any, items: int, index: int) -> None:
    """Training evicts these objects from the cache, and misses cost more than the checks."""
    if index + 3 * _AHEAD < list_size(items):
        prefetch(list_item(items, index + 3 * _AHEAD))
        if api.dlpack == 0:
            return
        later, sooner = list_item(items, index + 2 * _AHEAD), list_item(items, index + _AHEAD)
        if (word(later + TYPE) == api.array_type) | (word(later + TYPE) == api.parameter_type):
            impl = word(later + api.to_impl)
            prefetch(impl + api.to_storage)
            prefetch(impl + api.to_rank + 32)
            prefetch(impl + api.to_keys)
        if (word(sooner + TYPE) == api.array_type) | (word(sooner + TYPE) == api.parameter_type):
            prefetch(word(word(sooner + api.to_impl) + api.to_storage) + api.to_data + 16)


@helper
def _array_in(api: Any, item: int) -> int:
    """The item, or the array that it wraps. Zero if that is not an array."""
    if word(item + TYPE) == api.wrapper_type:
        item = word(item + api.inner)
    if item == 0:
        return 0
    kind = word(item + TYPE)
    plain = (kind == api.array_type) | (kind == api.parameter_type)
    return item if plain or np.int32(call(api.PyType_IsSubtype, (kind, api.array_type))) else 0


@helper
def describe(api: Any, item: int, address: int) -> int:
    """Write an array's address, type, dtype, device, flags, rank, shape and strides.

    Returns the number of words, or zero for what is not an array that can be read in place.
    """
    out, array = pointer(address, np.int64), _array_in(api, item)
    if array == 0:
        return 0
    if api.dlpack == 0:
        fields = pointer(array + _HEAD, np.int64)  # PyArrayObject
        rank, shape, strides = np.int64(pointer(array + _HEAD, np.int32)[2]), fields[2], fields[3]
        out[0], out[2], out[3], out[4] = fields[0], fields[5], 0, fields[6] & _WRITEABLE
    else:
        tensor, impl = stack(64), word(array + api.to_impl)
        if np.int32(call(api.dlpack, (array, tensor))) != 0:
            call(api.PyErr_Clear, ())
            return 0
        fields = pointer(tensor, np.int64)  # DLTensor
        rank, shape, strides = np.int64(pointer(tensor, np.int32)[4]), fields[3], fields[4]
        # The dispatch keys tell of a lazy negation or conjugation, which DLPack drops.
        out[0], out[2], out[3] = fields[0] + fields[5], fields[2], fields[1]
        out[4] = word(impl + api.to_keys)
        last, empty = 0, False
        for dim in range(rank):
            last += (word(shape + 8 * dim) - 1) * word(strides + 8 * dim)
            empty |= word(shape + 8 * dim) == 0
        # A storage can be freed or shrunk under its tensor, which keeps its shape.
        end = out[0] + (last + 1) * (np.int64(pointer(tensor, np.uint8)[21]) >> 3)
        storage = word(impl + api.to_storage)
        data = word(storage + api.to_data) if storage else 0
        if not empty and (data == 0 or end > data + word(storage + api.to_size)):
            return 0
    if rank > MOST_DIMENSIONS:
        return 0
    out[1], out[5] = word(array + TYPE), rank
    if array != item:
        out[1] ^= word(item + api.placement)
    for dim in range(rank):
        out[6 + 2 * dim], out[7 + 2 * dim] = word(shape + 8 * dim), word(strides + 8 * dim)
    return int(6 + 2 * rank)


@helper
def fingerprint(api: Any, item: int, address: int) -> int:
    """Write words that stay the same for as long as `describe`'s would, and return how many.

    For most tensors they come straight from torch's structs, as a DLPack call is slow.
    """
    if api.dlpack == 0:
        return describe(api, item, address)
    array = _array_in(api, item)
    if array == 0:
        return 0
    out, impl = pointer(address, np.int64), word(array + api.to_impl)
    storage, rank = word(impl + api.to_storage), word(impl + api.to_rank)
    if storage == 0 or rank > INLINE_RANK:
        return describe(api, array, address)
    header = pointer(impl + api.to_rank, np.int64)
    out[0], out[1] = word(array + TYPE), rank
    for k in range(_TAIL):
        out[2 + k] = header[HEADER_WORDS - _TAIL + k]
    # The word after the address is its deleter, which changes when torch shares it lazily.
    data = pointer(storage + api.to_data, np.int64)
    out[2 + _TAIL], out[3 + _TAIL], out[4 + _TAIL] = data[0], data[1], word(storage + api.to_size)
    for dim in range(INLINE_RANK):
        out[5 + _TAIL + 2 * dim] = header[1 + dim]
        out[6 + _TAIL + 2 * dim] = header[1 + INLINE_RANK + dim]
    return int(5 + _TAIL + 2 * rank)
