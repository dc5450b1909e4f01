"""Keeps the engines' tables true to the parameters, a row at a time."""

from collections.abc import Sequence
from itertools import chain
from typing import Any

import numpy as np

from adamite.core import options
from adamite.core.groups import Group, GroupWatch, Roster
from adamite.core.host import PORTABLE, Host
from adamite.core.joins import StageRunner, check_overall
from adamite.core.placement import Bucket, EngineKey, Placer, State
from adamite.engines.extents import Extents
from adamite.engines.memory import Binding, Engine, Rows, Tables, Task, View
from adamite.engines.stages import Stages, stages_of
from adamite.ops import ITEMSIZE, Array
from adamite.program import hyperparameters
from adamite.rules import Rule
from adamite.snapshots.base import CHANGED, CLEAN, is_readable, readable
from adamite.spec import Settings


class Plan:
    """It lasts while the groups keep their parameters and settings, and holds none of the state.

    `containers` are others in which the user may replace a parameter.
    """

    on_copies = False
    """Its parameters are a wrapper's copies of the weights, which it shows a few at a time."""

    def __init__(
        self, host: Host, rule: type[Rule], groups: Sequence[Group], containers: Sequence[Any] = ()
    ) -> None:
        self._host, rules = host, [options.rule_of(group, rule) for group in groups]
        numbers = np.zeros((len(groups), max(len(hyperparameters(each)) for each in set(rules))))
        self._watches = [GroupWatch(rule, *pair) for pair in zip(groups, numbers, strict=True)]
        options.check_agreement(groups)
        settings = [watch.settings for watch in self._watches]
        self.clips = settings[0].clips
        self.sharing = [(each, k) for k, each in enumerate(rules) if each.shared]
        """The groups whose rules keep scalars for the whole optimizer."""

        self._others, self._lists = list(containers), [watch.params for watch in self._watches]
        self._containers: list[Any] | None = None
        copies = self._readable_containers()
        if all(map(is_readable, containers)) and all(type(x) is list for x in self._lists):
            self._containers = copies
        self.roster = roster = Roster(groups, copies[len(containers) :])
        self.parameters, self._keys = roster.parameters, host.keys(roster)

        forms = {each: [stages_of(x, True) for x in each.outlines()] for each in set(settings)}
        widest = {each: max(some, key=lambda x: len(x.stages)) for each, some in forms.items()}
        check_overall(stages := [widest[each] for each in settings], rules)
        self.stages = stages = [*stages, *chain.from_iterable(forms.values())]
        values, sizes = [watch.values for watch in self._watches], host.sizes(self.parameters)
        tables = Tables.of(
            self.parameters, roster.group_of, sizes, numbers, values, stages, roster.group_of
        )
        self._tables, self.absent = tables, tables.absent
        self.pools_ranks = any(getattr(each.rule, "pools_ranks", False) for each in settings)
        shards = host.shards(self.parameters, self.pools_ranks) if tables.last_stage else None

        def stages_at(row: int) -> Stages:
            chosen = settings[roster.group_of[row]].for_shape(self.parameters[row].shape)
            return stages_of(chosen.program("float32", 0), True)

        cut = {row: stages_at(row) for row in shards.rows} if shards else {}
        self._runner = StageRunner(host, tables, cut, shards)
        self._placer = Placer(host, roster, self._keys, settings)
        self._extents = Extents(len(self.parameters))
        self._snapshot = host.snapshot(tables, self._keys, copies, self._extents)
        self._placed: list[Any] = [None] * len(self.parameters)  # each row's task and engine
        self._engines: dict[EngineKey, Engine] = {}
        self.engines: list[Engine] = []
        self._finders: list[Engine] = []
        self._state_type: type | None = None
        self._swept = False

    def _readable_containers(self) -> list[Any]:
        return [
            *map(readable, self._others),
            *(x if type(x) is list else list(x) for x in self._lists),
        ]

    def refresh(self, groups: Sequence[Group]) -> bool:
        """Take up changed hyperparameters. False if the groups need another plan."""
        if len(groups) != len(self._watches):
            return False
        if all(map(GroupWatch.is_steady, self._watches, groups)):
            return True
        pairs = zip(self._watches, groups, strict=True)
        return all(w.is_steady(g) or w.refresh(g) for w, g in pairs) and options.agree(groups)

    def adopt_lists(self, groups: Sequence[Group]) -> None:
        """Watch the groups' new lists. `bind` finds it out if they hold other parameters."""
        self._lists, self._containers = [group["params"] for group in groups], None
        for watch, group in zip(self._watches, groups, strict=True):
            watch.adopt_list(group["params"])

    def steady_options(self, index: int, group: Group) -> tuple[Settings, dict[str, Array]] | None:
        """What `options.read` would give for a group, if that is known."""
        if index < len(self._watches) and (watch := self._watches[index]).is_steady(group):
            return watch.settings, watch.values
        return None

    def bind(self, state: State, gradients: list[Array]) -> list[Any] | None:
        """Check each row that has a gradient, and hand the gradients to the engines.

        Returns references that the caller must hold through the step, or None if a container of
        parameters has changed and another plan is needed.
        """
        held = [state, gradients, *(self._containers or self._readable_containers())]
        if type(state) is not self._state_type:
            held[0] = readable(state)
            self._state_type = type(state) if held[0] is state else None
        outcome = self._snapshot.check(held)
        if outcome == CHANGED:
            return None
        if outcome != CLEAN:
            self._follow(state, gradients, held)
        for engine in self._finders:
            engine.find_arrays(state, self._keys, gradients)
        return held

    @property
    def is_portable(self) -> bool:
        """Whether a step consists of the host's own operations alone."""
        return len(self._finders) == len(self.engines)

    def _follow(self, state: State, gradients: list[Array], held: list[Any]) -> None:
        """Act on what the snapshot has found."""
        (stale, odd), self._swept = self._snapshot.findings(), False
        entries: dict[int, Any] = {}
        if stale:
            for row in odd:
                self._host.gradient(gradients[row], self.parameters[row], self.roster.name(row))
            entries = self._place(stale, state, gradients, held)
            self._snapshot.bind(gradients)
            _, odd = self._snapshot.findings()
        for row in odd:
            self._bind_gradient(row, gradients, entries, state)
        for engine in self.engines:
            if (bad := engine.check_entries()) is not None:
                self._host.gradient(gradients[bad], self.parameters[bad], self.roster.name(bad))
                raise IndexError(f"{self.roster.name(bad)}: its sparse gradient has a bad index")

    def _place(
        self, rows: Rows, state: State, gradients: list[Array], held: list[Any]
    ) -> dict[int, Any]:
        """Check rows afresh, make their state, and give them to engines.

        Returns the state of those that the snapshot cannot watch, and so are placed at each step.
        """
        self._drop(rows)
        checked = self._placer.check(rows, state, gradients)
        spans = np.concatenate([each.spans().reshape(-1, 2) for each in checked])
        if self._extents.would_overlap(spans):
            # Rows with no gradient have not been checked, and may long since have moved.
            rows = sorted({*rows, *(row for row, placed in enumerate(self._placed) if placed)})
            self._drop(rows)
            checked = self._placer.in_turns(self._placer.check(rows, state, gradients))
        unwatched: dict[int, Any] = {}
        tasks = self._placer.make_tasks(checked, state)
        for bucket in checked:
            self._extents.add(bucket.rows, bucket.spans())
        self._extents.commit()
        for bucket, task in zip(checked, tasks, strict=True):
            held += [value for entry in bucket.entries for value in entry.values()]
            if not self._give(bucket, task, gradients):
                unwatched.update(zip(bucket.rows, bucket.entries, strict=True))
        return unwatched

    def _drop(self, rows: Rows) -> None:
        self._snapshot.forget(rows, state_too=True)
        if placed := [row for row in rows if self._placed[row]]:
            for engine in self.engines:
                engine.drop(placed)
            for row in placed:
                self._placed[row] = None
        self._extents.remove(rows)

    def _give(self, bucket: Bucket, task: Task, gradients: list[Array]) -> bool:
        """True if the snapshot now watches these rows."""
        host, rows, entries = self._host, task.rows, bucket.entries
        engine = self._engine(bucket.engine, bucket.parameters[0])
        engine.place(task)
        placed = task, engine, bucket.engine
        for row in rows:
            self._placed[row] = placed
        if bucket.engine.name == "whole":
            return False
        for group in (
            set(self.roster.group_of[rows].tolist()) if bucket.engine.name == "cpu" else ()
        ):
            self._watches[group].keep_on_host()

        gradient = gradients[rows[0]]
        plain = gradient is not None and host.kind(gradient, None) is not None
        if plain and host.gradient(gradient, bucket.parameters[0], "") is gradient:
            view = host.view(gradient, "")
            if engine.bind(task, rows, gradient, view, entries[0]) is Binding.BY_ADDRESS:
                self._expect(rows, gradients, view, task.sizes - view.size)
        if not entries[0]:
            entries = [entry if isinstance(entry, dict) else {} for entry in entries]
        if not all(map(is_readable, {type(entry): entry for entry in entries}.values())):
            return False
        self._snapshot.remember(
            rows, entries, [key in task.views or key == "dim_order" for key in entries[0]]
        )
        return True

    def _engine(self, key: EngineKey, like: Array) -> Engine:
        if key not in self._engines:
            self._engines[key] = self._host.engine(key.name, self._tables, like)
            self.engines = [self._engines[each] for each in sorted(self._engines)]
            self._finders = [engine for engine in self.engines if engine.finds_arrays]
        return self._engines[key]

    def _bind_gradient(
        self, row: int, gradients: list[Array], entries: dict[int, Any], state: State
    ) -> None:
        """Bind a gradient that is sparse, or unlike the row's last one."""
        host, (task, engine, key), parameter = self._host, self._placed[row], self.parameters[row]
        name, addresses = self.roster.name(row), self._tables.gradients
        if engine.takes_entries and host.is_sparse(gradients[row]):
            given = host.sparse(gradients[row], parameter, name)
            if self._is_written(given.values, given.values + given.value_bytes, gradients):
                given = host.sparse(host.copy(gradients[row]), parameter, name)
            if engine.bind_entries(task, row, parameter.shape, given):
                self._snapshot.forget([row], state_too=False)
            return

        self._snapshot.forget([row], state_too=False)
        gradient = gradients[row] = host.gradient(gradients[row], parameter, name)
        view = None if host.is_sparse(gradient) else host.view(gradient, f"the gradient of {name}")
        low, high = (view.address + x for x in view.reach) if view and view.address else (0, 0)
        if self._is_written(low, high, gradients):
            gradient = gradients[row] = host.copy(gradient)
            view = host.view(gradient, name)
        if view and view.size and not view.is_readable and key.name not in PORTABLE:
            raise RuntimeError(f"the gradient of {name} has no memory that a kernel could read")
        addresses[row] = (view and view.address) or 1
        entry = entries[row] if row in entries else state.get(self._keys[row], {})
        binding = engine.bind(task, [row], gradient, view, entry)
        if binding is Binding.DECLINED:
            addresses[row] = 0
            self._engine(key._replace(name="portable"), parameter).bind(
                task, [row], gradient, view, entry
            )
        elif binding is Binding.BY_ADDRESS and view:
            self._expect([row], gradients, view, 0)

    def _expect(self, rows: Rows, gradients: list[Array], first: View, more_elements: Any) -> None:
        low, high = first.reach
        high += more_elements * ITEMSIZE[first.dtype]
        # A snapshot cannot tell the reach of what has no true address.
        self._snapshot.expect(rows, gradients, *((low, high) if first.is_readable else (0, 0)))

    def _is_written(self, start: int, end: int, gradients: Sequence[Array]) -> bool:
        if not self._extents.touches(start, end):
            return False
        if not self._swept:
            # The memory may have been freed by a row that has had no gradient since.
            self._drop([row for row in self._extents.owners(start, end) if gradients[row] is None])
            self._extents.refresh()
            self._swept = True  # once a step, as it takes time in proportion to all rows
        return self._extents.touches(start, end)

    def stepped(self) -> Sequence[Array]:
        """The parameters that have a gradient."""
        if not self.absent[0]:
            return self.parameters
        return [self.parameters[row] for row in self._tables.present().tolist()]

    def run(self, scale: Array) -> None:
        if self._runner.pauses:
            self._runner.run(self.engines, scale)
        else:
            for engine in self.engines:
                engine.finish(0, scale, False)

    def report(self, column: int, row: int | None = None) -> Array:
        """One of the program's reports on the last step, from this row or any that it ran."""
        for engine in self.engines:
            if (value := engine.report(row, column)) is not None:
                return value
        return None
