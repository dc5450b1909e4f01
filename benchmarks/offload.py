"""Steps as the wrappers for CPU offload call them."""

import os

import torch

import adamite.deepspeed
from adamite.torch import AdamW
from benchmarks.contenders import in_torch
from benchmarks.timing import Contender, race, report

_LAYERS, _WIDTH = 24, 2048  # 101M weights


class _OneEach:
    def __init__(self, parameters, cls, **options):
        self._optimizers = [cls([parameter], **options) for parameter in parameters]

    def step(self):
        for optimizer in self._optimizers:
            optimizer.step()

    def zero_grad(self):
        for optimizer in self._optimizers:
            optimizer.zero_grad()


def one_each():
    """One optimizer for each tensor, as in torchao's CPUOffloadOptimizer."""
    for title, shape in {"small": (256,), "LoRA": (8, 768), "large": (512, 512)}.items():
        shapes = [shape] * 300
        contenders = {
            "adamite": in_torch(shapes, _OneEach, cls=AdamW),
            "torch fused": in_torch(shapes, _OneEach, cls=torch.optim.AdamW, fused=True),
        }
        report(f"One AdamW for each of 300 {title} tensors", race(contenders))


def _under_zero(cls, **options):
    """What ZeRO-2 does to step its partitions, and the bytes of state."""
    import deepspeed

    model = torch.nn.Sequential(*(torch.nn.Linear(_WIDTH, _WIDTH) for _ in range(_LAYERS)))
    groups = [{"params": [p for p in model.parameters() if p.ndim == n]} for n in (2, 1)]
    opt = cls(groups, weight_decay=0.01, **options)
    zero = {"stage": 2, "offload_optimizer": {"device": "cpu"}, "reduce_bucket_size": 2**24}
    config = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": zero}
    config = adamite.deepspeed.configure(config, opt) if cls is AdamW else config
    engine, wrapper, *_ = deepspeed.initialize(model=model, optimizer=opt, config=config)
    engine.backward(engine(torch.randn(4, _WIDTH)).square().mean())
    engine.step()
    for partition in wrapper.single_partition_of_fp32_groups:
        partition.grad.normal_(0, 1e-2)

    def step():
        for index in range(len(groups)):
            wrapper._optimizer_step(index)

    held = (x for entry in opt.state.values() for x in entry.values() if torch.is_tensor(x))
    return Contender(step), sum(x.nbytes for x in held)


def zero_offload():
    """The optimizer's step under DeepSpeed's ZeRO-2 with CPU offload, on one rank."""
    import deepspeed
    from deepspeed.ops.adam import DeepSpeedCPUAdam

    os.environ.update(LOCAL_RANK="0", RANK="0", WORLD_SIZE="1", GLOO_SOCKET_IFNAME="lo")
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    torch.distributed.init_process_group(
        "gloo", store=torch.distributed.HashStore(), rank=0, world_size=1
    )
    theirs, their_bytes = _under_zero(DeepSpeedCPUAdam)
    for bits in (32, 8):
        ours, our_bytes = _under_zero(AdamW, state_bits=bits)
        report(f"ZeRO-2 offload, {bits}-bit state", race({"adamite": ours, "DeepSpeed": theirs}))
        print(f"    state: {our_bytes / their_bytes:.3f} of DeepSpeed's")
    torch.distributed.destroy_process_group()
