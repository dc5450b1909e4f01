"""The array engine: runs programs with a framework's own operations.

It serves devices that have no kernels of ours, and steps that autograd must see through.
"""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import replace
from math import prod
from typing import Any

from adamite.engines.memory import Dims, Sparse, Task, View, inverse, permute
from adamite.formats.blocks import in_block_order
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

    def widened(self, x: Array, operand: Operand) -> Array:
        """An operand's values in the dtype in which programs take them."""
        if operand.dtype in HALVES:
            x = self.bitcast(x, "int16")
        return x if operand.dtype in ("float32", "float64") else self.cast(x, "int32")

    def narrowed(self, x: Array, operand: Operand) -> Array:
        """The reverse of `widened`."""
        if operand.dtype in HALVES:
            return self.bitcast(self.cast(x, "int16"), operand.dtype)
        return self.cast(x, operand.dtype)

    def load(self, flat: Array, operand: Operand) -> Array:
        """A flat array, copied into rows of one block and widened."""
        if operand.per_block:
            return self.padded(flat, len(flat)).reshape(-1, 1)
        x = self.padded(flat, -(-len(flat) // BLOCK) * BLOCK).reshape(-1, BLOCK)
        return self.widened(x, operand)

    def unload(self, x: Array, operand: Operand, length: int) -> Array:
        """The reverse of `load`."""
        return self.narrowed(x.reshape(-1)[:length], operand)

    def positions(self, start: int, length: int, like: Array) -> Array:
        return self.arange(start, start + -(-length // BLOCK) * BLOCK, like).reshape(-1, BLOCK)


def apply(
    xp: ArrayOps,
    program: Program,
    coefficients: Mapping[str, Array],
    arrays: Mapping[str, Array],
    order: Dims,
) -> dict[str, Array]:
    """New arrays for the operands that change. `order` is that of the elements' positions."""
    operands = {operand.name: operand for operand in program.operands}
    real = {name: xp.real(arrays[name]) for name in operands}
    shape = permute(tuple(real["weight"].shape), order)
    if not program.blocked:
        # Tensor subclasses may offer little more than arithmetic. The product is also a copy,
        # which autograd needs as the array is about to be overwritten.
        stored = {name: xp.widened(x * 1, operands[name]) for name, x in real.items()}
        position = None
        if program.stochastic:
            position = xp.arange(0, prod(shape), real["weight"]).reshape(shape)
            position = xp.permute(position, inverse(order))
        new = program.apply(xp, coefficients, stored, position)
        return {name: xp.narrowed(x, operands[name]) for name, x in new.items()}

    turned = {name for name, operand in operands.items() if not in_block_order(operand)}
    flat = {
        name: xp.flat(x, order) if name in turned else x.reshape(-1) for name, x in real.items()
    }
    stored = {name: xp.load(flat[name], operand) for name, operand in operands.items()}
    new = program.apply(xp, coefficients, stored, xp.positions(0, prod(shape), flat["weight"]))
    new = {name: xp.unload(x, operands[name], len(flat[name])) for name, x in new.items()}
    return {
        name: xp.permute(x.reshape(shape), inverse(order))
        if name in turned
        else x.reshape(real[name].shape)
        for name, x in new.items()
    }


class ArrayBatch:
    """Steps mutable arrays one by one. `numbers` holds each group's hyperparameters."""

    def __init__(self, xp: Any, numbers: Sequence[Mapping[str, Array]]) -> None:
        self._xp, self._numbers = xp, numbers
        self._bound: list[tuple[Task, int, Any, Array]] = []

    def bind(
        self, task: Task, twins: slice, gradient: Array, layout: View | Sparse | None, state: Any
    ) -> bool:
        self._bound.append((task, twins.start, state, gradient))
        return False

    def norm(self) -> Array:
        return self._xp.hypot([self._xp.norm(gradient) for *_, gradient in self._bound])

    def step(self, scale: Array) -> None:
        for bound in self._bound:
            self._step(*bound, scale)

    def release(self) -> None:
        self._bound.clear()

    def _step(self, task: Task, twin: int, state: Any, gradient: Array, scale: Array) -> None:
        xp, program = self._xp, task.program
        arrays = {
            name: state[name] for name in (*program.scalars, *(o.name for o in program.state))
        }
        arrays["weight"] = task.weights[twin]
        if not (gradient.is_sparse and task.lazy) or program.blocked or program.averaged:
            self._update(task, twin, arrays | xp.densified(gradient, task.lazy), task.order, scale)
            return
        where, values = xp.entries(gradient)
        rows = {
            name: xp.real(x)[where] for name, x in arrays.items() if name not in program.scalars
        }
        self._update(
            task, twin, arrays | rows | {"gradient": values}, tuple(range(values.ndim)), scale
        )
        for name, row in rows.items():
            xp.real(arrays[name])[where] = row

    def _update(
        self, task: Task, twin: int, arrays: Mapping[str, Array], order: Dims, scale: Array
    ) -> None:
        xp, dtype = self._xp, self._xp.dtype(arrays["gradient"])
        program = replace(task.program, gradient=dtype, masked="present" in arrays)
        anchor = arrays.get("step", task.weights[twin])
        given = self._numbers[task.groups[twin]]
        numbers = {name: xp.number(x, anchor) for name, x in given.items()}
        scalars = {name: xp.copy(xp.number(arrays[name], anchor)) for name in program.scalars}
        coefficients, scalars = program.advance(xp, numbers, scalars, xp.number(scale, anchor))
        coefficients = {name: xp.number(x, anchor) for name, x in coefficients.items()}

        for name, value in (apply(xp, program, coefficients, arrays, order) | scalars).items():
            target = xp.real(arrays[name])
            if not isinstance(scale, float):
                value = xp.where(xp.beside(scale == scale, target), value, target * 1)
            target.copy_(value)
