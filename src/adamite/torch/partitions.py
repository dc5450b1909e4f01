"""Recognises wrappers that show an optimizer one part of the model, so that no norm is global."""

import sys
from collections.abc import Sequence
from typing import Any

import torch

from adamite.core.plan import Plan
from adamite.torch import sharded

_WHOLE_TENSORS = {
    "torch.distributed.optim.zero_redundancy_optimizer": "ZeroRedundancyOptimizer",
    "torch.distributed.optim.apply_optimizer_in_backward": "an optimizer for each parameter",
    "torch.distributed.optim.optimizer": "DistributedOptimizer",
    "torchao.optim.cpu_offload": "torchao's CPUOffloadOptimizer",
    "fairscale.optim.oss": "FairScale's OSS",
}
_KEEP_TENSORS_WHOLE = tuple(_WHOLE_TENSORS.values())
ZERO = "DeepSpeed's ZeRO"
_FLATTENER = "DeepSpeed's FP16_Optimizer"  # it shows all the weights, but as one vector

_CALLERS = _WHOLE_TENSORS | {
    "deepspeed.runtime.fp16.fused_optimizer": _FLATTENER,
    "deepspeed.runtime.zero.": ZERO,
    "deepspeed.runtime.zenflow.": ZERO,
    "deepspeed.runtime.superoffload.": ZERO,
    "deepspeed.runtime.bf16_optimizer": "DeepSpeed's BF16_Optimizer",
    "deepspeed.runtime.pipe.": "DeepSpeed's pipeline",
    "colossalai.zero.": "Colossal-AI's ZeRO",
    "megatron.core.optimizer.": "Megatron",
}
"""Modules that build or step an optimizer on a part. Most leave no other sign."""

_PREFIXES = tuple(_CALLERS)

_MARKS = {
    "_fsdp_flattened": "FullyShardedDataParallel",
    "_is_flat_param": "FullyShardedDataParallel",
    "_is_sharded": "FullyShardedDataParallel",
    "ds_tensor": ZERO,
    "tensor_model_parallel": "tensor parallelism",
    "group_name": "expert parallelism",
}
"""Attributes of parameters that hold one rank's part."""


def is_called_from(package: str) -> bool:
    frame: Any = sys._getframe(1) if package in sys.modules else None
    while frame and not (frame.f_globals.get("__name__") or "").startswith(package):
        frame = frame.f_back
    return frame is not None


def calling_wrapper() -> str | None:
    """The outermost one that is running."""
    found, frame = None, sys._getframe(1)
    while frame:
        if (module := frame.f_globals.get("__name__") or "").startswith(_PREFIXES):
            found = next(name for prefix, name in _CALLERS.items() if module.startswith(prefix))
        frame = frame.f_back  # type: ignore[assignment]
    return found


def _cutter(parameters: Sequence[Any], given: set[int] | None) -> str | None:
    """What has cut up or flattened these parameters, by the signs that it leaves on them."""
    for parameter in parameters:
        for mark in _MARKS.keys() & vars(parameter).keys():
            if vars(parameter)[mark] is not None and vars(parameter)[mark] is not False:
                return _MARKS[mark]
        # Wrappers that we do not know by name still swap in flat buffers of their own.
        if (
            given
            and id(parameter) not in given
            and type(parameter) is torch.Tensor
            and parameter.dim() == 1
        ):
            return "a wrapper that swaps in flat partitions"
    return None


def check(plan: Plan, built_by: str | None, given: set[int] | None) -> None:
    """Refuse reductions that would cover only a part. `given` has the ids of the user's tensors."""
    overall = any(stages.overall for stages in plan.stages)
    by_tensor = any(stages.totals or stages.needs_shape for stages in plan.stages)
    if plan.pools_ranks and sharded.several_ranks():
        # Prodigy takes a ratio of two sums, so it does not matter if some ranks are replicas.
        if plan.clips and not any(map(sharded.is_distributed, plan.parameters)):
            refuse("fsdp_in_use")
        overall = False
    if not (overall or by_tensor):
        return
    wrapper, several = built_by or calling_wrapper(), sharded.several_ranks()
    cutter = _cutter(plan.parameters, given) if several or by_tensor else None
    if overall and wrapper not in (None, _FLATTENER):
        refuse(wrapper, plan.clips)
    if overall and several and cutter and wrapper is None:
        refuse(cutter, plan.clips)
    if by_tensor and (cutter := cutter if wrapper in (None, *_KEEP_TENSORS_WHOLE) else wrapper):
        raise ValueError(
            "a rule that needs a whole tensor, as Lamb, Adafactor, Muon and cautious steps do, "
            f"cannot work under {cutter}, which shows this optimizer flat or partial tensors. "
            "Shard with FSDP2"
        )


def refuse(wrapper: str | None, clips: bool = True) -> None:
    what = "max_grad_norm and skip_nonfinite need" if clips else "a sum over all tensors needs"
    raise ValueError(
        f"{what} every gradient, but under {wrapper} this optimizer sees one rank's part, or one "
        "part at a time. Use the wrapper's own clipping, clip before the step, or shard with FSDP2"
    )
