"""Compact state against float64 over long runs. `make bench SUITES=drift` has every case."""

import numpy as np
import pytest
import torch
from table import TorchRun, each

from benchmarks import drift

DEFAULT = {title: drift.FORMATS[title] for title in ("bfloat16 weights", "float16 weights")}
STATED = 0.06


@each(drift.RULES)
@pytest.mark.parametrize("pattern", drift.PATTERNS)
def test_default_formats_keep_their_stated_error(name, options, pattern):
    chosen = drift.with_beta2(name, options, 0.99999 if pattern == "periodic" else 0.999)
    steps = 3000 if name == "SparseAdam" or pattern != "periodic" else 20_000
    if name == "SparseAdam" and pattern == "periodic":
        steps = 10_000  # each tenth must hold the longest period
    assert (
        max(error for error, _ in drift.errors(name, chosen, pattern, DEFAULT, steps).values())
        < STATED
    )


@pytest.mark.parametrize("period", [408, 985, 233, 64, 12])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_a_row_with_a_periodic_sparse_gradient_keeps_its_second_moment(period, dtype):
    run, visits = TorchRun("SparseAdam", [torch.zeros(1, 2000, dtype=dtype)]), 1500
    values = torch.rand(1, 2000) + 0.5
    gradient = torch.sparse_coo_tensor([[0]], values, check_invariants=True)
    for _ in range(visits):
        run.step(gradient)
        run.state()["step"] += period - 1  # steps that touch only other rows
    ratio = run.state()["exp_avg_sq"].float() / (values**2 * (1 - 0.999**visits))
    assert (ratio - 1).square().mean().sqrt() < STATED


def test_eight_bit_amsgrad_does_not_drift():
    eight = {"8": drift.FORMATS["8-bit state"]}
    ((_, bias),) = drift.errors("Adam", {"amsgrad": True}, "mixed-scale", eight).values()
    assert bias < 0.03


def test_eight_bits_keep_the_large_ratio_of_moments_that_a_slow_second_one_gives():
    runs = [
        TorchRun("Adam", [torch.zeros(4096)], betas=(0.9, 0.99999), state_bits=b) for b in (8, 32)
    ]
    ours, exact = (run.run([torch.linspace(1, 2, 4096)] * 30) for run in runs)
    assert np.allclose(ours, exact, rtol=0.03)


@pytest.mark.parametrize("period", [233, 377])
def test_periodic_updates_to_a_weight_with_no_residual_add_up(period):
    run = TorchRun(
        "SGD", [torch.ones(2000, dtype=torch.bfloat16)], lr=2.0**-9, maximize=True, residual_bits=0
    )
    for _ in range(200):
        run.step(torch.ones(2000))
        run.state()["step"] += period - 1
    assert (run.params[0].float() - 1 - 200 * 2.0**-9).abs().max() < 0.25
