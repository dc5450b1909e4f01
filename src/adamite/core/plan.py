"""The tables for a step, built once with every check, and reused while nothing moves."""

from bisect import bisect_left
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds

from adamite.core import options
from adamite.core.groups import Group, GroupWatch, members
from adamite.core.guard import ALL_BOUND, Guard, is_readable, readable
from adamite.core.host import Host
from adamite.core.overlap import extents, touches
from adamite.core.tasks import State, make_tasks
from adamite.engines.memory import Batch, Tables, Task
from adamite.ops import Array
from adamite.program import hyperparameters
from adamite.rules import Rule


class Plan:
    """It keeps no state alive: the guard finds that again at each step, and holds it till the end.

    `containers` are others in which the user may replace a parameter.
    """

    def __init__(
        self,
        host: Host,
        rule: type[Rule],
        groups: Sequence[Group],
        state: State,
        gradients_of: Any,
        containers: Sequence[Any],
    ) -> None:
        self._host = host
        numbers = np.zeros((len(groups), len(hyperparameters(rule))))
        self._watches = [GroupWatch(rule, *pair) for pair in zip(groups, numbers, strict=True)]
        options.check_agreement(groups)
        self._shallow = len(containers)
        self._containers = [*containers, *(watch.params for watch in self._watches)]
        lists = all(type(watch.params) is list for watch in self._watches)
        self._readable = lists and all(map(is_readable, containers))
        roots = self._roots(state)
        pairs = zip(groups, roots[self._shallow :], strict=False)
        self.members = list(members([{**group, "params": params} for group, params in pairs]))
        self.parameters = [parameter for _, parameter, _ in self.members]
        self.measures = any(watch.settings.measures for watch in self._watches)
        if self.measures:
            self._join_norms = host.norm_joiner(self.parameters)
        self._addresses = np.zeros(len(self.parameters), np.int64)

        settings, gradients = [w.settings for w in self._watches], gradients_of(self.parameters)
        places, entries = make_tasks(host, groups, settings, self.members, state, gradients)
        tables = Tables(self._addresses, numbers, [watch.values for watch in self._watches])
        self.batches: list[Batch] = []
        self._work: dict[int, tuple[str, Batch, Task]] = {}
        for place, tasks in places.items():
            self.batches.append(host.batch(place.engine, tasks, tables))
            for task in tasks:
                work = place.engine, self.batches[-1], task
                self._work.update(dict.fromkeys(task.indices, work))
                for group in set(task.groups) if place.engine == "cpu" else ():
                    self._watches[group].keep_on_host()

        tasks = [task for some in places.values() for task in some]
        self._unbound, self._scopes = set(tasks), [place.scope for place in places]
        self._written = extents((task.views, task.addresses) for task in tasks)
        self._guard: Guard | None = None
        self._entries: Sequence[Any] | None = entries
        # Compiled code cannot read the array engine's tensors, or a mapping with its own lookup.
        if all(place.engine != "array" for place in places) and all(
            map(is_readable, (state, *filter(None, entries)))
        ):
            rank = max((len(task.order) for task in tasks), default=0)
            self._guard, self._entries = (
                Guard(host.reader, rank, self._written, self._addresses),
                None,
            )
            self._guard.remember(roots, self._shallow)
            # The picture names keys by their addresses, which must not be reused.
            self._keys = [*state, *(k for x in state.values() if isinstance(x, dict) for k in x)]

    @property
    def reusable(self) -> bool:
        return self._guard is not None

    @property
    def limit(self) -> Array:
        """What the gradients' norm is clipped to."""
        return self._watches[0].limit

    def _roots(self, state: State) -> list[Any]:
        others, lists = self._containers[: self._shallow], self._containers[self._shallow :]
        return [*map(readable, others), *(x if type(x) is list else list(x) for x in lists), state]

    def refresh(self, groups: Sequence[Group]) -> bool:
        """Take up changed hyperparameters. False if the groups need another plan."""
        if len(groups) != len(self._watches):
            return False
        if all(map(GroupWatch.is_steady, self._watches, groups)):
            return True
        for watch, group in zip(self._watches, groups, strict=True):
            if not watch.is_steady(group) and not watch.refresh(group):
                return False
        try:
            options.check_agreement(groups)
        except ValueError:
            return False
        return True

    def bind(self, state: State, gradients: list[Array]) -> list[Any] | None:
        """Hand the gradients to the engines.

        Returns references that the caller must hold through the step, or None if something
        has changed and another plan is needed.
        """
        guard = self._guard
        if guard is None:
            present = (index for index, gradient in enumerate(gradients) if gradient is not None)
            return [] if all(self._attend(index, gradients, state) for index in present) else None
        held = [*self._containers, state] if self._readable else self._roots(state)
        index = guard.check(held, gradients)
        while index != ALL_BOUND:
            if index is None or not self._attend(index, gradients, state):
                return None
            index = guard.bind(gradients, index + 1)
        return held

    def _attend(self, index: int, gradients: list[Array], state: State) -> bool:
        """Bind a gradient that is sparse, or unlike the last one."""
        if index not in self._work:
            return False
        host, guard = self._host, self._guard
        (engine, batch, task), (_, parameter, name) = self._work[index], self.members[index]
        # The first gradient to come is the best guess at those of the later twins.
        twin = bisect_left(task.indices, index)
        served = slice(twin, None if task in self._unbound else twin + 1)
        entry = self._entries[index] if self._entries else state.get(host.key(parameter, name), {})
        if guard:
            guard.forget(index)
        self._addresses[index] = 0
        gradient = gradients[index] = host.gradient(gradients[index], parameter, name)
        if host.is_sparse(gradient):
            entries = host.sparse(gradient) if engine == "cpu" else None
            if entries and touches(self._written, *byte_bounds(entries.values)):
                entries = entries._replace(values=entries.values.copy())
            batch.bind(task, served, gradient, entries, entry)
            return True
        view = host.view(gradient, f"the gradient of {name}")
        if touches(self._written, *(view.address + offset for offset in view.reach)):
            gradient = gradients[index] = host.copy(gradient)
            view = host.view(gradient, name)
        if engine != "array" and view.size and not view.address:
            raise RuntimeError(f"the gradient of {name} has no memory that a kernel could read")
        self._addresses[index] = view.address or 1
        if batch.bind(task, served, gradient, view, entry) and guard:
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
