"""Feeds strided arrays and sparse gradients to a contiguous kernel, a small tile at a time."""

from collections.abc import Sequence
from math import prod
from typing import Any

import numpy as np

from adamite.engines.cpu import lines
from adamite.engines.cpu.lines import ADD, FETCH, STORE, give_back
from adamite.engines.cpu.native import (
    address_of,
    call,
    copy_bytes,
    fetch_add,
    fill_bytes,
    helper,
    offset_of,
    pointer,
    prefetch,
    record,
    stack,
)
from adamite.engines.cpu.tables import LAYOUT, OPERAND, STAGE
from adamite.engines.memory import Sparse, Task, View
from adamite.engines.stages import stages_of
from adamite.ops import BLOCK, ITEMSIZE
from adamite.program import Program
from adamite.spec import inverse, permute

_TILE = 1024
_TILE_BYTES = 8 * _TILE
_MOST_TILES = 16
_MOST_OPERANDS = 40
_SCRATCH_BYTES = (_MOST_TILES + 2) * _TILE_BYTES
_TABLE_BYTES = 8 * _MOST_OPERANDS
_ENTRIES_AHEAD = 6
_NAN_BYTE = 0xFF
_DONE = offset_of(LAYOUT, "done")


class Layout:
    """What `walk` needs to know of one task. It owns the memory that its record points into."""

    def __init__(
        self, task: Task, program: Program, gradient: View | Sparse, pool: lines.Pool
    ) -> None:
        views, stages = dict(task.views), stages_of(program, True)
        operands, shape = stages.operands, views["weight"].shape
        if isinstance(gradient, View):
            views["gradient"] = gradient
        tiles = (sum(not o.per_block for _, o in each.elementwise.used) for each in stages.stages)
        if max(tiles) > _MOST_TILES or len(operands) > _MOST_OPERANDS:
            raise NotImplementedError(f"a rule may use at most {_MOST_TILES} arrays")
        strided = {o.name: views[o.name] for o in operands if o.name in views and not o.per_block}
        strided = {name: view for name, view in strided.items() if not view.contiguous}
        strided |= {o.name: views["weight"] for o in operands if o.every > 1}

        self._record = np.zeros(1, LAYOUT)
        self.address, self.size = address_of(self._record), prod(shape)
        self.lines = lines.Lines(task, program, pool) if stages.lines else None
        if self.lines:
            strided |= self.lines.views
            self._set(**self.lines.fields)
        details = self.lines.details if self.lines else {}
        self._geometry = _merge_dimensions(shape, list(strided.values()))
        rows = dict(zip(strided, map(address_of, self._geometry[1:]), strict=True))
        self._operands = np.array(
            [
                (
                    ITEMSIZE[o.dtype] * (not o.per_block),
                    rows.get(o.name, 0),
                    *details.get(o.name, (0, 0, 0)),
                    o.every,
                )
                for o in operands
            ],
            OPERAND,
        )

        self._set(ndim=self._geometry.shape[1], shape=address_of(self._geometry))
        self._set(operand_count=len(operands), operands=address_of(self._operands))
        self._set(
            granule=BLOCK if program.blocked else 1,
            mask=program.masked * (len(program.operands) - 1),
        )
        self.form: tuple[str, int] | None = None
        if isinstance(gradient, Sparse):
            self._take_entries(task, program, gradient)

    def _set(self, **fields: int) -> None:
        for name, value in fields.items():
            self._record[name] = value

    def _take_entries(self, task: Task, program: Program, gradient: Sparse) -> None:
        shape, count = task.views["weight"].shape, gradient.leading
        steps = tuple(prod(shape[dim + 1 : count]) for dim in range(count))
        natural = inverse(task.order[:count])
        self._leading = np.array(
            [permute(shape, natural), permute(steps, natural)], np.int64
        ).T.copy()
        self.form, self.run = (gradient.dtype, count), max(prod(shape[count:]), 1)
        # An average moves with every step, so it has to visit every element.
        self.skips = task.lazy and not (program.averaged or self.lines)
        self._set(sparse=1, leading=address_of(self._leading), leading_count=count)
        self._set(run=self.run, skips=self.skips)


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
    layout: Any, operand: Any, base: int, tile: int, position: int, end: int, way: int
) -> None:
    """Copy elements of a strided array to a tile, or back."""
    shape, strides = pointer(layout.shape, np.int64), pointer(operand.strides, np.int64)
    last, size, every = layout.ndim - 1, operand.itemsize, operand.every
    if every > 1:
        first, beyond = (position + every - 1) // every, (end + every - 1) // every
        sample, place = tile + (first * every - position) * size, base + first * size
        if way == FETCH:
            fill_bytes(tile, _NAN_BYTE, (end - position) * size)
            _copy_run(sample, every * size, place, size, beyond - first, size)
        else:
            _copy_run(place, size, sample, every * size, beyond - first, size)
        return
    while position < end:
        place, rest = base, position
        for dim in range(last, 0, -1):
            place += rest % shape[dim] * strides[dim]
            rest //= shape[dim]
        place += rest * strides[0]
        count = min(end - position, shape[last] - position % shape[last])
        if way == FETCH:
            _copy_run(tile, size, place, strides[last], count, size)
        else:
            _copy_run(place, strides[last], tile, size, count, size)
        tile += count * size
        position += count


@helper
def _add_entries(
    layout: Any, entry: int, values: int, tile: int, present: int, position: int, end: int
) -> int:
    """Sum the entries that fall in a tile. Returns the first that reaches past it."""
    keys, sources = pointer(layout.keys, np.int64), pointer(layout.sources, np.int64)
    size, run = record(layout.operands, OPERAND, 0).itemsize, layout.run
    fill_bytes(tile, 0, (end - position) * size)
    if layout.mask != 0:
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
        if layout.mask != 0:
            fill_bytes(present + first - position, 1, count)
        if keys[entry] * run + run <= end:
            unfinished = entry + 1
        entry += 1
    return unfinished


@helper
def _prefetch_entry(layout: Any, entry: int, addresses: int, reads: int) -> None:
    for k in range(layout.mask if layout.mask != 0 else layout.operand_count):
        if reads >> k & 1 == 0:
            continue
        operand = record(layout.operands, OPERAND, k)
        row = pointer(layout.sources if k == 0 else layout.keys, np.int64)[entry]
        size = layout.run * operand.itemsize
        for line in range(0, min(size, 512), 64):
            prefetch(pointer(addresses, np.int64)[k] + row * size + line)


def walk(
    address: int, place: int, addresses: int, first: int, count: int, uniforms: int, sums: int
) -> int:
    """Run the `STAGE` at `place` over `count` elements from `first`.

    If it adds to lines, it runs over the pieces that start among those elements instead.
    """
    layout, stage = record(address, LAYOUT, 0), record(place, STAGE, 0)
    length = layout.piece_length if stage.adds != 0 else 0
    piece, last = 0, 1
    if length != 0:
        piece, last = (first + length - 1) // length, (first + count + length - 1) // length
    if piece < last and length != 0 and layout.pool != 0 and layout.lock == 0:
        call(layout.borrow, (address, addresses))
    while piece < last:
        if length != 0:
            first, count = piece * length, min(length, layout.size - piece * length)
        _walk(address, stage, addresses, first, count, piece, uniforms, sums)
        piece += 1
    is_over = stage.is_last != 0 and layout.pool != 0
    if is_over and fetch_add(address + _DONE, count) + count == layout.size:
        give_back(layout)
    return 0


@helper
def _walk(
    address: int,
    stage: Any,
    addresses: int,
    first: int,
    count: int,
    piece: int,
    uniforms: int,
    sums: int,
) -> None:
    layout = record(address, LAYOUT, 0)
    scratch, table = stack(_SCRATCH_BYTES), stack(_TABLE_BYTES)
    bases, biased = pointer(addresses, np.int64), pointer(table, np.int64)
    keys = pointer(layout.keys, np.int64)
    for k in range(layout.operand_count):
        length = record(layout.operands, OPERAND, k).length * (stage.adds >> k & 1)
        for i in range(piece * length, (piece + 1) * length):
            pointer(bases[k], np.float64)[i] = -np.inf if stage.maxes >> k & 1 else 0.0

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
        if layout.skips != 0:
            if entry == layout.entry_count or keys[entry] * layout.run & -layout.granule >= stop:
                break
            position = max(position, keys[entry] * layout.run & -layout.granule)
            entry_end = ((keys[entry] + 1) * layout.run + layout.granule - 1) & -layout.granule
            end = min(min(stop, position + _TILE), entry_end)
            if entry + _ENTRIES_AHEAD < layout.entry_count:
                _prefetch_entry(layout, entry + _ENTRIES_AHEAD, addresses, stage.reads)

        # The kernel adds `position` to each address, so a tile's address is biased by it.
        tile = scratch + 2 * _TILE_BYTES
        for k in range(layout.operand_count):
            operand = record(layout.operands, OPERAND, k)
            biased[k] = bases[k]
            if operand.strides != 0 and (stage.reads | stage.writes) >> k & 1:
                if stage.reads >> k & 1 and operand.length != 0:
                    call(
                        layout.transfer,
                        (address, k, bases[k], tile, position, end, np.int64(FETCH)),
                    )
                elif stage.reads >> k & 1:
                    _transfer(layout, operand, bases[k], tile, position, end, np.int64(FETCH))
                biased[k] = tile - position * operand.itemsize
                tile += _TILE_BYTES
        if layout.sparse != 0:
            present = scratch + _TILE_BYTES
            entry = _add_entries(layout, entry, bases[0], scratch, present, position, end)
            biased[0] = scratch - position * record(layout.operands, OPERAND, 0).itemsize
            if layout.mask != 0:
                biased[layout.mask] = present - position

        call(stage.kernel, (table, position, end - position, uniforms, sums))

        for k in range(1, layout.operand_count):
            operand = record(layout.operands, OPERAND, k)
            if operand.strides != 0 and stage.writes >> k & 1:
                tile = biased[k] + position * operand.itemsize
                if stage.adds >> k & 1:
                    line, way = bases[k] + 8 * piece * operand.length, ADD + (stage.maxes >> k & 1)
                    call(layout.transfer, (address, k, line, tile, position, end, way))
                else:
                    _transfer(layout, operand, bases[k], tile, position, end, np.int64(STORE))
        position = end
