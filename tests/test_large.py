"""Runs that need 16 GB or minutes, so they are left out unless asked for: `pytest -m large`."""

import tracemalloc

import pytest
import torch

import adamite.torch

pytestmark = pytest.mark.large


def test_more_than_two_to_the_31_elements():
    torch.set_num_threads(2)
    weights = torch.zeros(2**31 + 5000, dtype=torch.bfloat16)
    weights.grad = torch.ones_like(weights)
    opt = adamite.torch.Adam([weights], lr=0.5, state_bits=8, residual_bits=0, skip_nonfinite=True)
    for _ in range(2):
        opt.step()
    assert opt.grad_norm == pytest.approx(len(weights) ** 0.5, rel=1e-12)
    assert [float(x) for x in weights.aminmax()] == pytest.approx([-1, -1], abs=0.01)


def test_a_million_steps_in_flat_memory():
    weights = torch.zeros(100)
    opt = adamite.torch.AdamW([weights], max_grad_norm=1.0)

    def peak_after(steps):
        for step in range(steps):
            opt.param_groups[0]["lr"] = 1e-3 / (1 + step)
            weights.grad = torch.randn(100)
            opt.step()
        return tracemalloc.get_traced_memory()[0], resource.getrusage(
            resource.RUSAGE_SELF
        ).ru_maxrss

    resource = pytest.importorskip("resource")
    peak_after(10)
    tracemalloc.start()
    early, late = peak_after(10_000), peak_after(1_000_000)
    tracemalloc.stop()
    assert late[0] - early[0] < 10_000
    assert late[1] <= 1.002 * early[1]
    assert opt.state[weights]["step"] == 1_010_010
