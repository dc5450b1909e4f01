"""Sums over rows and columns, and what follows from them. It is compiled for rules that have any.

A line is an array with a value for each row, or for each column. A large tensor is summed in a few
pieces, each into lines of its own, which are joined in order.
"""

from typing import Any

import numpy as np

from adamite.engines.cpu.native import add_in_any_order, call, helper, pointer, record
from adamite.engines.cpu.tables import LAYOUT, OPERAND, STAGE

FETCH, STORE, ADD, MAXIMISE = range(4)
_STAGE_BYTES = STAGE.itemsize


@helper
def _spread(line: Any, step: int, tile: Any, count: int) -> None:
    if step == 0:
        value = line[0]
        for i in range(count):
            tile[i] = value
    elif step == 1:
        for i in range(count):
            tile[i] = line[i]
    else:
        for i in range(count):
            tile[i] = line[i * step]


@helper
def _gather(line: Any, step: int, tile: Any, count: int, way: int) -> None:
    if way == MAXIMISE:
        for i in range(count):
            line[i * step] = tile[i] if tile[i] > line[i * step] else line[i * step]
    elif step == 0:
        total = 0.0
        for i in range(count):
            total = add_in_any_order(total, tile[i])
        line[0] += total
    elif step == 1:
        for i in range(count):
            line[i] += tile[i]
    else:
        for i in range(count):
            line[i * step] += tile[i]


def transfer(address: int, k: int, base: int, tile: int, position: int, end: int, way: int) -> int:
    """Spread the line that is operand `k` over a tile, or join a tile's values to it."""
    layout = record(address, LAYOUT, 0)
    operand = record(layout.operands, OPERAND, k)
    shape, strides = pointer(layout.shape, np.int64), pointer(operand.strides, np.int64)
    last, size = layout.ndim - 1, operand.itemsize
    step = strides[last] // size
    while position < end:
        rest, column = position // shape[last], position % shape[last]
        place, rows, leap = base, 1, 0
        if last > 0:
            rows, leap = shape[last - 1] - rest % shape[last - 1], strides[last - 1]
        for dim in range(last - 1, -1, -1):
            place += rest % shape[dim] * strides[dim]
            rest //= shape[dim]
        # Rows may be short, so they follow one another without a division.
        while rows > 0 and position < end:
            count, at = min(end - position, shape[last] - column), place + column * strides[last]
            if way != FETCH:
                _gather(pointer(at, np.float64), step, pointer(tile, np.float64), count, way)
            elif size == 4:
                _spread(pointer(at, np.float32), step, pointer(tile, np.float32), count)
            else:
                _spread(pointer(at, np.float64), step, pointer(tile, np.float64), count)
            tile, position = tile + count * size, position + count
            place, rows, column = place + leap, rows - 1, 0
    return 0


def begin(address: int, place: int, number: int, addresses: int, uniforms: int) -> int:
    """Before the `STAGE` at `place`: join the last one's pieces, and run the lines' kernels."""
    layout, stage = record(address, LAYOUT, 0), record(place, STAGE, 0)
    if number > 0:
        before = record(place - _STAGE_BYTES, STAGE, 0)
        for k in range(layout.operand_count):
            length = record(layout.operands, OPERAND, k).length * (before.adds >> k & 1)
            base, way = pointer(addresses, np.int64)[k], ADD + (before.maxes >> k & 1)
            for piece in range(1, layout.pieces):
                more = pointer(base + 8 * length * piece, np.float64)
                _gather(pointer(base, np.float64), np.int64(1), more, length, way)
    scale = pointer(uniforms, np.float64)[0]
    if stage.is_last != 0 and scale != scale:
        return 0
    if stage.row_kernel != 0:
        call(stage.row_kernel, (addresses, np.int64(0), layout.rows, uniforms, np.int64(0)))
    if stage.column_kernel != 0:
        call(stage.column_kernel, (addresses, np.int64(0), layout.columns, uniforms, np.int64(0)))
    return 0
