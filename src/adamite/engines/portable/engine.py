"""Steps rows with a host's own operations, as many for one tensor as for a thousand small ones."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from adamite.engines.memory import Binding, Engine, Line, Rows, Tables, Task, View
from adamite.engines.portable.arrays import MutableOps
from adamite.engines.portable.batches import Packed, Scratch, StoredBatch, Whole, cut
from adamite.engines.portable.cohort import Cohort, Delegates
from adamite.engines.portable.evaluate import is_number
from adamite.engines.stages import stages_of
from adamite.ops import BLOCK, Array
from adamite.program import Program
from adamite.spec import StateSpec


class _Member(NamedTuple):
    task: Task
    program: Program  # with the dtype in which its gradient is taken
    alike: bool  # all its arrays have one dtype, and lie in one order with no gaps


class PortableEngine(Engine):
    """It finds its rows' arrays again at each step, and so keeps none of them alive.

    If `whole`, each tensor steps by itself and in its own shape, as autograd, tracers and tensor
    subclasses need. `like` is an array on its device.
    """

    finds_arrays = True

    def __init__(
        self,
        xp: MutableOps,
        tables: Tables,
        like: Array,
        whole: bool = False,
        delegates: Delegates | None = None,
    ) -> None:
        self._xp, self._tables, self._whole, self._delegates = xp, tables, whole, delegates
        self._like = xp.table((0,), xp.real(like))
        self._placed, self._stepping = np.zeros((2, len(tables.groups)), np.bool_)
        self._members: dict[int, _Member] = {}
        self._sparse: dict[int, Task] = {}  # this step's
        self._planned: tuple[bytes, list[Cohort]] = b"", []
        self._cohorts: list[Cohort] = []  # this step's
        self._has_tables = False

    def place(self, task: Task) -> None:
        self._placed[task.rows] = True

    def drop(self, rows: Rows) -> None:
        for row in filter(self._members.__contains__, rows):
            del self._members[row]
            self._planned = b"", []
        self._placed[rows] = False

    def bind(
        self, task: Task, rows: Rows, gradient: Array, view: View | None, state: Any
    ) -> Binding:
        if view is None:
            self._sparse[rows[0]] = task
            return Binding.ONCE
        program = _taking(task.program, view.dtype)
        alike = task.contiguous and view.dtype == program.weight
        member = _Member(task, program, alike and view.permuted(task.order).contiguous)
        if any(self._members.get(row) != member for row in rows):
            self._members.update(dict.fromkeys(rows, member))
            self._planned = b"", []
        if self._placed[rows[0]] and not self._whole:
            return Binding.BY_ADDRESS
        self._stepping[rows] = True
        return Binding.ONCE

    def find_arrays(
        self, state: Mapping[Any, Any], keys: Sequence[Any], gradients: Sequence[Array]
    ) -> None:
        xp, tables, stepping = self._xp, self._tables, self._stepping
        stepping |= self._placed & (tables.gradients != 0)
        stepping[[*self._sparse]] = False
        # NaN marks a hyperparameter that is a tensor on a device.
        apart = np.isnan(tables.numbers).any(1)
        if (key := stepping.tobytes() + apart.tobytes()) != self._planned[0]:
            self._planned = key, [*self._plan(stepping.nonzero()[0].tolist(), apart)]
        self._cohorts = self._planned[1].copy()
        for cohort in self._cohorts:
            cohort.arrays = self._arrays(cohort.program, cohort.rows, state, keys)
            cohort.arrays["gradient"] = [gradients[row] for row in cohort.rows]
            if cohort.needs_real_views:
                cohort.arrays = {k: [*map(xp.real, some)] for k, some in cohort.arrays.items()}
        for row, task in self._sparse.items():
            arrays = self._arrays(task.program, [row], state, keys)
            arrays = {name: [xp.real(x)] for name, (x,) in arrays.items()}
            self._cohorts.append(self._sparse_cohort(row, task, arrays, gradients[row]))
        if self._cohorts and tables.last_stage and (self._whole or not self._has_tables):
            self._make_tables()
        xp.keep_for_replay((self._planned, vars(self).copy()))

    def _arrays(
        self, program: Program, rows: Rows, state: Mapping[Any, Any], keys: Sequence[Any]
    ) -> dict[str, Sequence[Array]]:
        names = *program.scalars, *(operand.name for operand in program.state)
        entries = [state[keys[row]] for row in rows] if names else []
        arrays: dict[str, Sequence[Array]] = {name: [x[name] for x in entries] for name in names}
        return arrays | {"weight": [self._tables.parameters[row] for row in rows]}

    def _make_tables(self) -> None:
        xp, tables, like, self._has_tables = self._xp, self._tables, self._like, True
        self.parts = xp.table((len(tables.groups), len(tables.overall)), like)
        self.totals = xp.table((len(tables.groups), tables.total_count), like)
        self.overall = xp.table((len(tables.overall),), like)

    def _plan(self, rows: Rows, apart: Any) -> Iterator[Cohort]:
        xp, tables, like, delegates = self._xp, self._tables, self._like, self._delegates
        together: dict[tuple[Program, bool, int], Rows] = defaultdict(list)
        stacks: dict[tuple[StateSpec, int], Rows] = defaultdict(list)
        for row in rows:
            task, program, alike = self._members[row]
            stages, weight = stages_of(program, True), tables.parameters[row]
            if stages.has_matrices and not self._whole and xp.real(weight) is weight:
                spec = StateSpec(program, tuple(weight.shape), task.order)
                stacks[spec, tables.groups.item(row)].append(row)
                continue
            if self._whole or stages.needs_shape:
                yield self._cohort(task, program, [row], [self._whole_batch(task, program, row)])
                continue
            group, delegated = (
                tables.groups.item(row),
                bool(alike and delegates and delegates.has(program)),
            )
            together[program, delegated, group if delegated or apart[group] else -1].append(row)

        scratch = Scratch(xp, like)
        for (spec, _), some in stacks.items():
            yield from self._stacked(spec, some, scratch)
        for (program, delegated, _), some in together.items():
            weights = {row: xp.real(tables.parameters[row]) for row in some}
            specs = {
                row: StateSpec(program, tuple(x.shape), self._members[row].task.order)
                for row, x in weights.items()
            }
            some.sort(key=lambda row: specs[row].size)
            batches = [*cut(xp, [specs[row] for row in some], like, scratch)]
            delegate = delegates.make(program, len(some), like) if delegates and delegated else None
            cohort = Cohort(xp, tables, program, some, batches, like, delegate)
            cohort.needs_real_views = any(x is not tables.parameters[k] for k, x in weights.items())
            yield cohort

    def _stacked(self, spec: StateSpec, rows: Rows, scratch: Scratch) -> Iterator[Cohort]:
        """Matrices of one shape are multiplied together, as many as fill a chunk."""
        count = max(self._xp.chunk // max(spec.size, BLOCK), 1) if spec.size else 1
        for some in (rows[k : k + count] for k in range(0, len(rows), count)):
            task = self._members[some[0]].task
            batch = (
                Packed(self._xp, [spec] * len(some), self._like, 0, scratch)
                if some[1:]
                else self._whole_batch(task, spec.program, some[0])
            )
            cohort = self._cohort(task, spec.program, some, [batch])
            cohort.needs_real_views = False
            yield cohort

    def _cohort(
        self, task: Task, program: Program, rows: Rows, batches: Sequence[StoredBatch]
    ) -> Cohort:
        cohort = Cohort(self._xp, self._tables, program, rows, batches, self._like)
        cohort.differentiable = task.differentiable
        return cohort

    def _whole_batch(self, task: Task, program: Program, row: int) -> Whole:
        shape = self._xp.real(parameter := self._tables.parameters[row]).shape
        batch = Whole(self._xp, shape, program.blocked, self._like, task.order, task.paired)
        batch.parameter = parameter
        return batch

    def _sparse_cohort(
        self, row: int, task: Task, arrays: dict[str, Sequence[Array]], gradient: Array
    ) -> Cohort:
        """A lazy step reads only its entries if it can. Any other takes a dense copy."""
        xp, (where, values), (weight,) = self._xp, self._xp.entries(gradient), arrays["weight"]
        program = _taking(task.program, xp.dtype(values))
        shaped = stages_of(program, True).needs_shape
        batches: list[StoredBatch]
        if task.lazy and not (program.blocked or program.averaged or shaped):
            batches = [batch := Whole(xp, values.shape, False, weight, paired=task.paired)]
            batch.where, arrays["gradient"] = where, [values]
        else:
            arrays |= {
                k: [x] for k, x in xp.densified(where, values, weight.shape, task.lazy).items()
            }
            program = replace(program, masked=task.lazy)
            batches = [self._whole_batch(task, program, row)]
            if not (self._whole or shaped):
                spec = StateSpec(program, tuple(weight.shape), task.order)
                batches = [*cut(xp, [spec], weight, Scratch(xp, weight))]
        cohort = self._cohort(task, program, [row], batches)
        cohort.arrays = arrays
        return cohort

    @property
    def idle(self) -> bool:
        return not self._cohorts

    def lines(self, stage: int) -> list[Line]:
        return [
            Line(cohort.rows[0], reduction, cohort.lines)
            for cohort in self._cohorts
            for reduction in cohort.lines
            if reduction.stage == stage
        ]

    def reduce(self, first: int, last: int, scale: Array, joining: bool) -> None:
        for cohort in self._cohorts:
            self._run(cohort, range(first, min(last + 1, len(cohort.stages.stages) - 1)), scale)

    def finish(self, first: int, scale: Array, joining: bool) -> None:
        for cohort in self._cohorts:
            count = len(cohort.stages.stages)
            self._run(cohort, range(min(first, count - 1), count), scale)

    def _run(self, cohort: Cohort, stages: range, scale: Array) -> None:
        with self._xp.recording(cohort.differentiable):
            for stage in stages:
                cohort.run(self, stage, scale)

    def report(self, row: int | None, column: int) -> Array:
        for cohort in self._cohorts:
            if row is None or row in cohort.rows:
                value = cohort.reports[cohort.program.reports[column]]
                value = value[0 if row is None else cohort.rows.index(row)] if value.ndim else value
                return float(value) if is_number(value) else value
        return None

    def release(self) -> None:
        for cohort in self._cohorts:
            cohort.arrays, cohort.lines = {}, {}
        self._cohorts, self._sparse, self._stepping[:] = [], {}, False


def _taking(program: Program, gradient: str) -> Program:
    """Gradients are widened as they are gathered."""
    gradient = "float64" if gradient == "float64" else "float32"
    return program if program.gradient == gradient else replace(program, gradient=gradient)
