"""The CPU engine: keeps a row for each parameter in the tables that its threads work through."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from adamite.engines.cpu import entries, kernels, lines, reductions, tiles, worker
from adamite.engines.cpu.loops import LANES
from adamite.engines.cpu.native import address_of, compiled, offset_of
from adamite.engines.cpu.tables import ITEM, JOB, JOB_TABLES, ROW
from adamite.engines.cpu.threads import run_on_threads, thread_count
from adamite.engines.memory import Binding, Engine, Rows, Sparse, Tables, Task, View
from adamite.ops import BLOCK, Array
from adamite.program import Program

_SMALLEST_CHUNK, _LARGEST_BATCH = 2**15, 2**18
_MOST_CHUNKS = 256
"""For one tensor. With a limit, a lazy step costs the same whatever the size of the table."""

# Elements for each thread, below which waking it costs more than it saves.
_WORTH_A_SPINNING_THREAD = 65536
WORTH_A_SLEEPING_THREAD = 262144

_TICKET, _READY, _FIRST, _LAST, _FINISHING, _JOINING, _ORDERED, _THREADS = range(8)
_FIRST_ROW = offset_of(JOB, "first_row") // 8
_TO_THE_END = 2**30


class CpuEngine(Engine):
    """`beside_torch` says that torch's own threads are the ones to use."""

    takes_entries = joins_alone = True

    def __init__(self, tables: Tables, beside_torch: bool, lanes: int = LANES) -> None:
        count = len(tables.gradients)
        self._tables, self._beside_torch, self._lanes = tables, beside_torch, lanes
        self._job, self._rows = np.zeros(1, JOB), np.zeros(count, ROW)
        self._programs, self._layout_addresses = self._rows["program"], self._rows["layout"]
        self._rows["numbers"] = (
            address_of(tables.numbers) + tables.numbers.strides[0] * tables.groups
        )
        self._layouts: dict[int, tiles.Layout] = {}
        self._pool = lines.Pool(tables.last_pause)
        self._entries: list[int] = []  # this step's sparse gradients, for `entries.sort`
        self._held: list[object] = []
        self._spared = 0  # elements that lazy rows leave alone, this step
        self._sizes, self._size = tables.sizes.copy(), 0
        self._owned = np.zeros(count, np.int64)  # the sizes of this engine's rows
        self._last_stage = tables.last_stage

        self._common = np.ones(1 + len(tables.overall))
        self.overall = self._common[1:]
        self._scale: Any = self._common.data
        self._words = self._job.view(np.int64).data
        self._set(threads=1, row_count=count, rows=address_of(self._rows))
        self._set(gradients=address_of(tables.gradients), common=address_of(self._common))
        self.parts = self._table("part", np.zeros((count, len(tables.overall) or 1)))
        self.totals = self._table("total", np.zeros((count, tables.total_count or 1)))
        self._addresses = self._uniforms = self._partials = np.zeros((count, 0))
        self._items: NDArray[Any] | None = None
        if self._last_stage:
            self._set(reduce=compiled(reductions.reduce).address)
        if tables.overall:
            self._set(join=compiled(reductions.join).address)
        self.address, self._work = address_of(self._job), compiled(worker.work)
        self._work_alone = self._work.with_argument(self.address)

    def _set(self, **fields: int) -> None:
        for name, value in fields.items():
            self._words[_WORD_OF[name]] = value

    def _table(self, name: str, table: NDArray[Any]) -> NDArray[Any]:
        plural = name + ("es" if name.endswith("s") else "s")
        self._set(**{plural: address_of(table), f"{name}_bytes": table.shape[1] * 8})
        return table

    def place(self, task: Task) -> None:
        program, rows = task.program, task.rows
        stages = kernels.stages(program)
        if (
            len(program.scalars) > worker.MOST_SCALARS
            or len(stages.reductions) > reductions.MOST_SUMS
        ):
            raise NotImplementedError(
                f"a rule may keep {worker.MOST_SCALARS} scalars, and take "
                f"{reductions.MOST_SUMS} reductions"
            )
        # A word is spare, for the mask of a lazy step.
        first, width = len(program.scalars), len(program.scalars) + len(stages.operands) + 1
        if width > self._addresses.shape[1]:
            wider = np.zeros((len(self._rows), width), np.int64)
            wider[:, : self._addresses.shape[1]] = self._addresses
            self._addresses = self._table("address", wider)
        if stages.uniform_count > self._uniforms.shape[1]:
            self._uniforms = self._table(
                "uniform", np.zeros((len(self._rows), stages.uniform_count))
            )
        arrays = task.addresses.shape[1] - first
        self._addresses[rows, :first] = task.addresses[:, arrays:]
        self._addresses[rows, first + 1 : first + 1 + arrays] = task.addresses[:, :arrays]
        self._owned[rows] = task.sizes
        self._size = -1
        if self._items is None or (self._sizes[rows] != task.sizes).any():
            self._sizes[rows], self._items = task.sizes, None

    def drop(self, rows: Rows) -> None:
        self._programs[rows] = self._owned[rows] = 0
        self._size = -1
        for row in rows if self._layouts else ():
            self._layouts.pop(row, None)

    def bind(
        self, task: Task, rows: Rows, gradient: Array, view: View | None, state: Any
    ) -> Binding:
        assert view is not None
        program, view = _variant(task.program, view.dtype, False), view.permuted(task.order)
        is_flat = task.contiguous and view.contiguous and not program.sampled
        if is_flat and not kernels.stages(program).lines:
            self._use(rows, program, None)
        elif not kernels.stages(program).lines:
            self._use(
                rows, program, tiles.Layout(task.of_shape(view.shape), program, view, self._pool)
            )
        else:
            for row in rows:  # each has lines of its own
                self._use([row], program, tiles.Layout(task, program, view, self._pool))
        return Binding.BY_ADDRESS

    def bind_entries(self, task: Task, row: int, shape: Sequence[int], given: Sparse) -> bool:
        if not entries.keeps_runs(given.leading, task.order):
            given = entries.scattered(given, tuple(shape) + (2,) * task.paired)
        layout = self._layouts.get(row)
        is_new = layout is None or layout.form != (given.dtype, given.leading)
        if layout is None or is_new:
            # Whole blocks, or every element, are visited: a mask shields those not present.
            whole_only = task.program.blocked or task.program.averaged
            masked = task.lazy and bool(whole_only or kernels.stages(task.program).lines)
            program = _variant(task.program, given.dtype, masked)
            whole = tuple(shape) + (2,) * task.paired
            shaped = task.of_shape(tuple(whole[dim] for dim in task.order))
            self._use([row], program, layout := tiles.Layout(shaped, program, given, self._pool))
        self._entries += row, layout.address, given.count, given.indices, given.values
        self._held.append(given.memory)
        if layout.skips:
            # Scattered rows cost about as much as four times as many dense elements.
            self._spared += layout.size - 4 * given.count * layout.run
        return is_new

    def check_entries(self) -> int | None:
        if not self._entries:
            return None
        bad, scratch = entries.sort(self._entries, address_of(self._tables.gradients))
        self._held.append(scratch)
        self._entries = []
        return bad

    def _use(self, rows: Rows, program: Program, layout: tiles.Layout | None) -> None:
        self._programs[rows] = kernels.program_record(program, self._lanes)
        if layout is None and not self._layouts:
            self._layout_addresses[rows] = 0
            return
        self._layout_addresses[rows] = layout.address if layout else 0
        for row in rows:
            self._layouts.pop(row, None)
        if layout:
            self._layouts.update(dict.fromkeys(rows, layout))
            self._set(walk=compiled(tiles.walk).address)
            first = len(program.scalars) + len(program.operands)
            for k, address in enumerate(layout.lines.addresses if layout.lines else ()):
                self._addresses[rows, first + k] = address

    def reduce(self, first: int, last: int, scale: Array, joining: bool) -> None:
        self._run(first, last, scale, joining)

    def finish(self, first: int, scale: Array, joining: bool) -> None:
        self._run(first, _TO_THE_END, scale, joining)

    def report(self, row: int | None, column: int) -> Array:
        row = self._words[_FIRST_ROW] if row is None else row
        return None if row < 0 or not self._programs[row] else self._uniforms.item(row, column)

    def release(self) -> None:
        if self._held:
            self._entries, self._held, self._spared = [], [], 0

    def memory(self, first: int) -> dict[str, NDArray[Any]]:
        """A job for the stages from `first`, then the tables that it and its rows point to."""
        self.select(first, _TO_THE_END, False)
        own = {"gradients": self._tables.gradients, "totals": self.totals, "parts": self.parts}
        tables = {name: own[name] if name in own else vars(self)[f"_{name}"] for name in JOB_TABLES}
        return {"job": self._job, **tables, "numbers": self._tables.numbers}

    def select(self, first: int, last: int, joining: bool) -> None:
        """Make the job ready to run these stages."""
        if self._items is None:
            self._cut()
        words = self._words
        words[_TICKET] = words[_READY] = 0
        if self._last_stage or not words[_FINISHING]:
            words[_FIRST], words[_LAST], words[_JOINING] = first, last, joining
            words[_FINISHING], words[_ORDERED] = (
                last == _TO_THE_END,
                first < min(last, self._last_stage),
            )

    def _run(self, first: int, last: int, scale: Array, joining: bool) -> None:
        self.select(first, last, joining)
        self._scale[0] = float(scale)
        if self._size < 0:
            self._size = int(self._owned.sum())
        worth = _WORTH_A_SPINNING_THREAD if self._beside_torch else WORTH_A_SLEEPING_THREAD
        size = self._size - self._spared
        if size >= 2 * worth and self._tables.absent[0]:
            size = int(self._owned[self._tables.present()].sum()) - self._spared
        if size < 2 * worth or (threads := thread_count()) < 2:
            self._work_alone()
        else:
            # OpenMP rebuilds its team when the count changes, so it gets torch's own.
            threads = threads if self._beside_torch else min(threads, size // worth)
            self._words[_THREADS] = threads
            run_on_threads(self._work, self.address, threads, self._beside_torch)

    def _cut(self) -> None:
        """Cut tensors into chunks on block boundaries, and gather the items into batches.

        A tensor's chunks depend on its size alone, and so do the bits of its sums.
        """
        sizes, stages = self._sizes, self._tables.stage_counts
        lengths = np.maximum(-(-sizes // (_MOST_CHUNKS * BLOCK)) * BLOCK, _SMALLEST_CHUNK)
        chunks = np.maximum(-(-sizes // lengths), 1)
        firsts, counts = chunks.cumsum() - chunks, chunks * stages
        self._rows["first_chunk"], self._rows["chunk_count"] = firsts, chunks

        items = np.zeros(counts.sum(), ITEM)
        items["row"] = rows = np.arange(len(sizes)).repeat(counts)
        places = np.arange(len(rows)) - (counts.cumsum() - counts)[rows]
        items["stage"], chunk = np.divmod(places, chunks[rows])
        if self._tables.total_count:
            # A stage starts where the last one ended, as that much of the tensor is still in cache.
            chunk = np.where(items["stage"] & 1, chunks[rows] - 1 - chunk, chunk)
        items["chunk"], items["first"] = firsts[rows] + chunk, chunk * lengths[rows]
        items["count"] = count = np.minimum(lengths[rows], sizes[rows] - items["first"])

        total = int(sizes.sum())
        batch_of = (count.cumsum() - count) // min(
            max(total // 256, _SMALLEST_CHUNK), _LARGEST_BATCH
        )
        starts = batch_of[1:] != batch_of[:-1]
        if self._tables.total_count:
            # One thread runs all the stages of a tensor that is small enough to stay in cache.
            starts &= (places[1:] == 0) | (sizes[rows[1:]] > total // (8 * thread_count()))
            starts |= (places[1:] == 0) & (sizes[rows[:-1]] >= _SMALLEST_CHUNK // 2)
        self._batches = np.concatenate([[0], np.flatnonzero(starts) + 1, [len(items)]])
        width = len(self._tables.overall) + self._tables.total_count
        self._partials = self._table(
            "partial", np.zeros((chunks.sum() if width else 1, width or 1))
        )
        self._set(
            items=address_of(items),
            batches=address_of(self._batches),
            batch_count=len(self._batches) - 1,
        )
        self._items = items


_WORD_OF = {name: k for k, name in enumerate(JOB.names or ())}


@cache
def _variant(program: Program, gradient: str, masked: bool) -> Program:
    return replace(program, gradient=gradient, masked=masked)
