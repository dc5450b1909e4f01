"""Our optimizers as links of a chain: `apply_gradients`, and `update` on half-precision weights."""

import gc
import sys
import tracemalloc
from functools import partial
from unittest import mock

import jax
import jax.numpy as jnp
import optax
import pytest
from flax.training.train_state import TrainState
from numpy.testing import assert_allclose
from optax_table import assert_trees_close, by_update, run, stack
from table import noise

import adamite.optax as ours
from adamite.optax import apply, template

HALVES = pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
STORAGE = pytest.mark.parametrize(
    "storage", [{}, {"state_bits": 8}, {"residual_bits": 16}], ids=str
)


def by_apply(tx, grads, state, params):
    return ours.apply_gradients(tx, params, state, grads)


CHAINS = {
    "alone": (1, lambda m: m.adamw(0.1)),
    "clip": (1, lambda m: m.chain(m.clip_by_global_norm(1.0), m.adamw(0.1))),
    "loose clip": (1, lambda m: m.chain(m.clip_by_global_norm(1e3), m.sgd(0.1))),
    "long": (1, lambda m: m.chain(m.ema(0.5), m.clip_by_global_norm(1.0), m.sgd(0.1, 0.9))),
    "clip, then more": (1, lambda m: m.chain(m.clip_by_global_norm(1.0), m.scale(3), m.sgd(0.1))),
    "nested": (1, lambda m: m.chain(m.scale(2), m.chain(m.clip_by_global_norm(1.0), m.lamb(0.1)))),
    "not last": (0, lambda m: m.chain(m.adam(0.1), m.scale(0.5))),
    "wrapped": (0, lambda m: m.MultiSteps(m.adam(0.1), 2)),
    "not ours": (0, lambda m: m.chain(m.clip_by_global_norm(1.0), m.yogi(0.1))),
}


@pytest.mark.parametrize("kind", CHAINS)
def test_apply_gradients_follows_optax_and_fuses_a_last_link(kind):
    (calls, make), params = CHAINS[kind], {"a": jnp.ones((3, 4)), "b": jnp.ones(2), "c": None}
    stream, tx = jax.tree.map(lambda p: stack(noise(p.shape, 8)), params), make(ours)
    expected = run(make(optax), params, stream)
    assert_trees_close(run(tx, params, stream, by_apply), expected, rtol=1e-4, atol=1e-5)
    text = (
        jax.jit(partial(ours.apply_gradients, tx)).lower(params, tx.init(params), params).as_text()
    )
    assert text.count("custom_call @adamite_step") == calls


def test_the_natural_jit_copies_nothing_and_a_folded_clip_makes_no_gradients():
    tx, params = CHAINS["clip"][1](ours), [jnp.ones(2**18), jnp.ones(2**18)]
    step = jax.jit(ours.apply_gradients, static_argnums=0, donate_argnums=(1, 2))
    state, grads = tx.init(params), jax.tree.map(jnp.ones_like, params)
    memory = step.lower(tx, params, state, grads).compile().memory_analysis()
    assert memory.temp_size_in_bytes < params[0].nbytes / 4
    before = [x.unsafe_buffer_pointer() for x in jax.tree.leaves((params, state[1][0].mu))]
    params, state = step(tx, params, state, grads)
    assert [x.unsafe_buffer_pointer() for x in jax.tree.leaves((params, state[1][0].mu))] == before


def test_a_folded_clip_has_a_derivative_and_a_wide_norm():
    def final(module, way, size):
        tx = module.chain(module.clip_by_global_norm(1.0), module.sgd(0.5))
        return run(tx, jnp.ones(3), size * jnp.array([[1.0, 2, 3]]) + 0.1, way)[0].sum()

    sizes = jnp.array([0.0, 0.1, 2.0])
    ways = (ours, by_apply), (optax, by_update)
    assert_allclose(*(jax.vmap(jax.grad(partial(final, *w)))(sizes) for w in ways), atol=1e-6)
    tx = ours.chain(ours.clip_by_global_norm(1.0), ours.sgd(0.5))
    assert (
        run(tx, jnp.ones(4, "float16"), jnp.full((1, 4), 1000, "float16"), by_apply)[0][0] == 0.75
    )


def test_extra_arguments_reach_the_other_links():
    scaled = optax.GradientTransformationExtraArgs(
        lambda _: (), lambda g, state, _, by: (by * g, state)
    )
    tx, params = ours.chain(scaled, ours.sgd(1.0)), jnp.ones(1)
    assert ours.apply_gradients(tx, params, tx.init(params), params, by=3.0)[0] == -2


def test_an_unfamiliar_chain_is_not_looked_into():
    with (
        mock.patch.object(apply, "getclosurevars", side_effect=KeyError),
        mock.patch.object(apply, "_can_look_inside", apply._can_look_inside.__wrapped__),
        pytest.warns(UserWarning, match="cannot see inside"),
    ):
        params, _ = run(CHAINS["clip"][1](ours), jnp.zeros(1), jnp.ones((2, 1)), by_apply)
    assert_allclose(params, -0.2, rtol=1e-3)


def test_the_portable_engine_can_be_exported():
    tx, params = ours.sgd(0.5, engine="portable"), jnp.ones(2)
    exported = jax.export.export(jax.jit(lambda p: by_apply(tx, p, tx.init(p), p)[0]))(params)
    assert exported.call(params).tolist() == [0.5, 0.5]


def test_traces_leave_nothing_behind():
    def trace(rates):
        for rate in rates:
            tx, params = ours.adam(rate), [jax.ShapeDtypeStruct((9,), "float32")] * 8
            jax.eval_shape(tx.step, params, jax.eval_shape(tx.init, params), params)
        jax.clear_caches()
        template.template.cache_clear()
        sys._clear_internal_caches()  # Python keeps the names of attributes that were looked up
        gc.collect()
        ours_only = tracemalloc.Filter(True, "*/adamite/*")
        return sum(
            each.size for each in tracemalloc.take_snapshot().filter_traces([ours_only]).traces
        )

    tracemalloc.start()
    try:
        before, symbols = trace([0.5, 0.25]), template.SYMBOLS.tolist()
        assert trace(1 / k for k in range(5, 25)) - before < 20 * 500
    finally:
        tracemalloc.stop()
    assert template.SYMBOLS.tolist() == symbols


@HALVES
@STORAGE
@pytest.mark.parametrize("name", ["adamw", "lion", "rmsprop", "sgd"])
def test_a_train_state_keeps_small_updates(dtype, storage, name):
    tx = optax.chain(optax.clip_by_global_norm(1e3), getattr(ours, name)(1e-4, **storage))
    params = [jnp.ones(5000, dtype), jnp.ones((), dtype)]
    state = TrainState.create(apply_fn=None, params=params, tx=tx)
    state = jax.lax.fori_loop(0, 1000, lambda _, s: s.apply_gradients(grads=params), state)
    for x in state.params:
        assert_allclose(x.astype(float), 0.9, atol=0.004)


@STORAGE
@pytest.mark.parametrize(
    ("wrap", "between"), [(optax.MultiSteps, 1), (optax.apply_if_finite, jnp.nan)]
)
def test_wrappers_that_skip_steps_keep_them_too(storage, wrap, between):
    stream = jnp.ones((2000, 4096), "bfloat16").at[::2].set(between)
    params, _ = run(wrap(ours.adam(1e-4, **storage), 2), stream[1], stream)
    assert_allclose(params.astype(float), 0.9, atol=0.004)


LATER_LINKS = {f"times {x}": optax.scale(x) for x in (0.01, 0.5, 1.6, 4.0, 30.0, 1000.0)} | {
    "average": optax.ema(0.9),
    "clip": optax.clip(5e-5),
    "sign": optax.chain(optax.scale_by_sign(), optax.scale(0.01)),
}


@pytest.mark.parametrize("storage", [{}, {"residual_bits": 8}], ids=str)
@pytest.mark.parametrize("later", LATER_LINKS)
def test_with_later_links_it_is_no_worse_than_optax(storage, later):
    params = [jnp.ones(300, "bfloat16"), (noise(3000, 1)[0].numpy() / 4).astype(jnp.bfloat16)]
    stream = [(1 + stack(noise(p.shape, 100))).astype("bfloat16") for p in params]

    def final(tx, dtype):
        given = jax.tree.map(lambda x: jnp.asarray(x, dtype), (params, stream))
        return [x.astype(float) for x in run(optax.chain(tx, LATER_LINKS[later]), *given)[0]]

    # optax's coarser moments can offset what the weights lose, so our plain updates count too.
    plain = [final(tx, "bfloat16") for tx in (optax.adam(1e-4), ours.adam(1e-4, residual_bits=0))]
    actual, exact = (
        final(ours.adam(1e-4, **storage), "bfloat16"),
        final(optax.adam(1e-4), "float32"),
    )
    for k, wanted in enumerate(exact):
        limit = max(jnp.linalg.norm(other[k] - wanted) for other in plain)
        assert jnp.linalg.norm(actual[k] - wanted) <= 1.02 * limit


@HALVES
def test_a_weight_that_the_user_sets_loses_its_residual(dtype):
    tx, params = ours.adam(1e-4), jnp.ones(1, dtype)
    state = run(tx, params, jnp.ones((1, 1), dtype))[1]
    for value in (0.5, 3.0):
        start = jnp.full(1, value, dtype)
        updates, _ = ours.adam(0.0).update(params, state, start)
        assert updates == 0


def test_injected_hyperparameters_stay_float32():
    def make(module):
        return lambda lr, b2, limit: optax.chain(
            optax.clip_by_global_norm(limit), module.adamw(lr, b2=b2)
        )

    params = jnp.ones(3, "bfloat16")
    for module in (ours, optax):
        tx = ours.inject_hyperparams(make(module))(0.01, 0.999, 1.0)
        final, state = run(tx, params, jnp.ones((10, 3), "bfloat16"))
        assert state.hyperparams["b2"] == jnp.float32(0.999)
        assert_allclose(final.astype(float), 0.9, atol=0.02)
    with pytest.raises(ValueError, match="beta2 has been rounded to 1 in bfloat16"):
        optax.inject_hyperparams(ours.adamw)(0.01).init(params)
    compact = ours.inject_hyperparams(ours.adamw)(0.01, state_bits=8)
    assert jax.jit(compact.init)(jnp.ones(5000)).inner_state[0].mu.dtype == "int8"


def test_a_narrow_momentum_with_no_count_keeps_optaxs_structure():
    stream = 1 + stack(noise(50, 30))
    makers = (module.sgd(0.01, 0.9, accumulator_dtype="bfloat16") for module in (ours, optax))
    (actual, state), (expected, their_state) = (run(tx, jnp.zeros(50), stream) for tx in makers)
    assert jax.tree.map(jax.typeof, state) == jax.tree.map(jax.typeof, their_state)
    assert_allclose(actual, expected, rtol=0.02)
