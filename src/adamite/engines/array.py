"""The array engine: runs programs with a framework's own operations, one tensor at a time.

It serves devices that have no kernels of ours, and steps that autograd or a tracer must see.
"""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from typing import Any

from adamite.engines.frame import Frame
from adamite.engines.memory import Binding, Engine, Line, Rows, Tables, Task, View
from adamite.engines.replay import replay
from adamite.engines.stages import Reduction, stages_of
from adamite.ops import Array
from adamite.program import Outcome, Program


@dataclass
class _Work:
    """One tensor's step. For a lazy step on sparse rows, `arrays` are copies of those rows."""

    task: Task
    row: int
    program: Program
    arrays: dict[str, Array]
    gradient: Array
    lines: dict[Reduction, Array] = field(default_factory=dict)
    reports: Sequence[Array] = ()


class ArrayEngine(Engine):
    def __init__(self, xp: Any, tables: Tables) -> None:
        self._xp, self._tables = xp, tables
        self._work: dict[int, _Work] = {}

    def recording(self, on: bool) -> AbstractContextManager[Any]:
        """In which operations are, or are not, differentiable."""
        return nullcontext()

    def bind(
        self, task: Task, rows: Rows, gradient: Array, view: View | None, state: Any
    ) -> Binding:
        program, tables, row = task.program, self._tables, rows[0]
        arrays = {
            name: state[name] for name in (*program.scalars, *(o.name for o in program.state))
        }
        arrays["weight"] = weight = tables.parameters[row]
        if not self._work and tables.last_stage:
            widths = len(tables.overall), tables.total_count
            self.parts, self.totals = (
                self._xp.table((len(tables.groups), n), weight) for n in widths
            )
            self.overall = self._xp.table((len(tables.overall),), weight)
        self._work[row] = _Work(task, row, program, arrays, gradient)
        return Binding.ONCE

    @property
    def idle(self) -> bool:
        return not self._work

    def lines(self, stage: int) -> list[Line]:
        return [
            Line(work.row, reduction, work.lines)
            for work in self._work.values()
            for reduction in work.lines
            if reduction.stage == stage
        ]

    def reduce(self, first: int, last: int, scale: Array, joining: bool) -> None:
        for work in self._work.values():
            self._run(
                work,
                range(first, min(last + 1, len(stages_of(work.program, True).stages) - 1)),
                scale,
            )

    def finish(self, first: int, scale: Array, joining: bool) -> None:
        for work in self._work.values():
            count = len(stages_of(work.program, True).stages)
            self._run(work, range(min(first, count - 1), count), scale)

    def report(self, row: int | None, column: int) -> Array:
        work = next(iter(self._work.values()), None) if row is None else self._work.get(row)
        return work and work.reports[column]

    def release(self) -> None:
        self._work.clear()

    def _run(self, work: _Work, stages: range, scale: Array) -> None:
        xp, task, program = self._xp, work.task, work.program
        with self.recording(task.differentiable):
            arrays = {name: xp.real(x) for name, x in work.arrays.items()}
            by_rows = work.gradient.is_sparse and task.lazy
            if by_rows and not (
                program.blocked or program.averaged or stages_of(program, True).lines
            ):
                where, values = xp.entries(work.gradient)
                rows = {k: x[where] for k, x in arrays.items() if k not in program.scalars}
                if self._run_on(work, arrays | rows | {"gradient": values}, (), stages, scale):
                    for name, row in rows.items():
                        arrays[name][where] = row
            else:
                dense = {k: xp.real(x) for k, x in xp.densified(work.gradient, task.lazy).items()}
                self._run_on(work, arrays | dense, task.order, stages, scale)

    def _run_on(
        self, work: _Work, arrays: Mapping[str, Array], order: Any, stages: range, scale: Array
    ) -> bool:
        """True if it has written to the arrays."""
        xp, tables, outcome = self._xp, self._tables, None
        program = replace(
            work.program, gradient=xp.dtype(arrays["gradient"]), masked="present" in arrays
        )
        anchor = arrays.get("step", arrays["weight"])
        numbers = {
            k: xp.number(x, anchor) for k, x in tables.values[tables.groups[work.row]].items()
        }
        scalars = {name: xp.copy(xp.number(arrays[name], anchor)) for name in program.scalars}
        coefficients = program.advance(xp, numbers, scalars, xp.number(scale, anchor))
        coefficients = {name: xp.number(x, anchor) for name, x in coefficients.items()}
        # A product is a copy, which autograd needs, and gives a quantized subclass's values.
        inputs = {o.name: arrays[o.name] * 1 for o in program.operands}
        frame = Frame(xp, arrays["weight"].shape, program.blocked, order, work.task.paired)

        def known(each: Reduction) -> Array:
            if each.is_line:
                return work.lines[each]
            table = self.overall if each.over == "all" else self.totals[work.row]
            return xp.copy(table[each.column])

        for stage in stages:
            found, outcome = replay(
                xp,
                frame,
                program,
                stage,
                known,
                inputs.get("present"),
                lambda ops: frame.apply(ops, program, coefficients, inputs),
            )
            for each, value in found.items():
                if each.is_line:
                    work.lines[each] = value
                else:
                    (self.parts if each.over == "all" else self.totals)[work.row, each.column] = (
                        value
                    )
        if outcome:
            self._store(
                work, arrays, outcome, certain=isinstance(scale, float) and not program.clips
            )
        return bool(outcome)

    def _store(
        self, work: _Work, arrays: Mapping[str, Array], outcome: Outcome, certain: bool
    ) -> None:
        xp, scale = self._xp, outcome.reports["scale"]
        work.reports = [outcome.reports[name] for name in work.program.reports]
        for name, value in (outcome.arrays | outcome.scalars).items():
            target = arrays[name]
            if not certain:
                value = xp.where(xp.to_device(scale == scale, target), value, target * 1)
            target.copy_(value)
