"""The time of one optimizer step."""

from unittest import mock

import optax
import torch

import adamite
import adamite.torch
from adamite.torch.host import TorchHost
from benchmarks.contenders import deepspeed, in_jax, in_numpy, in_torch, scikit_learn
from benchmarks.shapes import NARROW, SHAPES
from benchmarks.stream import stream
from benchmarks.timing import Contender, race, report

LARGE = ("GPT-2", "ResNet-50")


def adamw():
    """float32 AdamW through adamite.torch."""
    for title, shapes in SHAPES.items():
        contenders = {
            "adamite": in_torch(shapes, adamite.torch.AdamW),
            "torch": in_torch(shapes, torch.optim.AdamW),
            "torch foreach": in_torch(shapes, torch.optim.AdamW, foreach=True),
            "torch fused": in_torch(shapes, torch.optim.AdamW, fused=True),
            "DeepSpeed": deepspeed(shapes),
            "optax": in_jax(shapes, optax.adamw(1e-3)),
        }
        if title in LARGE:
            contenders["stream"] = stream(shapes)
        report(f"AdamW, {title}", race(contenders))
        del contenders


def public():
    """float32 AdamW, reading tensors through public attributes as on an unfamiliar torch."""
    sizes = {
        f"{count:,} x {size:,}": [(size,)] * count
        for count, size in ((1, 10), (100, 37), (10_000, 101))
    }
    with mock.patch.object(TorchHost, "struct_layout", return_value=None):
        for title, shapes in (SHAPES | sizes).items():
            contenders = {
                "adamite": in_torch(shapes, adamite.torch.AdamW),
                "torch fused": in_torch(shapes, torch.optim.AdamW, fused=True),
            }
            report(f"AdamW without structs, {title}", race(contenders), counted=False)
            del contenders


def numpy():
    """float32 Adam on NumPy arrays."""
    for title, shapes in SHAPES.items():
        ours = in_numpy(shapes, lambda parameters: adamite.Adam(parameters).step)
        report(
            f"NumPy Adam, {title}", race({"adamite": ours, "scikit-learn": scikit_learn(shapes)})
        )


def _compiled(optimizer, _):
    torch.compiler.reset()
    return torch.compile(optimizer.step)


def family():
    """Each other rule, beside torch's loop, foreach, and fused step."""
    rules = [
        ("Adamax", 3, {}),
        ("NAdam", 3, {}),
        ("RAdam", 3, {}),
        ("RMSprop", 2, {}),
        ("Adagrad", 2, {}),
        ("SGD", 2, {"momentum": 0.9}),
        ("Adopt", 3, {}),
    ]
    cases = {"ResNet-50": SHAPES["ResNet-50"], "200 small": [(256,)] * 200}
    for name, written, options in rules:
        for title, shapes in cases.items():
            contenders = {"adamite": in_torch(shapes, getattr(adamite.torch, name), **options)}
            if name == "Adopt":
                contenders["optax"] = in_jax(shapes, optax.contrib.adopt(1e-3))
            else:
                theirs = getattr(torch.optim, name)
                contenders["torch"] = in_torch(shapes, theirs, **options)
                contenders["torch foreach"] = in_torch(shapes, theirs, foreach=True, **options)
            if name in ("Adagrad", "SGD"):
                contenders["torch fused"] = in_torch(shapes, theirs, fused=True, **options)
            if title in LARGE:
                contenders["stream"] = stream(shapes, written)
            report(f"{name}, {title}", race(contenders))


def compiled():
    """The rules that torch does not fuse, beside torch.compile's step."""
    cases = {"12 large": [(2048, 2048)] * 12, "48 small": [(256,)] * 48}
    for name in ("Adamax", "NAdam", "RAdam", "RMSprop"):
        for title, shapes in cases.items():
            contenders = {
                "adamite": in_torch(shapes, getattr(adamite.torch, name)),
                "torch.compile": in_torch(shapes, getattr(torch.optim, name), wrap=_compiled),
            }
            report(f"{name}, {title}", race(contenders))


def clip_then_step(optimizer, parameters):
    def step():
        torch.nn.utils.clip_grad_norm_(parameters, 1.0, foreach=True)
        optimizer.step()

    return step


def clipping():
    """Clipping by the global norm, and the step."""
    for title in ("GPT-2", "LoRA"):
        shapes = SHAPES[title]
        contenders = {
            "adamite": in_torch(shapes, adamite.torch.AdamW, max_grad_norm=1.0),
            "torch fused": in_torch(shapes, torch.optim.AdamW, fused=True, wrap=clip_then_step),
        }
        report(f"Clip and AdamW, {title}", race(contenders))


def _embedding(optimizer_type, rows):
    table = torch.nn.Parameter(torch.randn(rows, 64))
    optimizer = optimizer_type([table])

    def before():
        indices, values = torch.randint(rows, (1, 8192)), torch.randn(8192, 64)
        table.grad = torch.sparse_coo_tensor(indices, values, table.shape, check_invariants=False)

    return Contender(optimizer.step, before, optimizer.zero_grad)


def sparse():
    """8,192 random rows of an embedding table, and 1% of the elements of small tensors."""
    for rows in (1_000_000, 8_000_000):
        contenders = {
            "adamite": _embedding(adamite.torch.SparseAdam, rows),
            "torch": _embedding(torch.optim.SparseAdam, rows),
        }
        report(f"SparseAdam, {rows:,} x 64", race(contenders))
        del contenders
    contenders = {
        name: in_torch(NARROW, module.SparseAdam, sparse=True)
        for name, module in (("adamite", adamite.torch), ("torch", torch.optim))
    }
    report("SparseAdam, 96 small", race(contenders), counted=False)  # the grid counts it


def formats():
    """16- and 8-bit state, and bfloat16 weights."""
    import bitsandbytes
    import torchao.optim

    ours, fused = adamite.torch.AdamW, {"optimizer_type": torch.optim.AdamW, "fused": True}
    shapes = SHAPES["GPT-2"]
    contenders = {
        "adamite": in_torch(shapes, ours, state_bits=8),
        "torch fused float32": in_torch(shapes, **fused),
        "bitsandbytes": in_torch(shapes, bitsandbytes.optim.AdamW8bit),
        "torchao": in_torch(shapes, torchao.optim.AdamW8bit),
    }
    report("8-bit state, GPT-2", race(contenders))
    del contenders
    for title in LARGE:
        shapes = SHAPES[title]
        contenders = {
            "adamite": in_torch(shapes, ours, state_bits=16),
            "torch fused float32": in_torch(shapes, **fused),
        }
        report(f"16-bit state, {title}", race(contenders))
        contenders = {
            "adamite": in_torch(shapes, ours, dtype=torch.bfloat16),
            "torch fused bfloat16": in_torch(shapes, dtype=torch.bfloat16, **fused),
        }
        report(f"bfloat16 weights, {title}", race(contenders))


def four_bits():
    """4-bit state, beside torchao's and our own 8 bits."""
    import torchao.optim

    for title, shapes in {"12 large": [(2048, 2048)] * 12, "LoRA": SHAPES["LoRA"]}.items():
        contenders = {
            "adamite": in_torch(shapes, adamite.torch.AdamW, state_bits=4),
            "our 8 bits": in_torch(shapes, adamite.torch.AdamW, state_bits=8),
            "torchao": in_torch(shapes, torchao.optim.AdamW4bit),
        }
        report(f"4-bit state, {title}", race(contenders, rounds=5), references=("our 8 bits",))
