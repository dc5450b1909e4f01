"""Feeds strided arrays and sparse gradients to a contiguous kernel, a small tile at a time."""

from collections.abc import Sequence
from math import prod
from typing import Any

import numpy as np

from adamite.engines.cpu.native import (
    address_of,
    call,
    copy_bytes,
    fill_bytes,
    helper,
    pointer,
    prefetch,
    record,
    stack,
    struct,
)
from adamite.engines.memory import Sparse, Task, View
from adamite.ops import BLOCK, ITEMSIZE
from adamite.program import Program

_TILE = 1024
_TILE_BYTES = 8 * _TILE
_MOST_TILES = 10
_MOST_OPERANDS = 32
_SCRATCH_BYTES = (_MOST_TILES + 2) * _TILE_BYTES
_TABLE_BYTES = 8 * _MOST_OPERANDS
_ENTRIES_AHEAD = 6

_LAYOUT = struct(
    "ndim shape operand_count operands sparse entry_count keys sources run granule lazy masked"
)
"""A sparse entry covers `run` elements from `key * run`. `sources` locate the entries' values."""

_OPERAND = struct("itemsize strides")
"""`strides` is zero for a contiguous operand, and `itemsize` too if it has one value a block."""


class Layout:
    """What `walk` needs to know of one task. It owns the memory that its record points into."""

    def __init__(self, task: Task, program: Program, gradient: View | Sparse) -> None:
        views = dict(task.views)
        if isinstance(gradient, View):
            views["gradient"] = gradient
        elementwise = [operand for operand in program.operands if not operand.per_block]
        if len(elementwise) > _MOST_TILES or len(program.operands) > _MOST_OPERANDS:
            raise NotImplementedError(f"a rule may use at most {_MOST_TILES} arrays")
        strided = [views[o.name] for o in elementwise if o.name in views]
        strided = [view for view in strided if not view.contiguous]
        self._geometry = _merge_dimensions(views["weight"].shape, strided)

        self._operands = np.zeros(len(program.operands), _OPERAND)
        for k, operand in enumerate(program.operands):
            if not operand.per_block:
                view = views.get(operand.name)
                row = self._geometry[1 + strided.index(view)] if view in strided else None
                self._operands[k] = ITEMSIZE[operand.dtype], 0 if row is None else address_of(row)

        self._record = np.zeros(1, _LAYOUT)
        self.address = address_of(self._record)
        self._set(ndim=self._geometry.shape[1], shape=address_of(self._geometry))
        self._set(operand_count=len(self._operands), operands=address_of(self._operands))
        self._set(granule=BLOCK if program.blocked else 1, masked=program.masked)
        # An average moves with every step, so it has to visit every element.
        self._set(lazy=task.lazy and not program.averaged)

    def _set(self, **fields: int) -> None:
        for name, value in fields.items():
            self._record[name] = value

    def take_entries(self, task: Task, gradient: Sparse) -> int:
        """Sort a sparse gradient's entries by position. Returns the address of its values."""
        keys, values = _keyed(task, gradient)
        bits = len(keys).bit_length()
        if task.views["weight"].size.bit_length() + bits < 63:
            # A plain sort of packed words is stable, and several times faster than argsort.
            packed = np.sort((keys << bits) | np.arange(len(keys)))
            keys, sources = packed >> bits, packed & (2**bits - 1)
        else:
            sources = np.argsort(keys, kind="stable")
            keys = keys[sources]
        self._entries = keys, sources, values
        self._set(sparse=1, entry_count=len(keys), run=max(values.shape[1], 1))
        self._set(keys=address_of(keys), sources=address_of(sources))
        return address_of(values)

    def drop_entries(self) -> None:
        self._set(entry_count=0)
        self.__dict__.pop("_entries", None)


def _keyed(task: Task, gradient: Sparse) -> tuple[Any, Any]:
    """Each entry's place among runs of consecutive elements, and its run of values."""
    indices, values = gradient
    shape, order, leading = task.views["weight"].shape, task.order, len(indices)
    if sorted(order[:leading]) != list(range(leading)):
        # An entry's values are scattered in this order, so each becomes an entry of its own.
        inner = np.indices(values.shape[1:]).reshape(values.ndim - 1, -1)
        indices = np.vstack([indices.repeat(inner.shape[1], axis=1), np.tile(inner, len(values))])
        values, leading = values.reshape(-1), len(shape)
    keys = np.zeros(len(values), np.int64)
    for dim, length in zip(order[:leading], shape, strict=False):
        keys = keys * length + indices[dim]
    values = values.transpose(0, *(1 + dim - leading for dim in order[leading:]))
    return keys, np.ascontiguousarray(values).reshape(len(keys), prod(shape[leading:]))


def _merge_dimensions(shape: Sequence[int], views: Sequence[View]) -> Any:
    """Rows of the shape and of each view's strides, in as few dimensions as describe them all."""
    columns: list[list[int]] = []
    for dim, length in enumerate(shape):
        strides = [view.strides[dim] for view in views]
        if length == 1:
            continue
        if columns and columns[-1][1:] == [stride * length for stride in strides]:
            length *= columns.pop()[0]
        columns.append([length, *strides])
    return np.array(columns or [[1] * (1 + len(views))], np.int64).T.copy()


@helper
def _copy_run(target: int, target_step: int, source: int, step: int, count: int, size: int) -> None:
    if target_step == size and step == size:
        copy_bytes(target, source, count * size)
    elif size == 4:
        for i in range(count):
            copy_bytes(target + i * target_step, source + i * step, 4)
    elif size == 8:
        for i in range(count):
            copy_bytes(target + i * target_step, source + i * step, 8)
    elif size == 2:
        for i in range(count):
            copy_bytes(target + i * target_step, source + i * step, 2)
    else:
        for i in range(count):
            copy_bytes(target + i * target_step, source + i * step, 1)


@helper
def _transfer(
    layout: Any, operand: Any, base: int, tile: int, position: int, end: int, back: int
) -> None:
    """Copy elements of a strided array to a tile, or back."""
    shape, strides = pointer(layout.shape, np.int64), pointer(operand.strides, np.int64)
    last, size = layout.ndim - 1, operand.itemsize
    while position < end:
        place, rest = base, position
        for dim in range(last, 0, -1):
            place += rest % shape[dim] * strides[dim]
            rest //= shape[dim]
        place += rest * strides[0]
        count = min(end - position, shape[last] - position % shape[last])
        if back != 0:
            _copy_run(place, strides[last], tile, size, count, size)
        else:
            _copy_run(tile, size, place, strides[last], count, size)
        tile += count * size
        position += count


@helper
def _add_entries(
    layout: Any, entry: int, values: int, tile: int, present: int, position: int, end: int
) -> int:
    """Sum the entries that fall in a tile. Returns the first that reaches past it."""
    keys, sources = pointer(layout.keys, np.int64), pointer(layout.sources, np.int64)
    size, run = record(layout.operands, _OPERAND, 0).itemsize, layout.run
    fill_bytes(tile, 0, (end - position) * size)
    if layout.masked != 0:
        fill_bytes(present, 0, end - position)
    unfinished = entry
    while entry < layout.entry_count and keys[entry] * run < end:
        first = max(keys[entry] * run, position)
        count = min(keys[entry] * run + run, end) - first
        target = tile + (first - position) * size
        source = values + ((sources[entry] - keys[entry]) * run + first) * size
        if size == 4:
            for i in range(count):
                pointer(target, np.float32)[i] += pointer(source, np.float32)[i]
        else:
            for i in range(count):
                pointer(target, np.float64)[i] += pointer(source, np.float64)[i]
        if layout.masked != 0:
            fill_bytes(present + first - position, 1, count)
        if keys[entry] * run + run <= end:
            unfinished = entry + 1
        entry += 1
    return unfinished


@helper
def _prefetch_entry(layout: Any, entry: int, addresses: int, operand_count: int) -> None:
    for k in range(operand_count - layout.masked):
        operand = record(layout.operands, _OPERAND, k)
        row = pointer(layout.sources if k == 0 else layout.keys, np.int64)[entry]
        size = layout.run * operand.itemsize
        for line in range(0, min(size, 512), 64):
            prefetch(pointer(addresses, np.int64)[k] + row * size + line)


def walk(
    address: int, measuring: int, kernel: int, addresses: int, first: int, count: int, uniforms: int
) -> int:
    """Run `kernel` over `count` elements from `first`. Measuring reads only the gradient."""
    layout = record(address, _LAYOUT, 0)
    scratch, table = stack(_SCRATCH_BYTES), stack(_TABLE_BYTES)
    bases, biased = pointer(addresses, np.int64), pointer(table, np.int64)
    keys = pointer(layout.keys, np.int64)
    operand_count = 1 if measuring != 0 else layout.operand_count
    skipping = layout.sparse != 0 and (layout.lazy != 0 or measuring != 0)

    entry, beyond = 0, layout.entry_count
    while entry < beyond:
        middle = (entry + beyond) >> 1
        if (keys[middle] + 1) * layout.run <= first:
            entry = middle + 1
        else:
            beyond = middle

    position, stop = first, first + count
    while position < stop:
        end = min(stop, position + _TILE)
        if skipping:
            if entry == layout.entry_count or keys[entry] * layout.run & -layout.granule >= stop:
                break
            position = max(position, keys[entry] * layout.run & -layout.granule)
            entry_end = ((keys[entry] + 1) * layout.run + layout.granule - 1) & -layout.granule
            end = min(min(stop, position + _TILE), entry_end)
            if entry + _ENTRIES_AHEAD < layout.entry_count:
                _prefetch_entry(layout, entry + _ENTRIES_AHEAD, addresses, operand_count)

        # The kernel adds `position` to each address, so a tile's address is biased by it.
        tile = scratch + 2 * _TILE_BYTES
        for k in range(operand_count):
            operand = record(layout.operands, _OPERAND, k)
            biased[k] = bases[k]
            if operand.strides != 0:
                _transfer(layout, operand, bases[k], tile, position, end, np.int64(0))
                biased[k] = tile - position * operand.itemsize
                tile += _TILE_BYTES
        if layout.sparse != 0:
            present = scratch + _TILE_BYTES
            entry = _add_entries(layout, entry, bases[0], scratch, present, position, end)
            biased[0] = scratch - position * record(layout.operands, _OPERAND, 0).itemsize
            if layout.masked != 0:
                biased[layout.operand_count - 1] = present - position

        call(kernel, (table, position, end - position, uniforms))

        for k in range(1, operand_count):
            operand = record(layout.operands, _OPERAND, k)
            if operand.strides != 0:
                tile = biased[k] + position * operand.itemsize
                _transfer(layout, operand, bases[k], tile, position, end, np.int64(1))
        position = end
    return 0
