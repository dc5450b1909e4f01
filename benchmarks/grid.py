"""Each optimizer x dtype x state_bits x front end, on a large and a small model."""

from functools import partial
from itertools import product

import jax
import optax
import torch

import adamite
import adamite.optax
import adamite.torch
from benchmarks.contenders import in_jax, in_numpy, in_torch
from benchmarks.shapes import MIXED, NARROW
from benchmarks.timing import race, report

RULES = ("Adam", "AdamW", "Adamax", "NAdam", "RAdam", "Adopt", "Adagrad", "RMSprop", "SGD")
WIDTHS = {"float64": [None], "float32": [32, 16, 8], "bfloat16": [16, 8], "float16": [16, 8]}
MODELS = {"11M": MIXED, "200k": NARROW}
_OPTIONS = {"SGD": {"momentum": 0.9}, "SparseAdam": {"sparse": True}}


def _sweep(front_end, ours, peers, rules=(*RULES, "SparseAdam")):
    """Both functions take shapes, a rule's name, a dtype and options."""
    for (size, shapes), name, (kind, widths) in product(MODELS.items(), rules, WIDTHS.items()):
        case = shapes, name, getattr(torch, kind)
        options = _OPTIONS.get(name, {})
        with jax.enable_x64(kind == "float64"):
            rivals = peers(*case, **options)
            contenders = {bits: ours(*case, state_bits=bits, **options) for bits in widths}
            seconds = race(contenders | rivals, rounds=5, burst=0.02)
        for bits in widths:
            row = {"adamite": seconds[bits]} | {peer: seconds[peer] for peer in rivals}
            cell = f"{front_end}, {size} weights", name, f"{kind}, {bits or 64}"
            report(f"{name}, {kind}, {bits or 64}-bit state, {cell[0]}", row, cell=cell)


def _optax_peers(shapes, name, dtype, **options):
    if dtype == torch.float16 and name != "SGD":
        options["eps"] = 1e-4  # optax refuses its own default here
    make = getattr(optax.contrib if name == "Adopt" else optax, name.lower())
    return {"optax": in_jax(shapes, make(1e-3, **options), dtype=dtype)}


def _torch_peers(shapes, name, dtype, **options):
    """torch's fastest mode is fused where it has one, and otherwise its loop or foreach."""
    if name == "Adopt":  # which torch lacks
        return _optax_peers(shapes, name, dtype)
    make = partial(in_torch, shapes, getattr(torch.optim, name), dtype=dtype, **options)
    if name == "SparseAdam":
        return {"torch": make()}
    if name in ("Adam", "AdamW", "Adagrad", "SGD"):
        return {"torch fused": make(fused=True)}
    return {"torch": make(), "torch foreach": make(foreach=True)}


def torch_grid():
    """The grid through adamite.torch, beside torch's fastest mode."""

    def ours(shapes, name, dtype, **options):
        return in_torch(shapes, getattr(adamite.torch, name), dtype=dtype, **options)

    _sweep("PyTorch", ours, _torch_peers)


def numpy_grid():
    """The grid on NumPy arrays. torch is the peer, as it could step them through from_numpy."""

    def ours(shapes, name, dtype, sparse=False, **options):
        cls = getattr(adamite, name)
        return in_numpy(shapes, lambda parameters: cls(parameters, **options).step, dtype, sparse)

    _sweep("NumPy", ours, _torch_peers)


def jax_grid():
    """The grid through adamite.optax's step, beside optax."""

    def ours(shapes, name, dtype, **options):
        tx = getattr(adamite.optax, name.lower())(1e-3, **options)
        return in_jax(shapes, tx, tx.step, dtype)

    _sweep("JAX", ours, _optax_peers, RULES)
