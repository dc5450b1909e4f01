"""The snapshot that reads the hosts' structs in compiled code. It is the faster one."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from adamite.engines.cpu.native import (
    address_of,
    call,
    compiled,
    copy_bytes,
    differ,
    helper,
    larger,
    pointer,
    prefetch,
    record,
    stack,
    struct,
    word,
)
from adamite.engines.extents import Extents
from adamite.engines.memory import Rows, Tables
from adamite.ops import Array
from adamite.snapshots.base import CHANGED, CLEAN, FINDINGS, Snapshot
from adamite.snapshots.layouts import HEAD, TYPE, Layout
from adamite.snapshots.objects import (
    CAPACITY,
    DATA,
    FIELDS,
    LAYOUT,
    LONGEST,
    OFFSET,
    describe,
    fields,
    list_item,
    list_size,
    look_ahead,
)

_SNAPSHOT = struct(
    "stale_count odd_count with_state states state_words gradients gradient_words "
    "rows parameters keys contents addresses absent extents stale odd " + FIELDS
)
"""`states` and `gradients` have so many words for each row.

A row's state is its entry's type and keys, then a description of its weight and of each watched
array, each after its length. A row's gradient is the layout that it should have.
"""

_ROW = struct(
    "known key_count watched position entry keys first count gradient_length itemsize low high"
)
"""`position` is where the state's dict last had the entry. Its arrays are `held` from `first`.

`entry` and `keys` are where the entry and its table last were. They are only prefetched.
"""

_WORD_OF = {name: k for k, name in enumerate(_SNAPSHOT.names or ())}
_MOST_KEYS, _AHEAD = 63, 8
_DICT_FLAG = 1 << 29
_LONGEST_BYTES = 8 * LONGEST


class StructSnapshot(Snapshot):
    def __init__(
        self,
        layout: Layout,
        tables: Tables,
        keys: list[Any],
        containers: Sequence[Any],
        extents: Extents,
    ) -> None:
        super().__init__(tables, keys, containers, extents)
        self._record, self._rows = np.zeros(1, _SNAPSHOT), np.zeros(len(keys), _ROW)
        self._found, self._words = (
            np.zeros((2, len(keys)), np.int64),
            self._record.view(np.int64).data,
        )
        self._states = self._gradients = np.zeros((len(keys), 0), np.int64)
        self._columns = {name: self._rows[name] for name in _ROW.names or ()}
        # Descriptions name objects by their addresses, which must not be reused.
        self._names: list[Any] = [None] * len(keys)
        self._kinds: list[Any] = [None] * len(keys)
        self._set(**fields(layout), with_state=1, rows=address_of(self._rows))
        self._set(parameters=id(tables.parameters), keys=id(keys), contents=id(self._contents))
        self._set(addresses=address_of(tables.gradients), absent=address_of(tables.absent.obj))
        self._set(extents=address_of(extents.header))
        self._set(stale=address_of(self._found), odd=address_of(self._found[1]))
        self._address, self._check = address_of(self._record), compiled(_check).call_holding_gil

    def _set(self, **values: int) -> None:
        for name, value in values.items():
            self._words[_WORD_OF[name]] = value

    def check(self, held: list[Any]) -> int:
        return self._check(self._address, id(held))

    def bind(self, gradients: list[Array]) -> None:
        self._tables.gradients[:] = 0
        try:
            self._set(with_state=0)
            self.check([None, gradients])
        finally:
            self._set(with_state=1)

    def findings(self) -> tuple[Rows, Rows]:
        return self._found[0, : self._words[0]].tolist(), self._found[1, : self._words[1]].tolist()

    def remember(self, rows: Rows, entries: list[dict[Any, Any]], watched: Sequence[bool]) -> None:
        if len(watched) > _MOST_KEYS:
            return
        names = {id(key): key for entry in entries for key in entry}
        for row in rows:
            self._names[row] = names
        indices, mask = np.array(rows), sum(flag << k for k, flag in enumerate(watched))
        note = compiled(_remember).call_holding_gil
        while width := note(self._address, address_of(indices), len(rows), id(entries), mask):
            self._states = self._widened("state", self._states, width)

    def expect(self, rows: Rows, gradients: list[Array], low: int, highs: Any) -> None:
        indices, note, columns = np.array(rows), compiled(_expect).call_holding_gil, self._columns
        columns["itemsize"][indices], columns["low"][indices] = gradients[rows[0]].itemsize, low
        columns["high"][indices] = highs
        first = gradients[rows[0]]
        kinds = type(first), [gradients[row].dtype for row in rows], getattr(first, "_spec", None)
        for row in rows:
            self._kinds[row] = kinds
        while width := note(self._address, address_of(indices), len(rows), id(gradients)):
            self._gradients = self._widened("gradient", self._gradients, width)

    def _widened(self, name: str, table: Any, width: int) -> Any:
        wider = np.zeros((len(table), width), np.int64)
        wider[:, : table.shape[1]] = table
        self._set(**{f"{name}s": address_of(wider), f"{name}_words": width})
        return wider

    def forget(self, rows: Rows, state_too: bool) -> None:
        self._columns["gradient_length"][rows] = 0
        if state_too:
            self._columns["known"][rows] = 0


@helper
def _unlike(a: int, b: int, length: int) -> bool:
    """For a few words, this is quicker than a call of `differ`."""
    offset = 0
    while offset < 8 * length and word(a + offset) == word(b + offset):
        offset += 8
    return offset < 8 * length


@helper
def _has_changed(api: Any, container: int, before: int) -> bool:
    cursor, count = stack(24), list_size(before)
    if call(api.PyType_GetFlags, (word(container + TYPE),)) & _DICT_FLAG == 0:
        return list_size(container) != count or differ(
            word(container + HEAD + 8), word(before + HEAD + 8), 8 * count
        )
    pointer(cursor, np.int64)[0] = index = 0
    while np.int32(call(api.PyDict_Next, (container, cursor, cursor + 8, cursor + 16))):
        if index == count or differ(cursor + 8, word(before + HEAD + 8) + 8 * index, 16):
            return True
        index += 2
    return index != count


@helper
def _find_entry(api: Any, row: Any, state: int, key: int, guess: int) -> int:
    """Hashing a tensor runs Python code, so first look where the entry was, or where it may be."""
    place = stack(24)
    cursor = pointer(place, np.int64)
    for position in (row.position, guess):
        cursor[0] = position
        if (
            np.int32(call(api.PyDict_Next, (state, place, place + 8, place + 16)))
            and cursor[1] == key
        ):
            row.position = cursor[0] - 1
            return int(cursor[2])
    return call(api.PyDict_GetItem, (state, key))


@helper
def _collect(api: Any, row: Any, entry: int, known: int, held: int) -> bool:
    """Hold an entry's watched arrays, if it has the `known` type and keys."""
    if entry == 0 or word(entry + TYPE) != word(known):
        return bool(entry == 0 and row.key_count == 0)
    place, index = stack(24), 0
    row.entry, row.keys = entry, word(entry + HEAD + 16)
    pointer(place, np.int64)[0] = 0
    while np.int32(call(api.PyDict_Next, (entry, place, place + 8, place + 16))):
        if index == row.key_count or word(place + 8) != word(known + 8 + 8 * index):
            return False
        if row.watched >> index & 1 and np.int32(call(api.PyList_Append, (held, word(place + 16)))):
            return False
        index += 1
    return bool(index == row.key_count)


@helper
def _touches(extents: int, start: int, end: int) -> bool:
    found = False
    for part in range(2):
        starts, length = pointer(word(extents + 16 * part), np.int64), word(extents + 16 * part + 8)
        last, count = 0, length
        while count > 1:
            half = count >> 1
            last += half * (starts[last + half] < end)
            count -= half
        found |= starts[length + last] > start
    return found


@helper
def _gradient_address(api: Any, index: int, described: int, length: int) -> int:
    """Zero if the gradient is not as expected."""
    row, words = record(api.rows, _ROW, index), pointer(described, np.int64)
    if length == 0 or length != row.gradient_length:
        return 0
    wanted = api.gradients + 8 * index * api.gradient_words
    if _unlike(described + 8 * LAYOUT, wanted, length - LAYOUT):
        return 0
    if row.high == row.low:
        return 1  # an empty array needs no memory
    # A storage can be freed or shrunk under its tensor, which keeps its shape.
    start = words[OFFSET] * row.itemsize
    if words[DATA] == 0 or 0 <= words[CAPACITY] < start + row.high:
        return 0
    place = words[DATA] + start
    # A gradient that lies in memory which the step writes has to be copied first.
    if place != word(api.addresses + 8 * index) and _touches(
        api.extents, place + row.low, place + row.high
    ):
        return 0
    return int(place)


def _check(address: int, held: int) -> int:
    api, described = record(address, _SNAPSHOT, 0), stack(_LONGEST_BYTES)
    state, gradients = list_item(held, np.int64(0)), list_item(held, np.int64(1))
    guess = np.int64(0)
    count = list_size(api.parameters)
    if list_size(gradients) != count:
        return CHANGED
    for k in range(list_size(api.contents) * api.with_state):
        if _has_changed(api, list_item(held, 2 + k), list_item(api.contents, k)):
            return CHANGED
    for index in range(count * api.with_state):
        row = record(api.rows, _ROW, index)
        if list_item(gradients, index) != api.none and row.known != 0:
            if index + _AHEAD < count:
                later = record(api.rows, _ROW, index + _AHEAD)
                prefetch(later.entry)
                prefetch(later.keys + 32)
                prefetch(later.keys + 96)
                prefetch(api.states + 8 * (index + _AHEAD) * api.state_words)
            entry = _find_entry(api, row, state, list_item(api.keys, index), guess)
            guess, row.first = row.position + 1, list_size(held)
            failed = np.int32(call(api.PyList_Append, (held, list_item(api.parameters, index))))
            row.known = not failed and _collect(
                api, row, entry, api.states + 8 * index * api.state_words, held
            )

    api.stale_count = api.odd_count = absent = 0
    addresses = pointer(api.addresses, np.int64)
    for index in range(count):
        gradient = list_item(gradients, index)
        if gradient == api.none:
            addresses[index], absent = 0, absent + 1
            continue
        look_ahead(api, gradients, index)
        row = record(api.rows, _ROW, index)
        # The row's arrays, and then its gradient.
        known, k = api.states + 8 * (index * api.state_words + 1 + row.key_count), 0
        arrays, place = row.count * row.known * api.with_state, np.int64(0)
        while k <= arrays:
            length = describe(
                api, list_item(held, row.first + k) if k < arrays else gradient, described
            )
            if k == arrays:
                place = _gradient_address(api, index, described, length)
            elif length != word(known) or _unlike(described, known + 8, length):
                row.known = arrays = 0
            else:
                look_ahead(api, held, row.first + k)
                prefetch(known + 2048)
                prefetch(known + 2048 + 64)
            known, k = known + 8 + 8 * length, k + 1 + (row.known == 0)
        addresses[index] = place
        if api.with_state != 0 and row.known == 0:
            pointer(api.stale, np.int64)[api.stale_count] = index
            api.stale_count += 1
        elif place == 0:
            pointer(api.odd, np.int64)[api.odd_count] = index
            api.odd_count += 1
    pointer(api.absent, np.int64)[0] = absent
    return FINDINGS if api.stale_count + api.odd_count else CLEAN


def _expect(address: int, rows: int, count: int, gradients: int) -> int:
    """Record the layouts of these rows' gradients. Gives any width that the table lacks."""
    api, described, lacking = record(address, _SNAPSHOT, 0), stack(_LONGEST_BYTES), 0
    for k in range(count):
        index = word(rows + 8 * k)
        length = describe(api, list_item(gradients, index), described) - LAYOUT
        if length > api.gradient_words:
            lacking = larger(lacking, length)
        elif length > 0:
            place = api.gradients + 8 * index * api.gradient_words
            copy_bytes(place, described + 8 * LAYOUT, 8 * length)
            record(api.rows, _ROW, index).gradient_length = LAYOUT + length
    return lacking


def _remember(address: int, rows: int, count: int, entries: int, watched: int) -> int:
    """Record these rows' weights and entries. Gives any width that the table lacks."""
    api, described, cursor = record(address, _SNAPSHOT, 0), stack(_LONGEST_BYTES), stack(24)
    lacking = 0
    for k in range(count):
        index, entry = word(rows + 8 * k), list_item(entries, k)
        row, place = record(api.rows, _ROW, index), api.states + 8 * index * api.state_words
        row.key_count, row.watched, row.count = word(entry + HEAD), watched, 0
        words, used, readable = pointer(place, np.int64), 1 + row.key_count, True
        item, pointer(cursor, np.int64)[0] = list_item(api.parameters, index), 0
        # The weight comes first, and then each key's value.
        for key in range(row.key_count + 1):
            if key == 0 or watched >> (key - 1) & 1:
                length = describe(api, item, described)
                if used + 1 + length <= api.state_words:
                    words[used] = length
                    copy_bytes(place + 8 * (used + 1), described, 8 * length)
                used, readable, row.count = (
                    used + 1 + length,
                    readable & (length > 0),
                    row.count + 1,
                )
            if np.int32(call(api.PyDict_Next, (entry, cursor, cursor + 8, cursor + 16))):
                item = word(cursor + 16)
                if 1 + key < api.state_words:
                    words[1 + key] = word(cursor + 8)
        if used > api.state_words:
            lacking = larger(lacking, used)
        else:
            words[0], row.known = word(entry + TYPE), readable
    return lacking
