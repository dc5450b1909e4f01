"""One optimizer step: check and bind, run the stages, and keep what they report."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from adamite.core import forks
from adamite.core.groups import Group
from adamite.core.host import Host
from adamite.core.placement import State
from adamite.core.plan import Plan
from adamite.core.skips import SkipAlarm
from adamite.ops import Array
from adamite.rules import Rule


def _contents(groups: Sequence[Group]) -> Hashable:
    return tuple((id(group), *map(id, group["params"])) for group in groups)


class Stepper:
    """Steps groups of parameters. What it reports may be tensors that are still on a device."""

    def __init__(self, host: Host, rule: type[Rule], lock: Any = None) -> None:
        self.host, self.rule = host, rule
        self.lock = lock or forks.new_lock()
        self.plan: Plan | None = None
        self.recurring: dict[Hashable, Plan] = {}
        """The plans that are `on_copies`, by what the groups held."""
        self.norm: Array = None
        self.skipped: Array = False
        self.skipped_count: Array = 0
        self.taken = 0
        self.averaging = False
        self._alarm: SkipAlarm | None = None

    @property
    def absent(self) -> int:
        """How many parameters had no gradient at the last step."""
        return self.plan.absent[0] if self.plan else 0

    def forget_plans(self) -> None:
        self.plan, self.recurring = None, {}

    def check_weights_are_real(self) -> None:
        if self.recurring:
            raise RuntimeError(
                "under DeepSpeed's ZeRO the optimizer has only copies of the weights, so it "
                "cannot swap an average into the model"
            )

    def __reduce__(self) -> tuple[Any, ...]:
        counts = {"skipped_count": int(self.skipped_count), "taken": self.taken}
        return Stepper, (self.host, self.rule), counts

    def step(
        self,
        groups: Sequence[Group],
        state: State,
        gradients_of: Callable[[list[Array]], list[Array]],
        new_plan: Callable[[], Plan],
        scale: Array = 1.0,
    ) -> None:
        """`gradients_of` gives a new list. `scale` multiplies them, and NaN skips the step."""
        if forks.waiting:
            forks.give_way()
        with self.lock:
            if self.averaging:
                raise RuntimeError("cannot step inside `averaged()`: the weights are swapped out")
            if self.recurring and (plan := self.recurring.get(_contents(groups))):
                plan.adopt_lists(groups)
                self.plan = plan
            plan, held = self.plan, None
            try:
                if plan and plan.refresh(groups):
                    held = plan.bind(state, gradients := gradients_of(plan.parameters))
                if not plan or held is None:
                    self.plan = None
                    if not groups:
                        return
                    plan = self.plan = new_plan()
                    if plan.on_copies:
                        self.recurring[_contents(groups)] = plan
                    if (
                        held := plan.bind(state, gradients := gradients_of(plan.parameters))
                    ) is None:
                        raise RuntimeError("the parameters changed during a step")
                # These come first, as an interrupt arrives only once the weights have changed.
                self.taken += 1
                self.host.will_write(plan.stepped())
                plan.run(scale)
                if plan.clips or scale.__class__ is not float or scale != scale or plan.sharing:
                    self._take_reports(plan, groups, gradients, scale)
                else:
                    self.skipped = False
            finally:
                for engine in plan.engines if plan else ():
                    engine.release()

    def _take_reports(
        self, plan: Plan, groups: Sequence[Group], gradients: list[Array], scale: Array
    ) -> None:
        if plan.clips:
            norm = plan.report(1)
            self.norm, scale = (0.0, scale) if norm is None else (norm, plan.report(0))
        skipped = self.skipped = scale != scale
        if not isinstance(skipped, bool) and not isinstance(self.skipped_count, int):
            skipped = self.host.to_device(skipped, self.skipped_count)
        self.skipped_count += skipped
        self.taken -= skipped is True
        for rule in {rule for rule, _ in plan.sharing}:
            self._share(plan, rule, groups, gradients, skipped)
        if plan.clips:
            self._alarm = self._alarm or SkipAlarm(self.host)
            self._alarm.note(self.skipped_count, plan.roster, gradients)

    def _share(
        self,
        plan: Plan,
        rule: type[Rule],
        groups: Sequence[Group],
        gradients: list[Array],
        skipped: Array,
    ) -> None:
        """Shared scalars are kept in each group that has their rule."""
        chosen, group_of = {k for each, k in plan.sharing if each is rule}, plan.roster.group_of
        apart, first_rows = rule.shared_by == "group", dict[int, int]()
        for row, gradient in enumerate(gradients if skipped is not True else ()):
            if gradient is not None and (index := group_of.item(row)) in chosen:
                first_rows.setdefault(index, row)
                if not apart or len(first_rows) == len(chosen):
                    break
        for index, row in first_rows.items():
            new = {}
            for column, (name, initial) in enumerate(rule.shared.items(), 1 + plan.clips):
                value, old = plan.report(column, row), groups[index].get(name, initial)
                new[name] = self._unless_skipped(skipped, value, old)
            for each in [index] if apart else chosen:
                groups[each].update(new)

    def _unless_skipped(self, skipped: Array, value: Array, old: Array) -> Array:
        """It copies a value that is on a device, as the engine will write there again."""
        host, is_number = self.host, isinstance(value, float)
        if skipped is False:
            return value if is_number else value + 0
        value = host.upload(np.float64(value), skipped) if is_number else value
        return host.where(host.to_device(skipped, value), old, value)
