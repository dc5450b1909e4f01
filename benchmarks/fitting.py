"""The optax front end, and `minimize`."""

from itertools import product

import jax
import jax.numpy as jnp
import numba
import numpy as np
import optax
import torch

import adamite
import adamite.optax
from benchmarks.contenders import forget_gradients, in_jax, optax_step
from benchmarks.shapes import MIXED, NARROW, SHAPES
from benchmarks.stream import stream
from benchmarks.timing import Contender, race, report


def jax_steps():
    """adamite.optax under jit, with donation."""
    ours, theirs = adamite.optax.adamw(1e-3), optax.adamw(1e-3)
    for title in ("GPT-2", "LoRA", "1,000 small", "5k network"):
        shapes = SHAPES[title]
        contenders = {
            "step": in_jax(shapes, ours, ours.step),
            "update": in_jax(shapes, ours),
            "optax": in_jax(shapes, theirs),
        }
        rivals = {"step": "optax", "update": "optax"}
        if len(shapes) > 150:
            # Each library has a mode that gives up the state's tree shape, and they meet too.
            packed = adamite.optax.packed(ours)
            contenders["packed step"] = in_jax(shapes, packed, packed.step)
            contenders["optax.flatten"] = in_jax(shapes, optax.flatten(theirs))
            rivals["packed step"] = "optax.flatten"
        first = {name: contender.time() for name, contender in contenders.items()}
        idle = in_jax(shapes, ours, lambda _, state, parameters: (parameters, state))
        yardstick = {"stream": stream(shapes)} if title == "GPT-2" else {"empty jit": idle}
        seconds = race(contenders | yardstick)
        for way, rival in rivals.items():
            others = {name: seconds[name] for name in (rival, *yardstick)}
            report(f"JAX {way}, {title}", {"adamite": seconds[way]} | others, references=yardstick)
        print("    compile, s: " + "; ".join(f"{k} {v - seconds[k]:.2f}" for k, v in first.items()))
        del contenders


def jax_chains():
    """Clipping and AdamW in a chain, through apply_gradients and through update."""
    models = {"GPT-2": SHAPES["GPT-2"], "11M weights": MIXED, "96 small": NARROW}
    for (model, shapes), dtype in product(models.items(), (torch.float32, torch.bfloat16)):
        ours, theirs = (
            m.chain(m.clip_by_global_norm(1.0), m.adamw(1e-3)) for m in (adamite.optax, optax)
        )

        def fused(grads, state, params, tx=ours):
            return adamite.optax.apply_gradients(tx, params, state, grads)

        contenders = {
            "apply_gradients": in_jax(shapes, ours, fused, dtype),
            "update": in_jax(shapes, ours, dtype=dtype),
            "optax": in_jax(shapes, theirs, dtype=dtype),
        }
        first = {name: contender.time() for name, contender in contenders.items()}
        seconds = race(contenders)
        for way in ("apply_gradients", "update"):
            title = f"JAX clip and AdamW, {way}, {str(dtype)[6:]}, {model}"
            report(title, {"adamite": seconds[way], "optax": seconds["optax"]})
        print("    compile, s: " + "; ".join(f"{k} {v - seconds[k]:.2f}" for k, v in first.items()))
        del contenders
        forget_gradients()


STEPS = 20_000


def _by_hand(gradient, x):
    m, v = np.zeros_like(x), np.zeros_like(x)
    for t in range(1, STEPS + 1):
        g = gradient(x)
        m = 0.9 * m + 0.1 * g
        v = 0.999 * v + 0.001 * g * g
        x = x - 1e-5 * (m / (1 - 0.9**t)) / (np.sqrt(v / (1 - 0.999**t)) + 1e-8)
    return x


def _under_scan(gradient, x):
    tx = optax.adam(1e-5)

    def step(carry, _):
        return optax_step(tx)(gradient(carry[0]), carry[1], carry[0]), None

    run = jax.jit(lambda x: jax.lax.scan(step, (x, tx.init(x)), length=STEPS)[0][0])
    return lambda: run(jnp.asarray(x)).block_until_ready()


def _minimize_row(size):
    x0, target, weights = np.zeros(size), np.linspace(1, 2, size), np.linspace(1, 9, size)

    def gradient(x):
        return weights * (x - target)

    def ours(jac):
        def run():
            result = adamite.minimize(np.sum, x0, jac=jac, lr=1e-5, maxiter=STEPS)
            assert result.nit == STEPS

        return Contender(run)

    seconds = race(
        {
            "python": ours(gradient),
            "numba": ours(numba.njit(gradient)),
            "NumPy loop": Contender(lambda: _by_hand(gradient, x0)),
            "optax scan": Contender(_under_scan(gradient, x0)),
        },
        rounds=7,
    )
    each = {name: value / STEPS for name, value in seconds.items()}
    python, compiled = each.pop("python"), each.pop("numba")
    by_hand = {"NumPy loop": each["NumPy loop"]}
    report(f"minimize, Python gradient, {size} variables", {"adamite": python} | by_hand)
    report(f"minimize, Numba gradient, {size} variables", {"adamite": compiled} | each)


def minimize():
    """One step of minimize on a quadratic, in float64."""
    with jax.enable_x64():
        for size in (2, 10, 100):
            _minimize_row(size)
