"""Prodigy, schedule-free AdamW, AdEMAMix and Muon in JAX, against optax.contrib."""

import flax.serialization
import jax
import jax.numpy as jnp
import optax
import pytest
import torch
from optax.contrib import MuonDimensionNumbers
from optax_table import assert_trees_close, stack
from table import gradients, noise

import adamite.optax as ours

pytestmark = pytest.mark.usefixtures("_quick_xla")

MASK = {"a": True, "b": False, "c": True}
AXES = {"a": MuonDimensionNumbers(1, 0), "b": None, "c": MuonDimensionNumbers((0, 1), -1)}
CASES = [
    ("prodigy", {}),
    (
        "prodigy",
        {"learning_rate": optax.cosine_decay_schedule(1.0, 2000), "safeguard_warmup": True}
        | {"weight_decay": 0.1, "weight_decay_mask": MASK, "estim_lr0": 1e-4, "beta3": 0.9},
    ),
    ("schedule_free_adamw", {}),
    ("schedule_free_adamw", {"warmup_steps": 30, "weight_decay": 0.1, "b1": 0.8}),
    ("ademamix", {"learning_rate": 1e-3}),
    (
        "ademamix",
        {"learning_rate": 1e-3, "b3": lambda t: 0.9999 - 0.5 ** (1 + t), "weight_decay": 0.1}
        | {"alpha": lambda t: 8 - 8 * 0.5**t, "mask": MASK},
    ),
    ("muon", {"learning_rate": 1e-3, "weight_decay": 0.1}),
    (
        "muon",
        {"learning_rate": 1e-3, "muon_weight_dimension_numbers": AXES, "ns_coeffs": "dion"}
        | {"consistent_rms": 0.2, "nesterov": False, "preconditioning": "aol"}
        | {"weight_decay": 0.1, "weight_decay_mask": MASK, "adam_learning_rate": 0.01},
    ),
]
ONE_OF_EACH = [
    (name, options | {"learning_rate": 0.01} if name != "prodigy" else {"estim_lr0": 0.01})
    for name, options in CASES[::2]
]


def descend(tx, params, state, stream):
    """The gradients follow the weights, as Prodigy needs."""

    def step(carry, errors):
        grads = jax.tree.map(
            lambda w, e: (e + abs(e) * jnp.tanh(w)).astype(w.dtype), carry[0], errors
        )
        return ours.apply_gradients(tx, *carry, grads), None

    return jax.lax.scan(step, (params, state), stream)[0]


@pytest.mark.parametrize(("name", "options"), CASES)
def test_weights_and_state_follow_optax(name, options):
    with jax.enable_x64():
        params = {"a": jnp.ones((7, 9)), "b": jnp.ones(3), "c": jnp.ones((2, 3, 4))}
        stream = jax.tree.map(lambda p: stack(gradients(p.shape, 1000, 0, torch.float64)), params)
        stream = jax.tree.map(lambda x: x - x.mean(0) * 0.9, stream)
        both = (getattr(module.contrib, name)(**options) for module in (ours, optax))
        results = [descend(tx, params, tx.init(params), stream) for tx in both]
        # optax takes schedules and bias corrections in float32.
        assert_trees_close(*results, rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize(("name", "options"), ONE_OF_EACH)
@pytest.mark.parametrize(("dtype", "bits"), [("bfloat16", None), ("float32", 4)])
def test_optaxs_state_converts_to_compact_formats(name, options, dtype, bits):
    params = {"a": jnp.ones((70, 64)), "b": jnp.ones(3)}
    stream = jax.tree.map(lambda p: 0.5 + stack(noise(p.shape, 20)), params)
    theirs, tx = (
        getattr(optax.contrib, name)(**options),
        getattr(ours, name)(**options, state_bits=bits),
    )
    halfway, saved = descend(theirs, params, theirs.init(params), stream)
    narrow = optax.tree.cast(halfway, dtype)
    state = ours.convert_state(flax.serialization.to_state_dict(saved), tx, narrow)
    assert jax.tree.map(jax.typeof, state) == jax.tree.map(jax.typeof, tx.init(narrow))
    (actual, state), expected = (
        descend(tx, narrow, state, stream),
        descend(theirs, halfway, saved, stream)[0],
    )
    moved = jnp.linalg.norm(expected["a"] - halfway["a"])
    assert jnp.linalg.norm(actual["a"] - expected["a"]) < (0.45 if bits == 4 else 0.15) * moved
    assert_trees_close(
        ours.convert_state(flax.serialization.to_state_dict(state), tx, actual), state, rtol=0
    )
    if name == "schedule_free_adamw":
        average = ours.contrib.schedule_free_eval_params(state, actual)["a"]
        assert actual["a"].astype(float).mean() < average.mean() < 1


@pytest.mark.parametrize(("name", "options"), ONE_OF_EACH)
def test_hyperparameters_can_be_injected_and_the_state_donated(name, options):
    results = []
    for module in (ours, optax):
        params, make = [jnp.ones((3, 4)), jnp.ones(2)], getattr(module.contrib, name)
        tx = optax.inject_hyperparams(make)(**options)
        state = tx.init(params)
        step = jax.jit(
            lambda p, s, tx=tx: ours.apply_gradients(tx, p, s, [jnp.eye(3, 4), p[1]]),
            donate_argnums=(0, 1) if module is ours else (),
        )
        results.append(step(*step(params, state))[0])
    assert_trees_close(*results, rtol=1e-5)


def test_prodigy_survives_a_first_rate_of_zero():
    tx, params = ours.prodigy(optax.linear_schedule(0, 1, 5)), jnp.ones(4)
    final, state = descend(tx, params, tx.init(params), jnp.ones((30, 4)))
    assert (final < 1).all()
    assert 1e-6 < state.estim_lr < 10
