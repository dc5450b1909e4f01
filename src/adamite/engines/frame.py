"""Runs programs on whole arrays of a host: NumPy's, torch's or JAX's."""

from abc import abstractmethod
from collections.abc import Callable, Mapping
from copy import copy
from math import prod
from typing import Self

from adamite.ops import BLOCK, HALVES, Array, Operand, Ops, Over, Reducer, scale_shape
from adamite.program import Outcome, Program
from adamite.spec import Dims, inverse, permute

Reduce = Callable[[Reducer, Over, Array], Array]


class ArrayOps(Ops):
    """`Ops` on a host's arrays. A block is the last dimension."""

    @abstractmethod
    def real(self, x: Array) -> Array:
        """This process's elements of `x`, with complex ones viewed as pairs."""

    @abstractmethod
    def permute(self, x: Array, order: Dims) -> Array: ...

    @abstractmethod
    def padded(self, x: Array, length: int) -> Array:
        """A new flat array: `x`, then zeros up to `length`."""

    @abstractmethod
    def positions(self, start: int, shape: Dims, like: Array) -> Array:
        """int32 values that count from `start` in row-major order, and wrap past its range."""

    def broadcast(self, x: Array, shape: Dims) -> Array:
        raise NotImplementedError

    def reduce_dims(self, op: Reducer, x: Array, dims: Dims) -> Array:
        """The sum, largest value or sum of squares, in the widest float. It keeps `dims`."""
        raise NotImplementedError

    def with_reductions(self, reduce: Reduce) -> Self:
        xp = copy(self)
        xp.reduce = reduce  # type: ignore[method-assign,assignment]
        return xp

    def flat(self, x: Array, order: Dims) -> Array:
        return self.permute(self.real(x), order).reshape(-1)


class Frame:
    """Moves real arrays between their own shape and the one that a program computes in.

    With blocks, that is `order`, padded and cut into blocks. Without, nothing moves, as a tensor
    subclass may offer little more than arithmetic.
    """

    def __init__(
        self,
        xp: ArrayOps,
        shape: Dims,
        blocked: bool,
        order: Dims | None = None,
        paired: bool = False,
    ) -> None:
        """`paired` says that the last dimension holds the parts of complex numbers."""
        self._xp, self._shape, self._blocked, self._paired = xp, tuple(shape), blocked, paired
        self._order = order if order and order != tuple(sorted(order)) else None
        self._ordered = permute(self._shape, self._order) if self._order else self._shape
        self._lanes = (*scale_shape(self._ordered), BLOCK) if blocked else self._shape

    def position(self, like: Array, start: int = 0) -> Array:
        if self._blocked:
            return self._xp.positions(start, self._lanes, like)
        return self._restored(self._xp.positions(start, self._ordered, like))

    def to_lanes(self, x: Array, packed: bool = False) -> Array:
        if not self._blocked:
            return x
        if self._order and not packed:
            x = self._xp.permute(x, self._order)
        if prod(self._lanes) > prod(self._shape):
            x = self._xp.padded(x.reshape(-1), prod(self._lanes))
        return x.reshape(self._lanes)

    def from_lanes(self, x: Array, packed: bool = False) -> Array:
        if not self._blocked:
            return x
        if prod(self._lanes) > prod(self._shape):
            x = x.reshape(-1)[: prod(self._shape)]
        x = x.reshape(self._ordered)
        return x if packed else self._restored(x)

    def _restored(self, x: Array) -> Array:
        return self._xp.permute(x, inverse(self._order)) if self._order else x

    def load(self, x: Array, operand: Operand) -> Array:
        """A stored array, in the shape and dtype in which programs take it."""
        if operand.per_block:
            return x.reshape((*self._lanes[:-1], 1))
        x = self.to_lanes(x, operand.packed)
        if operand.dtype in HALVES:
            x = self._xp.bitcast(x, "int16")
        return x if operand.dtype in ("float32", "float64") else self._xp.cast(x, "int32")

    def unload(self, x: Array, operand: Operand) -> Array:
        """The reverse of `load`."""
        x = x[..., 0] if operand.per_block else self.from_lanes(x, operand.packed)
        if operand.dtype in HALVES:
            return self._xp.bitcast(self._xp.cast(x, "int16"), operand.dtype)
        return self._xp.cast(x, operand.dtype)

    def gather(self, op: Reducer, over: Over, x: Array, present: Array = None) -> Array:
        """This array's part of a reduction. Rows and columns keep their dimensions."""
        xp = self._xp
        if op == "count":
            op, x = "sum", xp.broadcast(xp.cast(x == x, "float32") * 0 + 1, self._lanes)
        if present is not None:
            x = xp.where(present != 0, x, float("-inf") if op == "max" else 0.0)
        x = self.from_lanes(xp.broadcast(x, self._lanes))
        total = xp.reduce_dims(op, x, reduced_dims(over, len(self._shape), self._paired))
        return total if over in ("row", "column") else total.reshape(())

    def spread(self, over: Over, total: Array) -> Array:
        """A finished reduction, as a program takes it."""
        if over in ("row", "column"):
            return self.to_lanes(self._xp.broadcast(total, self._shape))
        return total

    def apply(
        self,
        xp: Ops,
        program: Program,
        coefficients: Mapping[str, Array],
        arrays: Mapping[str, Array],
    ) -> Outcome:
        """One step on real, stored arrays. `xp` has to supply the program's reductions."""
        operands = {operand.name: operand for operand in program.operands}
        stored = {name: self.load(arrays[name], operand) for name, operand in operands.items()}
        position = self.position(arrays["weight"]) if program.stochastic else None
        outcome = program.apply(xp, coefficients, stored, position)
        new = {name: self.unload(x, operands[name]) for name, x in outcome.arrays.items()}
        return outcome._replace(arrays=new)


def reduced_dims(over: Over, rank: int, paired: bool) -> Dims:
    """A row runs along the last dimension, and a column along the one before. A vector is a row."""
    last = rank - 1 - paired
    if over in ("row", "column"):
        along = last if over == "row" else last - 1
        return (*[along] * (along >= 0), *[rank - 1] * paired)
    return tuple(range(rank))
