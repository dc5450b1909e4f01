"""The base class of the PyTorch optimizers."""

from collections.abc import Callable, Mapping
from copy import copy
from functools import partial
from inspect import signature
from itertools import count
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.optim.optimizer import ParamsT, StateDict

from adamite.core import buckets, options
from adamite.core.convert import convert, portable
from adamite.core.groups import Group, Member, Roster
from adamite.core.mixin import OptimizerMixin
from adamite.core.plan import Plan
from adamite.core.report import Report
from adamite.core.state import Entry
from adamite.core.stepper import Stepper
from adamite.torch import absent, checkpoint, partitions, sharded, sparse_weights
from adamite.torch.backward import StepInBackward
from adamite.torch.host import HOST, drop_unseen_plan
from adamite.torch.internals import (
    compiler_callback,
    global_post_hooks,
    global_pre_hooks,
    is_intercepted,
    profiling,
)
from adamite.torch.rates import SharedRates


class RuleOptimizer(OptimizerMixin, torch.optim.Optimizer):
    """A `torch.optim.Optimizer` that steps all its tensors by `rule`, in fused kernels."""

    family: ClassVar[dict[str, type[OptimizerMixin]]] = {}

    def __init__(self, params: ParamsT, arguments: Mapping[str, Any]) -> None:
        defaults = options.defaults_from(arguments)
        options.read(self.rule, defaults, strict=True)
        if defaults.get("fused"):
            if defaults.get("differentiable"):
                raise RuntimeError("`fused` does not support `differentiable`")
            if defaults["foreach"]:
                raise RuntimeError("`fused` and `foreach` cannot be `True` together.")
            self._step_supports_amp_scaling = True
        self._stepper = Stepper(HOST, self.rule)
        self._start(partitions.calling_wrapper())
        torch.optim.Optimizer.__init__(self, params, defaults)

    def _start(self, wrapper: str | None) -> None:
        self._in_backward: StepInBackward | None = None
        self._built_by, self._rates = wrapper, SharedRates()
        self._given: list[list[int]] = []
        self._sparse_weights: list[Member] = []

    def __getstate__(self) -> dict[str, Any]:
        own = ("_stepper", "_built_by", "_rates", "_step_supports_amp_scaling")
        return super().__getstate__() | {k: v for k, v in vars(self).items() if k in own}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_stepper" in state:
            self._start(None)
            self._given = [list(map(id, group["params"])) for group in state["param_groups"]]
        had_key = "differentiable" in state.get("defaults", getattr(self, "defaults", {}))
        # torch's own classes would convert the state here.
        torch.optim.Optimizer.__setstate__(self, state)
        if not had_key:
            del self.defaults["differentiable"]

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if isinstance(param_group, dict):
            own = options.without_configs({k: v for k, v in param_group.items() if k != "params"})
            ours = own.keys() & {*self.defaults, *options.OWN}
            own = self._with_own_rule(own | options.from_text({k: own[k] for k in ours}))
            group = self.defaults | own
            if own:  # the defaults alone have been checked
                options.read(self.rule, group)
            if self._built_by and any(
                group.get(name) is not None and group[name] is not False for name in options.GLOBAL
            ):
                partitions.refuse(self._built_by)
            if self.param_groups:
                options.check_agreement([self.param_groups[0], group])
            param_group.update(own)
        super().add_param_group(param_group)
        try:
            self._check_group(param_group)
            if self._in_backward:
                self._in_backward.attach(self)
        except Exception:
            self.param_groups.pop()
            raise
        self._rates.separate(param_group, self.param_groups[:-1])
        if sharded.several_ranks():
            self._given.append(list(map(id, param_group["params"])))

    def _check_group(self, group: Group) -> None:
        """Refuse the group that has just been added."""

    def _as_our_entry(self, entry: Entry, parameter: Tensor, group: Group) -> Entry:
        """A parameter's saved state, which may be another package's."""
        return entry

    def _new_plan(self) -> Plan:
        plan = super()._new_plan()
        plan.on_copies = partitions.calling_wrapper() == partitions.ZERO
        partitions.check(plan, self._built_by, set().union(*self._given) if self._given else None)
        if isinstance(self, torch.optim.SGD):
            self._sparse_weights = sparse_weights.find(plan.roster)
            sparse_weights.check(self._sparse_weights, self.param_groups)
        return plan

    def _gradients_of(self, parameters: list[Tensor]) -> list[Tensor | None]:
        if self._sparse_weights:
            return [None if sparse_weights.is_sparse(p) else p.grad for p in parameters]
        if len(parameters) > absent.WORTH_IT and self._stepper.absent > absent.WORTH_IT:
            return absent.few_gradients_of(parameters)
        return [parameter.grad for parameter in parameters]

    def step_in_backward(self, micro_batches: int = 1) -> StepInBackward:
        """From now on, step each parameter during backward, and free its gradient.

        A parameter steps when it has had `micro_batches` gradients. Keep calling `step()`
        after that many backward passes: it steps any parameter that some passes left out.
        """
        previous, self._in_backward = self._in_backward, StepInBackward(self, micro_batches)
        if previous:
            previous.remove()
        return self._in_backward

    @torch.no_grad()
    def report(self, model: torch.nn.Module | None = None) -> Report:
        """The state's size, and for each parameter its engine, format, and the size of a step.

        The step is the one that the gradients would cause now. Where they have been cleared,
        Adam's moments stand in. `model` gives the parameters their names.
        """
        with self._stepper.lock:
            self._update_groups()
            names = (
                {id(p): name for name, p in model.named_parameters()} if model is not None else {}
            )
            for index, group in enumerate(self.param_groups):
                own = group.get("param_names") or (f"{index}.{k}" for k in count())
                for parameter, name in zip(group["params"], own, strict=False):
                    names.setdefault(id(parameter), name)
            parameters = Roster(self.param_groups).parameters
            return self._report([names[id(p)] for p in parameters], [p.grad for p in parameters])

    def _step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        if is_compiling() or compiler_callback() is not None:
            self._update_uncompiled()
        else:
            self._update()
        return loss

    def step(self, *args: Any, **kwargs: Any) -> Any:
        """Take one step. An optional `closure` recomputes the loss, which is then returned."""
        # torch's wrapper costs more than a small step, so it runs only when it has work to do.
        # A subclass's own `step` has been wrapped by torch already.
        if (
            self._optimizer_step_pre_hooks
            or self._optimizer_step_post_hooks
            or global_pre_hooks
            or global_post_hooks
            or profiling()
        ) and type(self).step is RuleOptimizer.step:
            return _observed_step(self, *args, **kwargs)
        return self._step(*args, **kwargs)

    step.hooked = True  # type: ignore[attr-defined]
    step.__signature__ = signature(_step)  # type: ignore[attr-defined]

    @torch.compiler.disable
    def _update_uncompiled(self) -> None:
        self._update()

    def _update(self) -> None:
        if self._rates.copies:
            self._rates.follow()
        if is_intercepted():
            drop_unseen_plan(self._stepper)
        if HOST.capturing():
            self._check_capture()
        scale = self._amp_scale() if "found_inf" in self.__dict__ else 1.0
        self._stepper.step(self.param_groups, self.state, self._gradients_of, self._new_plan, scale)
        if self._sparse_weights:
            sparse_weights.step(self._sparse_weights, self.param_groups, self.state)
        if self._in_backward:
            self._in_backward.restart()

    def _check_capture(self) -> None:
        for index, parameter, name in Roster(self.param_groups):
            group = self.param_groups[index]
            # torch gives some optimizers no such option, and lets them be captured.
            if not group.get("capturable", True):
                raise RuntimeError(
                    f"cannot capture step() in a CUDA graph: group {index} is not capturable=True"
                )
            if (rule := options.rule_of(group, self.rule)).shared:
                raise RuntimeError(f"a CUDA graph would not advance {rule.__name__}'s own scalars")
            if parameter.grad is None:
                continue
            if not parameter.is_cuda:
                raise RuntimeError(
                    f"a CUDA graph would not replay {name}: it is on {parameter.device}"
                )
            # A graph would zero new state on every replay.
            if not self.state.get(parameter) and self._found(index, parameter, name, {}).has_state:
                raise RuntimeError(
                    f"{name} has no state yet: take one ordinary step before capturing"
                )

    def _amp_scale(self) -> Any:
        """What undoes GradScaler's scale, or NaN after an overflow."""
        found_inf, grad_scale = self.__dict__["found_inf"], self.__dict__.get("grad_scale")
        if self._in_backward:
            raise RuntimeError("GradScaler cannot work with step_in_backward")
        if not isinstance(found_inf, Tensor):
            return 1.0  # there were no gradients to inspect
        scale = (
            1.0
            if grad_scale is None
            else HOST.beside(grad_scale.reshape(()), found_inf).reciprocal()
        )
        scale = torch.where(found_inf.reshape(()) != 0, torch.nan, scale)
        return scale if HOST.must_stay(scale) else scale.item()

    @torch.compiler.disable
    def zero_grad(self, set_to_none: bool = True) -> None:
        if self._in_backward:
            self._in_backward.restart()
        if not set_to_none or profiling():
            return super().zero_grad(set_to_none)
        for group in self.param_groups:
            for parameter in group["params"]:
                parameter.grad = None
        return None

    def state_dict(self, *, portable: bool = False) -> StateDict:
        """The state, as live tensors.

        With `portable=True` it is decoded to what torch.optim can load: moments of at least
        32 bits, and no residuals or averages.
        """
        if self._rates.copies:
            self._rates.follow()
        # A distributed checkpoint expects state for every trained parameter, or for none.
        filled = bool(self.state) and checkpoint.is_distributed()
        result = (
            self._converted_state_dict(portable, filled)
            if portable or filled
            else super().state_dict()
        )
        for group in result.get("param_groups", ()):
            options.make_plain(group, skip="params")
            if portable:
                checkpoint.drop_storage_options(group)
        return result

    def _converted_state_dict(self, decoded: bool, filled: bool) -> StateDict:
        with self._stepper.lock, torch.no_grad():
            self._update_groups()
            live, saved = self.state, copy(self.state)
            for index, parameter, name in Roster(self.param_groups):
                if sparse_weights.is_sparse(parameter):
                    continue
                entry = live.get(parameter)
                if not entry and filled and parameter.requires_grad:
                    entry = convert(self._found(index, parameter, name, {}), ())
                    saved[parameter] = entry
                if entry and decoded:
                    found = self._found(index, parameter, name, entry)
                    found.check()
                    saved[parameter] = portable(found)
            try:
                self.state = saved
                return super().state_dict()
            finally:
                self.state = live

    @torch.compiler.disable
    def load_state_dict(self, state_dict: StateDict) -> None:
        """Load state of ours or of torch.optim, into this optimizer's own storage formats."""
        state_dict = dict(state_dict)
        for before in self._optimizer_load_state_dict_pre_hooks.values():
            if (replaced := before(self, state_dict)) is not None:
                state_dict = replaced
        with self._stepper.lock:
            self._update_groups()
            checkpoint.load(self, state_dict, self._as_our_entry)
            self.__setstate__({"state": self.state, "param_groups": self.param_groups})
        for after in self._optimizer_load_state_dict_post_hooks.values():
            after(self)

    def _create_state(self) -> None:
        groups = self.param_groups
        listed = [m for m in Roster(groups) if m[1].is_floating_point() or m[1].is_complex()]
        tags = buckets.tags(groups, [options.read(self.rule, group)[0] for group in groups])
        parameters = [parameter for _, parameter, _ in listed]
        entries = [self.state[parameter] for parameter in parameters]

        def found_at(places: list[int], k: int) -> Any:
            return self._found(*listed[places[k]], {})

        for places in buckets.find(HOST, [tags[m[0]] for m in listed], parameters, entries):
            first, weights = found_at(places, 0), [parameters[k] for k in places]
            made = buckets.converted(
                first, weights, [first.entry] * len(places), (), partial(found_at, places)
            )
            for place, new in zip(places, made, strict=True):
                entries[place].update(new)


_observed_step = torch.optim.Optimizer.profile_hook_step(RuleOptimizer._step)
