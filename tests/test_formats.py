"""Half-precision weights, and 16- and 8-bit state."""

import math

import numpy as np
import pytest
import torch
from table import (
    ONE_OF_EACH,
    Oracle,
    PortableRun,
    TorchRun,
    assert_same,
    each,
    noise,
    relative_error,
    snapshot,
)
from torch.testing import assert_close

from adamite.formats.half import HALF
from adamite.numpy.host import HOST as xp
from adamite.program import noise_at

HALVES = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)


def test_bfloat16_keeps_learning(make):
    run = make("Adam", [torch.ones(1, dtype=torch.bfloat16)])
    assert run.run([torch.ones(1)] * 200).item() == pytest.approx(0.8, abs=0.004)


def test_bfloat16_keeps_decaying(make):
    run = make("AdamW", [torch.ones(1, dtype=torch.bfloat16)], weight_decay=0.1)
    assert run.run([torch.zeros(1)] * 200).item() == pytest.approx(0.980, abs=0.002)


@pytest.mark.parametrize("bits", [None, 8])
def test_the_second_moment_keeps_falling(fused, bits):
    run = fused("Adam", [torch.ones(8192, dtype=torch.bfloat16)], state_bits=bits)
    first = torch.rand(8192) + 0.5
    run.run([first] + [torch.zeros(8192)] * 1000)
    reader = fused("Adam", [torch.ones(8192)], state_bits=32)
    saved = run.save()
    reader.opt.load_state_dict(saved)
    assert (reader.state()["exp_avg_sq"] / (1e-3 * first**2)).mean() == pytest.approx(
        0.368, abs=0.002
    )


def test_float16_small_gradients(make):
    weights = make("Adam", [torch.ones(3).half()]).run([torch.tensor([0, 1e-4, 1e-3]).half()])
    assert torch.equal(weights, torch.tensor([1, 0.999, 0.999]).half())
    weights = make("Adam", [torch.ones(1).half()]).run(torch.tensor([[1e-3], [0]]).half())
    assert weights.item() == pytest.approx(0.9983, abs=3e-4)


@pytest.mark.parametrize("weight", [torch.float64, torch.float32, torch.bfloat16, torch.float16])
def test_gradients_of_any_dtype(make, weight):
    run = make("SGD", [torch.ones(40, dtype=weight)], lr=0.25)
    for dtype in (torch.bfloat16, torch.float64, torch.float16, torch.float32):
        run.step(torch.full((40,), 0.5, dtype=dtype))
    assert (run.params[0] == 0.5).all()


@each(ONE_OF_EACH)
@pytest.mark.parametrize(
    ("dtype", "bits", "tolerance"),
    [
        (torch.float32, 16, 0.015),
        (torch.float32, 8, 0.04),
        (torch.float64, 32, 1e-6),
        (torch.float64, 8, 0.04),
        (torch.bfloat16, None, 0.02),
        (torch.float16, 8, 0.04),
    ],
    ids=str,
)
def test_every_rule_tracks_full_precision(fast, name, options, dtype, bits, tolerance):
    scale = torch.rand(5001) + 0.2
    stream = [scale * (g + 0.3) for g in noise(5001, 150)]
    exact = fast(name, [torch.zeros(5001).double()], **options).run(stream)
    ours = fast(name, [torch.zeros(5001, dtype=dtype)], state_bits=bits, **options).run(stream)
    assert relative_error(ours, exact) < tolerance


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("bits", [16, 8])
def test_engines_round_alike(make, dtype, bits):
    # One step from zero leaves no room for fused multiply-add to move more than a last bit.
    runs = [
        run("Adam", [torch.ones(70, 90, dtype=dtype).t()], state_bits=bits)
        for run in (make, PortableRun)
    ]
    gradient = torch.randn(90, 70)
    for run in runs:
        run.step(gradient)
    for key, expected in runs[1].state().items():
        if isinstance(expected, torch.Tensor):
            close = torch.isclose(runs[0].state()[key].double(), expected.double(), 1e-6, 0)
            assert close.double().mean() > 0.99, key


def test_rounding_ignores_torchs_generator():
    results = []
    for seed in (1, 2):
        torch.manual_seed(seed)
        run = TorchRun("Adam", [torch.ones(5000, dtype=torch.bfloat16)], state_bits=8)
        before = torch.get_rng_state()
        run.run(noise(5000, 5))
        assert torch.equal(torch.get_rng_state(), before)
        results.append(snapshot(run))
    assert_same(*results)


@HALVES
@pytest.mark.parametrize("kept", [0, 8, 16])
def test_tiny_updates_add_up(fast, dtype, kept):
    run = fast("SGD", [torch.ones(2000, dtype=dtype)], lr=2.0**-17, residual_bits=kept)
    weights = run.run([torch.ones(2000)] * 2048).double()
    assert weights.mean() == pytest.approx(1 - 2.0**-6, abs=1e-4)
    assert kept == 0 or (weights == 1 - 2.0**-6).all()
    assert ("residual" in run.state()) == bool(kept)


@HALVES
def test_sixteen_residual_bits_equal_float32_master_weights(fused, dtype):
    start, stream = (torch.rand(500) + 1).to(dtype), noise(500, 200)
    master = fused("AdamW", [start.float()]).run(stream)
    ours = fused("AdamW", [start], state_bits=32, residual_bits=16).run(stream)
    assert (ours != master.to(dtype)).sum() <= 1  # an exact tie may round the other way


@HALVES
def test_weights_that_the_user_sets_are_respected(make, dtype):
    run = make("SGD", [torch.randn(600).to(dtype)], lr=0.01)
    run.run(noise(600, 3))
    chosen = torch.tensor([0.0, -0.0, 1.0, -3e-5, math.inf, -math.inf] * 100).to(dtype)
    run.params[0].copy_(chosen)
    assert torch.equal(run.run([torch.zeros(600)] * 3), chosen)


@HALVES
def test_the_average_of_half_weights_does_not_stall(fused, dtype):
    runs = [
        fused("SGD", [torch.ones(4, dtype=d)], lr=1e-4, ema_decay=0.999)
        for d in (dtype, torch.float64)
    ]
    for run in runs:
        run.run([torch.ones(4)] * 2000)
    assert_close(runs[0].state()["ema"].double(), runs[1].state()["ema"], rtol=1e-4, atol=0)


@HALVES
def test_nan_stays_nan_in_half_weights(make, dtype):
    worst = torch.tensor([0x7FFFFFFF, -1], dtype=torch.int32).view(torch.float32)
    assert make("SGD", [torch.ones(2, dtype=dtype)]).run([worst, torch.ones(2)]).isnan().all()


def _eight_bits_beside_float64(make, stream, name="Adam", **options):
    size = len(stream[0])
    ours = make(name, [torch.zeros(size)], state_bits=8, **options)
    ours.run(stream)
    assert any(key.endswith("_codes") for key in ours.state())
    return ours.params[0], Oracle(name, [torch.zeros(size).double()], **options).run(stream)


def test_eight_bits_track_tiny_gradients(fast):
    stream = [1e-7 * (g + 0.5) for g in noise(4096, 500)]
    assert relative_error(*_eight_bits_beside_float64(fast, stream)) < 0.02


def test_eight_bits_with_zero_tiny_and_large_gradients_in_one_block(fast):
    # v spans 66 octaves here, which leaves the tiny gradients two levels an octave.
    scale = torch.tensor([0, 1e-7, 1, 1e3]).repeat(1024)
    ours, exact = _eight_bits_beside_float64(fast, [scale * (g + 0.5) for g in noise(4096, 500)])
    assert not ours[::4].any()
    for kind in (1, 2, 3):
        assert relative_error(ours[kind::4], exact[kind::4]) < 0.12
        assert ours[kind::4].mean() == pytest.approx(exact[kind::4].mean().item(), rel=0.05)


@pytest.mark.parametrize("bad", [math.nan, math.inf, 1e30, -1e12])
@pytest.mark.parametrize(
    ("name", "options"), [("Adam", {}), ("Adamax", {}), ("Adagrad", {}), ("SGD", {"momentum": 0.9})]
)
def test_one_bad_gradient_spares_its_block(fast, name, options, bad):
    stream = [g + 0.5 for g in noise(4096, 200)]
    stream[20][5] = bad
    ours, exact = _eight_bits_beside_float64(fast, stream, name, **options)
    assert relative_error(ours[6:256], exact[6:256]) < 0.02


def test_bytes_a_weight(fused):
    def bytes_a_weight(dtype, **options):
        run = fused("AdamW", [torch.zeros(100_000, dtype=dtype)], **options)
        run.step(torch.ones(100_000))
        return sum(x.nbytes for x in snapshot(run)) / 100_000

    assert bytes_a_weight(torch.float32, state_bits=8) < 6.1
    assert bytes_a_weight(torch.bfloat16, state_bits=8, residual_bits=0) < 4.1
    assert bytes_a_weight(torch.float16) == pytest.approx(7, abs=0.001)


def test_storage_options_can_change_in_mid_run(fused):
    stream = [g + 0.5 for g in noise(5000, 40)]
    run = fused("Adam", [torch.zeros(5000)])
    for start, bits in enumerate((8, 32, 16, 8)):
        run.opt.param_groups[0]["state_bits"] = bits
        run.run(stream[10 * start : 10 * start + 10])
        assert ("exp_avg_codes" in run.state()) == (bits == 8) != ("exp_avg" in run.state())
    assert (
        relative_error(run.params[0], Oracle("Adam", [torch.zeros(5000).double()]).run(stream))
        < 0.02
    )


@HALVES
def test_every_half_decodes_and_encodes_exactly(dtype):
    half = HALF[str(dtype).removeprefix("torch.")]
    stored = np.arange(-(2**15), 2**15, dtype=np.int32)
    expected = torch.from_numpy(stored).short().view(dtype).float().numpy()
    np.testing.assert_array_equal(half.decode(xp, stored), expected)
    again, _ = half.encode(xp, expected, noise_at(xp, stored, np.array([3.0])))
    assert (again.astype(np.int16) == stored)[~np.isnan(expected)].all()


def _every_half(dtype):
    return torch.arange(-(2**15), 2**15).short().view(dtype)


@HALVES
def test_every_half_is_read_exactly_as_a_gradient(make, dtype):
    gradient = _every_half(dtype)
    weights = make("SGD", [torch.zeros(2**16).double()], lr=1.0).run([gradient])
    assert_close(weights, -gradient.double(), rtol=0, atol=0, equal_nan=True)


@HALVES
@pytest.mark.parametrize("residual", [-128, -1, 1, 127])
def test_a_residual_counts_parts_of_the_gap_to_the_next_half(dtype, residual):
    half, top = HALF[str(dtype).removeprefix("torch.")], torch.finfo(dtype).max
    halves = _every_half(dtype)
    halves = halves[(halves != 0) & (halves.abs() < top)]
    stored = halves.view(torch.int16)
    gap = (stored + (1 if residual > 0 else -1)).view(dtype).double() - halves.double()
    expected = (halves.double() + gap * abs(residual) / 256).float().numpy()

    stored = stored.int().numpy()
    with np.errstate(over="ignore"):
        decoded = half.decode(xp, stored, np.full_like(stored, residual), 8)
    np.testing.assert_array_equal(decoded, expected)
    again, rest = half.encode(xp, expected, noise_at(xp, stored, np.array([3.0])), 8)
    assert (again == stored).all()
    assert (rest.astype(np.int8) == residual).all()


def test_sixteen_bit_moments_decay_to_zero(fast):
    run = fast("Adam", [torch.zeros(100)], betas=(0.9, 0.99), state_bits=16)
    run.run([torch.full((100,), 1e-16)] + [torch.zeros(100)] * 1200)
    assert not run.state()["exp_avg"].any()
    assert not run.state()["exp_avg_sq"].any()


@pytest.mark.parametrize("blocks", [16, 17, 23, 24.5])
def test_eight_bit_scales_stay_within_their_arrays(blocks):
    """The kernel takes several blocks' scales at once."""
    size = int(256 * blocks)
    run = TorchRun("Adam", [torch.zeros(size)], state_bits=8)
    run.step(torch.randn(size))
    state, fenced = run.opt.state[run.params[0]], []
    for key in ("exp_avg_unit", "exp_avg_sq_top", "exp_avg_sq_high", "exp_avg_sq_low"):
        fenced.append(torch.cat([state[key], torch.full((16,), 7.0)]))
        state[key] = fenced[-1][:-16]
    run.step(torch.randn(size))
    assert state["exp_avg_sq_low"].data_ptr() == fenced[-1].data_ptr()
    assert all((x[-16:] == 7).all() and (x[:-16] != 7).all() for x in fenced)
