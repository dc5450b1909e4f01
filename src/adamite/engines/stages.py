"""Splits a program into stages, at each sum or maximum that later arithmetic has to wait for.

Each stage but the last only reads, and gathers reductions. The last writes. A stage recomputes
what it needs, so nothing of a parameter's size is kept between them.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Literal, NamedTuple

from adamite.engines.trace import Graph, Node, PairTracer, Tracer, Varies, ancestors, copied
from adamite.ops import Operand, Over
from adamite.program import Program


class Cell(NamedTuple):
    """Where a scalar graph reads or writes one value."""

    table: Literal["scalars", "numbers", "totals", "common", "uniforms"]
    column: int


SCALE = Cell("common", 0)
"""The common table has the gradients' scale, and then each reduction over all tensors."""


class Reduction(NamedTuple):
    op: Literal["sum", "max", "count"]
    over: Over
    stage: int
    column: int  # among those over all tensors, over one tensor, or over rows and columns

    @property
    def identity(self) -> float:
        return float("-inf") if self.op == "max" else 0.0

    @property
    def is_line(self) -> bool:
        """Whether it gives a value for each row, or for each column."""
        return self.over in ("row", "column")

    @property
    def operand(self) -> Operand:
        """The array that holds a line's values."""
        return Operand(f"line{self.column}", "float64", over=self.over)


class Stage(NamedTuple):
    prepare: Graph  # once for a tensor: from its cells to the uniforms, and at last new scalars
    elementwise: Graph
    sums: tuple[Reduction, ...]  # what `elementwise.sums` are: first any over all tensors
    lines: dict[Over, Graph]  # once for each row or column: factors, and at last new line slots


@dataclass(frozen=True, eq=False)
class Stages:
    """The last stage's first uniforms are the program's reports."""

    stages: tuple[Stage, ...]
    calls: tuple[Reduction, ...]  # one for each call of `Ops.reduce`, in order
    operands: tuple[Operand, ...]  # the program's, then the lines of reductions, then factors
    clips: bool

    @cached_property
    def reductions(self) -> tuple[Reduction, ...]:
        return tuple(sorted(set(self.calls), key=lambda reduction: reduction.column))

    @cached_property
    def overall(self) -> tuple[Reduction, ...]:
        return tuple(each for each in self.reductions if each.over == "all")

    @cached_property
    def totals(self) -> tuple[Reduction, ...]:
        return tuple(each for each in self.reductions if each.over == "tensor")

    @cached_property
    def lines(self) -> tuple[Reduction, ...]:
        return tuple(each for each in self.reductions if each.is_line)

    @cached_property
    def has_matrices(self) -> bool:
        return any(x.op == "on_matrices" for each in self.stages for x in each.elementwise.nodes)

    @property
    def needs_shape(self) -> bool:
        """Whether a tensor is more to it than a list of elements."""
        return bool(self.lines) or self.has_matrices

    @cached_property
    def uniform_count(self) -> int:
        return max(len(stage.elementwise.uniforms) for stage in self.stages)


@cache
def stages_of(program: Program, has_float16: bool) -> Stages:
    xp = (PairTracer if program.paired else Tracer)(has_float16)
    scalars = {
        name: xp.uniform(Cell("scalars", k), program.scalar_dtype(name))
        for k, name in enumerate(program.scalars)
    }
    numbers = {name: xp.uniform(Cell("numbers", k)) for k, name in enumerate(program.numbers)}
    stored = {operand.name: xp.load(operand) for operand in program.operands}
    xp.present = stored.get("present")
    coefficients = program.advance(xp, numbers, scalars, xp.uniform(SCALE))
    arrays, new, reports = program.apply(xp, coefficients, stored, xp.position())

    reported = [xp.cast(reports[name], "float64") for name in program.reports]
    kept = {
        Cell("scalars", k): xp.cast(
            xp.where(reported[0] == reported[0], new[name], old), program.scalar_dtype(name)
        )
        for k, (name, old) in enumerate(scalars.items())
    }
    found = _reductions(xp.reductions)
    _check_scalars(program, kept.values(), reported, found)
    nodes = {node.index: node for node in xp.reductions}
    lines = sorted((each for each in found.values() if each.is_line), key=lambda r: r.column)
    operands = [*program.operands, *(line.operand for line in lines)]

    stages = []
    for stage in range(max((each.stage + 1 for each in found.values()), default=0)):
        due = [(r, nodes[index].args) for index, r in found.items() if r.stage == stage]
        due.sort(key=lambda pair: (pair[0].over, pair[0].column))
        outputs = {r.operand.name: args[0] for r, args in due if r.is_line and args}
        sums = [(r, args[0] if args else None) for r, args in due if not r.is_line]
        stages.append(_stage(operands, outputs, sums, [], {}, found))
    stages.append(_stage(operands, arrays, [], reported, kept, found))
    return Stages(
        tuple(stages),
        tuple(found[node.index] for node in xp.reductions),
        tuple(operands),
        program.clips,
    )


def reads_weight(program: Program) -> bool:
    return any("weight" in stage.elementwise.reads for stage in stages_of(program, True).stages)


def _reductions(calls: Sequence[Node]) -> dict[int, Reduction]:
    """Each distinct reduction, under its node's index. Columns rise with the stage."""
    waits: dict[int, int] = {}
    for node in ancestors(calls):
        waits[node.index] = max((waits[arg.index] for arg in node.args), default=0)
        waits[node.index] += node.op == "reduce"
    found: dict[int, Reduction] = {}
    columns = {"all": 0, "tensor": 0, "line": 0}
    for node in sorted({n.index: n for n in calls}.values(), key=lambda n: waits[n.index]):
        op, over, _ = node.detail
        kind = over if over in columns else "line"
        found[node.index] = Reduction(op, over, waits[node.index] - 1, columns[kind])
        columns[kind] += 1
    return found


def _check_scalars(
    program: Program, kept: Iterable[Node], reported: Sequence[Node], found: dict[int, Reduction]
) -> None:
    name = type(program.rule).__name__
    if any(node.varies != Varies.BY_CALL for node in (*kept, *reported)):
        raise TypeError(f"{name} gives a scalar a value for each element: reduce it first")
    for node in ancestors(reported, lambda n: n.index in found and found[n.index].over == "all"):
        if node.op == "reduce" or (node.op == "uniform" and node.detail.table == "scalars"):
            raise TypeError(f"{name} makes a shared scalar depend on one tensor")


def _stage(
    operands: list[Operand],
    outputs: dict[str, Node],
    sums: Sequence[tuple[Reduction, Node | None]],
    reported: Sequence[Node],
    kept: dict[Cell, Node],
    found: dict[int, Reduction],
) -> Stage:
    """float64 values that hold for a whole tensor are computed once, by `prepare`.

    It adds its factors to `operands`.
    """
    uniforms, each = list(reported), Tracer()

    def as_input(node: Node) -> Node | None:
        if node.op == "reduce" and found[node.index].is_line:
            return each.load(found[node.index].operand)
        if node.varies != Varies.BY_CALL or node.dtype != "float64" or node.op == "constant":
            return None
        column = next((k for k, x in enumerate(uniforms) if x is node), len(uniforms))
        uniforms[column : column + 1] = [node]
        return each.uniform(column)

    summed = [node for _, node in sums if node is not None]
    copies = copied([*outputs.values(), *summed], each, as_input)
    outputs = {name: copies[node.index] for name, node in outputs.items()}
    by_line, cut = _hoisted(operands, outputs, [copies[node.index] for node in summed], each)
    columns = tuple(range(len(uniforms)))
    elementwise = Graph(
        columns,
        tuple(operands),
        {name: cut[node.index] for name, node in outputs.items()},
        tuple((r.op, None if node is None else cut[copies[node.index].index]) for r, node in sums),
    )
    lines = {over: Graph(columns, tuple(operands), some) for over, some in by_line.items()}

    once = Tracer()

    def as_cell(node: Node) -> Node | None:
        if node.op != "reduce":
            return None
        _, over, _, column = found[node.index]
        return once.uniform(Cell("common", 1 + column) if over == "all" else Cell("totals", column))

    cells = kept | {Cell("uniforms", k): node for k, node in enumerate(uniforms)}
    copies = copied(cells.values(), once, as_cell)
    prepare = Graph((), (), {cell: copies[node.index] for cell, node in cells.items()})
    return Stage(prepare, elementwise, tuple(reduction for reduction, _ in sums), lines)


def _hoisted(
    operands: list[Operand], outputs: dict[str, Node], summed: Sequence[Node], xp: Tracer
) -> tuple[dict[Over, dict[str, Node]], dict[int, Node]]:
    """Takes what is the same along a line out of the elementwise work, which loads it as a factor.

    Gives the outputs for each kind of line, which any line slots leave `outputs` for; and each
    elementwise node, by its old index.
    """
    by_line: dict[Over, dict[str, Node]] = {}
    for operand in (each for each in operands if each.along and each.name in outputs):
        if (node := outputs.pop(operand.name)).line != operand.over or not node.line:
            raise TypeError(f"{operand.name!r} must be given one value for each {operand.over}")
        by_line.setdefault(node.line, {})[operand.name] = node

    def as_factor(node: Node) -> Node | None:
        if not node.line or "float" not in node.dtype:
            return None
        taken, stem = by_line.setdefault(node.line, {}), f"{node.line} factor in {node.dtype} "
        name = stem + str(sum(name.startswith(stem) for name in taken))
        factor, taken[name] = Operand(name, node.dtype, over=node.line), node
        operands.extend([factor] * (factor not in operands))
        return xp.load(factor)

    return by_line, copied([*outputs.values(), *summed], xp, as_factor)


def reduced_dims(
    over: Over, rank: int, paired: bool, line_dims: tuple[int, int] = (-2, -1)
) -> tuple[int, ...]:
    """`line_dims` are as in `Rule`. A vector is a row."""
    if over in ("row", "column"):
        along = rank - paired + line_dims[over == "row"]
        return (*[along] * (along >= 0), *[rank - 1] * paired)
    return tuple(range(rank))


def line_shape(
    over: Over, shape: Sequence[int], paired: bool, line_dims: tuple[int, int] = (-2, -1)
) -> tuple[int, ...]:
    dims = reduced_dims(over, len(shape), paired, line_dims)
    return tuple(1 if dim in dims else length for dim, length in enumerate(shape))
