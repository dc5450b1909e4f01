"""The methods that adamite adds to the optimizers of both NumPy and PyTorch."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from inspect import signature
from math import hypot, inf
from types import SimpleNamespace
from typing import Any, ClassVar

from adamite.core import options
from adamite.core.convert import portable
from adamite.core.groups import Group, Roster, complete
from adamite.core.measure import measure, norm
from adamite.core.plan import Plan
from adamite.core.report import Report
from adamite.core.state import Entry, FoundState
from adamite.core.stepper import Stepper
from adamite.engines.portable.arrays import NUMPY
from adamite.ops import FLOATS, Array
from adamite.program import clip_ratio
from adamite.rules import Rule


class OptimizerMixin:
    rule: ClassVar[type[Rule]]
    fixed: ClassVar[tuple[str, ...]] = ()
    """Flags that this class always has on, whatever a checkpoint says."""
    can_be_a_group: ClassVar[bool] = True
    """Whether another optimizer may have it as an `update_rule`."""
    family: ClassVar[dict[str, type[OptimizerMixin]]]
    """This front end's classes, by name."""

    param_groups: list[Group]
    defaults: dict[str, Any]
    state: Any
    _stepper: Stepper
    _places: dict[int, tuple[int, int]]

    def __init_subclass__(cls, **more: Any) -> None:
        super().__init_subclass__(**more)
        if "rule" in vars(cls) or "fixed" in vars(cls):
            cls.family[cls.__name__] = cls

    @property
    def grad_norm(self) -> float | None:
        """The global 2-norm of the last step's gradients, before clipping.

        It is measured only with `max_grad_norm` or `skip_nonfinite`, and is None otherwise.
        """
        norm = self._stepper.norm
        return norm if norm is None or isinstance(norm, float) else float(norm.item())

    @property
    def step_skipped(self) -> bool:
        """Whether the last step was skipped for a non-finite gradient."""
        return bool(self._stepper.skipped)

    @property
    def skipped_steps(self) -> int:
        """How many steps this optimizer has skipped."""
        return int(self._stepper.skipped_count)

    @contextmanager
    def averaged(self) -> Iterator[None]:
        """Swap the averaged weights in, and on leaving restore the trained ones exactly."""
        if all(group.get("ema_decay") is None for group in self.param_groups):
            raise RuntimeError("there is no average of the weights: set ema_decay")
        self._stepper.check_weights_are_real()
        self._update_groups()
        stepper, host, roster = self._stepper, self._stepper.host, Roster(self.param_groups)
        averages = []
        for (index, parameter, name), key in zip(roster, host.keys(roster), strict=True):
            if entry := self.state.get(key):
                found = self._found(index, parameter, name, entry)
                if "ema" in found.check() and float(entry.get("ema_weight", 1)) > 0:
                    averages.append((parameter, entry["ema"]))
        trained, was_averaging = [], stepper.averaging
        try:
            stepper.averaging = True
            for parameter, average in averages:
                trained.append((parameter, host.copy(parameter)))
                host.assign(parameter, average)
            yield
        finally:
            for parameter, weights in trained:
                host.assign(parameter, weights)
            stepper.averaging = was_averaging

    def local_gain(self, parameter: Array) -> Array:
        """m̂/√v̂ for each weight: near ±1 where the gradient is steady, near 0 where it flips."""
        host, (index, name) = self._stepper.host, self._locate(parameter)
        entry = self.state.get(host.key(parameter, name)) if name else None
        if not entry or (step := float(entry.get("step", 1))) == 0:
            raise ValueError("this is not a parameter that the optimizer has stepped")
        group, plan = self.param_groups[index], self._stepper.plan
        settings, numbers = (plan and plan.steady_options(index, group)) or options.read(
            self.rule, group
        )
        names = [slot.name for slot in settings.rule.slots]
        if not all(host.is_wide_like(entry.get(name), parameter) for name in names):
            found = FoundState.of(host, parameter, name, group, settings, entry)
            found.check()
            entry = portable(found)
        h = SimpleNamespace(**{name: float(numbers[name]) for name in settings.rule.numbers})
        s = SimpleNamespace(**{name: host.real(entry[name]) for name in names})
        return host.as_parameter(settings.rule.gain(host, h, step, s), parameter)

    def _report(self, labels: Sequence[str], gradients: Sequence[Array]) -> Report:
        """Both lists have an item for each row of the groups' `Roster`."""
        host, roster = self._stepper.host, Roster(self.param_groups)
        gradients = [
            x if x is None else host.gradient(x, parameter, name)
            for x, (_, parameter, name) in zip(gradients, roster, strict=True)
        ]
        scale, settings = 1.0, [options.read(self.rule, group)[0] for group in roster.groups]
        if (limit := roster.groups[0].get("max_grad_norm")) is not None:
            total = hypot(*(norm(host, x) for x in gradients if x is not None))
            scale = float(clip_ratio(NUMPY, float(limit), total)) if total < inf else 1.0
        rows = []
        for row, ((index, parameter, name), key) in enumerate(
            zip(roster, host.keys(roster), strict=True)
        ):
            if host.dtype(parameter) not in FLOATS:
                continue  # a quantised weight, which cannot be trained
            found = FoundState.of(
                host,
                parameter,
                name,
                roster.groups[index],
                settings[index],
                self.state.get(key, {}),
            )
            rows.append(measure(labels[row], found, settings[index], gradients[row], scale))
        return Report(rows)

    def _locate(self, parameter: Array) -> tuple[int, str]:
        """A parameter's group and name, in constant time while the groups stay as they are."""
        for _ in range(2):
            index, position = vars(self).get("_places", {}).get(id(parameter), (0, -1))
            try:
                if position >= 0 and self.param_groups[index]["params"][position] is parameter:
                    return index, Roster.name_in(self.param_groups, index, position)
            except LookupError:
                pass
            except TypeError:  # the container has no positions
                return index, Roster.name_in(self.param_groups, index, position)
            self._update_groups()
            groups = enumerate(group["params"] for group in self.param_groups)
            vars(self)["_places"] = {
                id(p): (k, n) for k, some in groups for n, p in enumerate(some)
            }
        return 0, ""

    def _with_own_rule(self, given: dict[str, Any]) -> dict[str, Any]:
        """A group's options. One that names an `update_rule` takes that optimizer's defaults."""
        if (wanted := given.get("update_rule")) is None:
            return self._shared_for(self.rule, given) | given if self.rule.shared else given
        cls = self.family.get(wanted) if isinstance(wanted, str) else wanted
        if cls is None and wanted in options.rules_by_name():
            return given
        if not (isinstance(cls, type) and issubclass(cls, OptimizerMixin)):
            raise ValueError(f"update_rule must be one of {sorted(self.family)}, not {wanted!r}")
        if not (cls.can_be_a_group or isinstance(self, cls)):
            raise ValueError(
                f"{cls.__name__} needs its own methods, so it cannot be an update_rule"
            )
        inherited = ("params", "lr", "options", *options.OWN, *options.EXECUTION)
        own = {
            name: p.default
            for name, p in signature(cls).parameters.items()
            if name not in inherited
        }
        # What the optimizer's own rule has, and this one lacks, is off.
        own = {
            name: False
            for name in options.FLAGS
            if self.defaults.get(name) and name not in inherited
        } | own
        own |= dict.fromkeys(cls.fixed, True) | self._shared_for(cls.rule, own | given)
        if "first_lr" in cls.rule.numbers:
            lr, wanted = given.get("lr", self.defaults["lr"]), given.get("decoupled_weight_decay")
            own |= options.first_rate(lr, bool(wanted)) or {"first_lr": 0.0}
        return {"weight_decay": 0} | own | given | {"update_rule": cls.rule.__name__}

    def _shared_for(self, rule: type[Rule], given: dict[str, Any]) -> dict[str, Any]:
        """A new group's shared scalars. Those of the whole optimizer may be under way."""
        for group in self.param_groups if rule.shared_by == "optimizer" else ():
            if options.rule_of(group, self.rule) is rule and rule.shared.keys() <= group.keys():
                return {name: group[name] for name in rule.shared}
        return rule.shared_at_start(self.defaults | given)

    def _update_groups(self) -> Sequence[Any]:
        """Take up what the user has changed by hand. Returns other containers to watch."""
        complete(self.param_groups, self.defaults)
        return ()

    def _new_plan(self) -> Plan:
        containers = self._update_groups()
        return Plan(self._stepper.host, self.rule, self.param_groups, containers)

    def _found(self, index: int, parameter: Array, name: str, entry: Entry) -> FoundState:
        group = self.param_groups[index]
        settings, _ = options.read(self.rule, group)
        return FoundState.of(self._stepper.host, parameter, name, group, settings, entry)
