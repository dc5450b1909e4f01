"""Compiled checks that the arrays are still where a plan's tables say they are.

Nothing announces that a tensor has moved or that a state entry was replaced, so every step
reads all of them again. This code holds the GIL, and calls Python's C API.
"""

from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from adamite.engines.cpu import objects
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
    word,
)
from adamite.engines.cpu.objects import (
    FIELDS,
    LONGEST,
    TYPE,
    Reader,
    fingerprint,
    list_item,
    list_items,
    list_size,
    look_ahead,
    words_for,
)
from adamite.engines.memory import View

_GUARD = struct("absent shallow picture length gradients addresses extents extent_count " + FIELDS)
_GRADIENT = struct("signature length low high")
"""What a gradient should look like, and its reach. A length of zero expects nothing."""

_LIST_FLAG, _DICT_FLAG = 1 << 25, 1 << 29
_LONGEST_BYTES = 8 * (1 + LONGEST)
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


def is_readable(container: Any) -> bool:
    """Whether a container holds just what the guard finds in it."""
    kind = type(container)
    if isinstance(container, dict):
        return kind.__getitem__ is dict.__getitem__ and kind.get is dict.get
    return kind is list


def readable(container: Any) -> Any:
    """The container, or a copy that the guard can read."""
    if is_readable(container):
        return container
    return dict(container.items()) if isinstance(container, Mapping) else list(container)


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

    def remember(self, roots: list[Any], shallow: int) -> None:
        """Take the picture: the dicts, lists and arrays within two steps of `roots`.

        Of the first `shallow` roots, it notes only which objects they hold.
        """
        self._set(shallow=shallow)
        capacity, length = 64 * len(self._gradients) + 64, -1
        while length < 0:
            picture, found = np.empty(capacity, np.int64), list(roots)
            self._set(picture=address_of(picture), length=capacity)
            length, capacity = self._check(self._address, id(found), 0, _SURVEY), 4 * capacity
        self._kept["picture"] = picture
        self._set(length=length)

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
        length = words_for(signature[5]) if signature.any() else 0
        self._gradients[indices] = address_of(signature), length, *view.reach
        # The signature names these by their addresses, which must not be reused.
        named = type(gradient), gradient.dtype, getattr(gradient, self._reader.placement, None)
        self._kept.update(dict.fromkeys(indices, (signature, named)))


@helper
def _differ(a: int, b: int, length: int) -> bool:
    offset = 0
    while offset < 8 * length and word(a + offset) == word(b + offset):
        offset += 8
    return offset < 8 * length


@helper
def _note(guard: Any, words: int, count: int, place: int, recording: bool) -> int:
    """Put words in the picture, or compare them with it. Returns the next place, or -1."""
    if place < 0 or place + count > guard.length:
        return -1
    if recording:
        copy_bytes(guard.picture + 8 * place, words, 8 * count)
    elif _differ(guard.picture + 8 * place, words, count):
        return -1
    return place + count


@helper
def _survey(guard: Any, found: int, recording: bool) -> int:
    """Go through all that `found` leads to. Returns the picture's length, or -1."""
    notes, cursor = stack(_LONGEST_BYTES), stack(24)
    words, entry = pointer(notes, np.int64), pointer(cursor, np.int64)
    one = np.int64(1)
    place: Any = np.int64(0)
    index = np.int64(0)
    depth, next_depth_at = 0, list_size(found)
    while index < list_size(found) and place >= 0:
        look_ahead(guard, found, index)
        if index == next_depth_at:
            depth, next_depth_at = depth + 1, list_size(found)
        item, shallow = list_item(found, index), index < guard.shallow
        index += 1
        kind, count = word(item + TYPE), one
        plain = (kind == guard.array_type) | (kind == guard.parameter_type)
        flags = 0 if plain or depth > 1 else call(guard.PyType_GetFlags, (kind,))
        if flags & _DICT_FLAG:
            words[0], entry[0] = call(guard.PyDict_Size, (item,)) ^ (kind << 8), 0
            while np.int32(call(guard.PyDict_Next, (item, cursor, cursor + 8, cursor + 16))):
                place = _note(guard, cursor + 8, one + shallow, place, recording)
                if not shallow:
                    call(guard.PyList_Append, (found, entry[2]))
        elif flags & _LIST_FLAG:
            words[0] = list_size(item)
            if shallow:
                place = _note(guard, list_items(item), words[0], place, recording)
            for i in range(0 if shallow else words[0]):
                call(guard.PyList_Append, (found, list_item(item, i)))
        else:
            count += fingerprint(guard, item, notes + 8)
            words[0] = item if count > 1 else 0
        place = _note(guard, notes, count, place, recording)
    return int(place)


def _check(address: int, found: int, gradients: int, start: int) -> int:
    """One entry point, as each costs time to compile. A negative `start` selects another use."""
    guard = record(address, _GUARD, 0)
    described = stack(_LONGEST_BYTES)
    if start < _SURVEY:
        # Describe what was found into the rows of `gradients`.
        width = _SURVEY - start
        for index in range(list_size(found)):
            length = objects.describe(guard, list_item(found, index), described)
            if length <= width:
                copy_bytes(gradients + 8 * width * index, described, 8 * length)
        return 0
    if found != 0:
        length = _survey(guard, found, start == _SURVEY)
        if start == _SURVEY:
            return length
        if length != guard.length:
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
        if wanted.length == 0 or objects.describe(guard, gradient, described) != wanted.length:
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
