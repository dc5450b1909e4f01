"""Stepping during backward: each parameter steps when its gradient is ready, then frees it."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from adamite.core import options
from adamite.core.overlap import check_disjoint
from adamite.core.plan import Group, members
from adamite.core.stepper import Stepper

if TYPE_CHECKING:
    from adamite.torch.optimizer import Optimizer


class StepInBackward:
    """What `Optimizer.step_in_backward` returns."""

    def __init__(self, optimizer: "Optimizer", micro_batches: int) -> None:
        if isinstance(micro_batches, bool) or not isinstance(micro_batches, int) or micro_batches < 1:
            raise ValueError(f"micro_batches must be a positive integer, not {micro_batches!r}")
        self._optimizer, self._micro_batches = optimizer, micro_batches
        self._hooks: dict[Tensor, Any] = {}
        self._stepped: set[int] = set()
        self._passes, self._graph, self._paused = 0, -1, False
        self.attach()

    def attach(self) -> None:
        """Take in parameters that have no hook yet."""
        optimizer, host = self._optimizer, self._optimizer._stepper.host
        for group in optimizer.param_groups:
            refuse_whole_step_options(options.read(optimizer.rule, group)[0])
        trained = [member for member in members(optimizer.param_groups) if member[1].requires_grad]
        check_disjoint([(name, host.parameter(parameter, name)) for _, parameter, name in trained])
        for index, parameter, name in trained:
            if parameter not in self._hooks:
                alone: Group = {"params": [parameter], "label": name}
                hook = partial(self._gradient_ready, Stepper(host, optimizer.rule), index, alone, {})
                self._hooks[parameter] = parameter.register_post_accumulate_grad_hook(hook)

    @contextmanager
    def accumulate(self) -> Iterator[None]:
        """Backward passes in this block only add to the gradients, and are not counted."""
        was, self._paused = self._paused, True
        try:
            yield
        finally:
            self._paused = was

    def remove(self) -> None:
        """Go back to stepping in `step()`."""
        for hook in self._hooks.values():
            hook.remove()
        self._hooks.clear()
        self._optimizer._in_backward = None

    def finish(self) -> None:
        """The step is over: count micro-batches from zero again."""
        self._passes = 0
        self._stepped.clear()

    def _gradient_ready(
        self, stepper: Stepper, index: int, alone: Group, state: Any, parameter: Tensor
    ) -> None:
        raise NotImplementedError
