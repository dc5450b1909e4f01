"""The methods that adamite adds to the optimizers of both NumPy and PyTorch."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any, ClassVar

import numpy as np

from adamite.core import options
from adamite.core.groups import Group, complete, members
from adamite.core.state import Keeper
from adamite.core.stepper import Stepper
from adamite.ops import Array
from adamite.rules import Rule


class Shared:
    rule: ClassVar[type[Rule]]
    param_groups: list[Group]
    defaults: dict[str, Any]
    state: Any
    _stepper: Stepper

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
        stepper, host = self._stepper, self._stepper.host
        averages = []
        for keeper, entry in self._keepers():
            if "ema" in keeper.check(entry) and float(entry.get("ema_weight", 1)) > 0:
                averages.append((keeper.parameter, entry["ema"]))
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
        host = self._stepper.host
        for keeper, entry in self._keepers(only=parameter):
            keeper.check(entry)
            if float(entry.get("step", 1)) == 0:
                break
            _, numbers = options.read(self.rule, keeper.options)
            h = SimpleNamespace(**{name: float(value) for name, value in numbers.items()})
            rule, state = keeper.program.rule, keeper.portable(entry)
            slots = SimpleNamespace(**{s.name: host.real(state[s.name]) for s in rule.slots})
            with np.errstate(all="ignore"):
                gain = rule.gain(host, h, float(state.get("step", 1)), slots)
            return host.as_parameter(gain, parameter)
        raise ValueError("this is not a parameter that the optimizer has stepped")

    def _update_groups(self) -> Sequence[Any]:
        """Take up what the user has changed by hand. Returns other containers to watch."""
        complete(self.param_groups, self.defaults)
        return ()

    def _keeper(self, index: int, parameter: Array, name: str, entry: dict[str, Any]) -> Keeper:
        group = self.param_groups[index]
        settings, _ = options.read(self.rule, group)
        return Keeper.of(self._stepper.host, parameter, name, group, settings, entry)

    def _keepers(self, only: Array = None) -> Iterator[tuple[Keeper, dict[str, Any]]]:
        """The keeper and the state of each parameter that has any."""
        self._update_groups()
        for index, parameter, name in members(self.param_groups):
            entry = self.state.get(self._stepper.host.key(parameter, name))
            if entry and (only is None or parameter is only):
                yield self._keeper(index, parameter, name, entry), entry
