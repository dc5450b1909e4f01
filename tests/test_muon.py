"""Muon, against torch's with its matrix products in float64."""

from copy import deepcopy
from unittest import mock

import numpy as np
import pytest
import torch
import transformers
from table import (
    RUNS,
    Oracle,
    TorchRun,
    assert_same,
    gradients,
    noise,
    relative_error,
    snapshot,
    sparse,
    unrounded_products,
)
from torch import nn
from torch.testing import assert_close

import adamite
from adamite.torch import Muon, muon_groups
from adamite.torch.host import HOST

SHAPES = [(12, 5), (5, 12), (12, 5), (16, 16), (16, 16), (1, 7)]


class Exact(Oracle):
    def step(self, *grads):
        with unrounded_products():
            super().step(*grads)


@pytest.fixture(params=["torch", "numpy", "whole"])
def make(request):
    with mock.patch("adamite.torch.ops._multiplies_bfloat16", return_value=False):
        yield RUNS[request.param]


def weights(shapes=SHAPES, dtype=torch.float64):
    return [noise(shape, 1, seed)[0].to(dtype) for seed, shape in enumerate(shapes)]


def go(run, steps, first=0):
    for step in range(first, first + steps):
        run.step(*(noise(p.shape, 1, 9 * step + k)[0] + 0.3 for k, p in enumerate(run.params)))
    return run.params


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"nesterov": False, "momentum": 0.5, "adjust_lr_fn": "match_rms_adamw", "lr": 0.1},
        {"ns_steps": 3, "ns_coefficients": (2.0, -1.5, 0.5), "eps": 30.0, "weight_decay": 0.0},
        {"adjust_lr_fn": "spectral_unclamped"},
    ],
    ids=str,
)
def test_it_follows_torch_and_checkpoints_go_both_ways(make, options):
    def start():
        """Two of one shape are transposed in memory."""
        return [w.t().contiguous().t() if k in (0, 2) else w for k, w in enumerate(weights())]

    expected = go(Exact("Muon", start(), **options), 9)
    assert_close(go(make("Muon", start(), **options), 9), expected, rtol=1e-11, atol=1e-12)
    run, saved = Exact("Muon", start(), **options), None
    for leg, each in enumerate((Exact, TorchRun, Exact)):
        run = each("Muon", run.params, **options)
        if saved:
            run.opt.load_state_dict(saved)
        go(run, 3, 3 * leg)
        saved = run.save()
    assert_close(run.params, expected, rtol=1e-11, atol=1e-12)


def test_a_long_run_follows_torch():
    stream = list(gradients((9, 14), 2000))
    exact = Exact("Muon", weights([(9, 14)])).run(stream)
    assert_close(TorchRun("Muon", weights([(9, 14)])).run(stream), exact, rtol=1e-10, atol=1e-11)


@pytest.mark.parametrize("in_bfloat16", [False, True])
def test_products_take_the_dtype_that_is_fast(in_bfloat16):
    start, exact = weights(dtype=torch.float32), go(Exact("Muon", weights(), lr=0.1), 3)
    with (
        mock.patch("adamite.torch.ops._multiplies_bfloat16", return_value=in_bfloat16),
        mock.patch.object(HOST, "add_product", wraps=HOST.add_product) as product,
    ):
        ours = go(TorchRun("Muon", deepcopy(start), lr=0.1), 3)
    assert product.call_args.args[1].dtype == (torch.bfloat16 if in_bfloat16 else torch.float32)
    assert product.call_count == 3 * len(set(SHAPES)) * 10  # one shape is one batch
    error = relative_error(ours[0] - start[0], exact[0] - start[0])
    assert error < (0.05 if in_bfloat16 else 1e-4)


def test_a_convolution_is_one_matrix_and_a_stack_is_many(make):
    kernel, stack = weights([(6, 3, 2, 2), (3, 8, 5)])
    ours = make("Muon", [kernel.contiguous(memory_format=torch.channels_last)])
    experts = make("Muon", [stack.clone()], stacked=True)
    exact = Exact("Muon", [kernel.flatten(1), *stack])
    for a, b in zip(noise(kernel.shape, 3), noise(stack.shape, 3), strict=True):
        ours.step(a)
        experts.step(b)
        exact.step(a.flatten(1), *b)
    assert_close([ours.params[0].flatten(1), *experts.params[0]], exact.params)


@pytest.mark.parametrize(("dtype", "bits"), [(torch.bfloat16, None), (torch.float16, 8)], ids=str)
def test_compact_formats_follow_float64_and_resume_exactly(make, dtype, bits):
    start = weights([(70, 60), (70, 60), (64, 80)], dtype)
    exact = go(Exact("Muon", [w.double() for w in start], lr=0.02), 20)
    first = make("Muon", deepcopy(start), lr=0.02, state_bits=bits)
    go(first, 10)
    second = make("Muon", [w.clone() for w in first.params], lr=0.02, state_bits=bits)
    second.opt.load_state_dict(first.save())
    for run in (first, second):
        go(run, 10, 10)
    assert_same(snapshot(first), snapshot(second))
    for ours, wanted, old in zip(first.params, exact, start, strict=True):
        assert relative_error(ours.double() - old, wanted - old) < 0.1


def test_small_steps_to_bfloat16_weights_add_up():
    run = TorchRun("Muon", [torch.ones(8, 8, dtype=torch.bfloat16)], weight_decay=0)
    exact = Exact("Muon", [torch.ones(8, 8).double()], weight_decay=0)
    assert_close(*(x.run([torch.eye(8)] * 100).float() for x in (run, exact)), rtol=0, atol=0.006)


@pytest.mark.parametrize("front_end", ["torch", "numpy"])
def test_one_norm_clips_both_sides_and_skips_both(front_end):
    (matrix, vector), exact = weights([(6, 9), 9]), weights([(6, 9), 9])
    options, own = {"lr": 0.1, "max_grad_norm": 2.0}, {"use_muon": False, "lr": 0.01, "eps": 0.1}
    if front_end == "torch":
        run = TorchRun("Muon", [{"params": [matrix]}, {"params": [vector]} | own], **options)
        run.params, step = [matrix, vector], run.step
    else:
        opt = adamite.Muon([matrix.numpy(), adamite.Group(vector.numpy(), **own)], **options)

        def step(*grads):
            opt.step([g.numpy() for g in grads])

    sides = (
        Exact("Muon", exact[:1], lr=0.1),
        Oracle("AdamW", exact[1:], lr=0.01, eps=0.1, weight_decay=0.1),
    )
    for k in range(5):
        grads = [k * torch.randn_like(w) + 0.1 for w in exact]
        step(grads[0], grads[1] * np.nan)
        step(*grads)
        scale = min(1, 2 / (torch.cat([g.flatten() for g in grads]).norm() + 1e-6))
        for side, gradient in zip(sides, grads, strict=True):
            side.step(scale * gradient)
    assert_close([matrix, vector], exact)


def test_sparse_huge_zero_and_missing_gradients():
    run, exact = (each("Muon", weights([(12, 5)] * 3)) for each in (TorchRun, Exact))
    for _ in range(3):
        gradient = sparse((12, 5), 20)
        run.step(gradient, None, torch.zeros(12, 5))
        exact.step(gradient.to_dense(), None, torch.zeros(12, 5))
    assert_close(run.params, exact.params)
    huge = TorchRun("Muon", [torch.zeros(4, 4)], lr=1.0).run([1e30 * torch.eye(4)])
    assert 0.6 < -huge[0, 0] < 1.3


def test_it_steps_in_backward():
    models = [nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8), nn.Linear(8, 2)).double()]
    models.append(deepcopy(models[0]))
    opts = [Muon(muon_groups(model)) for model in models]
    opts[0].step_in_backward()
    for x in noise((4, 8), 3):
        for model, opt in zip(models, opts, strict=True):
            model(x.double()).square().sum().backward()
            opt.step()
            opt.zero_grad()
    assert_close(*(model.state_dict() for model in models))


def names_in(groups):
    return [[name for name, _ in group["params"]] for group in groups]


def test_the_helper_sorts_a_language_model():
    config = transformers.GPT2Config(vocab_size=9, n_embd=8, n_layer=1, n_head=1)
    for tied in (True, False):
        config.tie_word_embeddings = tied
        groups = muon_groups(model := transformers.GPT2LMHeadModel(config), lr=1e-4)
        hidden, others = names_in(groups)
        assert [name.split(".", 3)[3] for name in hidden] == [
            f"{x}.weight" for x in ("attn.c_attn", "attn.c_proj", "mlp.c_fc", "mlp.c_proj")
        ]
        assert len(hidden + others) == len([*model.parameters()])
        assert [group["lr"] for group in Muon(groups, lr=0.02).param_groups] == [0.02, 1e-4]


def test_the_helper_tells_convolutions_from_experts():
    model = nn.ModuleDict({"conv": nn.Conv1d(3, 4, 2, bias=False), "last": nn.Linear(4, 4, False)})
    model.experts, model.pos_embed = (nn.Parameter(torch.ones(2, 4, 4)) for _ in range(2))
    model.frozen = nn.Parameter(torch.ones(4, 4), requires_grad=False)
    groups = muon_groups(model)
    assert names_in(groups) == [["conv.weight"], ["experts"], ["pos_embed", "last.weight"]]
    assert [group.get("stacked") for group in Muon(groups).param_groups] == [False, True, None]
    assert names_in(muon_groups(model, output=model.conv))[0] == ["last.weight"]


@pytest.mark.parametrize(
    ("shape", "words"), [(5, "use_muon=False"), ((2, 3, 4), "set stacked=True")]
)
def test_a_shape_that_it_cannot_take_is_refused(fused, shape, words):
    with pytest.raises(ValueError, match=words):
        go(fused("Muon", weights([shape])), 1)
