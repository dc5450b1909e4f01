"""The engine that devices without our kernels get, timed on CPU tensors."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode

import adamite.torch
from benchmarks.contenders import forget_gradients, in_torch
from benchmarks.shapes import MIXED, NARROW, SHAPES
from benchmarks.timing import race, report

STEPS = {
    "float32 AdamW": ("AdamW", torch.float32, {}),
    "float32 NAdam": ("NAdam", torch.float32, {}),
    "float32 AdamW, 8-bit": ("AdamW", torch.float32, {"state_bits": 8}),
    "bfloat16 AdamW": ("AdamW", torch.bfloat16, {}),
    "bfloat16 AdamW, 8-bit": ("AdamW", torch.bfloat16, {"state_bits": 8}),
}
MODELS = {"LoRA": SHAPES["LoRA"], "96 small": NARROW, "11M weights": MIXED}


class _Counter(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.count += 1
        return op(*args, **kwargs or {})


def _operations(contender):
    contender.before()
    with _Counter() as counter:
        contender.step()
    return counter.count


def portable():
    """engine="portable" beside torch's foreach step."""
    for title, (name, dtype, options) in STEPS.items():
        large = {"GPT-2": SHAPES["GPT-2"]} if title == "float32 AdamW" else {}
        for model, shapes in (large | MODELS).items():
            ours = getattr(adamite.torch, name)
            contenders = {
                "adamite": in_torch(shapes, ours, dtype=dtype, engine="portable", **options),
                "foreach": in_torch(shapes, getattr(torch.optim, name), dtype=dtype, foreach=True),
            }
            report(f"Portable {title}, {model}", race(contenders), counted=False)
            print(f"    {_operations(contenders['adamite'])} operations a step")
            del contenders
            forget_gradients()
