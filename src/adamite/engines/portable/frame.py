"""Moves a tensor's arrays between their own shape and the one that a program computes in."""

from collections.abc import Callable
from math import prod
from typing import Any

import numpy as np

from adamite.engines.portable.arrays import ArrayOps
from adamite.engines.portable.evaluate import is_number
from adamite.engines.portable.stage import Arrays, Batch
from adamite.engines.stages import Reduction, line_shape, reduced_dims
from adamite.ops import BLOCK, HALVES, Array, Operand, scale_shape
from adamite.spec import Dims, inverse, permute


class Frame(Batch):
    """One real array's elements, as a batch.

    With blocks, its lanes are the array in `order`, padded and cut into blocks. Without, nothing
    moves, as a tensor subclass may offer little more than arithmetic.
    """

    def __init__(
        self,
        xp: ArrayOps,
        shape: Dims,
        blocked: bool,
        like: Array,
        order: Dims | None = None,
        paired: bool = False,
        start: int = 0,
        line_dims: tuple[int, int] = (-2, -1),
    ) -> None:
        """`like` is an array on its device, and `start` the position of its first element.

        `paired` says that the last dimension holds the parts of complex numbers.
        """
        self._xp, self._shape, self._blocked, self._paired = xp, tuple(shape), blocked, paired
        self._like, self._start, self._line_dims = like, start, line_dims
        self._order = order if order and order != tuple(sorted(order)) else None
        self._ordered = permute(self._shape, self._order) if self._order else self._shape
        self._lanes = (*scale_shape(self._ordered), BLOCK) if blocked else self._shape

    def position(self) -> Array:
        if self._blocked:
            return self._xp.positions(self._start, self._lanes, self._like)
        return self._restored(self._xp.positions(self._start, self._ordered, self._like))

    def inside(self) -> Array:
        return np.True_

    def spread(self, uniform: Array) -> Array:
        return uniform

    def to_lanes(self, x: Array, packed: bool = False) -> Array:
        if not self._blocked:
            return x
        if self._order and not packed:
            x = self._xp.permute(x, self._order)
        if prod(self._lanes) > prod(self._shape):
            x = self._xp.padded(x.reshape(-1), prod(self._lanes))
        return x.reshape(self._lanes)

    def from_lanes(self, x: Array, packed: bool = False) -> Array:
        x = self.whole(x)
        if not self._blocked:
            return x
        if prod(self._lanes) > prod(self._shape):
            x = x.reshape(-1)[: prod(self._shape)]
        x = x.reshape(self._ordered)
        return x if packed else self._restored(x)

    def whole(self, x: Array) -> Array:
        """A value in every lane, of what may be the same in many."""
        x = self._xp.upload(x, self._like) if is_number(x) else x
        return x if x.shape == self._lanes else self._xp.broadcast(x, self._lanes)

    def _restored(self, x: Array) -> Array:
        return self._xp.permute(x, inverse(self._order)) if self._order else x

    def load(self, arrays: Arrays, operand: Operand) -> Array:
        x = arrays[operand.name][0]
        if operand.over and self._blocked:
            x = self._xp.broadcast(x, self._shape)
        return self.loaded(x, operand)

    def line(self, arrays: Arrays, operand: Operand) -> Array:
        return self._xp.cast(arrays[operand.name][0] * 1, operand.dtype).reshape(
            self._line_shape(operand.over)
        )

    def on_matrices(self, function: Any, x: Array, *numbers: Array) -> Array:
        def of_one(tensor: Array) -> Array:
            return function(self._xp, tensor[None], *numbers)[0]

        return self.to_lanes(self._on_whole(of_one, self.from_lanes(x)))

    def _on_whole(self, function: Callable[[Array], Array], x: Array) -> Array:
        return function(x)

    def _samples(self, x: Array, every: int) -> Array:
        return x.reshape(-1)[-self._start % every :: every]

    def _line_shape(self, over: Any) -> Dims:
        return line_shape(over, self._shape, self._paired, self._line_dims)

    def loaded(self, x: Array, operand: Operand) -> Array:
        """A stored array, in the shape and dtype in which programs take it."""
        if operand.per_block:
            return x.reshape((*self._lanes[:-1], 1))
        if operand.every > 1:
            xp: Any = self._xp  # only a host with arrays that it can write keeps samples
            samples, x = x, xp.table(self._shape, self._like, operand.dtype)
            xp.fill(x, np.float32(np.nan))
            xp.fill(self._samples(x, operand.every), samples)
        x = self.to_lanes(x, operand.packed)
        if operand.dtype in HALVES:
            x = self._xp.bitcast(x, "int16")
        return self._xp.cast(x, operand.dtype if operand.dtype in _WIDE else "int32")

    def unloaded(self, x: Array, operand: Operand) -> Array:
        """The reverse of `loaded`."""
        if operand.over:
            return x.reshape(operand.shape(self._shape[: len(self._shape) - self._paired]))
        x = x[..., 0] if operand.per_block else self.from_lanes(x, operand.packed)
        x = self._samples(x, operand.every) if operand.every > 1 else x
        if operand.dtype in HALVES:
            return self._xp.bitcast(self._xp.cast(x, "int16"), operand.dtype)
        return self._xp.cast(x, operand.dtype)

    def reduce(self, reduction: Reduction, x: Array) -> Array:
        """Rows and columns keep their dimensions."""
        dims = reduced_dims(reduction.over, len(self._shape), self._paired, self._line_dims)
        if x is None:
            count = prod(self._shape[dim] for dim in dims)
            total = np.float64(count if reduction.op == "count" else reduction.identity)
            if not reduction.is_line:
                return total
            return self._xp.broadcast(
                self._xp.upload(total, self._like), self._line_shape(reduction.over)
            )
        total = self._xp.reduce_dims(reduction.op, self.from_lanes(x), dims)
        return total if reduction.is_line else total.reshape(())


_WIDE = ("float32", "float64")
