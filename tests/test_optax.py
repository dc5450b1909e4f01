"""The optax front end, against optax itself."""

import inspect
import re
from functools import partial
from unittest import mock

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import probe
import pytest
import torch
from flax.training.train_state import TrainState
from numpy.testing import assert_allclose
from optax_table import (
    CASES,
    NAMES,
    WAYS,
    assert_trees_close,
    by_step,
    by_step_without_ffi,
    by_update,
    run,
    stack,
    theirs,
)
from table import Oracle, TorchRun, gradients, noise, python

import adamite.optax as ours
from adamite import rules
from adamite.optax import ffi
from adamite.optax.transformation import transformation

pytestmark = pytest.mark.usefixtures("_quick_xla")

SCALES = ["sq_top", "sq_high", "sq_low", "unit"]


@pytest.mark.parametrize(("name", "options"), CASES)
def test_two_thousand_steps_follow_optax(name, options):
    with jax.enable_x64():
        params = {"a": jnp.ones((7, 9)), "b": [jnp.ones(()), jnp.ones(0)]}
        stream = jax.tree.map(
            lambda p: stack(gradients(p.shape, 2000, dtype=torch.float64)), params
        )

        def schedule(t):
            return 0.01 / (1 + t.astype(float) / 100)

        expected, their_state = run(theirs(name)(schedule, **options), params, stream)
        for way in (by_update, by_step, by_step_without_ffi):
            actual, state = run(getattr(ours, name)(schedule, **options), params, stream, way)
            assert_trees_close(actual, expected, rtol=1e-10, atol=1e-10)
            assert_trees_close(state, their_state, rtol=1e-9, atol=1e-30)


@pytest.mark.parametrize("name", NAMES)
def test_signatures_and_defaults_are_optaxs(name):
    def described(function):
        named = (
            p
            for p in inspect.signature(function).parameters.values()
            if not re.search("_bits|cautious|engine", p.name)
        )
        return [
            (
                p.name,
                p.kind,
                p.default(16) if callable(p.default) and p.default is not p.empty else p.default,
            )
            for p in named
        ]

    assert described(getattr(ours, name)) == described(theirs(name))
    assert isinstance(getattr(ours, name)(0.1), ours.GradientTransformationExtraArgs)


@WAYS
@pytest.mark.parametrize("name", ["adamw", "adamax", "adagrad", "rmsprop", "lamb", "lion"])
def test_complex_weights_follow_optax(way, name):
    stream = stack(torch.randn(20, 5, dtype=torch.complex64))
    params = jnp.ones(5, jnp.complex64)
    expected = run(theirs(name)(0.01), params, stream)[0]
    assert_trees_close(run(getattr(ours, name)(0.01), params, stream, way)[0], expected, rtol=1e-5)


WRAPPERS = {
    "chain": lambda make: optax.chain(optax.clip_by_global_norm(1.0), make(0.1), optax.ema(0.5)),
    "masked": lambda make: optax.masked(make(0.1), {"a": True, "b": False}),
    "partition": lambda make: optax.partition({1: make(0.1), 2: make(0.2)}, {"a": 1, "b": 2}),
    "multi steps": lambda make: optax.MultiSteps(make(0.1), 3),
    "if finite": lambda make: optax.apply_if_finite(make(0.1), 3),
    "inject": lambda make: optax.inject_hyperparams(make)(optax.linear_schedule(0.1, 0.01, 9)),
}


@pytest.mark.parametrize("wrapper", WRAPPERS)
@pytest.mark.parametrize("name", ["adamw", "radam", "adagrad"])
def test_inside_optaxs_wrappers(wrapper, name):
    params = {"a": jnp.ones(4), "b": jnp.ones((2, 2))}
    stream = jax.tree.map(lambda p: stack(noise(p.shape, 12)), params)
    results = [
        jax.jit(partial(run, WRAPPERS[wrapper](make)))(params, stream)[0]
        for make in (getattr(ours, name), theirs(name))
    ]
    assert_trees_close(*results, rtol=1e-4, atol=1e-5)


def test_compact_state_under_inject_hyperparams():
    tx = optax.inject_hyperparams(ours.adam)(0.5, state_bits=8)
    params, state = run(tx, jnp.ones(5000), jnp.ones((1, 5000)))
    assert_allclose(params, 0.5, rtol=1e-4)
    assert state.inner_state[0].mu.dtype == jnp.int8


@WAYS
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_vmap_and_grad(way, dtype):
    stream = stack(g + 2 for g in noise(6, 4))

    def final(make, way, dtype, lr, scale):
        params, _ = run(make(lr, eps=1.0), jnp.ones(6, dtype), (scale * stream).astype(dtype), way)
        return params.astype(float).sum()

    lrs, scales = jnp.array([0.1, 0.2]), jnp.array([0.25, 0.5])
    results = [
        jax.vmap(jax.value_and_grad(partial(final, *how), (0, 1)))(lrs, scales)
        for how in ((ours.adamw, way, dtype), (optax.adamw, by_update, jnp.float32))
    ]
    assert_trees_close(*results, rtol=1e-4 if dtype == jnp.float32 else 0.03)


def test_eight_bits_refuse_a_derivative():
    def final(lr):
        return run(ours.adam(lr, state_bits=8), jnp.ones(5000), jnp.ones((2, 5000)))[0].sum()

    with pytest.raises(ValueError, match="no derivative"):
        jax.grad(final)(0.1)


@WAYS
@pytest.mark.parametrize("bits", [16, 8])
@pytest.mark.parametrize("shape", [(5001,), (20, 512)])
def test_compact_state_is_torchs_format(way, bits, shape):
    stream = [g + 0.5 for g in noise(shape, 3)]
    expected = TorchRun("Adam", [torch.zeros(shape)], state_bits=bits)
    expected.run(stream)
    params, state = run(ours.adam(1e-3, state_bits=bits), jnp.zeros(shape), stack(stream), way)
    assert_allclose(params, expected.params[0], atol=2e-5)
    names = ["exp_avg", "exp_avg_sq"]
    if bits == 8:
        names = ["exp_avg_codes", "exp_avg_sq_codes", *(f"exp_avg_{k}" for k in SCALES)]
    arrays = state[0].mu, state[0].nu, *(x for stacked in state[2].scales for x in stacked)
    for name, array in zip(names, arrays, strict=True):
        agrees = np.isclose(array.astype(float), expected.state()[name].float(), 1e-5, 0)
        assert agrees.mean() > 0.98


@WAYS
def test_bfloat16_state_does_not_stall(way):
    stream = jnp.zeros((1001, 4000), jnp.bfloat16).at[0].set(1)
    _, state = run(ours.adam(1e-3), jnp.ones(4000, jnp.bfloat16), stream, way)
    assert state[0].nu.astype(float).mean() == pytest.approx(0.368e-3, rel=0.01)


@WAYS
@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_step_keeps_small_updates(way, dtype):
    params, _ = run(ours.adam(1e-4), jnp.ones(3, dtype), jnp.ones((2000, 3)), way)
    assert_allclose(params.astype(float), 0.8, atol=0.004)


@WAYS
def test_mu_dtype_narrows_only_the_momentum(way):
    stream = stack(g + 1 for g in noise(50, 30))
    params, state = run(ours.adam(0.01, mu_dtype=jnp.bfloat16), jnp.zeros(50), stream, way)
    assert (state[0].mu.dtype, state[0].nu.dtype) == (jnp.bfloat16, jnp.float32)
    assert_allclose(params, run(optax.adam(0.01), jnp.zeros(50), stream)[0], rtol=0.01)


def test_step_is_one_call_in_place_and_spares_what_was_not_donated():
    tx, params = ours.adam(0.5), [jnp.ones(2**20), jnp.ones(3)]
    grads, state = jax.tree.map(jnp.ones_like, params), tx.init(params)
    assert_allclose(tx.step(grads, state, params)[0][0], 0.5, rtol=1e-6)
    assert (params[0] == 1).all()
    step = jax.jit(lambda p, s, g: tx.step(g, s, p), donate_argnums=(0, 1))
    assert step.lower(params, state, grads).as_text().count("custom_call @adamite_step") == 1
    address = params[0].unsafe_buffer_pointer()
    params, state = step(params, state, grads)
    assert params[0].unsafe_buffer_pointer() == address
    assert_allclose(params[0], 0.5, rtol=1e-6)


def test_step_with_gradients_that_are_other_weights():
    tx = ours.sgd(0.5)
    step = jax.jit(lambda p: tx.step(p[::-1], tx.init(p), p)[0], donate_argnums=0)
    x, y = step([jnp.full(100, 2.0), jnp.full(100, 8.0)])
    assert (x[0], y[0]) == (-2, 7)


@WAYS
def test_a_missing_gradient_leaves_its_leaf_alone(way):
    tx, params = ours.adamw(0.5, weight_decay=0.5), {"a": jnp.ones(1), "b": None}
    params, _ = way(tx, {"a": jnp.ones(1), "b": None}, tx.init(params), params)
    assert (params["a"].item(), params["b"]) == (pytest.approx(0.25, rel=1e-4), None)


def test_bad_input():
    tx, params = ours.adamw(0.1), {"w": jnp.ones(4)}
    with pytest.raises(ValueError, match=r"\['w'\].*shape \(1,\)"):
        tx.step({"w": jnp.ones(1)}, tx.init(params), params)
    with pytest.raises(ValueError, match="comes with"):
        tx.step(params, tx.init({"w": jnp.ones(2)}), params)
    with pytest.raises(ValueError, match="needs the parameters"):
        tx.update(params, tx.init(params))
    with pytest.raises(TypeError, match="int32"):
        tx.init(jnp.arange(3))
    with pytest.raises(ValueError, match="index 1"):
        ours.adam(0.1, b2=1.0)
    with pytest.raises(ValueError, match="state_bits"):
        ours.adam(0.1, state_bits=2).init(params)


def test_an_unknown_ffi_is_not_trusted(tmp_path):
    header = tmp_path / "xla" / "ffi" / "api" / "c_api.h"
    header.parent.mkdir(parents=True)
    header.write_text("#define XLA_FFI_API_MAJOR 1\n#define XLA_FFI_API_MINOR 3\n")
    with (
        mock.patch.object(jax.ffi, "include_dir", return_value=tmp_path),
        pytest.warns(UserWarning, match="version is 1.3"),
    ):
        assert not ffi._register.__wrapped__()
    assert ffi.usable()
    call = jax.ffi.ffi_call("adamite_step", jax.ShapeDtypeStruct((8,), np.uint8))
    with pytest.raises(jax.errors.JaxRuntimeError, match="not traced in this process"):
        call(0, 0.0, np.ones(64, np.uint32)).block_until_ready()


def test_sharded_arrays_stay_sharded():
    code = """
        import jax, jax.numpy as jnp, numpy as np, optax, adamite.optax
        from jax.sharding import Mesh, NamedSharding, PartitionSpec
        rows = NamedSharding(Mesh(jax.devices(), "x"), PartitionSpec("x"))
        whole = jax.random.normal(jax.random.key(0), (16, 512))
        for bits in (None, 16, 8):
            tx, results = adamite.optax.adamw(0.1, state_bits=bits), []
            def update(g, s, p):
                updates, s = tx.update(g, s, p)
                return optax.apply_updates(p, updates), s
            for step in (jax.jit(tx.step), jax.jit(update)):
                for params in (whole, jax.device_put(whole, rows)):
                    state = tx.init(params)
                    for _ in range(3):
                        params, state = step(jnp.sin(params), state, params)
                    results.append(params)
                assert "all-gather" not in step.lower(params, state, params).compile().as_text()
                for x in jax.tree.leaves((params, state[0].mu, state[0].nu)):
                    assert x.addressable_shards[0].data.shape[0] == 4
                np.testing.assert_allclose(*results[-2:], atol=2e-3 if bits else 1e-6)
        print(jax.device_count())
    """
    assert python(code, JAX_NUM_CPU_DEVICES="4") == "4"


def test_a_flax_loop_resumes_from_orbax(tmp_path):
    model = nn.Sequential([nn.Dense(80), nn.tanh, nn.Dense(1)])
    x = jax.random.normal(jax.random.key(0), (32, 64))

    def start():
        params = model.init(jax.random.key(1), x)
        return TrainState.create(
            apply_fn=model.apply, params=params, tx=ours.adamw(0.01, state_bits=8)
        )

    def loss(params):
        return jnp.mean((model.apply(params, x) - x[:, :1]) ** 2)

    @jax.jit
    def train(state):
        return jax.lax.fori_loop(
            0, 20, lambda _, s: s.apply_gradients(grads=jax.grad(loss)(s.params)), state
        )

    state = train(start())
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "saved", state)
        checkpointer.wait_until_finished()
        restored = checkpointer.restore(tmp_path / "saved", start())
    assert_trees_close(train(restored).params, train(state).params, rtol=0)
    assert loss(train(restored).params) < 0.05 * loss(start().params)


@WAYS
def test_packing_and_many_leaves_change_nothing(way):
    params = [jnp.ones((k % 3, 2), jnp.float32) for k in range(40)] + [jnp.ones(20_000)]
    stream = [stack(noise(p.shape, 3, seed)) for seed, p in enumerate(params)]
    expected, _ = run(optax.adamw(0.1), params, stream)
    assert_trees_close(run(ours.adamw(0.1), params, stream, way)[0], expected, atol=1e-5)
    actual, state = run(ours.packed(ours.adamw(0.1)), params, stream, way)
    assert_trees_close(actual, expected, atol=1e-5)
    assert len(jax.tree.leaves(state)) == 5


@pytest.mark.parametrize("bits", [None, 16, 8])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_packed_pieces_each_find_their_own_state(dtype, bits):
    params = [jnp.zeros((1 + k % 7, 31), dtype) for k in range(70)] + [jnp.zeros(0, dtype)]
    stream = [(k + 1) * stack(noise(p.shape, 6, k)) for k, p in enumerate(params)]
    expected, _ = run(optax.adam(0.1), [p.astype("float32") for p in params], stream)
    actual, _ = run(ours.packed(ours.adam(0.1, state_bits=bits)), params, stream, by_step)
    exact = (dtype, bits) == ("float32", None)
    assert {x.dtype.name for x in actual} == {dtype}
    assert_trees_close(
        [x.astype("float32") for x in actual], expected, atol=1e-5 if exact else 0.05
    )


def test_packed_steps_under_grad_and_vmap():
    def loss(tx, way, lr):
        params = [jnp.ones(3), jnp.full((2, 2), 2.0)]
        state = tx(lr).init(params)
        for _ in range(2):
            params, state = way(tx(lr), jax.tree.map(jnp.sin, params), state, params)
        return sum(jnp.sum(p**2) for p in params)

    results = [
        jax.vmap(jax.value_and_grad(partial(loss, *how)))(jnp.array([0.1, 0.3]))
        for how in ((lambda lr: ours.packed(ours.adam(lr)), by_step), (optax.adam, by_update))
    ]
    assert_trees_close(*results, rtol=1e-4)


def test_step_with_traced_hyperparameters():
    def first(make, way, lr, start):
        return run(make(lr, start), jnp.zeros(2), jnp.ones((3, 2)), way)[0]

    results = [
        jax.jit(partial(first, *how))(0.5, 2.0)
        for how in ((ours.adagrad, by_step), (optax.adagrad, by_update))
    ]
    assert_trees_close(*results, rtol=1e-6)


@pytest.mark.parametrize("name", NAMES)
def test_without_a_rate_a_later_link_sets_it(name):
    def chained(make):
        return optax.chain(make(None), optax.scale_by_learning_rate(0.1))

    stream = stack(noise(4, 8))
    expected = run(theirs(name)(0.1), jnp.ones(4), stream)[0]
    assert_allclose(run(chained(getattr(ours, name)), jnp.ones(4), stream)[0], expected, rtol=1e-4)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("given", [True, False])
def test_updates_from_narrow_gradients_have_optaxs_dtype_and_values(name, dtype, given):
    params, results = jnp.ones(3), []
    for make in (getattr(ours, name), theirs(name)):
        tx = make(1e-9)
        state = tx.init(params)
        for _ in range(2):
            updates, state = tx.update(
                jnp.ones(3, dtype),
                state,
                params if given or name.endswith("w") or name in ("lamb", "lion") else None,
            )
        results.append(updates)
    assert results[0].dtype == results[1].dtype
    assert_allclose(*(x.astype(float) for x in results), rtol=0.01)


@pytest.mark.parametrize("lines", [False, True])
@pytest.mark.parametrize("whole_step", [False, True])
def test_every_kind_of_stage_in_optax(lines, whole_step):
    start, stream = probe.as_numpy(probe.problem(gaps=False))
    with jax.enable_x64():
        tx = transformation(probe.ProbeRule(lines), {"lr": 0.1})
        params = jax.tree.map(jnp.asarray, start)
        state = tx.init(params)
        for grads in stream:
            if whole_step:
                params, state = jax.jit(tx.step)(grads, state, params)
            else:
                updates, state = tx.update(grads, state, params)
                params = optax.apply_updates(params, updates)
        with pytest.raises(ValueError, match="needs the parameters"):
            tx.update(stream[0], state)
    for actual, wanted in zip(params, probe.expected(start, stream, lines), strict=True):
        assert_allclose(actual, wanted, rtol=1e-11)


def test_a_rule_with_scalars_of_its_own_in_optax():
    numbers = {"lr": 0.1, "beta1": 0.9, "beta2": 0.999, "eps": 1e-8, "momentum_decay": 4e-3}
    tx, params = transformation(rules.NAdam(), numbers), jnp.zeros(9)
    state = tx.init(params)
    for gradient in noise(9, 5):
        params, state = tx.step(gradient.numpy(), state, params)
    assert_allclose(params, Oracle("NAdam", [torch.zeros(9)], lr=0.1).run(noise(9, 5)), atol=1e-4)


def test_packed_refuses_a_rule_that_works_on_whole_leaves():
    for tx in (ours.lamb(0.1), ours.adam(0.1, cautious=True)):
        with pytest.raises(ValueError, match="each as a whole"):
            ours.packed(tx)
