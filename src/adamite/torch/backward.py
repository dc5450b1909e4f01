"""Stepping during backward: each parameter steps when its gradient is whole, then frees it."""

import weakref
from collections import Counter
from functools import partial
from typing import Any

from torch import Tensor

from adamite.core import options
from adamite.core.groups import Group, Roster
from adamite.core.overlap import sharing
from adamite.core.plan import Plan
from adamite.core.stepper import Stepper
from adamite.engines.stages import stages_of
from adamite.rules import Rule
from adamite.torch import partitions, sharded
from adamite.torch.host import HOST, drop_unseen_plan, gradients_of
from adamite.torch.internals import is_intercepted


class StepInBackward:
    """What `Optimizer.step_in_backward` returns."""

    def __init__(self, optimizer: Any, micro_batches: int) -> None:
        if type(micro_batches) is not int or micro_batches < 1:
            raise ValueError(f"micro_batches must be a positive integer, not {micro_batches!r}")
        self._micro_batches = micro_batches
        self._arrivals: Counter[int] = Counter()
        self._alone: dict[int, tuple[Stepper, list[Tensor]]] = {}
        self._hooks: list[Any] = []
        # Parameters outlive an optimizer, and must not keep it stepping.
        self._optimizer = weakref.ref(optimizer)
        weakref.finalize(optimizer, _remove, self._hooks)
        self.attach(optimizer)

    def attach(self, optimizer: Any) -> None:
        """Hook the parameters that the optimizer has now."""
        optimizer._update_groups()
        groups = optimizer.param_groups
        for group in groups:
            _check_group(group)
            _check_rule(optimizer.rule, group)
        trained = [(name, p) for _, p, name in Roster(groups) if p.requires_grad]
        for name, parameter in trained:
            _check_reduced(parameter, name)
        for first, second in sharing([HOST.parameter(p, name) for name, p in trained]):
            raise ValueError(
                f"{trained[first][0]} and {trained[second][0]} overlap in memory, so one would "
                "change while backward still needs the other. Use step()"
            )

        _remove(self._hooks)
        self._alone.clear()
        for index, group in enumerate(groups):
            for parameter, position in {p: k for k, p in enumerate(group["params"])}.items():
                if parameter.requires_grad:
                    hook = partial(self._gradient_ready, index, position)
                    self._hooks.append(parameter.register_post_accumulate_grad_hook(hook))

    def remove(self) -> None:
        """Go back to stepping in `step()`."""
        _remove(self._hooks)
        if (optimizer := self._optimizer()) and optimizer._in_backward is self:
            optimizer._in_backward = None

    def restart(self) -> None:
        """Count micro-batches from zero."""
        self._arrivals.clear()

    def _gradient_ready(self, index: int, position: int, parameter: Tensor) -> None:
        optimizer = self._optimizer()
        try:
            group = optimizer.param_groups[index]  # type: ignore[union-attr]
            if optimizer is None or group["params"][position] is not parameter:
                return
        except AttributeError, IndexError:
            return  # it has left its place, so any step is left to step()
        name = group["param_names"][position] if "param_names" in group else (index, position)
        key = id(parameter)
        self._arrivals[key] += 1
        if self._arrivals[key] < self._micro_batches:
            return
        if self._arrivals[key] > self._micro_batches:
            raise RuntimeError(
                f"parameter {name!r} got another gradient after its step. Call step() after "
                f"every {self._micro_batches} backward passes, or change micro_batches"
            )
        _check_group(group)
        _check_reduced(parameter, f"parameter {name!r}")
        if key not in self._alone:
            self._alone[key] = Stepper(HOST, optimizer.rule, optimizer._stepper.lock), [parameter]
        if optimizer._rates.copies:
            optimizer._rates.follow()
        stepper, params = self._alone[key]
        stepper.averaging = optimizer._stepper.averaging
        alone = group | {"params": params, "param_names": [name]}

        def new_plan() -> Plan:
            _check_rule(optimizer.rule, alone)
            plan = Plan(HOST, optimizer.rule, [alone])
            partitions.check(plan, None, None)
            return plan

        if is_intercepted():
            drop_unseen_plan(stepper)
        stepper.step([alone], {parameter: optimizer.state[parameter]}, gradients_of, new_plan)
        parameter.grad = None


def _check_group(group: Group) -> None:
    for name in (*options.GLOBAL, "differentiable"):
        if group.get(name):
            raise ValueError(
                f"{name} cannot work with step_in_backward, which steps the first parameters "
                "before the last gradients exist"
            )


def _check_rule(default: type[Rule], group: Group) -> None:
    settings, _ = options.read(default, group)
    if settings.rule.shared or stages_of(settings.program("float32", 0), True).overall:
        raise ValueError(
            f"{type(settings.rule).__name__} works on all tensors at once, so it cannot work with "
            "step_in_backward, which steps the first before the last gradients exist"
        )


def _check_reduced(parameter: Tensor, name: str) -> None:
    # FSDP2 calls the hooks after it has reduced a gradient. DDP reduces it later, unseen.
    if sharded.several_ranks() and not sharded.is_distributed(parameter):
        raise RuntimeError(
            f"step_in_backward would step {name} on one rank's own gradient, before DDP has "
            "averaged it. Use step(), or shard the model with FSDP2"
        )


def _remove(hooks: list[Any]) -> None:
    while hooks:
        hooks.pop().remove()
