"""The tables for a step, built once with every check, and reused while nothing moves."""

from bisect import bisect_left
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds

from adamite.core import options
from adamite.core.groups import Group, GroupWatch, members
from adamite.core.guard import ALL_BOUND, Guard
from adamite.core.host import Host
from adamite.core.overlap import extents, touches
from adamite.core.tasks import State, make_tasks
from adamite.engines.memory import Batch, Tables, Task
from adamite.ops import Array
from adamite.program import hyperparameters
from adamite.rules import Rule


class Plan:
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

        settings, gradients = [w.settings for w in self._watches], gradients_of(self.parameters)
        places = make_tasks(host, groups, settings, self._members, state, gradients)
        tables = Tables(self._addresses, numbers, [watch.values for watch in self._watches])
        self.batches: list[Batch] = []
        self._work: dict[int, tuple[str, Batch, Task]] = {}
        for (engine, _, _), tasks in places.items():
            self.batches.append(host.batch(engine, tasks, tables))
            for task in tasks:
                self._work.update(dict.fromkeys(task.indices, (engine, self.batches[-1], task)))

        tasks = [task for some in places.values() for task in some]
        self._unbound, self._scopes = set(tasks), [place.scope for place in places]
        self._written = extents((task.views, task.addresses) for task in tasks)
        self._guard: Guard | None = None
        # The array engine's tensors may be unreadable from compiled code, so it plans each step.
        if all(place.engine != "array" for place in places):
            rank = max((len(task.order) for task in tasks), default=0)
            self._guard = Guard(host.reader, rank, self._written, self._addresses)
            self._guard.remember([state, *self._lists])
            # The picture names keys by their addresses, which must not be reused.
            self._keys = [*state, *(k for x in state.values() if isinstance(x, dict) for k in x)]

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
