"""Prodigy, schedule-free AdamW, AdEMAMix and Muon, beside the packages that people use for them."""

import optax
import prodigyopt
import schedulefree
import torch

import adamite
import adamite.optax
import adamite.torch
from benchmarks.contenders import compiled_step, forget_gradients, in_jax, in_numpy, in_torch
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
            if (label, title) == ("Schedule-free", "12 large"):  # the others wait for their sums
                torch.compiler.reset()
                contenders["torch.compile"] = in_torch(shapes, _schedule_free, wrap=compiled_step)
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
        ours = adamite.optax.muon(1e-3)
        contenders = {
            "adamite": in_torch(shapes, adamite.torch.Muon),
            "torch": in_torch(shapes, torch.optim.Muon),
            "NumPy": in_numpy(shapes, lambda parameters: adamite.Muon(parameters).step),
        }
        if len(shapes) < 10:  # XLA takes minutes to compile many loops
            contenders["JAX"] = in_jax(shapes, ours)
            contenders["optax"] = in_jax(shapes, optax.contrib.muon(1e-3))
        seconds = race(contenders, rounds=5)
        for front_end, key, peer in (
            ("", "adamite", "torch"),
            ("NumPy ", "NumPy", "torch"),
            ("JAX ", "JAX", "optax"),
        ):
            if key in seconds:
                report(f"{front_end}Muon, {title}", {"adamite": seconds[key], peer: seconds[peer]})
