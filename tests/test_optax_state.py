"""The optax state: its structure, its checkpoints, and its conversion."""

import os
import pickle
import subprocess
import sys
from importlib import import_module
from pathlib import Path

import flax.serialization
import jax
import jax.numpy as jnp
import optax
import orbax.checkpoint as ocp
import pytest
from numpy.testing import assert_allclose
from optax_table import CASES, WAYS, assert_trees_close, by_step, by_update, run, stack, theirs
from table import noise

import adamite.optax as ours

pytestmark = pytest.mark.usefixtures("_quick_xla")

STORAGE = [{}, {"state_bits": 8}, {"state_bits": 16, "residual_bits": 16}, {"state_bits": 32}]


def problem(dtype="float32", steps=6):
    params = {"a": jnp.ones((17, 256), dtype), "b": [jnp.ones(3, dtype), jnp.ones(2)]}
    stream = jax.tree.map(lambda p: (1 + stack(noise(p.shape, steps))).astype(p.dtype), params)
    return params, stream


def go_on(tx, params, state, stream):
    return jax.lax.scan(
        lambda c, g: (ours.apply_gradients(tx, *c, g), None), (params, state), stream
    )[0]


def moved(params):
    return jnp.concatenate([x.astype(float).ravel() - 1 for x in jax.tree.leaves(params)])


def assert_near(a, b, share):
    assert jnp.linalg.norm(moved(a) - moved(b)) <= share * jnp.linalg.norm(moved(b))


@pytest.mark.parametrize(("name", "options"), CASES)
def test_checkpoints_go_both_ways(name, options):
    params, stream = problem()
    makers = [make(0.01, **options) for make in (theirs(name), getattr(ours, name))]
    for writer, reader in (makers, makers[::-1]):
        halfway, state = run(writer, params, stream)
        read = flax.serialization.from_bytes(
            reader.init(params), flax.serialization.to_bytes(state)
        )
        results = go_on(reader, halfway, read, stream), go_on(writer, halfway, state, stream)
        assert_trees_close(*results, rtol=2e-4, atol=1e-5)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_orbax_restores_optaxs_checkpoint_into_our_state(tmp_path, dtype):
    params, stream = problem(dtype)
    theirs_, tx = (m.chain(m.clip_by_global_norm(1.0), m.adamw(0.1)) for m in (optax, ours))
    halfway, state = run(theirs_, params, stream)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "saved", state)
        checkpointer.wait_until_finished()
        read = checkpointer.restore(tmp_path / "saved", tx.init(params))
    assert_near(
        go_on(tx, halfway, read, stream)[0], go_on(theirs_, halfway, state, stream)[0], 0.03
    )


def test_each_schedule_follows_its_own_count():
    results = []
    for module in (optax, ours):
        tx = module.adamw(lambda t: 0.1 / (1 + t), weight_decay=lambda t: 0.1 * t)
        first, decay, rate = tx.init(params := jnp.ones(2))
        state = first, decay._replace(count=decay.count + 3), rate._replace(count=rate.count + 9)
        results.append(ours.apply_gradients(tx, params, state, params))
    assert_trees_close(*results, rtol=1e-5)


@pytest.mark.parametrize("name", ["adamw", "sgd", "rmsprop", "lion"])
@pytest.mark.parametrize("storage", STORAGE, ids=str)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_tree_utilities_work_in_every_format(name, storage, dtype):
    params, stream = problem(dtype)
    options = storage | ({"momentum": 0.9} if name == "sgd" else {})
    tx = optax.chain(optax.clip(9.0), getattr(ours, name)(0.01, **options))
    state = run(tx, params, stream)[1]
    field = {"sgd": "trace", "rmsprop": "nu"}.get(name, "mu")
    assert jax.tree.map(jnp.shape, optax.tree.get(state, field)) == jax.tree.map(jnp.shape, params)
    labels = jax.tree.map(lambda p: f"like {p.shape}", params)
    mapped = optax.tree_map_params(tx, lambda _, label: label, state, labels)
    assert optax.tree.get(mapped, field) == labels
    assert_trees_close(optax.tree_map_params(tx, lambda x: x, state), state, rtol=0)


def test_half_precision_moments_read_as_the_moments():
    params, stream = problem("bfloat16")
    state = run(ours.adam(0.01), params, stream)[1]
    wide = jax.tree.map(lambda x: x.astype(float), (params, stream))
    exact = run(optax.adam(0.01), *wide)[1]
    assert jax.tree.structure(state) == jax.tree.structure(exact)
    assert_allclose(state[0].nu["a"], exact[0].nu["a"], rtol=0.03)
    assert_allclose(state[0].mu["a"].astype(float), exact[0].mu["a"], atol=0.02)


@pytest.mark.parametrize("storage", STORAGE, ids=str)
def test_init_takes_abstract_parameters(storage):
    tx, (params, _) = ours.rmsprop(0.1, initial_scale=1.0, **storage), problem("bfloat16")
    assert_trees_close(tx.init(jax.eval_shape(lambda: params)), tx.init(params), rtol=0)


def test_submodules_can_be_imported():
    from adamite.optax.losses import huber_loss

    from adamite.optax.schedules import inject_hyperparams, linear_schedule

    assert (huber_loss, linear_schedule) == (optax.huber_loss, optax.linear_schedule)
    assert (inject_hyperparams, ours.contrib.adopt) == (ours.inject_hyperparams, ours.adopt)
    assert import_module("adamite.optax.tree_utils") is optax.tree_utils


@pytest.mark.parametrize("name", ["adamw", "amsgrad", "sgd", "adagrad"])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_state_converts_through_every_format(name, dtype):
    def make(module, **storage):
        inner = getattr(module, name)(0.05, **storage, **{"momentum": 0.5} if name == "sgd" else {})
        return optax.chain(optax.ema(0.5), optax.masked(inner, {"a": True, "b": [True, False]}))

    params, stream = problem(dtype)
    halfway, state = run(make(optax), params, stream)
    expected = go_on(make(ours), halfway, ours.convert_state(state, make(ours), params), stream)[0]
    for storage in [*STORAGE, {}]:
        tx, plain = make(ours, **storage), flax.serialization.to_state_dict(state)
        state = ours.convert_state(plain, tx, halfway)
        assert jax.tree.map(jax.typeof, state) == jax.tree.map(jax.typeof, tx.init(params))
        assert_near(go_on(tx, halfway, state, stream)[0], expected, 0.03)


@WAYS
@pytest.mark.parametrize("storage", STORAGE, ids=str)
def test_converting_to_the_same_format_loses_nothing(way, storage):
    tx, (params, stream) = ours.adamw(1e-3, **storage), problem("bfloat16")
    params, state = run(tx, params, stream, way)
    assert_trees_close(ours.convert_state(state, tx, params), state, rtol=0)


def test_a_residual_survives_a_change_of_format():
    params = jnp.ones(5000, jnp.bfloat16)
    state = ours.sgd(1e-3).init(params)
    for bits in (None, 16, 8, 16, None) * 4:
        tx = ours.sgd(1e-3, residual_bits=bits)
        params, state = by_step(tx, params * 0 + 1, ours.convert_state(state, tx, params), params)
    assert_allclose(params.astype(float), 0.98, atol=0.002)


def test_the_released_state_is_converted_not_guessed_at():
    tx, params = ours.adam(0.1), {"w": jnp.ones(2)}
    old = ours.State(jnp.array(3), {"exp_avg": params, "exp_avg_sq": {"w": jnp.full(2, 4.0)}})
    with pytest.raises(ValueError, match="convert_state"):
        tx.update(params, old)
    first, _ = ours.convert_state(pickle.loads(pickle.dumps(old)), tx, params)
    assert (first.count, first.mu["w"][0], first.nu["w"][0]) == (3, 1, 4)


def test_a_conversion_refuses_to_lose_or_invent_state():
    params = {"w": jnp.ones(2)}
    saved = optax.amsgrad(0.1).init(params)
    with pytest.raises(ValueError, match="no place for the saved 0/nu_max/w"):
        ours.convert_state(saved, ours.adam(0.1), params)
    with pytest.raises(ValueError, match=r"\['w'\].*max_exp_avg_sq"):
        ours.convert_state(optax.adam(0.1).init(params), ours.amsgrad(0.1), params)
    with pytest.raises(ValueError, match=r"\['w'\].*shape \(3,\)"):
        ours.convert_state(saved, ours.amsgrad(0.1), {"w": jnp.ones(3)})


def test_packed_and_injected_state_converts():
    params, stream = problem()
    for wrap in (
        lambda **bits: ours.packed(ours.adam(0.05, **bits)),
        lambda **bits: ours.inject_hyperparams(ours.adam)(0.05, **bits),
    ):
        halfway, state = run(wrap(), params, stream, by_update)
        small = ours.convert_state(state, wrap(state_bits=8), params)
        results = (
            go_on(wrap(state_bits=8), halfway, small, stream),
            go_on(wrap(), halfway, state, stream),
        )
        assert_near(results[0][0], results[1][0], 0.02)


@pytest.mark.parametrize(
    ("devices", "scenarios"),
    [
        pytest.param("1", ["explicit"], marks=pytest.mark.whole),
        ("4", ["explicit"]),
        ("4", ["train_state", "in_nnx", "in_equinox"]),
    ],
)
def test_on_a_mesh(devices, scenarios, tmp_path):
    command = [sys.executable, Path(__file__).with_name("on_a_mesh.py"), tmp_path, *scenarios]
    environment = {"JAX_NUM_CPU_DEVICES": devices, "JAX_DISABLE_MOST_OPTIMIZATIONS": "1"}
    done = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    assert done.stdout.split() == scenarios, done.stderr
