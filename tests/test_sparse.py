"""Sparse gradients: exact by default, lazy on request."""

import numpy as np
import pytest
import torch
from table import (
    ALL_CONFIGS,
    ELEMENTWISE,
    Oracle,
    TorchRun,
    assert_same,
    each,
    present,
    snapshot,
    sparse,
    to_numpy,
)
from torch.testing import assert_close

import adamite
import adamite.torch


@each(ALL_CONFIGS)
def test_the_default_is_the_dense_result(make, name, options):
    start = [torch.randn(70, 33).double(), torch.randn(5).double()]
    ours, dense = (
        make(name, [p.clone() for p in start], max_grad_norm=5.0, **options) for _ in "ab"
    )
    for entries in (40, 0, 900, 1):
        table, bias = sparse((70, 33), entries), torch.randn(5).double()
        ours.step(table, bias)
        dense.step(table.to_dense(), bias)
        assert ours.opt.grad_norm == pytest.approx(dense.opt.grad_norm, rel=1e-12)
    assert_close(snapshot(ours), snapshot(dense), rtol=1e-12, atol=1e-12)


@each(ELEMENTWISE)
def test_lazy_steps_present_entries_and_no_others(make, name, options):
    lazy = make(name, [torch.randn(30, 50).double()], **options | {"lazy": True})
    for _ in range(3):
        lazy.step(torch.randn(30, 50).double())
    dense = make(name, [lazy.params[0].clone()], **options)
    dense.opt.load_state_dict(lazy.save())
    before, gradient = snapshot(lazy), sparse((30, 50), 100)
    lazy.step(gradient)
    dense.step(gradient.to_dense())
    for old, new, full in zip(before, snapshot(lazy), snapshot(dense), strict=True):
        expected = torch.where(present(gradient), full, old) if old.dim() else full
        assert_close(new, expected, rtol=1e-12, atol=1e-12)


def test_sparse_adam_matches_torchs_and_shares_checkpoints(make):
    start = torch.randn(200, 16).double()
    ours, exact = (run("SparseAdam", [start.clone()], eps=1e-3) for run in (make, Oracle))
    for step in range(200):
        gradient = sparse((200, 16), step % 50, leading=2 if hasattr(ours, "arrays") else 1)
        ours.step(gradient)
        exact.step(gradient)
        if step == 100 and not hasattr(ours, "arrays"):
            saved = ours.save(), exact.save()
            exact.opt.load_state_dict(saved[0])
            ours.opt.load_state_dict(saved[1])
    assert_close(ours.params, exact.params, rtol=1e-12, atol=1e-12)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("bits", [16, 8])
def test_lazy_compact_state_leaves_absent_weights_alone(make, dtype, bits):
    run = make("AdamW", [torch.randn(100, 50).to(dtype)], lr=0.1, lazy=True, state_bits=bits)
    run.step(torch.randn(100, 50))
    before, gradient = run.params[0].clone(), sparse((100, 50), 300, dtype=torch.float32)
    run.step(gradient)
    moved = run.params[0] != before
    assert not moved[~present(gradient)].any()
    assert moved[present(gradient)].float().mean() > 0.8


def test_a_lazy_average_still_moves_everywhere(make):
    run = make("SGD", [torch.zeros(2, 2)], lr=1.0, lazy=True, ema_decay=0.5)
    for row in (0, 0, 1):
        run.step(torch.sparse_coo_tensor([[row], [0]], [1.0], (2, 2), check_invariants=True))
    assert_close(run.state()["ema"][:, 0], torch.tensor([-13 / 7, -4 / 7]))


def test_an_embedding_and_a_layer_train_together():
    results = []
    for cls, is_sparse in ((adamite.torch.AdamW, True), (torch.optim.AdamW, False)):
        torch.manual_seed(0)
        model = torch.nn.Sequential(
            torch.nn.Embedding(50, 8, sparse=is_sparse), torch.nn.Linear(8, 1)
        )
        opt = cls(model.parameters(), lr=0.01, weight_decay=0.1)
        for _ in range(20):
            for _ in range(2):
                model(torch.randint(50, (9,))).square().sum().backward()
            opt.step()
            opt.zero_grad()
        results.append(list(model.parameters()))
    assert_close(*results)


@pytest.mark.parametrize("index", [-1, 4, 2**40])
@pytest.mark.parametrize("steps_before", [0, 1])
def test_an_index_out_of_range_is_refused(fused, index, steps_before):
    run = fused("Adam", [torch.zeros(3), torch.zeros(4, 4)])
    for _ in range(steps_before):
        run.step(torch.ones(3), sparse((4, 4), 2))
    before, bad = snapshot(run), sparse((4, 4), 3)
    if hasattr(run, "arrays"):
        bad = to_numpy(torch.eye(4).to_sparse())
        bad.coords = bad.coords[0], np.array([0, 1, 2, index])
        step = lambda: run.opt.step([np.ones(3), bad])  # noqa: E731
    else:
        bad._indices()[1, -1] = index
        step = lambda: run.step(torch.ones(3), bad)  # noqa: E731
    with pytest.raises(IndexError, match=f"index {index} in dimension 1"):
        step()
    assert_same(snapshot(run), before)


def test_sparse_values_that_are_the_weights_themselves():
    weights = torch.tensor([[1.0], [4.0]])
    swapped = torch.sparse_coo_tensor([[1, 0]], weights, (2, 1), check_invariants=True)
    TorchRun("SGD", [weights], lr=1.0, lazy=True).step(swapped)
    assert weights.tolist() == [[-3], [3]]
