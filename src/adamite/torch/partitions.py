"""Recognises wrappers that show an optimizer one part of the model, so that no norm is global."""

import sys
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from adamite.torch import sharded

_CALLERS = {
    "torch.distributed.optim.zero_redundancy_optimizer": "ZeroRedundancyOptimizer",
    "torch.distributed.optim.apply_optimizer_in_backward": "an optimizer for each parameter",
    "torch.distributed.optim.optimizer": "DistributedOptimizer",
    "torchao.optim.cpu_offload": "torchao's CPUOffloadOptimizer",
    "deepspeed.runtime.zero.": "DeepSpeed's ZeRO",
    "deepspeed.runtime.zenflow.": "DeepSpeed's ZeRO",
    "deepspeed.runtime.superoffload.": "DeepSpeed's ZeRO",
    "deepspeed.runtime.bf16_optimizer": "DeepSpeed's BF16_Optimizer",
    "deepspeed.runtime.pipe.": "DeepSpeed's pipeline",
    "fairscale.optim.oss": "FairScale's OSS",
    "colossalai.zero.": "Colossal-AI's ZeRO",
    "megatron.core.optimizer.": "Megatron",
}
"""Modules that build or step an optimizer on a part. Most leave no other sign."""

_PREFIXES = tuple(_CALLERS)

_MARKS = {
    "_fsdp_flattened": "FullyShardedDataParallel",
    "_is_flat_param": "FullyShardedDataParallel",
    "_is_sharded": "FullyShardedDataParallel",
    "ds_tensor": "DeepSpeed's ZeRO",
    "tensor_model_parallel": "tensor parallelism",
    "group_name": "expert parallelism",
}
"""Attributes of parameters that hold one rank's part."""


def callers() -> Iterator[str]:
    """The module of each function that is running."""
    frame: Any = sys._getframe(1)
    while frame:
        yield frame.f_globals.get("__name__") or ""
        frame = frame.f_back


def calling_wrapper() -> str | None:
    for module in callers():
        if module.startswith(_PREFIXES):
            return next(name for prefix, name in _CALLERS.items() if module.startswith(prefix))
    return None


def wrapper_of(parameters: Sequence[Any], given: set[int]) -> str | None:
    """What has cut up these parameters. `given` has the ids of those that the user passed."""
    if wrapper := calling_wrapper():
        return wrapper
    if not sharded.several_ranks():
        return None
    for parameter in parameters:
        for mark in _MARKS.keys() & vars(parameter).keys():
            if vars(parameter)[mark] is not None and vars(parameter)[mark] is not False:
                return _MARKS[mark]
        # Wrappers that we do not know by name still swap in flat buffers of their own.
        if id(parameter) not in given and type(parameter) is torch.Tensor and parameter.dim() == 1:
            return "a wrapper that swaps in flat partitions"
    return None


def refuse(wrapper: str) -> None:
    raise ValueError(
        f"max_grad_norm and skip_nonfinite need every gradient, but under {wrapper} this "
        "optimizer sees one rank's part, or one part at a time. Use the wrapper's own clipping, "
        "clip before the step, or shard with FSDP2"
    )
