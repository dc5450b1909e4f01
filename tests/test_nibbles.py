"""4-bit state."""

from itertools import product

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch
from optax_table import WAYS, run, stack
from table import Oracle, TorchRun, assert_same, each, gradients, noise, relative_error, snapshot

import adamite.optax
from benchmarks import drift

SHAPE = (67, 70)
PAIRS = [
    ("AdamW", {}),
    ("Adamax", {}),
    ("Adopt", {}),
    ("Lamb", {}),
    ("RMSprop", {"momentum": 0.9}),
]


def decoded(saved):
    reader = TorchRun("Adam", [torch.zeros(SHAPE)])
    reader.opt.load_state_dict(saved)
    return reader.state()


@each([*PAIRS, ("Lion", {}), ("SGD", {"momentum": 0.9}), ("Adagrad", {})])
def test_it_takes_a_byte_a_weight_and_follows_32_bits(name, options):
    stream = [g + 0.3 for g in noise(2**14, 200)]
    ours, wide = (TorchRun(name, [torch.ones(2**14)], state_bits=k, **options) for k in (4, 32))
    assert relative_error(ours.run(stream) - 1, wide.run(stream) - 1) < 0.2
    assert sum(x.nbytes for x in ours.state().values()) <= 1.1 * 2**14


@each(PAIRS[:3])
def test_every_engine_agrees_and_resumes_exactly(make, name, options):
    def start(maker):
        return maker(name, [torch.zeros(SHAPE[::-1], dtype=torch.bfloat16).t()], state_bits=4)

    stream, ours, cpu = noise(SHAPE, 4), start(make), start(TorchRun)
    ours.run(stream[:2])
    resumed = start(make)
    resumed.params[0].copy_(ours.params[0])
    resumed.opt.load_state_dict(ours.save())
    for each_run in (ours, resumed):
        each_run.run(stream[2:])
    assert_same(snapshot(ours), snapshot(resumed))
    assert relative_error(ours.params[0], cpu.run(stream).double()) < 0.02


def test_the_codes_are_as_the_manual_says():
    ours = TorchRun("Adam", [torch.zeros(SHAPE)], state_bits=4)
    ours.run(gradients(SHAPE, 3))
    state, values = {k: x.numpy().ravel() for k, x in ours.state().items()}, decoded(ours.save())
    scale = {k[8:]: x.repeat(256)[: 67 * 70] for k, x in state.items() if k.startswith("exp_avg")}
    low_code, high_code = state["moment_codes"] & 15, state["moment_codes"].astype(int) >> 4

    high, low = (scale[k].view(np.int32).astype(int) for k in ("sq_high", "sq_low"))
    pitch = np.maximum((high - low).astype(np.float32) * np.float32(1 / 12), 256)
    coarse = np.minimum(np.floor(np.log2(pitch.astype(float))).astype(int) + 1, 22)
    last = (high >> coarse) + 1
    first = np.maximum(low >> coarse, last - 13)
    knee = np.maximum(last - (13 - (last - first)), first)
    n = low_code - (knee - first + 1)
    v = ((knee << coarse) + (n << np.where(n < 0, coarse, coarse - 1))).astype(np.int32)
    v = np.select([low_code == 0, low_code == 15], [0, scale["sq_top"]], v.view(np.float32))
    root = ((v.astype(np.float32).view(np.int32) >> 1) + 0x1FC00000).view(np.float32)
    unit = np.where(high_code < 0, scale["down"], scale["up"])
    m = (2 * high_code - high_code.clip(-4, 4)) * unit * root
    np.testing.assert_array_equal(values["exp_avg_sq"].ravel(), v)
    np.testing.assert_allclose(values["exp_avg"].ravel(), m, rtol=1e-6)


@each(PAIRS[:3])
def test_no_step_explodes_and_idle_weights_stay_put(fused, name, options):
    options = {"lr": 1.0, "weight_decay": 0.0}
    runs = [fused(name, [torch.zeros(SHAPE)], state_bits=bits, **options) for bits in (4, 32)]
    largest, idle = [0.0, 0.0], torch.rand(SHAPE) < 0.2
    for step, gradient in enumerate(gradients(SHAPE, 1000)):
        gradient *= ~idle * (torch.rand(SHAPE) < 0.3) * 100.0 ** (step % 300 == 299)
        for k, each_run in enumerate(runs):
            each_run.params[0].zero_()
            moved = each_run.run([gradient])
            assert not moved[idle].any()
            largest[k] = max(largest[k], moved.abs().max().item())
    assert largest[0] < 1.5 * largest[1]


def test_a_weight_stops_when_its_gradients_do():
    ours = TorchRun("Adam", [torch.zeros(SHAPE)], state_bits=4)
    ours.run(noise(SHAPE, 20))
    live = torch.rand(SHAPE) < 0.5
    before = ours.run(g * live for g in noise(SHAPE, 300, 1)).clone()
    assert torch.equal(ours.run(g * live for g in noise(SHAPE, 50, 2))[~live], before[~live])


def test_one_outlier_or_nan_spares_its_block():
    stream = noise(SHAPE, 60)
    stream[5][0, 0], stream[6][30, 0] = 1e12, torch.nan
    ours, exact = (
        TorchRun("Adam", [torch.zeros(SHAPE)], state_bits=4),
        Oracle("Adam", [torch.zeros(SHAPE)]),
    )
    actual, expected = ours.run(stream), exact.run(stream)
    assert actual.isnan().sum() == 1
    for row in (0, 30):
        assert relative_error(actual[row, 1:], expected[row, 1:]) < 0.45


@pytest.mark.parametrize("beta2", [0.99, 0.99999])
@pytest.mark.parametrize("pattern", ["steady", "noisy", "rare"])
def test_the_error_does_not_drift(beta2, pattern):
    four = {"4": drift.FORMATS["4-bit state"]}
    error, bias = drift.errors("Adam", {"betas": (0.9, beta2)}, pattern, four, steps=20_000)["4"]
    assert error < 0.3
    assert bias < 0.1


def test_it_converts_to_and_from_every_width():
    for source, target in product((4, 8, 16, 32), repeat=2):
        first, second = (
            TorchRun("Adam", [torch.zeros(SHAPE)], state_bits=k) for k in (source, target)
        )
        first.run(noise(SHAPE, 30))
        second.opt.load_state_dict(first.save())
        before, after = decoded(first.save()), decoded(second.save())
        for key in ("exp_avg", "exp_avg_sq"):
            limit = 0 if target in (source, 32) else 0.2 if target == 4 else 0.03
            assert relative_error(after[key], before[key]) <= limit
        fresh = TorchRun("Adam", [torch.zeros(SHAPE)], state_bits=target)
        fresh.run(noise(SHAPE, 1))
        assert second.state().keys() == fresh.state().keys()


def test_a_moment_that_the_user_supplies_replaces_only_its_own_codes():
    ours = TorchRun("Adam", [torch.zeros(SHAPE)], state_bits=4)
    ours.run([torch.ones(SHAPE)] * 3)
    ours.state()["exp_avg"] = torch.zeros(SHAPE)
    ours.step(torch.zeros(SHAPE))
    values = decoded(ours.save())
    assert not values["exp_avg"].any()
    assert values["exp_avg_sq"].mean() == pytest.approx(3e-3, rel=0.01)


@WAYS
def test_jax_has_the_same_format(way):
    stream, tx = noise(SHAPE, 3), adamite.optax.adam(1e-3, state_bits=4)
    expected = TorchRun("Adam", [torch.zeros(SHAPE)], state_bits=4)
    expected.run(stream)
    params, state = run(tx, jnp.zeros(SHAPE), stack(stream), way)
    assert (state[0].mu == expected.state()["moment_codes"].numpy()).mean() > 0.98
    assert sum(x.nbytes for x in jax.tree.leaves(state)) < 1.1 * params.size
    wide = adamite.optax.convert_state(state, adamite.optax.adam(1e-3), params)
    assert jax.tree.structure(wide) == jax.tree.structure(optax.adam(1e-3).init(params))
    assert (
        relative_error(torch.tensor(np.asarray(wide[0].nu)), decoded(expected.save())["exp_avg_sq"])
        < 0.05
    )
