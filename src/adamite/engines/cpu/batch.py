"""Lays tasks out as the table that the CPU's threads work through."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from math import hypot, inf, sqrt
from typing import Any

import numpy as np
from numpy.typing import NDArray

from adamite.engines.cpu import kernels, tiles, worker
from adamite.engines.cpu.native import address_of, compiled, row_addresses
from adamite.engines.cpu.threads import run_on_threads, thread_count
from adamite.engines.memory import Sparse, Tables, Task, View
from adamite.engines.trace import SHRINK, trace_step
from adamite.ops import BLOCK, Array
from adamite.program import Program

_SMALLEST_SHARE, _LARGEST_SHARE = 2**15, 2**18
"""Elements that a thread takes at a time. Cuts depend on sizes alone, never on the threads."""

_MOST_PIECES = 256
"""For one tensor. With a limit, a lazy step costs the same whatever the size of the table."""

# Elements for each thread, below which waking it costs more than it saves.
_WORTH_A_SPINNING_THREAD = 65536
WORTH_A_SLEEPING_THREAD = 262144

_TICKET, _READY, _MEASURING, _THREADS = range(4)


class CpuBatch:
    """`beside_torch` says that torch's own threads are the ones to use."""

    def __init__(self, tasks: Sequence[Task], tables: Tables, beside_torch: bool) -> None:
        gradients, numbers, _ = self._tables = tables
        self._beside_torch = beside_torch
        self._row_of = {task.index: row for row, task in enumerate(tasks)}
        self._programs = [task.program for task in tasks]
        self._layouts: dict[int, tuple[Program, bool, tiles.Layout]] = {}
        self._sparse: dict[int, int] = {}  # elements that a lazy row leaves alone, this step
        self._can_measure = False
        self._work = compiled(worker.work)

        programs = set(self._programs)
        self._operands = _address_table(
            tasks, [[o.name for o in p.operands] for p in self._programs]
        )
        self._scalars = _address_table(tasks, [list(p.scalars) for p in self._programs])
        width = max(len(trace_step(program).uniforms) for program in programs)
        self._coefficients = np.zeros((len(tasks), width))
        advance = {program: kernels.advance(program) for program in programs}

        self._rows = rows = np.zeros(len(tasks), worker.ROW)
        rows["gradient"] = row_addresses(gradients)[[task.index for task in tasks]]
        rows["numbers"] = row_addresses(numbers)[[task.group for task in tasks]]
        rows["operands"] = row_addresses(self._operands)
        rows["scalars"] = row_addresses(self._scalars)
        rows["operand_count"] = [len(program.operands) for program in self._programs]
        rows["scalar_count"] = [len(program.scalars) for program in self._programs]
        if rows["scalar_count"].max() > worker.MOST_SCALARS:
            raise NotImplementedError(f"a rule may keep at most {worker.MOST_SCALARS} scalars")
        rows["coefficients"] = row_addresses(self._coefficients)
        rows["advance"] = [advance[program] for program in self._programs]

        sizes = [task.views["weight"].size for task in tasks]
        self._size = sum(sizes)
        self._pieces, self._shares = _cut(sizes)
        self._sums = np.zeros((len(self._pieces), 2))
        self._job = job = np.zeros(1, worker.JOB)
        job["threads"] = 1
        job["row_count"], job["rows"] = len(rows), address_of(rows)
        job["share_count"], job["shares"] = len(self._shares) - 1, address_of(self._shares)
        job["pieces"], job["sums"] = address_of(self._pieces), address_of(self._sums)
        self._address = address_of(job)
        self._work_alone = self._work.with_argument(self._address)
        self._words = job.view(np.int64).data
        self._scale: Any = job["scale"].data

    def bind(self, task: Task, gradient: Array, layout: View | Sparse | None) -> bool:
        assert layout is not None
        index = self._row_of[task.index]
        sparse = isinstance(layout, Sparse)
        if isinstance(layout, Sparse):
            # Whole blocks, or every element, are visited: a mask shields those not present.
            masked = task.lazy and (task.program.blocked or task.program.averaged)
            program = _variant(task.program, layout.values.dtype.name, masked)
        else:
            layout = layout.permuted(task.order)
            program = _variant(task.program, layout.dtype, False)

        row = self._rows[index]
        row["step"] = kernels.step(program)
        if self._can_measure:
            row["squares"] = kernels.squares(program.gradient)
        self._programs[index] = program
        if isinstance(layout, View) and all(v.contiguous for v in (layout, *task.views.values())):
            row["walk"] = 0
            return True
        if not sparse or self._layouts.get(index, ())[:2] != (program, True):
            self._layouts[index] = program, sparse, tiles.Layout(task, program, layout)
        tiled = self._layouts[index][2]
        row["walk"], row["layout"] = compiled(tiles.walk).address, tiled.address
        if isinstance(layout, Sparse):
            self._tables.gradients[task.index] = tiled.take_entries(task, layout)
            # Scattered rows cost about as much as four times as many dense elements.
            spared = task.views["weight"].size - 4 * layout.values.size
            self._sparse[index] = spared if task.lazy and not program.averaged else 0
        return not sparse

    def norm(self) -> float:
        if not self._can_measure:
            dtypes = [program.gradient for program in self._programs]
            self._rows["squares"] = [kernels.squares(dtype) for dtype in dtypes]
            self._can_measure = True
        self._run(1, 1.0)
        sums = self._sums[:, 1]
        with np.errstate(over="ignore"):
            total = float(sums.sum())
        if total != inf:
            return sqrt(total)
        # Either a gradient is infinite, or the squares of float64 ones overflowed.
        self._run(1, SHRINK)
        wide = np.array([p.gradient == "float64" for p in self._programs])[self._pieces["row"]]
        return hypot(sqrt(sums[wide].sum()) / SHRINK, sqrt(sums[~wide].sum()))

    def step(self, scale: Array) -> None:
        if (scale := float(scale)) == scale:
            self._run(0, scale)

    @property
    def memory(self) -> list[NDArray[Any]]:
        """The arrays that a step writes to or that point at tensors. The job is first."""
        tables = self._operands, self._scalars, self._coefficients, *self._tables[:2]
        return [self._job, self._rows, *tables]

    def release(self) -> None:
        for index in self._sparse:
            self._layouts[index][2].drop_entries()
        self._sparse.clear()

    def _run(self, measuring: int, scale: float) -> None:
        words = self._words
        words[_TICKET] = words[_READY] = 0
        words[_MEASURING], self._scale[0] = measuring, scale
        worth = _WORTH_A_SPINNING_THREAD if self._beside_torch else WORTH_A_SLEEPING_THREAD
        size = self._size - sum(self._sparse.values()) if self._sparse else self._size
        if size < 2 * worth or (threads := thread_count()) < 2:
            self._work_alone()
        else:
            # OpenMP rebuilds its team when the count changes, so it gets torch's own.
            threads = threads if self._beside_torch else min(threads, size // worth)
            words[_THREADS] = threads
            run_on_threads(self._work, self._address, threads, self._beside_torch)


@cache
def _variant(program: Program, gradient: str, masked: bool) -> Program:
    return replace(program, gradient=gradient, masked=masked)


def _address_table(tasks: Sequence[Task], names: Sequence[Sequence[str]]) -> NDArray[np.int64]:
    table = np.zeros((len(tasks), max(map(len, names)) + 1), np.int64)  # one spare, for a mask
    for row, task, wanted in zip(table, tasks, names, strict=True):
        row[: len(wanted)] = [task.views[n].address if n in task.views else 0 for n in wanted]
    return table


def _cut(sizes: Sequence[int]) -> tuple[NDArray[Any], NDArray[np.int64]]:
    """Cut tensors into pieces on block boundaries, and gather the pieces into shares."""
    share = min(max(sum(sizes) // (256 * BLOCK) * BLOCK, _SMALLEST_SHARE), _LARGEST_SHARE)
    pieces, shares, load = [], [0], 0
    for row, size in enumerate(sizes):
        length = max(share, -(-size // (_MOST_PIECES * BLOCK)) * BLOCK)
        for first in range(0, size, length):
            count = min(length, size - first)
            pieces.append((row, first, count))
            load += count
            if load >= share:
                shares.append(len(pieces))
                load = 0
    if load:
        shares.append(len(pieces))
    return np.array(pieces, worker.PIECE), np.array(shares, np.int64)
