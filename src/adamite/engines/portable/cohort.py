"""Rows that share a program. What each needs once is computed for all, as vectors."""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import numpy as np

from adamite.engines.memory import Engine, Rows, Tables
from adamite.engines.portable.arrays import MutableOps
from adamite.engines.portable.batches import StoredBatch
from adamite.engines.portable.evaluate import is_number
from adamite.engines.portable.stage import Arrays, Prepared, listing_of
from adamite.engines.stages import SCALE, Cell, Reduction, stages_of
from adamite.ops import Array
from adamite.program import Program


class Delegate(Protocol):
    """The host's own operation for a program's step. One serves one cohort."""

    def accepts(
        self, numbers: Mapping[str, Array], scalars: Mapping[str, Array], scale: Array
    ) -> bool:
        """Whether it can take a step with these values, some of which may be on a device."""

    def squares(self, gradients: Sequence[Array]) -> Array:
        """The sum of each one's squares."""

    def step(
        self,
        batches: Sequence[StoredBatch],
        arrays: Arrays,
        numbers: Mapping[str, Array],
        scalars: Mapping[str, Array],
        scale: Array,
    ) -> None:
        """It changes the arrays, and leaves the scalars."""


class Delegates(Protocol):
    def has(self, program: Program) -> bool:
        """Whether the host has this step, for arrays of one dtype and one dense layout."""

    def make(self, program: Program, count: int, like: Array) -> Delegate:
        """For so many tensors on the device of `like`."""


class Vector:
    """A value for each of some tensors, with a view of each, to copy to or from all at once."""

    def __init__(self, xp: MutableOps, shapes: Sequence[Any], like: Array, dtype: str) -> None:
        self._xp, self.values = xp, xp.table((len(shapes),), like, dtype)
        self.views = [
            xp.window(self.values, k, tuple(shape), (1,) * len(shape))
            for k, shape in enumerate(shapes)
        ]


class Cohort:
    """`engine` has the tables of reductions. With a `delegate`, the rows are of one group."""

    def __init__(
        self,
        xp: MutableOps,
        tables: Tables,
        program: Program,
        rows: Rows,
        batches: Sequence[StoredBatch],
        like: Array,
        delegate: Delegate | None = None,
    ) -> None:
        self._like = like
        self._xp, self._tables, self._batches, self._delegate = xp, tables, batches, delegate
        self.program, self.rows, self.stages = program, rows, stages_of(program, True)
        self._groups = np.unique(tables.groups[rows])
        self._operands = {operand.name: operand for operand in program.operands}
        self._vectors: dict[str, Vector] = {}
        self._places: dict[int, Array] = {}
        self.differentiable, self.needs_real_views = False, True
        self.lines: dict[Reduction, Array] = {}
        self.reports: dict[str, Array] = {}
        self.arrays: dict[str, Sequence[Array]] = {}
        """This step's arrays and scalars. The engine sets them, and clears them after it."""

    def run(self, engine: Engine, stage: int, scale: Array) -> None:
        xp, listing, delegate = self._xp, listing_of(self.program, stage), self._delegate
        arrays = self.arrays | {line.operand.name: [x] for line, x in self.lines.items()}
        scalars = {
            name: self._scalar(name) for name in self.program.scalars if listing.reads_scalars
        }
        numbers = self._numbers() if listing.cells else {}
        given = {"scalars": [*scalars.values()], "numbers": [*numbers.values()]}

        def read(cell: Cell) -> Array:
            if cell == SCALE:
                return np.float64(scale) if isinstance(scale, float) else self._number(scale)
            if cell.table in given:
                return given[cell.table][cell.column]
            if cell.table == "common":
                return self._held(engine.overall[cell.column - 1])
            return self._held(engine.totals[self._rows_of(None), cell.column])

        if delegate and not listing.is_last:
            return self._measure(engine, delegate)
        if delegate:
            prepared = listing.prepare(xp, read, whole=False)
            if delegate.accepts(numbers, scalars, factor := prepared.reports["scale"]):
                delegate.step(self._batches, arrays, numbers, scalars, factor)
                return self._keep(prepared)
        prepared = listing.prepare(xp, read)
        for batch in self._batches:
            outputs, sums = listing.run(xp, batch, arrays, prepared.uniforms)
            for name in list(outputs):
                batch.store(arrays, self._operands[name], outputs.pop(name))
            for reduction, value in sums.items():
                self._note(engine, reduction, value, batch)
        return self._keep(prepared)

    def _measure(self, engine: Engine, delegate: Delegate) -> None:
        """A delegate's only earlier stage is the norm for clipping, whose second sum stays zero."""
        self._note(engine, self.stages.overall[0], delegate.squares(self.arrays["gradient"]), None)

    def _note(
        self, engine: Engine, reduction: Reduction, value: Array, batch: StoredBatch | None
    ) -> None:
        if reduction.is_line:
            self.lines[reduction] = value
            return
        xp, table = self._xp, engine.parts if reduction.over == "all" else engine.totals
        place = self._rows_of(batch), reduction.column
        value = xp.upload(value, table) if isinstance(value, np.generic | np.ndarray) else value
        if batch and batch.continues:
            value = (
                xp.maximum(value, table[place]) if reduction.op == "max" else value + table[place]
            )
        table[place] = value

    def _rows_of(self, batch: StoredBatch | None) -> Array:
        """An index for a batch's rows, or for all, that need not be sent to a device again."""
        if (key := id(batch)) not in self._places:
            rows = self.rows[batch.places] if batch else self.rows
            one = slice(rows[0], rows[0] + 1)
            self._places[key] = self._xp.upload(np.array(rows), self._like) if rows[1:] else one
        return self._places[key]

    def _held(self, x: Array) -> Array:
        """A copy of values for each row, or one number if the host can see that all are equal."""
        x = x if isinstance(x, np.ndarray) else self._xp.settled(x)
        if isinstance(x, np.ndarray):
            return x.flat[0] if x.size == 1 or (x == x[0]).all() else x.copy()
        return x if is_number(x) else self._xp.copy(x.reshape(()) if len(self.rows) == 1 else x)

    def _number(self, x: Array) -> Array:
        xp = self._xp
        x = xp.settled(x.reshape(()))
        return np.float64(x) if isinstance(x, np.generic | np.ndarray) else xp.beside(x, self._like)

    def _numbers(self) -> dict[str, Array]:
        """Groups with a hyperparameter that has to stay a tensor have cohorts of their own."""
        tables, names = self._tables, self.program.numbers
        if len(self._groups) > 1:
            columns = tables.numbers[tables.groups[self.rows]].T
            return {name: self._held(x) for name, x in zip(names, columns, strict=False)}
        values = tables.values[self._groups[0]]
        return {
            name: np.float64(x) if isinstance(x := values[name], float | int) else self._number(x)
            for name in names
        }

    def _scalar(self, name: str) -> Array:
        xp, cells = self._xp, self.arrays[name]
        if len(cells) == 1:
            return self._held(cells[0])
        if name not in self._vectors:
            shapes = [x.shape for x in cells]
            self._vectors[name] = Vector(xp, shapes, cells[0], self.program.scalar_dtype(name))
        xp.copy_all(self._vectors[name].views, cells)
        return self._held(self._vectors[name].values)

    def _keep(self, prepared: Prepared) -> None:
        xp, self.reports = self._xp, prepared.reports
        for name, value in prepared.scalars.items():
            if len(cells := self.arrays[name]) == 1:
                xp.fill(cells[0], value)
            else:
                xp.fill(self._vectors[name].values, value)
                xp.copy_all(cells, self._vectors[name].views)
