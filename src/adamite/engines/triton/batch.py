"""Launches the Triton kernels on torch's current stream, without ever waiting for the device."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from adamite.engines.array import ArrayBatch
from adamite.engines.memory import Sparse, Tables, Task, View
from adamite.engines.trace import SHRINK, trace_step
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
    """The twins, of any tasks, that share one program. `source` describes the table."""

    def __init__(
        self, program: Program, twins: Sequence[tuple[Task, int]], number_count: int
    ) -> None:
        self.program = program
        device = twins[0][0].weights[0].device
        sizes = np.array([task.views["weight"].size for task, _ in twins], np.int64)
        tiles = -(-sizes // source.TILE)
        rows = [
            [size, first, task.indices[k], task.groups[k] * number_count, *task.addresses[k]]
            for (task, k), size, first in zip(twins, sizes, tiles.cumsum() - tiles, strict=True)
        ]
        self.table = _upload(np.array(rows, np.int64), device)
        self.row_of_tile = _upload(np.arange(len(rows), dtype=np.int32).repeat(tiles), device)
        width = len(trace_step(program).uniforms)
        self.coefficients = torch.empty(len(rows), width, dtype=torch.float64, device=device)
        self.tensors = self.table, self.row_of_tile, self.coefficients
        self._rows, self._width, self._tiles = len(rows), len(rows[0]), int(tiles.sum())

    def norm(self, gradients: Tensor, scale: Tensor) -> Tensor:
        sums = scale.new_empty(self._tiles)
        self._over_tiles(kernels.squares(self.program.gradient), gradients, scale, sums)
        return sums.sum().sqrt()

    def step(self, gradients: Tensor, scale: Tensor, numbers: Tensor) -> None:
        arguments = self.table, self._width, gradients, scale, numbers, self._rows
        grid = (-(-self._rows // source.ROWS_AT_ONCE),)
        kernels.advance(self.program)[grid](*arguments, self.coefficients, **kernels.OPTIONS)
        self._over_tiles(kernels.step(self.program), gradients, scale, self.coefficients)

    def _over_tiles(self, kernel: Any, gradients: Tensor, scale: Tensor, out: Tensor) -> None:
        if self._tiles:
            arguments = self.table, self._width, gradients, scale, self.row_of_tile, out
            kernel[(self._tiles,)](*arguments, **kernels.OPTIONS)


class TritonBatch:
    """`rest` takes what the kernels do not: weights with gaps, and lazy sparse steps."""

    def __init__(self, xp: Any, tasks: Sequence[Task], tables: Tables, rest: ArrayBatch) -> None:
        self._xp, self._tables, self._rest = xp, tables, rest
        self._device = tasks[0].weights[0].device
        dense = (task for task in tasks if all(v.contiguous for v in task.views.values()))
        # In the order of the parameters, so that a norm does not depend on which are twins.
        twins = {index: (task, k) for task in dense for k, index in enumerate(task.indices)}
        self._twins = dict(sorted(twins.items()))
        self._dtypes = {index: task.program.gradient for index, (task, _) in twins.items()}
        self._launches: list[_Launch] | None = None
        self._copies: list[Tensor] = []

        # All that can change between steps is one buffer: two scales, numbers, then addresses.
        split = 2 + tables.numbers.size
        length = -(-(split + len(tables.gradients)) // source.WORDS_AT_ONCE) * source.WORDS_AT_ONCE
        self._words, self._sent = np.zeros(length, np.int64), b""
        self._buffer = torch.empty(length, dtype=torch.int64, device=self._device)
        reals = self._buffer[:split].view(torch.float64)
        self._scale, self._shrink, self._numbers = reals[:1], reals[1:2], reals[2:]
        self._gradients = self._buffer[split:]
        if any(task.capturable for task in tasks) and not xp.capturing():
            with self._on_device():
                self._write_words()  # a kernel cannot be loaded during capture

    def bind(
        self, task: Task, twins: slice, gradient: Array, layout: View | Sparse | None, state: Any
    ) -> bool:
        xp, index = self._xp, task.indices[twins.start]
        if index not in self._twins or (layout is None and task.lazy):
            self._tables.gradients[index] = 0
            return self._rest.bind(task, twins, gradient, layout, state)
        in_place = isinstance(layout, View) and layout.permuted(task.order).contiguous
        if not in_place:
            gradient = xp.flat(xp.densified(gradient, False)["gradient"], task.order).contiguous()
            self._copies.append(gradient)
            self._tables.gradients[index] = gradient.data_ptr() or 1
        for each in task.indices[twins] if in_place else [index]:
            if self._dtypes[each] != xp.dtype(gradient):
                self._dtypes[each], self._launches = xp.dtype(gradient), None
        return in_place

    def norm(self) -> Array:
        with self._on_device():
            norms = [self._rest.norm()]
            for launch in self._prepared(1.0):
                norm = launch.norm(self._gradients, self._scale)
                if launch.program.gradient == "float64":
                    # Asking whether the squares overflowed would mean waiting for the answer.
                    shrunk = launch.norm(self._gradients, self._shrink)
                    norm = torch.where(norm.isinf(), shrunk / SHRINK, norm)
                norms.append(norm)
            return self._xp.hypot(norms)

    def step(self, scale: Array) -> None:
        with self._on_device():
            known = isinstance(scale, float)
            cell = self._scale if known else scale.detach().to(self._device)
            for launch in self._prepared(scale if known else 1.0):
                launch.step(self._gradients, cell, self._numbers)
            self._rest.step(scale)

    def release(self) -> None:
        self._copies.clear()
        self._rest.release()

    def _on_device(self) -> Any:
        return torch.cuda.device(self._device if self._device.type == "cuda" else -1)

    def _prepared(self, scale: float) -> list[_Launch]:
        """The launches, with the device's buffer brought up to date."""
        capturing, tables = self._xp.capturing(), self._tables
        if self._launches is None:
            if capturing:
                raise RuntimeError("take one ordinary step, with like gradients, before capturing")
            shared: dict[tuple[Program, str], list[tuple[Task, int]]] = {}
            for index, (task, k) in self._twins.items():
                shared.setdefault((task.program, self._dtypes[index]), []).append((task, k))
            self._launches = [
                _Launch(replace(program, gradient=dtype), twins, tables.numbers.shape[1])
                for (program, dtype), twins in shared.items()
            ]

        split = 2 + tables.numbers.size
        reals = self._words[:split].view(np.float64)
        reals[:2], reals[2:] = (scale, SHRINK), tables.numbers.ravel()
        self._words[split : split + len(tables.gradients)] = tables.gradients
        if capturing:
            self._write_words()
            kept = [x for launch in self._launches for x in launch.tensors]
            _CAPTURED.update((id(x), x) for x in (self._buffer, *kept))
        elif self._sent != (words := self._words.tobytes()) or id(self._buffer) in _CAPTURED:
            _upload(self._words, self._device, self._buffer)
            self._sent = words
        # NaN marks a hyperparameter that is a tensor on the device.
        for place in np.flatnonzero(np.isnan(reals[2:])).tolist():
            group, column = divmod(place, tables.numbers.shape[1])
            value = list(tables.values[group].values())[column]
            self._numbers[place].copy_(value.detach().reshape(()))
        return self._launches

    def _write_words(self) -> None:
        """A graph keeps a kernel's arguments, where a copy would reread host memory."""
        for start in range(0, len(self._words), source.WORDS_AT_ONCE):
            words = self._words[start : start + source.WORDS_AT_ONCE].tolist()
            kernels.write_words()[(1,)](self._buffer[start:], *words, num_warps=1)
