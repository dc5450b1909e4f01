"""Moves a schedule-free optimizer's weights between where they train and their average."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from adamite.core import options
from adamite.core.groups import Group, Roster
from adamite.core.mixin import OptimizerMixin
from adamite.core.state import FoundState
from adamite.engines.portable.frame import Frame
from adamite.formats.half import HALF
from adamite.formats.noise import NEAREST
from adamite.ops import Array
from adamite.rules import ScheduleFreeAdamW

TRAINED = "y"
"""The key under which the state keeps the trained weight, while the average is in its place."""


class _Weight(NamedTuple):
    """Its methods take and give stored values: those of half precision are integers."""

    found: FoundState
    entry: dict[str, Any]
    beta1: float

    @property
    def _frame(self) -> Frame:
        return Frame(self.found.host, self.found.view.shape, False, self.found.parameter)

    def read(self, x: Array) -> Array:
        real = self.found.host.real(self.found.host.detached(x))
        return self._frame.loaded(real, self.found.program.operands[1])

    def write(self, x: Array, stored: Array) -> None:
        host, operand = self.found.host, self.found.program.operands[1]
        host.fill(host.real(host.detached(x)), self._frame.unloaded(stored, operand))

    def keep(self, stored: Array) -> None:
        host, view, parameter = self.found.host, self.found.view, self.found.parameter
        kept = host.as_parameter(
            host.empty(view.shape, view.dtype, view.order, parameter), parameter
        )
        self.write(kept, stored)
        self.entry[TRAINED] = kept

    def towards_z(self, stored: Array, share: float, refined: bool) -> Array:
        """`refined` says that the residual is this value's."""
        host, program, half = self.found.host, self.found.program, HALF.get(self.found.view.dtype)
        if half and refined and self.found.own_residual:
            residual = host.real(self.entry["residual"])
            stored = half.decode(host, stored, host.cast(residual, "int32"), 8 * residual.itemsize)
        elif half:
            stored = half.decode(host, stored)
        value = stored + share * (host.cast(host.real(self.entry["z"]), program.precision) - stored)
        return half.encode(host, value, NEAREST)[0] if half else value

    def average(self, trained: Array) -> Array:
        return self.towards_z(trained, 1 - 1 / self.beta1, refined=True)


class ScheduleFreeModes(OptimizerMixin):
    """An interrupt may leave a switch half done, but loses nothing: `train()` mends it."""

    can_be_a_group = False

    def eval(self) -> None:
        """Put the average in the weights, to evaluate or to save them."""
        self._stepper.check_weights_are_real()
        with self._stepper.lock, np.errstate(all="ignore"):
            for group, weights in self._switching(from_training=True):
                for each in weights:
                    each.keep(each.read(each.found.parameter))
                group["train_mode"] = False
                for each in weights:
                    each.write(each.found.parameter, each.average(each.read(each.entry[TRAINED])))

    def train(self) -> None:
        """Put the trained weights back, exactly. One that has been set since is the new average."""
        with self._stepper.lock, np.errstate(all="ignore"):
            for group, weights in self._switching(from_training=False):
                for each in weights:
                    now = each.read(each.found.parameter)
                    wanted = each.towards_z(now, 1 - each.beta1, refined=False)
                    if TRAINED in each.entry:
                        trained = each.read(each.entry[TRAINED])
                        is_unchanged = (now == each.average(trained)) | (now == trained)
                        wanted = each.found.host.where(is_unchanged, trained, wanted)
                    each.keep(wanted)
                    each.write(each.found.parameter, wanted)
                group["train_mode"] = True
                for each in weights:
                    del each.entry[TRAINED]

    def _switching(self, from_training: bool) -> Iterator[tuple[Group, list[_Weight]]]:
        """Each group that is in this mode, with its weights that have stepped. All are checked."""
        if all(bool(g.get("train_mode", True)) != from_training for g in self.param_groups):
            return
        self._update_groups()
        host, roster = self._stepper.host, Roster(self.param_groups)
        due: dict[int, list[_Weight]] = {
            index: []
            for index, group in enumerate(self.param_groups)
            if bool(group["train_mode"]) == from_training
        }
        for (index, parameter, name), key in zip(roster, host.keys(roster), strict=True):
            entry, group = self.state.get(key, {}), self.param_groups[index]
            if index in due and "z" in entry:
                found = self._found(index, parameter, name, entry)
                found.check()
                if TRAINED in entry and entry[TRAINED].shape[: parameter.ndim] != parameter.shape:
                    raise ValueError(f"{name}: its {TRAINED!r} has another shape")
                beta1 = options.number("beta1", ScheduleFreeAdamW.spelled(group)["beta1"], False)
                due[index].append(_Weight(found, entry, float(beta1)))
        host.will_write([each.found.parameter for some in due.values() for each in some])
        yield from ((self.param_groups[index], weights) for index, weights in due.items())

    def _check_training(self) -> None:
        for group in self.param_groups:
            if not group.get("train_mode", True):
                raise RuntimeError(
                    "the optimizer is not in train mode: call its train() before the forward pass"
                )
