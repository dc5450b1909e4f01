"""Prodigy, schedule-free AdamW, AdEMAMix and Muon, beside the packages that people use for them."""

import optax
import prodigyopt
import schedulefree
import torch

import adamite
import adamite.optax
import adamite.torch
from benchmarks.contenders import forget_gradients, in_jax, in_numpy, in_torch
from benchmarks.shapes import SHAPES
from benchmarks.stream import stream
from benchmarks.timing import race, report

LARGE = [(2048, 2048)] * 12
BLOCK = [(768, 256), (256, 256), (1024, 256), (256, 1024)]


def _schedule_free(params, **options):
    opt = schedulefree.AdamWScheduleFree(params, **options)
    opt.train()
    return opt


def less_tuning():
    """Prodigy, schedule-free AdamW and AdEMAMix. Prodigy needs two passes."""
    # torch.compile is no peer here, as it compiles these packages' steps again for each count.
    import bitsandbytes

    # Ours, the options of both, the peer, optax's name, and the arrays written and first read.
    rules = {
        "Prodigy": ("Prodigy", {}, {"prodigyopt": prodigyopt.Prodigy}, "prodigy", (4, 4)),
        "Prodigy, slice_p=11": (
            "Prodigy",
            {"slice_p": 11},
            {"prodigyopt": prodigyopt.Prodigy},
            None,
            (3, 2),
        ),
        "Schedule-free": (
            "ScheduleFreeAdamW",
            {},
            {"schedulefree": _schedule_free},
            "schedule_free_adamw",
            (3,),
        ),
        "AdEMAMix": (
            "AdEMAMix",
            {},
            {"bitsandbytes": bitsandbytes.optim.AdEMAMix32bit},
            "ademamix",
            (4,),
        ),
    }
    for label, (name, options, peers, in_optax, traffic) in rules.items():
        for title, shapes in {"12 large": LARGE, "LoRA": SHAPES["LoRA"]}.items():
            contenders = {"adamite": in_torch(shapes, getattr(adamite.torch, name), **options)}
            contenders |= {peer: in_torch(shapes, make, **options) for peer, make in peers.items()}
            if in_optax:
                ours, theirs = (getattr(x.contrib, in_optax)(1e-3) for x in (adamite.optax, optax))
                contenders["optax"] = in_jax(shapes, theirs)
                contenders["JAX"] = in_jax(shapes, ours, ours.step)
            if title != "LoRA":
                contenders["stream"] = stream(shapes, *traffic)
            seconds = race(contenders, rounds=5)
            if in_optax:
                report(
                    f"JAX {label}, {title}",
                    {"adamite": seconds.pop("JAX"), "optax": seconds["optax"]},
                )
            report(f"{label}, {title}", seconds)
            del contenders
            forget_gradients()


def muon():
    """Muon, whose products torch always takes in bfloat16."""
    cases = {
        "a transformer block of width 256": BLOCK,
        "LoRA": SHAPES["LoRA"],
        "96 of 32 x 32": [(32, 32)] * 96,
    }
    for title, shapes in cases.items():
        ours = {
            "": in_torch(shapes, adamite.torch.Muon),
            "NumPy ": in_numpy(shapes, lambda parameters: adamite.Muon(parameters).step),
        }
        # One at a time, as the threads of NumPy's BLAS spin for long after it.
        for front_end, contender in ours.items():
            contenders = {"adamite": contender, "torch": in_torch(shapes, torch.optim.Muon)}
            report(f"{front_end}Muon, {title}", race(contenders, rounds=3))
    modules = {"adamite": adamite.optax, "optax": optax}
    contenders = {name: in_jax(BLOCK, x.contrib.muon(1e-3)) for name, x in modules.items()}
    report(f"JAX Muon, {next(iter(cases))}", race(contenders))
