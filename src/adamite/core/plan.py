"""The tables for a step, built once with every check, and reused while nothing moves."""

from bisect import bisect_left
from collections.abc import Hashable, Mapping, MutableMapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds

from adamite.core import options, twins
from adamite.core.groups import Group, GroupWatch, members, tags
from adamite.core.guard import ALL_BOUND, Guard
from adamite.core.host import Host
from adamite.core.overlap import check_disjoint, check_distinct, extents, lie_apart, touches
from adamite.core.state import Keeper
from adamite.engines.memory import Batch, Tables, Task, View
from adamite.ops import Array
from adamite.program import hyperparameters
from adamite.rules import Rule

State = MutableMapping[Any, dict[str, Any]]

_NO_STATE: Mapping[str, Any] = MappingProxyType({})


@dataclass(slots=True)
class _Checked:
    """Twins that have passed the checks. `views` are of what the first already has in memory."""

    indices: list[int]
    keeper: Keeper
    engine: str
    views: dict[str, View]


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
        self._watches = [GroupWatch(rule, *pair) for pair in zip(groups, numbers, strict=True)]
        self.settings = self._watches[0].settings
        options.check_agreement(groups)
        self._lists = [watch.params for watch in self._watches]
        self._members = list(members(groups))
        self.parameters = [parameter for _, parameter, _ in self._members]
        self.measures = self.settings.max_grad_norm is not None or self.settings.skip_nonfinite
        if self.measures:
            self._join_norms = host.norm_joiner(self.parameters)
        self._addresses = np.zeros(len(self.parameters), np.int64)

        keys = [host.key(parameter, name) for _, parameter, name in self._members]
        entries = [state.get(key, _NO_STATE) for key in keys]
        checked = self._checked(groups, entries, gradients_of(self.parameters))
        self._check_overlap(checked, entries)
        del entries

        engines: dict[tuple[str, str, Hashable], list[Task]] = {}
        for each in checked:
            task = self._task(each, state, [keys[index] for index in each.indices])
            place = each.engine, each.keeper.view.device, host.scope(each.keeper.parameter)
            engines.setdefault(place, []).append(task)

        tables = Tables(self._addresses, numbers, [watch.values for watch in self._watches])
        self.batches: list[Batch] = []
        self._work: dict[int, tuple[str, Batch, Task]] = {}
        for (engine, *_), tasks in engines.items():
            self.batches.append(host.batch(engine, tasks, tables))
            for task in tasks:
                self._work.update(dict.fromkeys(task.indices, (engine, self.batches[-1], task)))

        tasks = [task for some in engines.values() for task in some]
        self._unbound, self._scopes = set(tasks), [scope for *_, scope in engines]
        self._written = extents((task.views, task.addresses) for task in tasks)
        self._guard: Guard | None = None
        # The array engine's tensors may be unreadable from compiled code, so it plans each step.
        if all(engine != "array" for engine, *_ in engines):
            rank = max((len(task.order) for task in tasks), default=0)
            self._guard = Guard(host.reader, rank, self._written, self._addresses)
            self._guard.remember([state, *self._lists])
            # The picture names keys by their addresses, which must not be reused.
            self._keys = [*state, *(k for x in state.values() if isinstance(x, dict) for k in x)]

    def _checked(
        self, groups: Sequence[Group], entries: Sequence[Any], gradients: Sequence[Array]
    ) -> list[_Checked]:
        """The parameters that have a gradient now, or have had one."""
        host, checked = self._host, []
        tag_of = tags(groups, [watch.settings for watch in self._watches])
        tagged = [tag_of[group] for group, _, _ in self._members]
        for indices in twins.find(host, tagged, entries, self.parameters, gradients):
            entry, gradient = entries[indices[0]], gradients[indices[0]]
            if gradient is None and not entry:
                continue
            group, parameter, name = self._members[indices[0]]
            settings = self._watches[group].settings
            try:
                keeper = Keeper.of(host, parameter, name, groups[group], settings)
                views = {"weight": keeper.view} | keeper.check(entry)
            except (TypeError, ValueError):
                if gradient is None:
                    continue  # nothing happens to a parameter without a gradient, not even an error
                raise
            if gradient is not None:
                host.gradient(gradient, parameter, name)
            for key in keeper.program.scalars:
                if host.is_scalar(entry.get(key), parameter):
                    views[key] = host.view(entry[key], name)
            checked.append(_Checked(indices, keeper, host.engine(parameter, settings), views))
        return checked

    def _check_overlap(self, checked: Sequence[_Checked], entries: Sequence[Any]) -> None:
        def label(index: int, key: str) -> str:
            name = self._members[index][2]
            return name if key == "weight" else f"{key!r} of {name}"

        placed = []
        for each in checked:
            for key, view in each.views.items():
                check_distinct(label(each.indices[0], key), view)
            columns = (
                [column[index] for index in each.indices] for column in (self.parameters, entries)
            )
            placed.append((each.views, twins.addresses(self._host, each.views, *columns)))
        if not lie_apart(extents(placed)):
            check_disjoint(
                [
                    (label(index, key), view._replace(address=address))
                    for each, (views, addresses) in zip(checked, placed, strict=True)
                    for index, row in zip(each.indices, addresses.tolist(), strict=True)
                    for (key, view), address in zip(views.items(), row, strict=True)
                ]
            )

    def _task(self, checked: _Checked, state: State, keys: Sequence[Any]) -> Task:
        keeper, indices = checked.keeper, checked.indices
        entries = [state.get(key, _NO_STATE) for key in keys]
        for k, new in enumerate(twins.conformed(keeper, entries, set(entries[0]))):
            if new is not entries[k]:
                entries[k] = _stored(state, keys[k], new)

        weights, order = [self.parameters[index] for index in indices], keeper.order(entries[0])
        views = keeper.views(entries[0], order)
        addresses = twins.addresses(self._host, views, weights, entries)
        if "dim_order" in entries[0]:
            entries = [keeper.arrays(entry, order) for entry in entries]
        groups = [self._members[index][0] for index in indices]
        settings = self._watches[groups[0]].settings
        flags = settings.lazy, settings.differentiable, settings.capturable
        return Task(
            keeper.program, views, addresses, indices, groups, order, *flags, weights, entries
        )

    def refresh(self, groups: Sequence[Group]) -> bool:
        """Take up changed hyperparameters. False if the groups need another plan."""
        if self._guard is None or len(groups) != len(self._watches):
            return False
        return all(map(GroupWatch.refresh, self._watches, groups))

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
        if index not in self._work:
            return False
        host, guard = self._host, self._guard
        (engine, batch, task), (_, parameter, name) = self._work[index], self._members[index]
        # The first gradient to come is the best guess at those of the later twins.
        twin = bisect_left(task.indices, index)
        served = slice(twin, None if task in self._unbound else twin + 1)
        if guard:
            guard.forget(index)
        self._addresses[index] = 0
        gradient = gradients[index] = host.gradient(gradients[index], parameter, name)
        if host.is_sparse(gradient):
            entries = host.sparse(gradient) if engine == "cpu" else None
            if entries and touches(self._written, *byte_bounds(entries.values)):
                entries = entries._replace(values=entries.values.copy())
            batch.bind(task, served, gradient, entries)
            return True
        view = host.view(gradient, f"the gradient of {name}")
        if touches(self._written, *(view.address + offset for offset in view.reach)):
            gradient = gradients[index] = host.copy(gradient)
            view = host.view(gradient, name)
        self._addresses[index] = view.address or 1
        if batch.bind(task, served, gradient, view) and guard:
            guard.expect(task.indices[served], gradient, view)
            self._unbound.discard(task)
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


def _stored(state: State, key: Any, new: Any) -> Mapping[str, Any]:
    """Others may hold a parameter's dict, so one that exists changes in place."""
    entry = state.setdefault(key, new)
    if entry is not new:
        entry.update(new)
        for stale in entry.keys() - new.keys():
            del entry[stale]
    return entry
