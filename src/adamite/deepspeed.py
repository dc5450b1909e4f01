"""Prepares a DeepSpeed configuration to run one of our optimizers."""

from collections.abc import Iterator, Mapping
from typing import Any

from adamite import rules
from adamite.core import options
from adamite.engines.stages import stages_of
from adamite.spec import Settings
from adamite.torch import RuleOptimizer

__all__ = ["configure"]


def configure(config: dict[str, Any], optimizer: RuleOptimizer) -> dict[str, Any]:
    """Set what DeepSpeed needs to keep `optimizer`, in place, and return `config`.

    It refuses a setting under which DeepSpeed would swap the optimizer out or spoil its state.

    >>> import torch, adamite.torch
    >>> configure({"zero_optimization": {"stage": 2}}, adamite.torch.AdamW([torch.ones(1)]))
    ... # doctest: +ELLIPSIS
    {..., 'zero_allow_untested_optimizer': True, 'zero_force_ds_cpu_optimizer': False}
    """
    if "optimizer" in config:
        raise ValueError('the configuration has an "optimizer" of DeepSpeed\'s own. Remove it')
    zero = config.get("zero_optimization") or {}
    if zero.get("stage"):
        for group in optimizer.param_groups:
            for objection in _objections(zero, options.read(optimizer.rule, group)[0]):
                raise ValueError(f"under ZeRO, {objection}")
    config.update(zero_allow_untested_optimizer=True, zero_force_ds_cpu_optimizer=False)
    return config


def _objections(zero: Mapping[str, Any], settings: Settings) -> Iterator[str]:
    offload, rule = zero.get("offload_optimizer") or {}, settings.rule
    for name in ("reflow", "zenflow", "super_offload"):
        if zero.get(name) not in (None, False) or offload.get(name):
            yield f'"{name}" needs DeepSpeed\'s own optimizer. Remove it'
    if offload.get("ratio", 1) < 1:
        yield 'an offload "ratio" under 1 gives the rest to torch\'s AdamW. Remove it'
    if settings.state_bits not in (None, 32):
        if zero.get("elastic_checkpoint"):
            yield 'an "elastic_checkpoint" would spoil compact state. Remove it, or state_bits'
        if offload.get("device") == "nvme":
            yield "only float32 state can be offloaded to NVMe. Use the CPU, or remove state_bits"
    if isinstance(rule, rules.Adagrad) and zero["stage"] < 3:
        yield "stages 1 and 2 replace any Adagrad with torch's. Use stage 3"
    if settings.clips:
        yield 'the optimizer sees a part of the gradients. Clip with "gradient_clipping"'
    if settings.averaged or isinstance(rule, rules.ScheduleFreeAdamW):
        yield "the optimizer has only copies of the weights, so it cannot swap an average in"
    forms = (stages_of(program, True) for program in settings.outlines())
    if any(stages.reductions or stages.needs_shape for stages in forms):
        yield f"the optimizer sees flat parts, but {type(rule).__name__}'s step needs whole tensors"
