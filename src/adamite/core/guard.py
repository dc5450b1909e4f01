"""Compiled checks that the arrays are still where a plan's tables say they are.

Nothing announces that a tensor has moved or that a state entry was replaced, so every step
reads all of them again. This code holds the GIL, and calls Python's C API.
"""

from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from adamite.engines.cpu.native import (
    address_of,
    call,
    compiled,
    copy_bytes,
    helper,
    pointer,
    record,
    stack,
    struct,
)
from adamite.engines.cpu.objects import (
    FIELDS,
    MOST_DIMENSIONS,
    Reader,
    describe_array,
    describe_whole,
    list_item,
    list_size,
    look_ahead,
    type_of,
    unwrapped,
    words_for,
)
from adamite.engines.memory import View

_GUARD = struct(
    "absent seen expected length capacity gradients addresses extents extent_count " + FIELDS
)
_GRADIENT = struct("signature length low high")
"""What a gradient should look like, and its reach. A length of zero expects nothing."""

_LIST_FLAG, _DICT_FLAG = 1 << 25, 1 << 29
_LONGEST = words_for(MOST_DIMENSIONS)
_LONGEST_BYTES = 8 * _LONGEST
_SURVEY, _CHANGED, ALL_BOUND = -1, -2, -1


@cache
def _blank(reader: Reader) -> tuple[NDArray[Any], int]:
    """A guard's record with only the reader's fields set, and its address."""
    blank = np.zeros(1, _GUARD)
    for name, value in reader.fields().items():
        blank[name] = value
    return blank, address_of(blank)


def describe(reader: Reader, arrays: list[Any], rank: int) -> NDArray[np.int64]:
    """A row for each: its address, then all else that says how to read it.

    The row is zero for what cannot be read in place, or has over `rank` dimensions.
    """
    rows = np.zeros((len(arrays), words_for(rank)), np.int64)
    check = compiled(_check).call_holding_gil
    check(_blank(reader)[1], id(arrays), address_of(rows), _SURVEY - rows.shape[1])
    return rows


class Guard:
    """Remembers a picture of the optimizer's arrays, and the layout of each gradient."""

    def __init__(
        self, reader: Reader, rank: int, extents: NDArray[np.int64], addresses: NDArray[np.int64]
    ) -> None:
        """`rank` is the highest of any gradient, and `addresses` is where theirs are to go."""
        self._reader, self._rank, self._record = reader, rank, _blank(reader)[0].copy()
        self._address, self._words = address_of(self._record), self._record.view(np.int64).data
        self._check = compiled(_check).call_holding_gil
        self._gradients = np.zeros(len(addresses), _GRADIENT)
        self._kept: dict[Any, object] = {"tables": (extents, addresses)}
        self._set(gradients=address_of(self._gradients), addresses=address_of(addresses))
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

    def expect(self, indices: Sequence[int], gradient: Any, view: View) -> None:
        """From now on, accept gradients that differ from this one only in their address."""
        (signature,) = describe(self._reader, [gradient], self._rank)
        length = words_for(signature[4]) if signature.any() else 0
        self._gradients[indices] = address_of(signature), length, *view.reach
        # The signature names these by their addresses, which must not be reused.
        named = type(gradient), gradient.dtype, getattr(gradient, self._reader.placement, None)
        self._kept.update(dict.fromkeys(indices, (signature, named)))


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
    while index < list_size(found):
        if length >= guard.capacity:
            return -1
        look_ahead(guard, found, index)
        item = list_item(found, index)
        index += 1
        kind = type_of(item)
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
            seen[length] = list_size(item)
            for i in range(seen[length]):
                call(guard.PyList_Append, (found, list_item(item, i)))
        else:
            described = describe_array(guard, unwrapped(guard, item), guard.seen + 8 * (length + 1))
            seen[length] = item if described else 0
            length += described
        length += 1
    return length


def _check(address: int, found: int, gradients: int, start: int) -> int:
    """One entry point, as each costs time to compile. A negative `start` selects another use."""
    guard = record(address, _GUARD, 0)
    described = stack(_LONGEST_BYTES)
    if start < _SURVEY:
        # Describe what was found into the rows of `gradients`.
        width = _SURVEY - start
        for index in range(list_size(found)):
            length = describe_whole(guard, list_item(found, index), described)
            if length <= width:
                copy_bytes(gradients + 8 * width * index, described, 8 * length)
        return 0
    if found != 0:
        length = _survey(guard, found)
        if start == _SURVEY:
            return length
        if length != guard.length or _differ(guard.seen, guard.expected, length):
            return _CHANGED

    if start == 0:
        guard.absent = 0
    addresses, extents = pointer(guard.addresses, np.int64), pointer(guard.extents, np.int64)
    for index in range(start, list_size(gradients)):
        look_ahead(guard, gradients, index)
        gradient = list_item(gradients, index)
        if gradient == guard.none:
            addresses[index] = 0
            guard.absent += 1
            continue
        wanted = record(guard.gradients, _GRADIENT, index)
        if wanted.length == 0 or describe_whole(guard, gradient, described) != wanted.length:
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
