"""Adafactor, beside torch's and transformers'."""

import torch
import transformers.optimization

import adamite.torch
import adamite.transformers
from benchmarks.contenders import compiled_step, forget_gradients, in_torch
from benchmarks.shapes import MIXED, SHAPES
from benchmarks.timing import race, report

PAIRS = {
    "torch": (adamite.torch.Adafactor, torch.optim.Adafactor),
    "transformers": (adamite.transformers.Adafactor, transformers.optimization.Adafactor),
}
MODELS = {
    "12 large": [(2048, 2048)] * 12,
    "GPT-2": SHAPES["GPT-2"],
    "LoRA": SHAPES["LoRA"],
    "11M weights": MIXED,
    "ResNet-50": SHAPES["ResNet-50"],
}


def adafactor():
    """Adafactor with each library's defaults."""
    for name, (ours, theirs) in PAIRS.items():
        for title, shapes in MODELS.items():
            contenders = {"adamite": in_torch(shapes, ours), name: in_torch(shapes, theirs)}
            if name == "torch":
                contenders["torch foreach"] = in_torch(shapes, theirs, foreach=True)
            # torch.compile would compile transformers' step again for each step count.
            if (name, title) == ("torch", "12 large"):
                torch.compiler.reset()
                contenders["torch.compile"] = in_torch(shapes, theirs, wrap=compiled_step)
            report(f"Adafactor of {name}, {title}", race(contenders, rounds=5))
            del contenders
            forget_gradients()
