"""The array engine: runs programs with a framework's own operations.

It serves devices that have no kernels of ours, and steps that autograd must see through.
"""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from adamite.engines.memory import Dims, Sparse, Task, View
from adamite.ops import BLOCK, HALVES, Array, Operand, Ops
from adamite.program import Program


class ArrayOps(Ops):
    """`Ops` on a framework's arrays. Blocks are the rows of a two-dimensional array."""

    @abstractmethod
    def real(self, x: Array) -> Array:
        """This process's elements of `x`, with complex ones viewed as pairs."""

    @abstractmethod
    def permute(self, x: Array, order: Dims) -> Array: ...

    @abstractmethod
    def padded(self, x: Array, length: int) -> Array:
        """A new flat array: `x`, then zeros up to `length`."""

    @abstractmethod
    def arange(self, start: int, stop: int, like: Array) -> Array:
        """int32 values, which wrap past its range."""

    def flat(self, x: Array, order: Dims) -> Array:
        return self.permute(self.real(x), order).reshape(-1)

    def load(self, flat: Array, operand: Operand) -> Array:
        """A flat array, copied into the shape and dtype in which programs take it."""
        if operand.per_block:
            return self.padded(flat, len(flat)).reshape(-1, 1)
        x = self.padded(flat, -(-len(flat) // BLOCK) * BLOCK).reshape(-1, BLOCK)
        if operand.dtype in HALVES:
            x = self.bitcast(x, "int16")
        return x if operand.dtype in ("float32", "float64") else self.cast(x, "int32")

    def unload(self, x: Array, operand: Operand, length: int) -> Array:
        """The reverse of `load`."""
        x = x.reshape(-1)[:length]
        if operand.dtype in HALVES:
            return self.bitcast(self.cast(x, "int16"), operand.dtype)
        return self.cast(x, operand.dtype)

    def positions(self, start: int, length: int, like: Array) -> Array:
        return self.arange(start, start + -(-length // BLOCK) * BLOCK, like).reshape(-1, BLOCK)


def apply(
    xp: ArrayOps,
    program: Program,
    coefficients: Mapping[str, Array],
    arrays: Mapping[str, Array],
    order: Dims,
) -> dict[str, Array]:
    """New flat arrays for the operands that change, with elements in `order`."""
    operands = {operand.name: operand for operand in program.operands}
    flat = {
        name: xp.real(arrays[name]).reshape(-1)
        if operand.per_block
        else xp.flat(arrays[name], order)
        for name, operand in operands.items()
    }
    stored = {name: xp.load(flat[name], operand) for name, operand in operands.items()}
    weight = flat["weight"]
    position = xp.positions(0, len(weight), weight)
    if len(weight) % BLOCK:
        # Padding takes the gradient 1 where it would only spoil derivatives with √0.
        padding = (position >= len(weight)) & (not program.blocked)
        stored["gradient"] = xp.where(padding, 1, stored["gradient"])
    new = program.apply(xp, coefficients, stored, position)
    return {name: xp.unload(x, operands[name], len(flat[name])) for name, x in new.items()}


class ArrayBatch:
    """Steps mutable arrays one by one. `numbers` holds each group's hyperparameters."""

    def __init__(self, xp: Any, numbers: Sequence[Mapping[str, Array]]) -> None:
        self._xp, self._numbers = xp, numbers
        self._bound: list[tuple[Task, int, Array]] = []

    def bind(self, task: Task, twins: slice, gradient: Array, layout: View | Sparse | None) -> bool:
        self._bound.append((task, twins.start, gradient))
        return False

    def norm(self) -> Array:
        return self._xp.hypot([self._xp.norm(gradient) for *_, gradient in self._bound])

    def step(self, scale: Array) -> None:
        for task, twin, gradient in self._bound:
            self._step(task, twin, gradient, scale)

    def release(self) -> None:
        self._bound.clear()

    def _step(self, task: Task, twin: int, gradient: Array, scale: Array) -> None:
        xp, program, state = self._xp, task.program, task.states[twin]
        arrays = {"weight": task.weights[twin]} | {o.name: state[o.name] for o in program.state}
        if not (gradient.is_sparse and task.lazy) or program.blocked or program.averaged:
            self._update(task, twin, arrays | xp.densified(gradient, task.lazy), task.order, scale)
            return
        where, values = xp.entries(gradient)
        rows = {name: xp.real(array)[where] for name, array in arrays.items()}
        self._update(task, twin, rows | {"gradient": values}, tuple(range(values.ndim)), scale)
        for name, array in arrays.items():
            xp.real(array)[where] = rows[name]

    def _update(
        self, task: Task, twin: int, arrays: Mapping[str, Array], order: Dims, scale: Array
    ) -> None:
        xp, state = self._xp, task.states[twin]
        dtype = xp.dtype(arrays["gradient"])
        program = replace(task.program, gradient=dtype, masked="present" in arrays)
        anchor = state.get("step", task.weights[twin])
        given = self._numbers[task.groups[twin]]
        numbers = {name: xp.number(x, anchor) for name, x in given.items()}
        scalars = {name: xp.copy(state[name]) for name in program.scalars}
        coefficients, scalars = program.advance(xp, numbers, scalars, xp.number(scale, anchor))
        coefficients = {name: xp.number(x, anchor) for name, x in coefficients.items()}
        new = apply(xp, program, coefficients, arrays, order) | scalars

        flat = {*scalars, *(operand.name for operand in program.state if operand.per_block)}
        for name, value in new.items():
            target = (
                xp.real(state[name]) if name in flat else xp.permute(xp.real(arrays[name]), order)
            )
            value = value.reshape(target.shape)
            if not isinstance(scale, float):
                value = xp.where(xp.beside(scale == scale, target), value, target)
            target[...] = value
