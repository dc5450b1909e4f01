"""One optimizer step: check, measure, decide, update."""

from collections.abc import Callable, Sequence
from math import inf, nan
from typing import Any

from adamite.core import forks
from adamite.core.groups import Group
from adamite.core.host import Host
from adamite.core.options import clip_ratio
from adamite.core.plan import Plan
from adamite.core.skips import SkipAlarm
from adamite.core.tasks import State
from adamite.ops import Array
from adamite.rules import Rule


class Stepper:
    """Steps groups of parameters. What it reports may be tensors that are still on a device."""

    def __init__(self, host: Host, rule: type[Rule], lock: Any = None) -> None:
        self.host, self.rule = host, rule
        self.lock = lock or forks.new_lock()
        self.plan: Plan | None = None
        self.norm: Array = None
        self.skipped: Array = False
        self.skipped_count: Array = 0
        self.taken = 0
        self.averaging = False
        self._alarm = SkipAlarm(host)

    def __reduce__(self) -> tuple[Any, ...]:
        counts = {"skipped_count": int(self.skipped_count), "taken": self.taken}
        return Stepper, (self.host, self.rule), counts

    def step(
        self,
        groups: Sequence[Group],
        state: State,
        gradients_of: Callable[[list[Array]], list[Array]],
        before_planning: Callable[[], Sequence[Any]] = tuple,
        scale: Array = 1.0,
    ) -> None:
        """`gradients_of` gives a new list. `scale` multiplies them, and NaN skips the step.

        `before_planning` brings the groups up to date, and gives the plan's `containers`.
        """
        if forks.waiting:
            forks.give_way()
        with self.lock:
            if self.averaging:
                raise RuntimeError("cannot step inside `averaged()`: the weights are swapped out")
            plan, held = self.plan, None
            try:
                if plan and plan.refresh(groups):
                    gradients = gradients_of(plan.parameters)
                    held = plan.bind(state, gradients)
                if not plan or held is None:
                    self.plan, containers = None, before_planning()
                    plan = Plan(self.host, self.rule, groups, state, gradients_of, containers)
                    self.plan = plan if plan.reusable else None
                    gradients = gradients_of(plan.parameters)
                    if (held := plan.bind(state, gradients)) is None:
                        raise RuntimeError("the parameters or their state changed during a step")
                if plan.measures:
                    scale = self._clipped(plan, scale)
                self._update(plan, gradients, scale)
                if plan.measures:
                    self._alarm.note(self.skipped_count, plan.members, gradients)
            finally:
                for batch in plan.batches if plan else ():
                    batch.release()

    def _clipped(self, plan: Plan, scale: Array) -> Array:
        host, limit = self.host, plan.limit
        norm = self.norm = plan.norm() * scale
        if isinstance(norm, float):
            return scale * min(clip_ratio(float(limit), norm), 1.0) if norm < inf else nan
        if not isinstance(limit, float):
            limit = host.beside(limit.reshape(()), norm)
        if not isinstance(limit, float) or limit < inf:
            scale = scale * host.minimum(clip_ratio(limit, norm), 1.0)
        return scale + 0 * norm

    def _update(self, plan: Plan, gradients: list[Array], scale: Array) -> None:
        skipped = self.skipped = scale != scale
        self.skipped_count += skipped
        if skipped is not True:
            # These come first, as an interrupt arrives only once the weights have changed.
            self.taken += 1
            self.host.will_write(plan.stepped(gradients))
            for batch in plan.batches:
                batch.step(scale)
