"""Launches the Triton kernels on torch's current stream, without ever waiting for the device."""

from collections.abc import Callable, Sequence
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
from adamite.torch.transfers import keep_for_replay, send

_MOST_POOLED = 4096  # rows whose sums each program of a `prepare` kernel adds up by itself


def _upload(array: NDArray[Any], device: torch.device, target: Tensor | None = None) -> Tensor:
    given = torch.from_numpy(array)
    return send(given, torch.empty_like(given, device=device) if target is None else target)


def _on(device: torch.device) -> Any:
    return torch.cuda.device(device if device.type == "cuda" else -1)


def write_words(target: Tensor, words: NDArray[np.int64]) -> None:
    """A graph keeps a kernel's arguments, where a copy would reread host memory."""
    with _on(target.device):
        for start in range(0, len(words), source.WORDS_AT_ONCE):
            some = words[start : start + source.WORDS_AT_ONCE].tolist()
            kernels.write_words()[(1,)](target[start:], *some, **kernels.SMALL)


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

    def run(self, stage: int, engine: TritonEngine) -> None:
        count, program = len(self.rows), self.program
        given = self._table, self._width, engine.gradients
        parts, totals = ((table, table.shape[1]) for table in (engine.parts, engine.totals))
        if self.stages.stages[stage].prepare.outputs:
            prepare = kernels.prepare(program, stage)[(-(-count // source.ROWS_AT_ONCE),)]
            cells = engine.numbers, engine.scale, engine.overall, *parts, engine.pooled, *totals
            prepare(*given, count, *cells, self.uniforms, **kernels.SMALL)
        if self._tiles:
            kernel = kernels.elementwise(program, stage)[(self._tiles,)]
            kernel(*given, self._row_of_tile, self.uniforms, self._sums, **kernels.ELEMENTWISE)
        if self.stages.stages[stage].sums:
            join = kernels.join_tiles(program, stage)[(count,)]
            join(*given, self._sums, *parts, *totals, **kernels.SMALL)


class TritonEngine(Engine):
    """It leaves weights with gaps and lazy sparse steps to the portable engine.

    `passes` tries a program's kernels on a device. The programs of its tasks have passed.
    """

    def __init__(
        self,
        xp: Any,
        tables: Tables,
        device: torch.device,
        passes: Callable[[Program, torch.device], bool],
    ) -> None:
        self._xp, self._tables, self._device, self._passes = xp, tables, device, passes
        self.joins_alone = len(tables.gradients) <= _MOST_POOLED
        self.pooled = 0
        """How many rows of `parts` the kernels are to pool, if they do not read `overall`."""
        self._rows: dict[int, tuple[Program, Sequence[int]]] = {}
        self._launches: list[_Launch] | None = None
        self._copies: list[Tensor] = []
        self._captured = False

        # All that the host changes between steps is one buffer: numbers, addresses, the scale.
        count, self._split = len(tables.gradients), tables.numbers.size
        self._end = self._split + count
        length = -(-(self._end + 1) // source.WORDS_AT_ONCE) * source.WORDS_AT_ONCE
        self._words, self._sent = np.zeros(length, np.int64), b""
        self._buffer = torch.empty(length, dtype=torch.int64, device=device)
        self.numbers = self._buffer[: self._split].view(torch.float64)
        self.gradients = self._buffer[self._split : self._end]
        self.scale = self._sent_scale = self._buffer[self._end : self._end + 1].view(torch.float64)
        self._given_scale, self.overall = (
            self.scale.new_zeros(n) for n in (1, len(tables.overall) or 1)
        )
        identities = np.array([each.identity for each in tables.overall] or [0.0])
        self.parts = _upload(np.tile(identities, (count, 1)), device)
        self.totals = self.scale.new_zeros(count, tables.total_count or 1)

    def place(self, task: Task) -> None:
        if task.contiguous and not stages_of(task.program, True).needs_shape:
            words = np.column_stack([task.sizes, task.addresses]).tolist()
            self._rows.update(
                (row, (task.program, x)) for row, x in zip(task.rows, words, strict=True)
            )
            self._launches = None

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
        if view is None:
            shape = xp.real(self._tables.parameters[rows[0]]).shape
            gradient = xp.densified(*xp.entries(gradient), shape, False)["gradient"]
        program = replace(task.program, gradient=xp.dtype(gradient))
        if program != task.program and not self._passes(program, self._device):
            return Binding.DECLINED
        if not in_place:
            self._copies.append(gradient := xp.flat(gradient, task.order).contiguous())
            self._tables.gradients[rows[0]] = gradient.data_ptr() or 1
        for row in rows if in_place else rows[:1]:
            if self._rows[row][0].gradient != program.gradient:
                self._rows[row], self._launches = (program, self._rows[row][1]), None
        return Binding.BY_ADDRESS if in_place else Binding.ONCE

    def reduce(self, first: int, last: int, scale: Array, joining: bool) -> None:
        with _on(self._device):
            for launch in self._prepared(first, scale, joining):
                for stage in range(first, min(last + 1, len(launch.stages.stages) - 1)):
                    launch.run(stage, self)

    def finish(self, first: int, scale: Array, joining: bool) -> None:
        with _on(self._device):
            for launch in self._prepared(first, scale, joining):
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

    def _prepared(self, first_stage: int, scale: Array, joining: bool) -> list[_Launch]:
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
            self.scale = self._sent_scale
            if not isinstance(scale, float):
                self.scale = self._given_scale.copy_(scale.detach().reshape(1))
        self.pooled = len(self.parts) * joining
        return self._launches

    def _send(self, scale: float) -> None:
        tables, reals = self._tables, self._words.view(np.float64)
        reals[: self._split], reals[self._end] = tables.numbers.ravel(), scale
        self._words[self._split : self._end] = tables.gradients
        if self._xp.capturing():
            write_words(self._buffer, self._words)
            keep_for_replay(
                (
                    self._launches,
                    self._buffer,
                    self._given_scale,
                    self.overall,
                    self.parts,
                    self.totals,
                )
            )
            self._captured = True
        elif self._sent != (words := self._words.tobytes()) or self._captured:
            _upload(self._words, self._device, self._buffer)
            self._sent = words
        # NaN marks a hyperparameter that is a tensor on the device.
        for place in np.flatnonzero(np.isnan(reals[: self._split])).tolist():
            group, column = divmod(place, tables.numbers.shape[1])
            value = list(tables.values[group].values())[column]
            self.numbers[place].copy_(value.detach().reshape(()))
