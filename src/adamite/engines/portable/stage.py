"""Runs one stage of a program on arrays. Every host does it this way."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

from adamite.engines.portable.arrays import ArrayOps
from adamite.engines.portable.evaluate import Listing
from adamite.engines.stages import Cell, Reduction, stages_of
from adamite.engines.trace import Node, Varies
from adamite.ops import Array, Operand
from adamite.program import Program

Arrays = Mapping[str, Sequence[Array]]
"""Under each operand's name, its real array for each of some tensors."""


class Batch(ABC):
    """Elements that go through a stage together, as arrays of one shape: its lanes."""

    @abstractmethod
    def load(self, arrays: Arrays, operand: Operand) -> Array: ...

    def line(self, arrays: Arrays, operand: Operand) -> Array:
        """A value for each row or each column, in a shape that broadcasts against its tensor."""
        raise NotImplementedError("only a batch that is one whole tensor has lines")

    @abstractmethod
    def on_matrices(self, function: Any, x: Array, *numbers: Array) -> Array:
        """As in `Ops`. Its tensors have to be whole, and of one shape and order."""

    @abstractmethod
    def position(self) -> Array: ...

    @abstractmethod
    def inside(self) -> Array:
        """False for padding that `reduce` would count."""

    @abstractmethod
    def spread(self, uniform: Array) -> Array:
        """Against the lanes, what has one value for all tensors or one for each."""

    @abstractmethod
    def reduce(self, reduction: Reduction, x: Array) -> Array:
        """Its tensors' parts of a reduction. `x` is None to count, or to add nothing."""


class Prepared(NamedTuple):
    """What a stage computes once for each tensor. Only the last has scalars and reports."""

    scalars: dict[str, Array]
    reports: dict[str, Array]
    uniforms: dict[int, Array]


class StageListing:
    def __init__(self, program: Program, stage: int) -> None:
        stages = stages_of(program, True)
        once, graph, sums, by_line = stages.stages[stage]
        self.is_last = stage == len(stages.stages) - 1
        self._operands = {operand.name: operand for operand in stages.operands}
        self._stored = {operand.name for operand in program.operands}
        self._scalars = list(program.scalars) * self.is_last
        self._reports = list(program.reports) * self.is_last
        lines = {line.operand.name: line for line in stages.lines}

        self._results: list[str | Reduction] = [lines.get(name, name) for name in graph.outputs]
        roots = [self._guarded(name, x) for name, x in graph.outputs.items()]
        summed = [(each, x) for each, (_, x) in zip(sums, graph.sums, strict=True)]
        self._results += [each for each, x in summed if x is not None]
        roots += [x for _, x in summed if x is not None]
        self._empty = [each for each, x in summed if x is None]
        self._empty += [x for x in stages.lines if (x.op, x.stage) == ("count", stage)]
        self._elementwise = Listing(roots, _is_given)
        self._line_outputs = {k: x for each in by_line.values() for k, x in each.outputs.items()}
        self._by_line = Listing(
            [self._guarded(*each) for each in self._line_outputs.items()], _is_given
        )
        given = {x.index: x for x in (*self._elementwise.given, *self._by_line.given)}.values()
        self._fixed = [x for x in given if x.varies == Varies.BY_CALL]
        self._uniforms = Listing(self._fixed)

        kept = [Cell("scalars", k) for k in range(len(self._scalars))]
        kept += [Cell("uniforms", k) for k in range(len(self._reports))]
        self._columns = [x.detail for x in self._uniforms.given]
        cells = [*kept, *(Cell("uniforms", k) for k in self._columns)]
        self._prepare = Listing([once.outputs[cell] for cell in cells])
        self._advance = Listing([once.outputs[cell] for cell in kept])
        self.cells: list[Cell] = [x.detail for x in self._prepare.given]
        self.reads_scalars = any(cell.table == "scalars" for cell in self.cells)
        self.reads = [x.detail for x in given if x.op == "load"]

    def _guarded(self, name: str, value: Node) -> Node:
        """A step whose scale is NaN stores what was there."""
        if not self.is_last or name not in self._stored:
            return value
        xp = value.tracer
        return xp.where(xp.uniform(0) == xp.uniform(0), value, xp.load(self._operands[name]))

    def prepare(self, xp: ArrayOps, read: Callable[[Cell], Array], whole: bool = True) -> Prepared:
        """Unless it is `whole`, it leaves out the uniforms."""
        values = iter((self._prepare if whole else self._advance).run(xp, lambda x: read(x.detail)))
        scalars = {name: next(values) for name in self._scalars}
        reports = {name: next(values) for name in self._reports}
        if not whole:
            return Prepared(scalars, reports, {})
        columns = dict(zip(self._columns, values, strict=True))
        fixed = self._uniforms.run(xp, lambda x: columns[x.detail])
        return Prepared(
            scalars, reports, dict(zip((x.index for x in self._fixed), fixed, strict=True))
        )

    def run(
        self, xp: ArrayOps, batch: Batch, arrays: Arrays, uniforms: Mapping[int, Array]
    ) -> tuple[dict[str, Array], dict[Reduction, Array]]:
        """The lanes of each array that changes, and the batch's part of each reduction."""

        def read(node: Node) -> Array:
            if node.op == "load":
                return batch.load(arrays, self._operands[node.detail])
            if node.varies == Varies.BY_CALL:
                return batch.spread(uniforms[node.index])
            return batch.position() if node.op == "position" else batch.inside()

        def read_line(node: Node) -> Array:
            is_load = node.op == "load"
            return batch.line(arrays, self._operands[node.detail]) if is_load else read(node)

        outputs, sums = {}, {each: batch.reduce(each, None) for each in self._empty}
        if self._line_outputs:
            lines = dict(zip(self._line_outputs, self._by_line.run(xp, read_line), strict=True))
            outputs = {name: x for name, x in lines.items() if name in self._stored}
            arrays = {**arrays, **{name: [x] for name, x in lines.items() if name not in outputs}}
        values = self._elementwise.run(xp, read, batch)
        for result, value in zip(self._results, values, strict=True):
            if isinstance(result, str):
                outputs[result] = value
            else:
                sums[result] = batch.reduce(result, value)
        return outputs, sums


def _is_given(node: Node) -> bool:
    return node.op != "constant" and (node.varies == Varies.BY_CALL or not node.args)


listing_of = cache(StageListing)
