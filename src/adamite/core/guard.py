"""Compiled checks that the arrays are still where a plan's tables say they are.

Nothing announces that a tensor has moved or that a state entry was replaced, so every step
reads all of them again. This code holds the GIL, and calls Python's C API.
"""

import ctypes
from collections.abc import Sequence
from types import MemberDescriptorType
from typing import Any

import numpy as np
from numpy.typing import NDArray

from adamite.core.host import Reader
from adamite.engines.cpu.native import (
    address_of,
    c_address,
    call,
    compiled,
    helper,
    pointer,
    prefetch,
    record,
    stack,
    struct,
)
from adamite.engines.memory import View

_API = (
    "PyDict_Next PyDict_Size PyList_Append PyType_GetFlags "
    "PyType_IsSubtype PyObject_CallOneArg PyErr_Clear Py_DecRef"
)
_STORAGE = "to_impl to_storage to_data to_size"
_GUARD = struct(
    f"absent array_type dlpack {_STORAGE} is_neg is_conj wrapper_type inner placement none false "
    "seen expected length capacity gradients signatures addresses extents extent_count " + _API
)
_GRADIENT = struct("signature length low high")
"""What a gradient should look like, and its reach. A length of zero expects nothing."""

_HEAD = object.__basicsize__
_TYPE = _HEAD - 8
_LIST_FLAG, _DICT_FLAG = 1 << 25, 1 << 29
_WRITEABLE = 0x400
_DL_COMPLEX = 5
_AHEAD = 6
_MOST_DIMENSIONS = 64
_LONGEST = 5 + 2 * _MOST_DIMENSIONS
_LONGEST_BYTES = 8 * _LONGEST
_SURVEY, _CHANGED, ALL_BOUND = -1, -2, -1


class Guard:
    """Remembers a picture of the optimizer's arrays, and the layout of each gradient."""

    def __init__(
        self, reader: Reader, ranks: Sequence[int], extents: NDArray[np.int64], addresses: Any
    ) -> None:
        self._record = np.zeros(1, _GUARD)
        self._address, self._words = address_of(self._record), self._record.view(np.int64).data
        self._check = compiled(_check).call_holding_gil
        self._gradients = np.zeros(len(ranks), _GRADIENT)
        self._signatures = np.zeros((len(ranks), 5 + 2 * max(ranks, default=0)), np.int64)
        self._kept: dict[Any, object] = {"tables": (reader, extents, addresses)}
        self._set(**{name: c_address(getattr(ctypes.pythonapi, name)) for name in _API.split()})
        self._set(array_type=id(reader.array_type), dlpack=reader.dlpack)
        self._set(**dict(zip(_STORAGE.split(), reader.storage, strict=True)))
        self._set(is_neg=id(reader.is_neg), is_conj=id(reader.is_conj))
        if wrapper := reader.wrapper_type:
            self._set(wrapper_type=id(wrapper), inner=_slot_offset(wrapper, reader.inner))
            self._set(placement=_slot_offset(wrapper, reader.placement))
        self._placement = reader.placement
        self._set(none=id(None), false=id(False), addresses=address_of(addresses))
        self._set(gradients=address_of(self._gradients), signatures=address_of(self._signatures))
        self._set(extents=address_of(extents), extent_count=extents.shape[1])

    def _set(self, **fields: int) -> None:
        for name, value in fields.items():
            self._record[name] = value

    def _picture(self, roots: list[Any], capacity: int) -> NDArray[np.int64]:
        while True:
            seen, found = np.empty(capacity + _LONGEST, np.int64), list(roots)
            self._set(seen=address_of(seen), capacity=capacity)
            if (length := self._check(self._address, id(found), 0, _SURVEY)) >= 0:
                return seen[:length]
            capacity *= 4

    def remember(self, roots: list[Any]) -> None:
        """Take the picture: the dicts, lists and arrays that can be reached from `roots`."""
        expected = self._picture(roots, 64 * len(self._gradients) + 64).copy()
        seen = np.empty(len(expected) + _LONGEST, np.int64)
        self._kept["picture"] = expected, seen
        self._set(expected=address_of(expected), seen=address_of(seen))
        self._set(length=len(expected), capacity=len(expected))

    def check(self, roots: list[Any], gradients: list[Any]) -> int | None:
        """None if the picture has changed, and otherwise `bind` from the first gradient.

        All that was found is appended to `roots`, which so keeps it alive during the step.
        """
        index = self._check(self._address, id(roots), id(gradients), 0)
        return None if index == _CHANGED else index

    def bind(self, gradients: list[Any], start: int) -> int:
        """Note gradients' addresses. Returns the first index that is not as expected."""
        return self._check(self._address, 0, id(gradients), start)

    @property
    def all_present(self) -> bool:
        return bool(self._words[0] == 0)

    def forget(self, index: int) -> None:
        self._gradients["length"][index] = 0

    def expect(self, index: int, gradient: Any, view: View) -> None:
        """From now on, accept gradients that differ from this one only in their address."""
        signature, found = self._signatures[index], [gradient]
        length = self._check(self._address, id(found), address_of(signature), -1 - len(signature))
        self._gradients[index] = address_of(signature), length, *view.reach
        # The signature names these by their addresses, which must not be reused.
        self._kept[index] = type(gradient), gradient.dtype, getattr(gradient, self._placement, None)


def _slot_offset(owner: type, name: str) -> int:
    """Where instances keep one of their `__slots__`."""
    descriptor = getattr(owner, name, None)
    if not isinstance(descriptor, MemberDescriptorType):
        raise NotImplementedError(f"{owner.__name__} has no slot {name!r}. Upgrade adamite")
    member = ctypes.c_int64.from_address(id(descriptor) + _HEAD + 24).value  # d_member
    return ctypes.c_int64.from_address(member + 16).value  # PyMemberDef.offset


@helper
def _size(items: int) -> int:
    return int(pointer(items + _HEAD, np.int64)[0])  # PyList_GET_SIZE


@helper
def _item(items: int, index: int) -> int:
    return int(pointer(pointer(items + _HEAD, np.int64)[1], np.int64)[index])  # PyList_GET_ITEM


@helper
def _look_ahead(guard: Any, items: int, index: int) -> None:
    """Training evicts these objects from the cache, and misses cost more than the checks."""
    if index + 2 * _AHEAD < _size(items):
        prefetch(_item(items, index + 2 * _AHEAD))
        coming = _item(items, index + _AHEAD)
        if pointer(coming + _TYPE, np.int64)[0] == guard.array_type:
            inside = pointer(coming + guard.to_impl, np.int64)[0]
            for line in range(0, 192, 64):
                prefetch(inside + line)


@helper
def _is_true(guard: Any, method: int, array: int) -> bool:
    result = call(guard.PyObject_CallOneArg, (method, array))
    if result == 0:
        call(guard.PyErr_Clear, ())
    call(guard.Py_DecRef, (result,))
    return bool(result != guard.false)


@helper
def _storage_end(guard: Any, tensor: int) -> int:
    """A storage can be freed or shrunk under its tensor, which keeps its shape."""
    impl = pointer(tensor + guard.to_impl, np.int64)[0]
    storage = pointer(impl + guard.to_storage, np.int64)[0]
    data = pointer(storage + guard.to_data, np.int64)[0] if storage else 0
    return int(data + pointer(storage + guard.to_size, np.int64)[0]) if data else 0


@helper
def _describe(guard: Any, array: int, address: int) -> int:
    """Write an array's address, type, dtype, device or flags, rank, shape and strides.

    Returns the number of words, or zero for what is not a plain, readable array.
    """
    out, kind = pointer(address, np.int64), pointer(array + _TYPE, np.int64)[0]
    if kind != guard.array_type and not np.int32(
        call(guard.PyType_IsSubtype, (kind, guard.array_type))
    ):
        return 0
    if guard.dlpack == 0:
        fields = pointer(array + _HEAD, np.int64)  # PyArrayObject
        rank, shape, strides = np.int64(pointer(array + _HEAD, np.int32)[2]), fields[2], fields[3]
        out[0], out[2], out[3] = fields[0], fields[5], fields[6] & _WRITEABLE
    else:
        tensor = stack(64)
        if np.int32(call(guard.dlpack, (array, tensor))) != 0:
            call(guard.PyErr_Clear, ())
            return 0
        if pointer(tensor, np.uint8)[20] == _DL_COMPLEX and _is_true(guard, guard.is_conj, array):
            return 0
        fields = pointer(tensor, np.int64)  # DLTensor
        rank, shape, strides = np.int64(pointer(tensor, np.int32)[4]), fields[3], fields[4]
        out[0], out[2], out[3] = fields[0] + fields[5], fields[2], fields[1]
        last, empty = 0, False
        for dim in range(rank):
            last += (pointer(shape, np.int64)[dim] - 1) * pointer(strides, np.int64)[dim]
            empty |= pointer(shape, np.int64)[dim] == 0
        end = out[0] + (last + 1) * (np.int64(pointer(tensor, np.uint8)[21]) >> 3)
        if not empty and end > _storage_end(guard, array):
            return 0
    if rank > _MOST_DIMENSIONS:
        return 0
    out[1], out[4] = kind, rank
    for dim in range(rank):
        out[5 + 2 * dim] = pointer(shape, np.int64)[dim]
        out[6 + 2 * dim] = pointer(strides, np.int64)[dim]
    return int(5 + 2 * rank)


@helper
def _unwrapped(guard: Any, array: int) -> int:
    if pointer(array + _TYPE, np.int64)[0] != guard.wrapper_type:
        return array
    return int(pointer(array + guard.inner, np.int64)[0] or guard.none)


@helper
def _describe_gradient(guard: Any, gradient: int, address: int) -> int:
    """As `_describe`, mixing a wrapper's placement into its type. Zero for a lazy negation."""
    array = _unwrapped(guard, gradient)
    length = _describe(guard, array, address)
    if length and guard.dlpack != 0 and _is_true(guard, guard.is_neg, array):
        return 0
    if array != gradient:
        pointer(address, np.int64)[1] ^= pointer(gradient + guard.placement, np.int64)[0]
    return length


@helper
def _differ(a: int, b: int, length: int) -> bool:
    difference = 0
    for i in range(length):
        difference |= pointer(a, np.int64)[i] ^ pointer(b, np.int64)[i]
    return difference != 0


@helper
def _survey(guard: Any, found: int) -> int:
    """Describe all that `found` leads to. Returns the length, or -1 past the capacity."""
    seen, cursor = pointer(guard.seen, np.int64), stack(24)
    entry = pointer(cursor, np.int64)
    length: Any = np.int64(0)
    index = np.int64(0)
    while index < _size(found):
        if length >= guard.capacity:
            return -1
        _look_ahead(guard, found, index)
        item = _item(found, index)
        index += 1
        kind = pointer(item + _TYPE, np.int64)[0]
        flags = 0 if kind == guard.array_type else call(guard.PyType_GetFlags, (kind,))
        if flags & _DICT_FLAG:
            seen[length] = call(guard.PyDict_Size, (item,))
            entry[0] = 0
            while np.int32(call(guard.PyDict_Next, (item, cursor, cursor + 8, cursor + 16))):
                length += 1
                if length >= guard.capacity:
                    return -1
                seen[length] = entry[1]
                call(guard.PyList_Append, (found, entry[2]))
        elif flags & _LIST_FLAG:
            seen[length] = _size(item)
            for i in range(seen[length]):
                call(guard.PyList_Append, (found, _item(item, i)))
        else:
            described = _describe(guard, _unwrapped(guard, item), guard.seen + 8 * (length + 1))
            seen[length] = item if described else 0
            length += described
        length += 1
    return length


def _check(address: int, found: int, gradients: int, start: int) -> int:
    """One entry point, as each costs time to compile. A negative `start` selects another use."""
    guard = record(address, _GUARD, 0)
    described = stack(_LONGEST_BYTES)
    if start < _SURVEY:
        # Describe one array into `gradients`, which has room for -1 - start words.
        length = _describe_gradient(guard, _item(found, np.int64(0)), described)
        for i in range(min(length, -1 - start)):
            pointer(gradients, np.int64)[i] = pointer(described, np.int64)[i]
        return length if length <= -1 - start else 0
    if found != 0:
        length = _survey(guard, found)
        if start == _SURVEY:
            return length
        if length != guard.length or _differ(guard.seen, guard.expected, length):
            return _CHANGED

    if start == 0:
        guard.absent = 0
    addresses, extents = pointer(guard.addresses, np.int64), pointer(guard.extents, np.int64)
    for index in range(start, _size(gradients)):
        _look_ahead(guard, gradients, index)
        gradient = _item(gradients, index)
        if gradient == guard.none:
            addresses[index] = 0
            guard.absent += 1
            continue
        wanted = record(guard.gradients, _GRADIENT, index)
        if wanted.length == 0 or _describe_gradient(guard, gradient, described) != wanted.length:
            return index
        if _differ(described + 8, wanted.signature + 8, wanted.length - 1):
            return index
        place = pointer(described, np.int64)[0]
        if wanted.high == wanted.low:
            place = 1  # an empty array needs no memory, but zero would mean no gradient
        elif place == 0:
            return index
        elif place != addresses[index]:
            # A gradient that lies in memory which the step writes has to be copied first.
            last, count = 0, guard.extent_count
            while count > 1:
                half = count >> 1
                last += half * (extents[last + half] < place + wanted.high)
                count -= half
            if extents[guard.extent_count + last] > place + wanted.low:
                return index
        addresses[index] = place
    return ALL_BOUND
