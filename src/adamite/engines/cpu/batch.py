"""Lays tasks out as the table that the CPU's threads work through."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from itertools import accumulate
from math import hypot, inf, sqrt
from typing import Any

import numpy as np
from numpy.typing import NDArray

from adamite.engines.cpu import kernels, tiles, worker
from adamite.engines.cpu.native import address_of, compiled, row_addresses
from adamite.engines.cpu.threads import run_on_threads, thread_count
from adamite.engines.memory import Sparse, Tables, Task, View
from adamite.engines.trace import SHRINK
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
        self._layouts: dict[int, tuple[Program, bool, tiles.Layout]] = {}
        self._sparse: dict[int, int] = {}  # elements that a lazy row leaves alone, this step
        self._can_measure = False
        self._work = compiled(worker.work)

        # Rows follow the order of the parameters, so a norm does not depend on which are twins.
        indices = np.array([index for task in tasks for index in task.indices])
        groups = [group for task in tasks for group in task.groups]
        counts, order = [len(task.indices) for task in tasks], indices.argsort()
        row_of, starts = order.argsort(), [0, *accumulate(counts)]
        self._rows_of = {
            t: row_of[k : k + len(t.indices)] for t, k in zip(tasks, starts, strict=False)
        }

        def each_row(values: Sequence[Any], dtype: Any = np.int64) -> NDArray[Any]:
            return np.array(values, dtype).repeat(counts)[order]

        programs = [task.program for task in tasks]
        if max(len(program.scalars) for program in programs) > worker.MOST_SCALARS:
            raise NotImplementedError(f"a rule may keep at most {worker.MOST_SCALARS} scalars")
        # The gradient, the other operands, the scalars, and a spare word for a mask.
        self._addresses = np.zeros((len(order), max(len(t.views) for t in tasks) + 2), np.int64)
        for task, places in self._rows_of.items():
            self._addresses[places, 1 : 1 + len(task.views)] = task.addresses
        width = max(map(kernels.coefficient_count, programs))
        self._coefficients = np.zeros((len(order), width))
        self._dtypes = each_row([program.gradient for program in programs], object)

        self._rows = rows = np.zeros(len(order), worker.ROW)
        rows["gradient"] = row_addresses(gradients)[indices[order]]
        rows["numbers"] = row_addresses(numbers)[groups][order]
        rows["operands"] = row_addresses(self._addresses)
        rows["operand_count"] = each_row([len(program.operands) for program in programs])
        rows["scalars"] = rows["operands"] + 8 * rows["operand_count"]
        rows["scalar_count"] = each_row([len(program.scalars) for program in programs])
        rows["alone"] = each_row([bool(program.scalar_dtypes) for program in programs])
        rows["coefficients"] = row_addresses(self._coefficients)
        rows["advance"] = each_row([kernels.advance(program) for program in programs])

        sizes = each_row([task.views["weight"].size for task in tasks])
        self._size = int(sizes.sum())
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

    def bind(
        self,
        task: Task,
        twins: slice,
        gradient: Array,
        layout: View | Sparse | None,
        state: object = None,
    ) -> bool:
        assert layout is not None
        if isinstance(layout, Sparse):
            self._bind_sparse(task, twins.start, layout)
            return False
        layout, places = layout.permuted(task.order), self._rows_of[task][twins]
        program, tiled = _variant(task.program, layout.dtype, False), None
        if not all(view.contiguous for view in (layout, *task.views.values())):
            tiled = tiles.Layout(task, program, layout)
            self._layouts.update(dict.fromkeys(places.tolist(), (program, False, tiled)))
        self._use(places, program, tiled)
        return True

    def _bind_sparse(self, task: Task, twin: int, entries: Sparse) -> None:
        # Whole blocks, or every element, are visited: a mask shields those not present.
        masked = task.lazy and (task.program.blocked or task.program.averaged)
        program = _variant(task.program, entries.values.dtype.name, masked)
        place = int(self._rows_of[task][twin])
        if self._layouts.get(place, ())[:2] != (program, True):
            self._layouts[place] = program, True, tiles.Layout(task, program, entries)
        tiled = self._layouts[place][2]
        self._use(place, program, tiled)
        self._tables.gradients[task.indices[twin]] = tiled.take_entries(task, entries)
        # Scattered rows cost about as much as four times as many dense elements.
        spared = task.views["weight"].size - 4 * entries.values.size
        self._sparse[place] = spared if task.lazy and not program.averaged else 0

    def _use(self, places: Any, program: Program, tiled: tiles.Layout | None) -> None:
        rows = self._rows
        rows["step"][places], self._dtypes[places] = kernels.step(program), program.gradient
        if self._can_measure:
            rows["squares"][places] = kernels.squares(program.gradient)
        rows["walk"][places] = compiled(tiles.walk).address if tiled else 0
        rows["layout"][places] = tiled.address if tiled else 0

    def norm(self) -> float:
        if not self._can_measure:
            self._rows["squares"] = [kernels.squares(dtype) for dtype in self._dtypes]
            self._can_measure = True
        self._run(1, 1.0)
        sums = self._sums[:, 1]
        with np.errstate(over="ignore"):
            total = float(sums.sum())
        if total != inf:
            return sqrt(total)
        # Either a gradient is infinite, or the squares of float64 ones overflowed.
        self._run(1, SHRINK)
        wide = (self._dtypes == "float64")[self._pieces["row"]]
        return hypot(sqrt(sums[wide].sum()) / SHRINK, sqrt(sums[~wide].sum()))

    def step(self, scale: Array) -> None:
        if (scale := float(scale)) == scale:
            self._run(0, scale)

    @property
    def memory(self) -> list[NDArray[Any]]:
        """The arrays that a step writes to or that point at tensors. The job is first."""
        tables = self._addresses, self._coefficients, *self._tables[:2]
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


def _cut(sizes: NDArray[np.int64]) -> tuple[NDArray[Any], NDArray[np.int64]]:
    """Cut tensors into pieces on block boundaries, and gather the pieces into shares."""
    share = min(max(int(sizes.sum()) // (256 * BLOCK) * BLOCK, _SMALLEST_SHARE), _LARGEST_SHARE)
    lengths = np.maximum(-(-sizes // (_MOST_PIECES * BLOCK)) * BLOCK, share)
    counts = -(-sizes // lengths)
    pieces = np.zeros(counts.sum(), worker.PIECE)
    pieces["row"] = rows = np.arange(len(sizes)).repeat(counts)
    pieces["first"] = (np.arange(len(rows)) - (counts.cumsum() - counts)[rows]) * lengths[rows]
    pieces["count"] = np.minimum(lengths[rows], sizes[rows] - pieces["first"])
    share_of = (pieces["count"].cumsum() - pieces["count"]) // share
    starts = np.flatnonzero(share_of[1:] != share_of[:-1]) + 1
    return pieces, np.concatenate([[0], starts, [len(pieces)]])
