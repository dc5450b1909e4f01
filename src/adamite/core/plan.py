"""The tables for a step, built once with every check, and reused while nothing moves."""

from collections.abc import Hashable, Iterator, Mapping, MutableMapping, Sequence
from math import inf
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds

from adamite.core import options
from adamite.core.guard import ALL_BOUND, Guard
from adamite.core.host import Host
from adamite.core.overlap import check_disjoint, extents, touches
from adamite.core.state import Keeper
from adamite.engines.memory import Batch, Tables, Task, View
from adamite.ops import Array
from adamite.program import hyperparameters
from adamite.rules import Rule

Group = dict[str, Any]
State = MutableMapping[Any, dict[str, Any]]


def members(groups: Sequence[Group]) -> Iterator[tuple[int, Array, str]]:
    """The group index, array and name of each parameter, once even if it is listed twice."""
    seen = set()
    for index, group in enumerate(groups):
        names = group.get("param_names", ())
        for position, parameter in enumerate(group["params"]):
            if id(parameter) not in seen:
                seen.add(id(parameter))
                if position < len(names):
                    yield index, parameter, f"parameter {names[position]!r}"
                else:
                    yield index, parameter, f"parameter {position} of group {index}"


class _GroupWatch:
    """Keeps a group's row of hyperparameters current, at little cost when only lr changes."""

    def __init__(self, rule: type[Rule], group: Group, row: Any) -> None:
        self._rule, self._row, self.params = rule, row, group["params"]
        self._cells = row.data
        self.values: dict[str, Array] = {}
        self.settings = self._read(group)

    def _read(self, group: Group) -> options.Settings:
        settings, values = options.read(self._rule, group)
        self.values.update(values)
        # Tensors on a device reach their engine through `values`.
        self._row[:] = [
            x if type(x) is float else x.item() if x.is_cpu else np.nan for x in values.values()
        ]
        # Tensors, arrays and lists can change in place, so they are read at every step.
        given = (*(group.get(name) for name in values), *group.get("betas", ()))
        steady = type(group.get("betas", ())) is tuple and not any(map(_mutable, given))
        self._seen = dict(group) if steady else {}
        return settings

    def refresh(self, group: Group) -> bool:
        """False if the group needs another plan."""
        if group["params"] is not self.params:
            return False
        lr = self._seen["lr"] = group["lr"]
        try:
            if isinstance(lr, float) and 0.0 <= lr < inf and group == self._seen:
                self._cells[0] = self.values["lr"] = lr
                return True
        except (RuntimeError, ValueError):  # a value of the user's does not compare
            pass
        if self._read(group) == self.settings:
            return True
        self._seen = {}
        return False


def _mutable(value: Any) -> bool:
    return not (value is None or isinstance(value, int | float | np.generic))


class Plan:
    """Building one creates or converts state, but only after all input has been checked."""

    def __init__(
        self,
        host: Host,
        rule: type[Rule],
        groups: Sequence[Group],
        state: State,
        gradients_of: Any,
    ) -> None:
        self._host = host
        numbers = np.zeros((len(groups), len(hyperparameters(rule))))
        self._watches = [_GroupWatch(rule, *pair) for pair in zip(groups, numbers, strict=True)]
        self.settings = self._watches[0].settings
        options.check_agreement(groups)
        self._lists = [watch.params for watch in self._watches]
        self._members = list(members(groups))
        self.parameters = [parameter for _, parameter, _ in self._members]
        self.measures = self.settings.max_grad_norm is not None or self.settings.skip_nonfinite
        if self.measures:
            self._join_norms = host.norm_joiner(self.parameters)
        self._addresses = np.zeros(len(self.parameters), np.int64)

        keepers = self._checked_keepers(groups, state, gradients_of(self.parameters))
        # Choosing an engine can refuse a parameter, so it comes before any state is touched.
        chosen = {
            index: host.engine(keeper.parameter, self._watches[self._members[index][0]].settings)
            for index, keeper in keepers.items()
        }
        self._tasks: dict[int, Task] = {}
        engines: dict[tuple[str, str, Hashable], list[Task]] = {}
        for index, keeper in keepers.items():
            group, parameter, name = self._members[index]
            settings = self._watches[group].settings
            engine = chosen[index]
            key = host.key(parameter, name)
            entry = _conform(keeper, state, key)
            order = keeper.order(entry)
            arrays = keeper.arrays(entry, order) if "dim_order" in entry else entry
            views = keeper.views(entry, order)
            flags = settings.lazy, settings.differentiable, settings.capturable
            task = Task(index, group, keeper.program, order, *flags, views, parameter, arrays)
            self._tasks[index] = task
            engines.setdefault((engine, keeper.view.device, host.scope(parameter)), []).append(task)

        tables = Tables(self._addresses, numbers, [watch.values for watch in self._watches])
        self.batches: list[Batch] = []
        self._batch_of: dict[int, tuple[str, Batch]] = {}
        for (engine, *_), tasks in engines.items():
            self.batches.append(host.batch(engine, tasks, tables))
            self._batch_of.update((task.index, (engine, self.batches[-1])) for task in tasks)

        self._scopes = [scope for *_, scope in engines]
        self._written = extents([v for task in self._tasks.values() for v in task.views.values()])
        self._guard: Guard | None = None
        # The array engine's tensors may be unreadable from compiled code, so it plans each step.
        if all(engine != "array" for engine, *_ in engines):
            ranks = [getattr(parameter, "ndim", 0) for parameter in self.parameters]
            self._guard = Guard(host.reader, ranks, self._written, self._addresses)
            self._guard.remember([state, *self._lists])
            # The picture names keys by their addresses, which must not be reused.
            self._keys = [(key, *entry) for key, entry in state.items() if isinstance(entry, dict)]

    def _checked_keepers(
        self, groups: Sequence[Group], state: State, gradients: Sequence[Array]
    ) -> dict[int, Keeper]:
        """A keeper for each parameter that has a gradient now, or has had one."""
        host, keepers = self._host, {}
        written: list[tuple[str, View]] = []
        for index, (group, parameter, name) in enumerate(self._members):
            entry, gradient = state.get(host.key(parameter, name), {}), gradients[index]
            if gradient is None and not entry:
                continue
            try:
                keeper = Keeper.of(
                    host, parameter, name, groups[group], self._watches[group].settings
                )
                views = keeper.check(entry)
            except (TypeError, ValueError):
                if gradient is None:
                    continue  # nothing happens to a parameter without a gradient, not even an error
                raise
            if gradient is not None:
                host.gradient(gradient, parameter, name)
            keepers[index] = keeper
            for key in keeper.program.scalars:
                if host.is_scalar(entry.get(key), parameter):
                    views[key] = host.view(entry[key], name)
            written.append((name, keeper.view))
            written.extend((f"{key!r} of {name}", view) for key, view in views.items())
        check_disjoint(written)
        return keepers

    def refresh(self, groups: Sequence[Group]) -> bool:
        """Take up changed hyperparameters. False if the groups need another plan."""
        if self._guard is None or len(groups) != len(self._watches):
            return False
        return all(map(_GroupWatch.refresh, self._watches, groups))

    def bind(self, state: State, gradients: list[Array]) -> list[Any] | None:
        """Hand the gradients to the engines.

        Returns references that the caller must hold through the step, or None if something
        has changed and another plan is needed.
        """
        held, guard = [state, *self._lists], self._guard
        if guard is None:
            present = (index for index, gradient in enumerate(gradients) if gradient is not None)
            return held if all(self._attend(index, gradients) for index in present) else None
        index = guard.check(held, gradients)
        while index != ALL_BOUND:
            if index is None or not self._attend(index, gradients):
                return None
            index = guard.bind(gradients, index + 1)
        return held

    def _attend(self, index: int, gradients: list[Array]) -> bool:
        """Bind a gradient that is sparse, or unlike the last one."""
        if index not in self._tasks:
            return False
        host, guard, task = self._host, self._guard, self._tasks[index]
        (engine, batch), (_, parameter, name) = self._batch_of[index], self._members[index]
        if guard:
            guard.forget(index)
        self._addresses[index] = 0
        gradient = gradients[index] = host.gradient(gradients[index], parameter, name)
        if host.is_sparse(gradient):
            entries = host.sparse(gradient) if engine == "cpu" else None
            if entries and touches(self._written, *byte_bounds(entries.values)):
                entries = entries._replace(values=entries.values.copy())
            batch.bind(task, gradient, entries)
            return True
        view = host.view(gradient, f"the gradient of {name}")
        if touches(self._written, *(view.address + offset for offset in view.reach)):
            gradient = gradients[index] = host.copy(gradient)
            view = host.view(gradient, name)
        self._addresses[index] = view.address or 1
        if batch.bind(task, gradient, view) and guard:
            guard.expect(index, gradient, view)
        return True

    def norm(self) -> Array:
        """The global norm of the bound gradients."""
        norms = [batch.norm() for batch in self.batches]
        return self._join_norms(list(zip(self._scopes, norms, strict=True)))

    def stepped(self, gradients: Sequence[Array]) -> list[Array]:
        """The parameters that have a gradient."""
        if self._guard and self._guard.all_present:
            return self.parameters
        return [p for p, g in zip(self.parameters, gradients, strict=True) if g is not None]


def _conform(keeper: Keeper, state: State, key: Any) -> Mapping[str, Any]:
    entry = state.get(key, {})
    new = keeper.conform(entry, entry)
    if new or entry:
        entry = state.setdefault(key, entry)
        entry.update(new)
        for stale in entry.keys() - new.keys():
            del entry[stale]
    return entry
