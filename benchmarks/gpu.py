"""The GPU benchmark: `python -m benchmarks.gpu`. It needs only torch, Triton and Numba."""

import sys
from contextlib import suppress
from functools import partial
from math import prod
from statistics import median
from time import perf_counter

import torch

import adamite.torch
from benchmarks.shapes import SHAPES, gpt2
from benchmarks.timing import report


def optimizer(cls, shapes, dtype=torch.float32, clip=False, **options):
    """Functions that prepare a step, and that take it."""
    params = [
        torch.randn(shape, dtype=dtype, device="cuda", requires_grad=True) for shape in shapes
    ]
    opt = cls(params, **options)

    def prepare():
        for parameter in params:
            parameter.grad = torch.randn_like(parameter)  # at a new address

    def step():
        if clip:
            torch.nn.utils.clip_grad_norm_(params, 1.0, foreach=True)
        opt.step()

    return prepare, step, opt.zero_grad


def copy(shapes, bytes_a_weight):
    """A device copy that reads and writes as many bytes in all, a gigabyte at a time."""
    left = sum(map(prod, shapes)) * bytes_a_weight // 2
    source, target = torch.zeros(2, min(left, 2**30), dtype=torch.uint8, device="cuda")

    def step():
        for start in range(0, left, len(source)):
            target[: left - start].copy_(source[: left - start])

    return tuple, step, tuple


def race(title, contenders, rounds=9):
    wall, device = {name: [] for name in contenders}, {name: [] for name in contenders}
    for _ in range(rounds):
        for name, (prepare, step, finish) in contenders.items():
            for _ in range(3):
                prepare()
                events = [torch.cuda.Event(enable_timing=True) for _ in range(2)]
                torch.cuda.synchronize()
                start = perf_counter()
                events[0].record()
                step()
                events[1].record()
                torch.cuda.synchronize()
                wall[name].append(perf_counter() - start)
                device[name].append(events[0].elapsed_time(events[1]) / 1e3)
            finish()
    for clock, samples in (("wall clock", wall), ("events", device)):
        seconds = {name: median(times[3:]) for name, times in samples.items()}
        report(f"{title}, {clock}", seconds, references=("copy",))


def compact_peers(shapes, dtype):
    peers = {}
    with suppress(ImportError):
        from bitsandbytes.optim import AdamW8bit

        peers["bitsandbytes"] = optimizer(AdamW8bit, shapes, dtype)
    if dtype == torch.bfloat16:
        with suppress(ImportError):
            from flashoptim import FlashAdamW

            peers["FlashOptim"] = optimizer(FlashAdamW, shapes, dtype)
    return peers


def main():
    if not torch.cuda.is_available():
        sys.exit("This benchmark needs a CUDA device.")
    print(torch.cuda.get_device_name(), "with torch", torch.__version__)
    ours = partial(optimizer, adamite.torch.AdamW)
    fused = partial(optimizer, torch.optim.AdamW, fused=True)

    for title in ("GPT-2", "LoRA", "1,000 small"):
        shapes = SHAPES[title]
        foreach = optimizer(torch.optim.AdamW, shapes, foreach=True)
        peers = {"torch fused": fused(shapes), "torch foreach": foreach, "copy": copy(shapes, 28)}
        race(f"AdamW, {title}", {"adamite": ours(shapes)} | peers)
    # Three optimizers of this size would not fit in 80 GB.
    shapes = gpt2(1600, 48)
    if torch.cuda.mem_get_info()[0] > 60 * 2**30:
        race(
            "AdamW, 1.5B",
            {"adamite": ours(shapes), "torch fused": fused(shapes), "copy": copy(shapes, 28)},
        )

    shapes = SHAPES["GPT-2"]
    race(
        "Clip and AdamW",
        {"adamite": ours(shapes, max_grad_norm=1.0), "torch fused": fused(shapes, clip=True)},
    )
    for dtype, moved in ((torch.float32, 16), (torch.bfloat16, 12)):
        peers = {"torch fused float32": fused(shapes), "copy": copy(shapes, moved)}
        compact = {"adamite": ours(shapes, dtype, state_bits=8)} | compact_peers(shapes, dtype)
        race(f"8-bit state, {dtype}", compact | peers)
    for name in ("Adamax", "NAdam", "RAdam", "RMSprop"):
        foreach = optimizer(getattr(torch.optim, name), shapes, foreach=True)
        race(
            name,
            {"adamite": optimizer(getattr(adamite.torch, name), shapes), "torch foreach": foreach},
        )


if __name__ == "__main__":
    main()
