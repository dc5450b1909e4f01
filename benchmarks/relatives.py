"""Lamb, Lion and cautious AdamW, beside the packages that people use for them."""

import lion_pytorch
import optax
import timm.optim
import torch

import adamite.torch
from benchmarks.contenders import compiled_step, forget_gradients, in_jax, in_torch
from benchmarks.shapes import SHAPES
from benchmarks.stream import stream
from benchmarks.timing import race, report

READ_FIRST = {"Lamb": 4, "cautious AdamW": 2}
"""How many arrays the first stage reads."""


def relatives():
    """Lamb, Lion and cautious AdamW. They need one pass if a tensor stays in cache, or two."""
    lamb, adamw = timm.optim.Lamb, timm.optim.AdamWLegacy
    rules = {
        "Lamb": (adamite.torch.Lamb, {}, "timm", lamb, {"max_grad_norm": None}, optax.lamb, 3),
        "Lion": (adamite.torch.Lion, {}, "lion-pytorch", lion_pytorch.Lion, {}, optax.lion, 2),
        "cautious AdamW": (
            adamite.torch.AdamW,
            {"cautious": True},
            "timm",
            adamw,
            {"caution": True},
            None,
            3,
        ),
    }
    cases = {
        "12 large": [(2048, 2048)] * 12,
        "ResNet-50": SHAPES["ResNet-50"],
        "LoRA": SHAPES["LoRA"],
    }
    for name, (ours, options, peer, theirs, their_options, in_optax, written) in rules.items():
        for title, shapes in cases.items():
            torch.compiler.reset()
            contenders = {
                "adamite": in_torch(shapes, ours, weight_decay=0.01, **options),
                peer: in_torch(shapes, theirs, weight_decay=0.01, **their_options),
            }
            if title != "ResNet-50":  # its many shapes take minutes to compile
                contenders["torch.compile"] = in_torch(
                    shapes, theirs, wrap=compiled_step, weight_decay=0.01, **their_options
                )
            if in_optax:
                contenders["optax"] = in_jax(shapes, in_optax(1e-3, weight_decay=0.01))
            if title != "LoRA":
                contenders["stream"] = stream(shapes, written)
            if title != "LoRA" and name in READ_FIRST:
                contenders["two-pass stream"] = stream(shapes, written, READ_FIRST[name])
            report(f"{name}, {title}", race(contenders), ("stream", "two-pass stream"))
            del contenders
            forget_gradients()
