"""Adafactor, against each of the three libraries that it follows."""

from copy import deepcopy

import flax.serialization
import jax
import jax.numpy as jnp
import optax
import pytest
import torch
import transformers.optimization
from optax_table import assert_trees_close, by_step, by_update, run, stack
from table import Oracle, TorchRun, assert_same, gradients, noise, relative_error, snapshot, sparse
from torch.testing import assert_close

import adamite.optax
import adamite.torch
import adamite.transformers

SHAPES = [(33, 70), (70,), (), (2, 3, 9, 5), (1, 40)]


class TransformersRun(TorchRun):
    module = adamite.transformers


class TransformersOracle(Oracle):
    module = transformers.optimization


KINDS = pytest.mark.parametrize(
    ("ours", "theirs", "options"),
    [
        (TorchRun, Oracle, {}),
        (
            TorchRun,
            Oracle,
            {"eps": (1e-3, 0.5), "d": 1.5, "weight_decay": 0.1, "lr": 0.1, "maximize": True},
        ),
        (TransformersRun, TransformersOracle, {"weight_decay": 0.1}),
        (
            TransformersRun,
            TransformersOracle,
            {"warmup_init": True, "beta1": 0.9, "clip_threshold": 0.5},
        ),
        (
            TransformersRun,
            TransformersOracle,
            {"lr": 1e-3, "relative_step": False, "scale_parameter": False},
        ),
    ],
    ids=["torch", "torch's options", "transformers", "momentum", "Trainer's"],
)


def weights(shapes=SHAPES, dtype=torch.float64):
    return [noise(shape, 1, seed)[0].to(dtype) for seed, shape in enumerate(shapes)]


def train(runs, steps, shapes=SHAPES, dtype=torch.float64, first=0):
    streams = [gradients(shape, steps, first + k, dtype) for k, shape in enumerate(shapes)]
    for grads in zip(*streams, strict=True):
        for each in runs:
            each.step(*grads)


@KINDS
def test_a_long_run_follows_its_library(ours, theirs, options):
    runs = [make("Adafactor", weights(), **options) for make in (ours, theirs)]
    train(runs, 1500)
    assert_close(*(each.params for each in runs), rtol=1e-9, atol=1e-11)


@KINDS
def test_checkpoints_go_both_ways(ours, theirs, options):
    for writer, reader in ((ours, theirs), (theirs, ours)):
        first = writer("Adafactor", weights(), **options)
        train([first], 3)
        second = reader("Adafactor", deepcopy(first.params), **options)
        second.opt.load_state_dict(first.save())
        train([first, second], 3, first=9)
        assert_close(first.params, second.params, rtol=1e-6, atol=1e-7)
    assert isinstance(second.opt, type(first.opt))
    assert second.opt.defaults == first.opt.defaults


LAYOUTS = {
    "contiguous": lambda x: x,
    "reversed": lambda x: (
        x.permute([*range(x.ndim)][::-1]).contiguous().permute([*range(x.ndim)][::-1])
    ),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_engine_and_layout_clips_and_skips(make, layout):
    start = [LAYOUTS[layout](x) for x in weights()]
    ours, exact = make("Adafactor", start, max_grad_norm=1.0), Oracle("Adafactor", weights())
    for step in range(4):
        grads = [noise(shape, 1, step)[0].double() for shape in SHAPES]
        norm = torch.nn.utils.get_total_norm(grads)
        ours.step(*grads)
        exact.step(*(g / (norm + 1e-6) for g in grads))
    before = snapshot(ours)
    ours.step(grads[0] * torch.nan, *grads[1:])
    assert_same(snapshot(ours), before)
    assert_close(ours.params, exact.params)


@pytest.mark.parametrize(
    "shape", [(1201, 1031), (3, 700, 523), (90_000, 8), (64, 40, 3, 3), (0, 4)]
)
def test_large_tensors_on_any_number_of_threads(shape):
    results = []
    for threads in (1, 3):
        torch.set_num_threads(threads)
        ours = TorchRun("Adafactor", weights([shape], torch.float32))
        results.append(ours.run(noise(shape, 3, 5)))
    if all(shape):
        exact = Oracle("Adafactor", weights([shape])).run(noise(shape, 3, 5))
        assert_close(results[0].double(), exact, rtol=1e-5, atol=1e-6)
    assert_close(*results, rtol=0, atol=0)


@pytest.mark.parametrize("options", [{}, {"max_grad_norm": 1e9}], ids=str)
def test_convolutions_take_turns_with_their_scratch_memory(options):
    shapes = [(90, 70, 3, 3), (300, 200, 1, 1), (70,), (40, 50, 2, 3)] * 3
    ours, exact = (
        TorchRun("Adafactor", weights(shapes), **options),
        Oracle("Adafactor", weights(shapes)),
    )
    for threads in (1, 4, 2):  # the first step sizes the pool
        torch.set_num_threads(threads)
        train([ours, exact], 1, shapes, first=threads)
        if options:
            ours.step(*(torch.full(shape, torch.nan) for shape in shapes))
    assert_close(ours.params, exact.params)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_weights_keep_small_steps_and_small_gradients(fused, dtype):
    stream = [(1e-3 * (1 + g / 4)).to(dtype) for g in noise((40, 50), 300)]
    ours = fused("Adafactor", [torch.ones(40, 50, dtype=dtype)], lr=2e-4)
    exact = Oracle("Adafactor", [torch.ones(40, 50)], lr=2e-4).run(stream)
    assert relative_error(ours.run(stream).double() - 1, exact.double() - 1) < 0.03


@pytest.mark.parametrize(("bits", "size"), [(16, 2), (8, 1), (4, 1)])
def test_the_momentum_takes_state_bits_and_converts(make, bits, size):
    shapes = [(65, 70), (4500,)]
    runs = [
        make("Adafactor", weights(shapes, torch.float32), beta1=0.9, state_bits=k)
        for k in (bits, 32)
    ]
    for grads in zip(*(noise(shape, 4, 7) for shape in shapes), strict=True):
        for each in runs:
            each.step(*grads)
    narrow = runs[0].state().get("exp_avg_codes", runs[0].state().get("exp_avg"))
    assert narrow.element_size() == size
    runs[1].opt.load_state_dict(runs[0].save())
    for each in runs:
        each.step(*grads)
    for ours, wide, start in zip(*(each.params for each in runs), weights(shapes), strict=True):
        assert relative_error(ours - start, wide - start) < 0.03


def test_a_sparse_gradient_counts_as_its_dense_one(fused):
    ours, exact = (make("Adafactor", weights([(30, 8)])) for make in (fused, Oracle))
    for _ in range(3):
        ours.step(gradient := sparse((30, 8), 12))
        exact.step(gradient.to_dense())
    assert_close(ours.params, exact.params)


def test_stepping_during_backward_changes_nothing():
    results = []
    for early in (False, True):
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Linear(9, 7), torch.nn.Tanh(), torch.nn.Linear(7, 3))
        opt = adamite.torch.Adafactor(model.parameters())
        if early:
            opt.step_in_backward()
        for batch in noise((4, 9), 3):
            model(batch).square().sum().backward()
            opt.step()
            opt.zero_grad()
        results.append(list(model.parameters()))
    assert_same(*results)


def test_a_weight_may_change_its_rank():
    weight = torch.ones(600)
    ours = TorchRun("Adafactor", [weight])
    for shape in ((600,), (20, 30), (600,)):
        weight.grad, weight.data = None, torch.ones(shape)
        ours.opt.state.clear()
        assert_close(ours.run([torch.ones(shape)]), torch.full(shape, 0.99))


def test_transformers_schedule_reads_the_rate():
    rates = []
    for make in (TransformersRun, TransformersOracle):
        each = make("Adafactor", weights())
        schedule = transformers.optimization.AdafactorSchedule(each.opt)
        for first in range(3):
            train([each], 1, first=first)
            schedule.step()
        rates.append([float(schedule.get_last_lr()[0]), float(each.params[0].sum())])
    assert rates[0] == pytest.approx(rates[1])


def test_bad_input(fused):
    with pytest.raises(ValueError, match="needs a beta1"):
        fused("Adafactor", weights(), state_bits=8)
    with pytest.raises(ValueError, match="eps must be a pair"):
        fused("Adafactor", weights(), eps=1e-8)
    with pytest.raises(ValueError, match="beta2_decay must be at most 0"):
        fused("Adafactor", weights(), beta2_decay=0.8)
    with pytest.raises(TypeError, match="complex matrix"):
        fused("Adafactor", [x := torch.ones(2, 2) + 1j]).step(x.clone())
    first, second = (TorchRun("Adafactor", [torch.ones(shape)]) for shape in ((3, 4), (4, 3)))
    first.step(torch.ones(3, 4))
    with pytest.raises(ValueError, match=r"'row_var' has shape \(3, 1\), not \(4, 1\)"):
        second.opt.load_state_dict(first.save())


@pytest.mark.parametrize(
    "options",
    [
        {"learning_rate": 0.01},
        {
            "learning_rate": lambda t: 0.01 / (1 + t // 2),
            "momentum": 0.9,
            "weight_decay_rate": 1e-4,
        },
        {"multiply_by_parameter_scale": False, "clipping_threshold": None, "factored": False},
    ],
    ids=["plain", "momentum", "bare"],
)
def test_optaxs_follows_optax(options):
    shapes = [(12, 9), (9, 3, 14), (9, 9), (30, 2), (5,)]
    with jax.enable_x64():
        options |= {"min_dim_size_to_factor": 8, "dtype_momentum": jnp.float64}
        params = [jnp.array(x.numpy()) for x in weights(shapes)]
        stream = [stack(gradients(shape, 1000, dtype=torch.float64)) for shape in shapes]
        expected = run(optax.adafactor(**options), params, stream)
        for way in (by_update, by_step):
            # optax takes the rate of v in float32.
            actual = run(adamite.optax.adafactor(**options), params, stream, way)
            assert_trees_close(actual, expected, rtol=2e-4, atol=1e-5)


@pytest.mark.parametrize("dtype", ["bfloat16", "complex64"])
def test_optaxs_takes_other_dtypes_and_converts(dtype):
    options = {"learning_rate": 0.05, "min_dim_size_to_factor": 8}
    wide = jnp.promote_types(dtype, "float32")
    params, stream = jnp.ones((70, 64), wide), stack(noise((70, 64), 8)).astype(wide)
    stream += 1j if dtype == "complex64" else 1
    options |= {"momentum": 0.5} if dtype == "bfloat16" else {}
    theirs = optax.adafactor(**options)
    tx = adamite.optax.adafactor(**options, state_bits=8 if dtype == "bfloat16" else None)
    halfway, saved = run(theirs, params, stream[:4])
    halfway = halfway.astype(dtype)
    state = adamite.optax.convert_state(flax.serialization.to_state_dict(saved), tx, halfway)
    for gradient in stream[4:]:
        halfway, state = jax.jit(tx.step)(gradient.astype(dtype), state, halfway)
    expected = run(theirs, params, stream)[0]
    assert jnp.linalg.norm(halfway - expected) < 0.02 * jnp.linalg.norm(expected - 1)
