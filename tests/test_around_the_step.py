"""Clipping, skipping, averaging and the diagnostics."""

import math

import pytest
import torch
from table import CONFIGS, ONE_OF_EACH, Oracle, assert_same, each, noise, same_bits, snapshot
from torch.testing import assert_close

import adamite
import adamite.torch


@each(CONFIGS)
def test_clipping_matches_clip_grad_norm(make, name, options):
    start = [torch.randn(40, 9).double().t(), torch.randn(7, dtype=torch.complex128)]
    ours = make(name, [p.clone() for p in start], max_grad_norm=3.0, **options)
    exact = Oracle(name, [p.clone() for p in start], **options)
    for scale in (1.0, 0.01, 100.0, 0.1):
        grads = [scale * torch.randn(p.shape, dtype=p.dtype) for p in start]
        for p, g in zip(exact.params, grads, strict=True):
            p.grad = g.clone()
        norm = torch.nn.utils.clip_grad_norm_(exact.params, 3.0)
        exact.opt.step()
        ours.step(*grads)
        assert ours.opt.grad_norm == pytest.approx(norm.item(), rel=1e-12)
    assert_close(ours.params, exact.params, rtol=1e-8, atol=1e-8)


def test_the_norm_spans_groups_and_leaves_gradients_alone():
    a, b, idle = torch.zeros(1), torch.zeros(1, dtype=torch.float64), torch.zeros(1)
    opt = adamite.torch.SGD([{"params": [a, idle]}, {"params": b}], lr=1.0, max_grad_norm=1.0)
    assert opt.grad_norm is None
    a.grad, b.grad = torch.tensor([3.0]), torch.tensor([4.0]).double()
    opt.step()
    assert (opt.grad_norm, a.item(), b.item()) == pytest.approx((5, -0.6, -0.8))
    assert a.grad == 3


@pytest.mark.parametrize(
    ("dtype", "size"),
    [
        (torch.float32, 1e30),
        (torch.float32, 1e-30),
        (torch.float16, 6e4),
        (torch.bfloat16, 1e30),
        (torch.float64, 1e250),
    ],
)
def test_the_norm_neither_overflows_nor_underflows(make, dtype, size):
    run = make("SGD", [torch.zeros(400, dtype=dtype)], lr=1.0, max_grad_norm=1.0)
    gradient = torch.full((400,), size, dtype=dtype)
    run.step(gradient)
    assert run.opt.grad_norm == pytest.approx(20 * gradient[0].item(), rel=1e-6, abs=0)
    assert run.params[0].double().norm() == pytest.approx(min(1, 20 * size), rel=0.01)


def test_the_norm_of_a_large_tensor_is_accurate(fast):
    gradient = torch.full((20_000_000,), 0.1)
    run = fast("SGD", [torch.zeros_like(gradient)], skip_nonfinite=True)
    run.step(gradient)
    assert run.opt.grad_norm == pytest.approx(gradient[0].item() * 20_000_000**0.5, rel=1e-11)


@each(ONE_OF_EACH)
@pytest.mark.parametrize("guard", [{"skip_nonfinite": True}, {"max_grad_norm": 1.0}])
def test_a_non_finite_gradient_skips_the_whole_step(make, name, options, guard):
    clean, hit = (
        make(name, [torch.ones(3), torch.ones(70)], ema_decay=0.9, **guard, **options) for _ in "ab"
    )
    for gradient, bad in zip(noise(70, 3), (math.nan, math.inf, -math.inf), strict=True):
        hit.step(torch.ones(3), torch.cat([gradient[1:], torch.tensor([bad])]))
        assert hit.opt.step_skipped
        for run in (clean, hit):
            run.step(torch.ones(3), gradient)
        assert not hit.opt.step_skipped
    assert (clean.opt.skipped_steps, hit.opt.skipped_steps) == (0, 3)
    assert_same(snapshot(hit), snapshot(clean))


@each(ONE_OF_EACH)
def test_the_average_is_bias_corrected(make, name, options):
    run = make(name, [torch.randn(20).double()], ema_decay=0.9, **options)
    history = torch.stack([run.run([gradient]).clone() for gradient in noise(20, 15)])
    weights = 0.9 ** torch.arange(14, -1, -1).double()
    with run.opt.averaged():
        assert_close(run.params[0], weights @ history / weights.sum(), rtol=1e-12, atol=1e-12)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.complex64])
def test_the_swap_restores_exactly_even_after_an_error(make, dtype):
    run = make("Adam", [torch.randn(50, dtype=dtype), torch.ones(2)], lr=0.1, ema_decay=0.9)
    for _ in range(5):
        run.step(torch.randn(50, dtype=dtype), None)
    before = snapshot(run)
    with pytest.raises(RuntimeError, match="swapped out"), run.opt.averaged():  # noqa: PT012
        assert not same_bits(run.params[0], before[0])
        run.step(torch.randn(50, dtype=dtype), None)
    assert_same(snapshot(run), before)


def test_averaged_needs_ema_decay(fused):
    with (
        pytest.raises(RuntimeError, match="ema_decay"),
        fused("Adam", [torch.ones(1)]).opt.averaged(),
    ):
        pass


def test_beta_from_half_life():
    assert adamite.beta_from_half_life(6400, batch_size=64) ** 100 == pytest.approx(0.5)
    with pytest.raises(ValueError, match="half_life"):
        adamite.beta_from_half_life(0)


@pytest.mark.parametrize("name", ["Adam", "NAdam", "RAdam", "Adamax", "Adopt"])
@pytest.mark.parametrize("bits", [32, 8])
def test_local_gain_is_one_when_steady_and_small_when_flipping(fused, name, bits):
    run = fused(name, [torch.zeros(1100, 4)], state_bits=bits)
    run.run(torch.tensor([3.0, -0.5, (-1) ** t, 0]).expand(1100, 4) for t in range(100))
    assert_close(run.gain().mean(0), torch.tensor([1, -1, -1 / 19, 0]), rtol=0, atol=0.02)


def test_local_gain_refuses_what_it_cannot_know(fused):
    run = fused("RMSprop", [torch.zeros(1)])
    with pytest.raises(ValueError, match="has stepped"):
        run.gain()
    run.step(torch.ones(1))
    with pytest.raises(TypeError, match="no local gain"):
        run.gain()
