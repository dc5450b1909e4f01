"""Cuts tensors into batches of about a chunk: small ones packed together, large ones in slabs."""

from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, lru_cache
from itertools import pairwise
from math import prod
from typing import Any

import numpy as np

from adamite.engines.portable.arrays import MutableOps
from adamite.engines.portable.frame import Frame
from adamite.engines.portable.stage import Arrays, Batch
from adamite.engines.stages import Reduction
from adamite.ops import BLOCK, Array, Operand
from adamite.spec import Dims, StateSpec, inverse, permute

_SLACK = 8  # how many times its blocks a packed batch's table of sums may hold


class StoredBatch(Batch):
    """A batch whose arrays are updated in place."""

    places: slice
    """Its tensors, among those of the `Arrays`."""
    continues = False
    """Whether an earlier batch had the start of its tensor."""

    @abstractmethod
    def store(self, arrays: Arrays, operand: Operand, value: Array) -> None: ...

    def views(self, arrays: Arrays, operand: Operand) -> Sequence[Array]:
        """Its elements, where they lie."""
        return arrays[operand.name][self.places]


class Whole(Frame, StoredBatch):
    """One tensor in its own shape, or `where` its sparse gradient has entries."""

    _xp: MutableOps
    places = slice(0, 1)
    where: tuple[Array, ...] | None = None
    parameter: Array = None  # which may be one process's part of a larger one

    def _on_whole(self, function: Callable[[Array], Array], x: Array) -> Array:
        return self._xp.on_whole(function, x, self.parameter)

    def load(self, arrays: Arrays, operand: Operand) -> Array:
        x = arrays[operand.name][0]
        if self.where is not None and operand.name != "gradient":
            x = x[self.where]
        elif not isinstance(x, np.ndarray):
            x = x * 1  # a copy, which autograd needs, and which has a quantized subclass's values
        return super().load({operand.name: [x]}, operand)

    def store(self, arrays: Arrays, operand: Operand, value: Array) -> None:
        target, value = arrays[operand.name][0], self.unloaded(value, operand)
        if self.where is None:
            self._xp.fill(target, value)
        else:
            target[self.where] = value.view(target.dtype)


class Slab(Frame, StoredBatch):
    """The elements of one tensor from `start` to `stop`, counted in its order."""

    _xp: MutableOps

    def __init__(
        self, xp: MutableOps, spec: StateSpec, like: Array, place: int, start: int, stop: int
    ) -> None:
        super().__init__(xp, (stop - start,), spec.program.blocked, like, start=start)
        self._spec, self._stop = spec, stop
        self.places, self.continues = slice(place, place + 1), start > 0

    def views(self, arrays: Arrays, operand: Operand) -> Sequence[Array]:
        xp, (x,), start, stop = self._xp, arrays[operand.name][self.places], self._start, self._stop
        x = xp.real(x) if operand.packed else xp.permute(xp.real(x), self._spec.order)
        span = operand.span(start, stop)
        if xp.is_contiguous(x) or x.ndim == 1:
            return [x.reshape(-1)[span]]
        return [x[box] for box in _boxes(tuple(x.shape), span.start, span.stop)]

    def load(self, arrays: Arrays, operand: Operand) -> Array:
        parts = [x.reshape(-1) for x in self.views(arrays, operand)]
        return self.loaded(parts[0] if len(parts) == 1 else self._xp.concatenate(parts), operand)

    def store(self, arrays: Arrays, operand: Operand, value: Array) -> None:
        flat, start = self.unloaded(value, operand), 0
        for part in self.views(arrays, operand):
            size = prod(part.shape)
            self._xp.fill(part, flat[start : start + size].reshape(part.shape))
            start += size

    def spread(self, uniform: Array) -> Array:
        return uniform[self.places.start] if uniform.ndim else uniform


def _boxes(shape: Dims, start: int, stop: int) -> Iterator[tuple[int | slice, ...]]:
    """Indices that together select a range of an array's elements, in row-major order."""
    inner = prod(shape[1:])
    while start < stop:
        row, offset = divmod(start, inner)
        if whole := 0 if offset else (stop - start) // inner:
            yield (slice(row, row + whole),)
            start += whole * inner
        else:
            end = min(inner, offset + stop - start)
            yield from ((row, *box) for box in _boxes(shape[1:], offset, end))
            start += end - offset


class Scratch:
    """A flat buffer for each operand, which packed batches use one after another."""

    def __init__(self, xp: MutableOps, like: Array) -> None:
        self._xp, self._like, self.blocks = xp, like, 0
        self._buffers: dict[Operand, Array] = {}

    def buffer(self, operand: Operand, blocks: int) -> Array:
        """Call it only once `self.blocks` is the most that any batch has."""
        width = 1 if operand.per_block else BLOCK
        if operand not in self._buffers:
            self._buffers[operand] = self._xp.table(
                (self.blocks * width,), self._like, operand.dtype
            )
        return self._buffers[operand][: blocks * width]


class Packed(StoredBatch):
    """Whole tensors, copied side by side into scratch buffers. Each starts a block."""

    def __init__(
        self, xp: MutableOps, specs: Sequence[StateSpec], like: Array, first: int, scratch: Scratch
    ) -> None:
        self._xp, self._specs, self._like, self._scratch = xp, specs, like, scratch
        self.places = slice(first, first + len(specs))
        self._sizes = np.array([spec.size for spec in specs], np.int64)
        self._counts = -(-self._sizes // BLOCK)
        self._firsts, self._blocks = self._counts.cumsum() - self._counts, int(self._counts.sum())
        self._padded = bool((self._sizes % BLOCK).any())
        self._frame = Frame(xp, (self._blocks, BLOCK), False, like)
        self._windows: dict[Operand, tuple[Array, list[Array]]] = {}
        scratch.blocks = max(scratch.blocks, self._blocks, 1)

    def _windows_of(self, operand: Operand) -> tuple[Array, list[Array]]:
        """The operand's lanes, and a view of them in the shape of each tensor's array."""
        if operand not in self._windows:
            flat = self._scratch.buffer(operand, max(self._blocks, 1))
            width = 1 if operand.per_block else BLOCK
            views = [
                self._xp.window(flat, first * width, *_layout(spec.shape, spec.order, operand))
                for spec, first in zip(self._specs, self._firsts.tolist(), strict=True)
            ]
            self._windows[operand] = flat[: self._blocks * width].reshape(-1, width), views
        return self._windows[operand]

    def load(self, arrays: Arrays, operand: Operand) -> Array:
        lanes, views = self._windows_of(operand)
        if self._padded and self._specs[0].program.blocked and not operand.per_block:
            self._xp.fill(lanes, np.int64(0))  # another batch's values would set a block's scale
        if operand.every > 1:
            self._xp.fill(lanes, np.float32(np.nan))
        self._xp.copy_all(views, self.views(arrays, operand))
        return lanes if operand.per_block else self._frame.loaded(lanes, operand._replace(every=1))

    def store(self, arrays: Arrays, operand: Operand, value: Array) -> None:
        lanes, views = self._windows_of(operand)
        if not operand.per_block:
            value = self._frame.unloaded(value, operand._replace(every=1))
        self._xp.fill(lanes, value)
        self._xp.copy_all(self.views(arrays, operand), views)

    def on_matrices(self, function: Any, x: Array, *numbers: Array) -> Array:
        xp, spec, count = self._xp, self._specs[0], len(self._specs)
        there, back = ((0, *(dim + 1 for dim in x)) for x in (inverse(spec.order), spec.order))
        rows = x.reshape(count, -1)
        tensors = xp.permute(rows[:, : spec.size].reshape(count, *spec.ordered_shape), there)
        results = xp.permute(function(xp, tensors, *numbers), back).reshape(count, -1)
        if self._padded:
            found, results = results, xp.table(tuple(rows.shape), x, xp.dtype(x))
            results[:, : spec.size] = found
        return results.reshape(x.shape)

    def _for_each_block(self, values: Any) -> Array:
        return self._xp.upload(values.repeat(self._counts)[:, None], self._like)

    @cached_property
    def _owners(self) -> Array:
        return self._for_each_block(np.arange(self.places.start, self.places.stop))

    @cached_property
    def _ranges(self) -> tuple[Array, Array, Array]:
        """Each block's first position, the elements its tensor has from there, and 0 to 255."""
        starts = (np.arange(self._blocks) - self._firsts.repeat(self._counts)) * BLOCK
        left = self._sizes.repeat(self._counts) - starts
        first, rest, within = (
            self._xp.upload(x.astype(np.int32), self._like)
            for x in (starts[:, None], left[:, None], np.arange(BLOCK))
        )
        return first, rest, within

    def position(self) -> Array:
        return self._ranges[0] + self._ranges[2]

    def inside(self) -> Array:
        return self._ranges[2] < self._ranges[1] if self._padded else np.True_

    def spread(self, uniform: Array) -> Array:
        if not uniform.ndim:
            return uniform
        if isinstance(uniform, np.ndarray):
            return self._for_each_block(uniform[self.places])
        return uniform[self._owners]

    @cached_property
    def _blocks_of_tensors(self) -> tuple[Array, Array]:
        """A row of block numbers for each tensor, and which of them are real."""
        along = np.arange(self._counts.max())
        real = along < self._counts[:, None]
        numbers = (self._firsts[:, None] + along) * real
        return self._xp.upload(numbers, self._like), self._xp.upload(real, self._like)

    @cached_property
    def _element_counts(self) -> Array:
        return self._xp.upload(self._sizes.astype(np.float64), self._like)

    def reduce(self, reduction: Reduction, x: Array) -> Array:
        xp = self._xp
        if x is None and reduction.op == "count":
            return self._element_counts
        if x is None or not self._blocks:
            return np.float64(reduction.identity)
        # Adding into each tensor's place would take atomics, whose order varies from run to run.
        numbers, real = self._blocks_of_tensors
        by_block = xp.reduce_dims(reduction.op, self._frame.whole(x), (1,))[:, 0]
        table = xp.where(real, by_block[numbers], reduction.identity)
        return xp.reduce_dims(reduction.op, table, (1,))[:, 0]


@lru_cache(maxsize=4096)
def _layout(shape: Dims, order: Dims, operand: Operand) -> tuple[Dims, Dims]:
    """The shape of an operand's array, and strides that put its elements in order."""
    ordered = operand.shape(permute(shape, order))
    strides = tuple(operand.every * prod(ordered[dim + 1 :]) for dim in range(len(ordered)))
    return (ordered, strides) if operand.packed else (shape, permute(strides, inverse(order)))


def cut(
    xp: MutableOps, specs: Sequence[StateSpec], like: Array, scratch: Scratch
) -> Iterator[StoredBatch]:
    """Batches for tensors that come in order of size."""
    first, total, limit = 0, 0, xp.chunk // BLOCK
    for place, spec in enumerate(specs):
        total += -(-spec.size // BLOCK)
        if place + 1 < len(specs):
            more, count = -(-specs[place + 1].size // BLOCK), place + 2 - first
            if total + more <= limit and count * more <= _SLACK * limit:
                continue
        if place > first or not spec.size:
            yield Packed(xp, specs[first : place + 1], like, first, scratch)
        else:
            length = -(-total // -(-total // limit)) * BLOCK
            for start, stop in pairwise([*range(0, spec.size, length), spec.size]):
                yield Slab(xp, spec, like, place, start, stop)
        first, total = place + 1, 0
