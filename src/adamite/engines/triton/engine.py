"""Launches the Triton kernels on torch's current stream, without ever waiting for the device."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from adamite.engines.memory import Binding, Engine, Rows, Tables, Task, View
from adamite.engines.stages import stages_of
from adamite.engines.triton import kernels, source
from adamite.ops import Array
from adamite.program import Program

_CAPTURED: dict[int, Tensor] = {}
"""Tables that a CUDA graph may still replay from. Nothing tells us when a graph is gone."""


def _upload(array: NDArray[Any], device: torch.device, target: Tensor | None = None) -> Tensor:
    """Copy in stream order. torch reuses a pinned buffer only once its copy has finished."""
    given = torch.from_numpy(array)
    staged = torch.empty_like(given, pin_memory=device.type == "cuda").copy_(given)
    target = torch.empty_like(given, device=device) if target is None else target
    return target.copy_(staged, non_blocking=True)


class _Launch:
    """The tensors that share one program. `source` describes the table."""

    def __init__(
        self, program: Program, rows: dict[int, Sequence[int]], tables: Tables, device: torch.device
    ) -> None:
        """`rows` has each one's size, and then its addresses."""
        self.program, self.rows, self.stages = program, list(rows), stages_of(program, True)
        sizes = np.array([words[0] for words in rows.values()], np.int64)
        tiles = -(-sizes // source.TILE)
        table = [
            [words[0], first, row, tables.groups[row] * tables.numbers.shape[1], *words[1:]]
            for (row, words), first in zip(rows.items(), tiles.cumsum() - tiles, strict=True)
        ]
        self._width, self._tiles = len(table[0]), int(tiles.sum())
        self._table = _upload(np.array(table, np.int64), device)
        self._row_of_tile = _upload(np.arange(len(rows), dtype=np.int32).repeat(tiles), device)
        shapes = (
            (len(rows), self.stages.uniform_count),
            (self._tiles * len(self.stages.reductions) + 1,),
        )
        self.uniforms, self._sums = (
            torch.empty(x, dtype=torch.float64, device=device) for x in shapes
        )
        self.tensors = self._table, self._row_of_tile, self.uniforms, self._sums

    def run(self, stage: int, engine: "TritonEngine") -> None:
        count, program, options = len(self.rows), self.program, kernels.OPTIONS
        given = self._table, self._width, engine.gradients
        totals = engine.totals, engine.totals.shape[1]
        if self.stages.stages[stage].prepare.outputs:
            prepare = kernels.prepare(program, stage)[(-(-count // source.ROWS_AT_ONCE),)]
            prepare(*given, count, engine.numbers, engine.common, *totals, self.uniforms, **options)
        if self._tiles:
            kernel = kernels.elementwise(program, stage)[(self._tiles,)]
            kernel(*given, self._row_of_tile, self.uniforms, self._sums, **options)
        if self.stages.stages[stage].sums:
            parts = engine.parts, engine.parts.shape[1]
            kernels.join_tiles(program, stage)[(count,)](
                *given, self._sums, *parts, *totals, **options
            )


class TritonEngine(Engine):
    """It leaves weights with gaps, lazy sparse steps and sums over lines to the array engine."""

    def __init__(self, xp: Any, tables: Tables, device: torch.device) -> None:
        self._xp, self._tables, self._device = xp, tables, device
        self._rows: dict[int, tuple[Program, Sequence[int]]] = {}
        self._launches: list[_Launch] | None = None
        self._copies: list[Tensor] = []
        self._can_be_captured = False

        # All that the host changes between steps is one buffer: numbers, addresses, the scale.
        count, self._split = len(tables.gradients), tables.numbers.size
        self._end = self._split + count
        length = -(-(self._end + 1) // source.WORDS_AT_ONCE) * source.WORDS_AT_ONCE
        self._words, self._sent = np.zeros(length, np.int64), b""
        self._buffer = torch.empty(length, dtype=torch.int64, device=device)
        self.numbers = self._buffer[: self._split].view(torch.float64)
        self.gradients = self._buffer[self._split : self._end]
        self.common = self._buffer[self._end : self._end + 1].view(torch.float64)
        self._scale, self._own = self.common, self.common.new_zeros(1 + len(tables.overall))
        self.overall = self._own[1:]
        self.parts = self._own.new_zeros(count, len(tables.overall) or 1)
        self.totals = self._own.new_zeros(count, tables.total_count or 1)

    def place(self, task: Task) -> None:
        if task.contiguous and not stages_of(task.program, True).lines:
            words = np.column_stack([task.sizes, task.addresses]).tolist()
            self._rows.update(
                (row, (task.program, x)) for row, x in zip(task.rows, words, strict=True)
            )
            self._launches = None
        if task.capturable and not self._can_be_captured and not self._xp.capturing():
            with self._on_device():
                self._write_words()  # a kernel cannot be loaded during capture
            self._can_be_captured, self._sent = True, b""

    def drop(self, rows: Rows) -> None:
        for row in rows:
            if self._rows.pop(row, None):
                self._launches = None

    def bind(
        self, task: Task, rows: Rows, gradient: Array, view: View | None, state: Any
    ) -> Binding:
        xp = self._xp
        if rows[0] not in self._rows or (view is None and task.lazy):
            return Binding.DECLINED
        in_place = view is not None and view.permuted(task.order).contiguous
        if not in_place:
            gradient = xp.flat(xp.densified(gradient, False)["gradient"], task.order).contiguous()
            self._copies.append(gradient)
            self._tables.gradients[rows[0]] = gradient.data_ptr() or 1
        dtype = xp.dtype(gradient)
        for row in rows if in_place else rows[:1]:
            program, words = self._rows[row]
            if program.gradient != dtype:
                self._rows[row], self._launches = (replace(program, gradient=dtype), words), None
        return Binding.BY_ADDRESS if in_place else Binding.ONCE

    def reduce(self, first: int, last: int, scale: Array, joining: bool) -> None:
        with self._on_device():
            for launch in self._prepared(first, scale):
                for stage in range(first, min(last + 1, len(launch.stages.stages) - 1)):
                    launch.run(stage, self)

    def finish(self, first: int, scale: Array, joining: bool) -> None:
        with self._on_device():
            for launch in self._prepared(first, scale):
                count = len(launch.stages.stages)
                for stage in range(min(first, count - 1), count):
                    launch.run(stage, self)

    def report(self, row: int | None, column: int) -> Array:
        for launch in self._launches or ():
            for k, each in enumerate(launch.rows):
                if self._tables.gradients[each] and row in (None, each):
                    return launch.uniforms[k, column]
        return None

    def release(self) -> None:
        self._copies.clear()

    def _on_device(self) -> Any:
        return torch.cuda.device(self._device if self._device.type == "cuda" else -1)

    def _prepared(self, first_stage: int, scale: Array) -> list[_Launch]:
        """The launches. For a step's first stage, the device's tables are brought up to date."""
        if self._launches is None:
            if self._xp.capturing():
                raise RuntimeError("take one ordinary step, with like gradients, before capturing")
            shared: dict[Program, dict[int, Sequence[int]]] = {}
            for row, (program, words) in sorted(self._rows.items()):
                shared.setdefault(program, {})[row] = words
            self._launches = [_Launch(*pair, self._tables, self._device) for pair in shared.items()]
        if first_stage == 0:
            self._send(scale if isinstance(scale, float) else 1.0)
            # The scale goes beside what the device itself computes, where there is any such.
            apart = isinstance(scale, float) and not self._tables.overall
            self.common = self._scale if apart else self._own
            if not apart:
                given = self._scale if isinstance(scale, float) else scale.detach().reshape(1)
                self._own[:1].copy_(given)
        return self._launches

    def _send(self, scale: float) -> None:
        tables, reals = self._tables, self._words.view(np.float64)
        reals[: self._split], reals[self._end] = tables.numbers.ravel(), scale
        self._words[self._split : self._end] = tables.gradients
        if self._xp.capturing():
            self._write_words()
            kept = [x for launch in self._launches or () for x in launch.tensors]
            _CAPTURED.update(
                (id(x), x) for x in (self._buffer, self._own, self.parts, self.totals, *kept)
            )
        elif self._sent != (words := self._words.tobytes()) or id(self._buffer) in _CAPTURED:
            _upload(self._words, self._device, self._buffer)
            self._sent = words
        # NaN marks a hyperparameter that is a tensor on the device.
        for place in np.flatnonzero(np.isnan(reals[: self._split])).tolist():
            group, column = divmod(place, tables.numbers.shape[1])
            value = list(tables.values[group].values())[column]
            self.numbers[place].copy_(value.detach().reshape(()))

    def _write_words(self) -> None:
        """A graph keeps a kernel's arguments, where a copy would reread host memory."""
        for start in range(0, len(self._words), source.WORDS_AT_ONCE):
            words = self._words[start : start + source.WORDS_AT_ONCE].tolist()
            kernels.write_words()[(1,)](self._buffer[start:], *words, num_warps=1)
