"""Sums over rows and columns, and what follows from them. It is compiled for rules that have any.

A line is an array with a value for each row, or for each column. A large tensor is summed in a few
pieces, each into lines of its own, which are joined in order.

In a stack of small matrices, such as a convolution, lines take more memory than the weights. Such a
tensor borrows it from a pool, from its first sum to the end of its step.
"""

from math import prod
from typing import Any

import numpy as np

from adamite.engines.cpu.native import (
    add_in_any_order,
    address_of,
    call,
    compiled,
    exchange,
    helper,
    pointer,
    record,
)
from adamite.engines.cpu.tables import LAYOUT, OPERAND, STAGE
from adamite.engines.cpu.threads import thread_count
from adamite.engines.memory import Task, View, dense_view
from adamite.engines.stages import line_shape, reduced_dims, stages_of
from adamite.ops import ITEMSIZE, LINE_KINDS
from adamite.program import Program
from adamite.spec import inverse, permute

FETCH, STORE, ADD, MAXIMISE = range(4)
_STAGE_BYTES = STAGE.itemsize
_MOST_PIECES, _SMALLEST_PIECE = 8, 2**18
_SHORT, _LARGEST_CELL = 32, 64
_MOST_LOANS, _SMALLEST_LOAN = 8, 2**16


def _aligned(size: int) -> Any:
    """Zero bytes that start a cache line."""
    memory = np.zeros(size + 128, np.uint8)
    return memory[-address_of(memory) % 64 :][:size]


class Pool:
    """Memory for a few tensors at a time. None may hold it over a pause, such as `last_pause`."""

    def __init__(self, last_pause: int) -> None:
        self.last_pause, self._memory = last_pause, np.empty((0, 0), np.uint8)
        self._words = np.zeros(3 + _MOST_LOANS, np.int64)  # loans, address, size, then the locks
        self.address = address_of(self._words)

    def make_room(self, size: int) -> None:
        if size > self._memory.shape[1]:
            self._memory = _aligned(min(thread_count(), _MOST_LOANS) * size).reshape(-1, size)
            self._words[:3] = len(self._memory), address_of(self._memory), size


class Lines:
    """One tensor's. A line is an operand whose stride along it is zero."""

    def __init__(self, task: Task, program: Program, pool: Pool) -> None:
        stages, shape = (
            stages_of(program, True),
            permute(task.views["weight"].shape, inverse(task.order)),
        )
        shapes = {over: line_shape(over, shape, task.paired) for over in LINE_KINDS}
        size, (rows, columns) = prod(shape), map(prod, shapes.values())
        pieces = min(max(size // max(_SMALLEST_PIECE, 32 * (rows + columns)), 1), _MOST_PIECES)
        self.fields = {"size": size, "rows": rows, "columns": columns, "pieces": pieces}
        self.fields["piece_length"] = max(-(-size // pieces), 1)
        self.fields |= {each.__name__: compiled(each).address for each in (transfer, begin)}

        self.views: dict[str, View] = {}
        self.details: dict[str, tuple[int, int, int]] = {}  # the last fields of each `OPERAND`
        ops, total = {line.operand: line.op for line in stages.lines}, 0
        for operand in stages.operands[len(program.operands) :]:
            over, op = operand.over or "row", ops.get(operand)
            dense = dense_view(shapes[over], operand.dtype)
            strides = tuple(
                step * (n > 1) for n, step in zip(dense.shape, dense.strides, strict=True)
            )
            self.views[operand.name] = dense._replace(shape=shape, strides=strides).permuted(
                task.order
            )
            count = prod(shape[dim] for dim in reduced_dims(over, len(shape), task.paired))
            self.details[operand.name] = dense.size, total, count * (op == "count")
            copies = pieces if op in ("sum", "max") else 1
            total += -(-copies * dense.size * ITEMSIZE[operand.dtype] // 64) * 64

        first = min((line.stage for line in stages.lines if line.op != "count"), default=-1)
        is_brief = first > pool.last_pause and not any(x.lines for x in stages.stages[: first + 1])
        if is_brief and pieces == 1 and size and total > max(4 * size, _SMALLEST_LOAN):
            pool.make_room(total)
            self.fields |= {"pool": pool.address, "borrow": compiled(borrow).address}
            self.addresses = [0] * len(self.details)
            return
        self._memory = _aligned(total).view(np.float64)
        self.addresses = [address_of(self._memory) + at for _, at, _ in self.details.values()]
        for length, at, count in self.details.values():
            self._memory[at // 8 : at // 8 + length * bool(count)] = count


def borrow(address: int, addresses: int) -> int:
    """It may wait for another tensor, whose work is always under way."""
    layout = record(address, LAYOUT, 0)
    pool, loan = pointer(layout.pool, np.int64), 0
    while exchange(layout.pool + 8 * (3 + loan), 1) != 0:
        loan = loan + 1 if loan + 1 < pool[0] else 0
    layout.lock, layout.done = layout.pool + 8 * (3 + loan), 0
    for k in range(layout.operand_count):
        operand = record(layout.operands, OPERAND, k)
        if operand.length != 0:
            place = pointer(addresses, np.int64)[k] = pool[1] + loan * pool[2] + operand.offset
            for i in range(operand.length if operand.count != 0 else 0):
                pointer(place, np.float64)[i] = operand.count
    return 0


@helper
def give_back(layout: Any) -> None:
    lock, layout.lock = layout.lock, 0
    exchange(lock, 0)


@helper
def _spread(line: Any, step: int, tile: Any, gap: int, count: int) -> None:
    if gap != 1 or step > 1:
        for i in range(count):
            tile[i * gap] = line[i * step]
    elif step == 0:
        value = line[0]
        for i in range(count):
            tile[i] = value
    else:
        for i in range(count):
            tile[i] = line[i]


@helper
def _gather(line: Any, step: int, tile: Any, gap: int, count: int, way: int) -> None:
    if way == MAXIMISE:
        for i in range(count):
            line[i * step] = tile[i * gap] if tile[i * gap] > line[i * step] else line[i * step]
    elif step == 0:
        total = 0.0
        for i in range(count if gap == 1 else 0):
            total = add_in_any_order(total, tile[i])
        for i in range(count if gap != 1 else 0):
            total += tile[i * gap]
        line[0] += total
    elif step == 1 and gap == 1:
        for i in range(count):
            line[i] += tile[i]
    else:
        for i in range(count):
            line[i * step] += tile[i * gap]


def transfer(address: int, k: int, base: int, tile: int, position: int, end: int, way: int) -> int:
    """Spread the line that is operand `k` over a tile, or join a tile's values to it.

    It takes long rows one by one. A cell, which is a short row or a small matrix, costs less when
    one element is taken from each of many.
    """
    layout = record(address, LAYOUT, 0)
    operand = record(layout.operands, OPERAND, k)
    shape, strides = pointer(layout.shape, np.int64), pointer(operand.strides, np.int64)
    last, size = layout.ndim - 1, operand.itemsize
    outer, cell = last, 1
    while outer > 0 and shape[outer] < _SHORT and cell * shape[outer] <= _LARGEST_CELL:
        outer, cell = outer - 1, cell * shape[outer]
    while position < end:
        cells = min((end - position) // cell, shape[outer] - position // cell % shape[outer])
        along, gap, count, starts = outer, cell, cells, cell
        if cells == 0 or position % cell != 0:
            along, gap, starts = last, 1, 1
            count = min(end - position, shape[last] - position % shape[last])
        step = strides[along] // size
        for start in range(starts):
            place, rest, at = base, position + start, tile + start * size
            for dim in range(last, 0, -1):
                place += rest % shape[dim] * strides[dim]
                rest //= shape[dim]
            place += rest * strides[0]
            if way != FETCH:
                _gather(pointer(place, np.float64), step, pointer(at, np.float64), gap, count, way)
            elif size == 4:
                _spread(pointer(place, np.float32), step, pointer(at, np.float32), gap, count)
            else:
                _spread(pointer(place, np.float64), step, pointer(at, np.float64), gap, count)
        tile, position = tile + count * starts * size, position + count * starts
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
                _gather(pointer(base, np.float64), np.int64(1), more, np.int64(1), length, way)
    scale = pointer(uniforms, np.float64)[0]
    if stage.is_last != 0 and scale != scale:
        if layout.lock != 0:
            give_back(layout)
        return 0
    if stage.row_kernel != 0:
        call(stage.row_kernel, (addresses, np.int64(0), layout.rows, uniforms, np.int64(0)))
    if stage.column_kernel != 0:
        call(stage.column_kernel, (addresses, np.int64(0), layout.columns, uniforms, np.int64(0)))
    return 0
