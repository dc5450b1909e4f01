"""Reads Python lists and the hosts' arrays from compiled code, which must hold the GIL.

Helpers take `api`, any record that has the `FIELDS`.
"""

import ctypes
from types import MemberDescriptorType
from typing import Any, NamedTuple

import numpy as np

from adamite.engines.cpu.native import c_address, call, helper, pointer, prefetch, stack

_FUNCTIONS = (
    "PyDict_Next PyDict_Size PyList_Append PyType_GetFlags "
    "PyType_IsSubtype PyObject_CallOneArg PyErr_Clear Py_DecRef"
)
_STORAGE = "to_impl to_storage to_data to_size"
FIELDS = (
    f"array_type dlpack is_neg is_conj wrapper_type inner placement none false "
    f"{_STORAGE} {_FUNCTIONS}"
)

_HEAD = object.__basicsize__
_TYPE = _HEAD - 8
_WRITEABLE = 0x400
_DL_COMPLEX = 5
_AHEAD = 6
MOST_DIMENSIONS = 64


class Reader(NamedTuple):
    """How compiled code reads one of a host's arrays."""

    array_type: type
    plain_types: tuple[type, ...]  # these change nothing in how an array behaves
    dlpack: int = 0  # the address of `dltensor_from_py_object_no_sync`; zero for NumPy
    # Byte offsets: object to TensorImpl, that to StorageImpl, and that to its data and its size.
    storage: tuple[int, int, int, int] = (0, 0, 0, 0)
    is_neg: object = None
    is_conj: object = None
    wrapper_type: type | None = None  # its instances keep their array in a slot
    inner: str = ""  # that slot
    placement: str = ""  # a slot whose value must stay the same object

    def fields(self) -> dict[str, int]:
        """The values of `FIELDS`. They hold for as long as this reader lives."""
        values = {name: c_address(getattr(ctypes.pythonapi, name)) for name in _FUNCTIONS.split()}
        values.update(zip(_STORAGE.split(), self.storage, strict=True))
        values.update(array_type=id(self.array_type), dlpack=self.dlpack)
        values.update(is_neg=id(self.is_neg), is_conj=id(self.is_conj))
        values.update(none=id(None), false=id(False))
        if wrapper := self.wrapper_type:
            values.update(wrapper_type=id(wrapper), inner=_slot_offset(wrapper, self.inner))
            values.update(placement=_slot_offset(wrapper, self.placement))
        return values


def words_for(rank: int) -> int:
    """The length of the description of an array."""
    return 5 + 2 * rank


def _slot_offset(owner: type, name: str) -> int:
    """Where instances keep one of their `__slots__`."""
    descriptor = getattr(owner, name, None)
    if not isinstance(descriptor, MemberDescriptorType):
        raise NotImplementedError(f"{owner.__name__} has no slot {name!r}. Upgrade adamite")
    member = ctypes.c_int64.from_address(id(descriptor) + _HEAD + 24).value  # d_member
    return ctypes.c_int64.from_address(member + 16).value  # PyMemberDef.offset


@helper
def type_of(item: int) -> int:
    return int(pointer(item + _TYPE, np.int64)[0])


@helper
def list_size(items: int) -> int:
    return int(pointer(items + _HEAD, np.int64)[0])  # PyList_GET_SIZE


@helper
def list_item(items: int, index: int) -> int:
    return int(pointer(pointer(items + _HEAD, np.int64)[1], np.int64)[index])  # PyList_GET_ITEM


@helper
def look_ahead(api: Any, items: int, index: int) -> None:
    """Training evicts these objects from the cache, and misses cost more than the checks."""
    if index + 2 * _AHEAD < list_size(items):
        prefetch(list_item(items, index + 2 * _AHEAD))
        coming = list_item(items, index + _AHEAD)
        if type_of(coming) == api.array_type:
            inside = pointer(coming + api.to_impl, np.int64)[0]
            for line in range(0, 192, 64):
                prefetch(inside + line)


@helper
def _is_true(api: Any, method: int, array: int) -> bool:
    result = call(api.PyObject_CallOneArg, (method, array))
    if result == 0:
        call(api.PyErr_Clear, ())
    call(api.Py_DecRef, (result,))
    return bool(result != api.false)


@helper
def _storage_end(api: Any, tensor: int) -> int:
    """A storage can be freed or shrunk under its tensor, which keeps its shape."""
    impl = pointer(tensor + api.to_impl, np.int64)[0]
    storage = pointer(impl + api.to_storage, np.int64)[0]
    data = pointer(storage + api.to_data, np.int64)[0] if storage else 0
    return int(data + pointer(storage + api.to_size, np.int64)[0]) if data else 0


@helper
def describe_array(api: Any, array: int, address: int) -> int:
    """Write an array's address, type, dtype, device or flags, rank, shape and strides.

    Returns the number of words, or zero for what is not a plain, readable array.
    """
    out, kind = pointer(address, np.int64), type_of(array)
    if kind != api.array_type and not np.int32(call(api.PyType_IsSubtype, (kind, api.array_type))):
        return 0
    if api.dlpack == 0:
        fields = pointer(array + _HEAD, np.int64)  # PyArrayObject
        rank, shape, strides = np.int64(pointer(array + _HEAD, np.int32)[2]), fields[2], fields[3]
        out[0], out[2], out[3] = fields[0], fields[5], fields[6] & _WRITEABLE
    else:
        tensor = stack(64)
        if np.int32(call(api.dlpack, (array, tensor))) != 0:
            call(api.PyErr_Clear, ())
            return 0
        if pointer(tensor, np.uint8)[20] == _DL_COMPLEX and _is_true(api, api.is_conj, array):
            return 0
        fields = pointer(tensor, np.int64)  # DLTensor
        rank, shape, strides = np.int64(pointer(tensor, np.int32)[4]), fields[3], fields[4]
        out[0], out[2], out[3] = fields[0] + fields[5], fields[2], fields[1]
        last, empty = 0, False
        for dim in range(rank):
            last += (pointer(shape, np.int64)[dim] - 1) * pointer(strides, np.int64)[dim]
            empty |= pointer(shape, np.int64)[dim] == 0
        end = out[0] + (last + 1) * (np.int64(pointer(tensor, np.uint8)[21]) >> 3)
        if not empty and end > _storage_end(api, array):
            return 0
    if rank > MOST_DIMENSIONS:
        return 0
    out[1], out[4] = kind, rank
    for dim in range(rank):
        out[5 + 2 * dim] = pointer(shape, np.int64)[dim]
        out[6 + 2 * dim] = pointer(strides, np.int64)[dim]
    return int(5 + 2 * rank)


@helper
def unwrapped(api: Any, array: int) -> int:
    if type_of(array) != api.wrapper_type:
        return array
    return int(pointer(array + api.inner, np.int64)[0] or api.none)


@helper
def describe_whole(api: Any, wrapper: int, address: int) -> int:
    """As `describe_array`, mixing a wrapper's placement into its type. Zero for a lazy negation."""
    array = unwrapped(api, wrapper)
    length = describe_array(api, array, address)
    if length and api.dlpack != 0 and _is_true(api, api.is_neg, array):
        return 0
    if array != wrapper:
        pointer(address, np.int64)[1] ^= pointer(wrapper + api.placement, np.int64)[0]
    return length
