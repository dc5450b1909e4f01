"""Rules that read the weight, keep scalars, and reduce over lines, tensors and all tensors."""

from dataclasses import dataclass
from unittest import mock

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from probe import Probe, ProbeRule, TorchProbe, as_numpy, expected, problem
from table import TorchRun, assert_same, noise, relative_error, snapshot, sparse
from torch import nn
from torch.testing import assert_close

import adamite
import adamite.torch

LINES = pytest.mark.parametrize("lines", [False, True])


@pytest.fixture(autouse=True)
def _probe_is_public():
    with (
        mock.patch.object(adamite, "Probe", Probe, create=True),
        mock.patch.object(adamite.torch, "Probe", TorchProbe, create=True),
    ):
        yield


@LINES
@pytest.mark.parametrize("clip", [{}, {"max_grad_norm": 30.0}], ids=str)
@pytest.mark.parametrize("transposed", [False, True])
def test_every_kind_of_stage(make, lines, clip, transposed):
    start, stream = problem()
    wanted = expected(*as_numpy([start, stream]), lines, **clip)
    if transposed:
        start = [x.mT.contiguous().mT if x.dim() > 1 else x for x in start]
    run = make("Probe", start, lines=lines, **clip)
    for gradients in stream:
        run.step(*gradients)
    assert_close(run.params, [torch.tensor(x) for x in wanted], rtol=1e-11, atol=1e-11)


@LINES
@pytest.mark.parametrize(("dtype", "bits"), [(torch.float32, 8), (torch.float16, None)], ids=str)
def test_stages_in_compact_formats_and_through_a_checkpoint(make, lines, dtype, bits):
    start, stream = problem([(70, 67), (5,)], 6)
    start = [(x / 100).to(dtype) for x in start]
    stream = [[g if g is None else g + 1 for g in gradients] for gradients in stream]
    wanted = torch.tensor(expected(*as_numpy([start, stream]), lines)[0]) - start[0]
    runs = [make("Probe", [x.clone() for x in start], lines=lines, state_bits=bits) for _ in "ab"]
    for step, gradients in enumerate(stream):
        if step == 3:
            for ours, theirs in zip(runs[1].params, runs[0].params, strict=True):
                ours.copy_(theirs)
            runs[1].opt.load_state_dict(runs[0].save())
        for run in runs[: 1 + (step >= 3)]:
            run.step(*gradients)
    assert_same(*map(snapshot, runs))
    assert relative_error(runs[0].params[0].double() - start[0], wanted) < 0.03


@LINES
def test_every_kind_of_stage_in_minimize(lines):
    x, stream = np.array([1.0, -2, 0.5]), []
    for _ in range(5):
        stream.append([2 * expected([x], stream, lines, 3.0)[0]])
    result = adamite.minimize(
        lambda x: x @ x,
        x,
        jac=lambda x: 2 * x,
        rule=Probe,
        lines=lines,
        max_grad_norm=3.0,
        maxiter=5,
    )
    assert_allclose(result.x, expected([x], stream, lines, 3.0)[0], rtol=1e-12)


@pytest.mark.parametrize(
    ("name", "options"), [("Probe", {}), ("Probe", {"lines": False}), ("Lamb", {"cautious": True})]
)
def test_reductions_have_the_same_bits_on_any_number_of_threads(fused, name, options):
    results = []
    for threads in (1, 2, 3, 7):
        torch.set_num_threads(threads)
        start, stream = problem([(900, 1001), (3,), *[(40_001,)] * 9], 3)
        run = fused(name, [x.float() for x in start], max_grad_norm=100.0, **options)
        for gradients in stream:
            run.step(*gradients)
        results.append(snapshot(run))
        assert_same(results[0], results[-1])


def test_a_tensors_sums_do_not_depend_on_its_neighbours(fused):
    large, others = noise(300_001, 2), noise(2_000_000, 2)
    alone, together = (
        fused("Lamb", [large[0].clone()]),
        fused("Lamb", [others[0], large[0].clone()]),
    )
    together.step(others[1], large[1])
    assert torch.equal(alone.run(large[1:]), together.params[1])


@LINES
def test_sparse_gradients_are_reduced_as_dense_ones(make, lines):
    runs = [make("Probe", [noise((30, 8), 1)[0].double()], lines=lines) for _ in "ab"]
    for leading in (1, 2, 1):
        runs[0].step(gradient := sparse((30, 8), 12, 2 if "Numpy" in make.__name__ else leading))
        runs[1].step(gradient.to_dense())
    assert_close(*(run.params for run in runs))


@pytest.mark.parametrize(("name", "options"), [("Lamb", {}), ("Adam", {"cautious": True})])
@pytest.mark.parametrize("storage", [{}, {"ema_decay": 0.5}], ids=str)
def test_a_lazy_steps_reductions_cover_its_entries(make, name, options, storage):
    start, chosen = noise(500, 1)[0].double(), torch.arange(3, 500, 7)
    lazy, dense = (
        make(name, [start.clone()], lazy=True, **options, **storage),
        make(name, [start[chosen]], **options),
    )
    for values in noise(len(chosen), 3, seed=1):
        lazy.step(
            torch.sparse_coo_tensor(chosen[None], values.double(), (500,), check_invariants=True)
        )
        dense.step(values.double())
    assert_close(lazy.params[0], start.index_put((chosen,), dense.params[0]))


@pytest.mark.parametrize("name", ["Probe", "Lamb"])
def test_a_skipped_step_leaves_scalars_as_they_were(make, name):
    clean, hit = (make(name, [torch.ones(3, 4), torch.ones(5)], skip_nonfinite=True) for _ in "ab")
    for gradient in noise((3, 4), 3):
        hit.step(gradient, torch.full((5,), torch.inf))
        for run in (clean, hit):
            run.step(gradient, torch.ones(5))
    assert_same(snapshot(hit), snapshot(clean))


def test_stages_are_differentiable():
    def two_steps(start, gradient):
        weights = start.clone()
        opt = adamite.torch.Lamb(
            [weights], weight_decay=0.1, differentiable=True, max_grad_norm=1.0
        )
        for shift in (0.0, 0.3):
            weights.grad = gradient + shift * weights
            opt.step()
        return weights

    assert torch.autograd.gradcheck(
        two_steps, [x.requires_grad_() for x in 0.5 + torch.rand(2, 5).double()]
    )


def test_each_group_may_have_its_own_rule():
    start, stream = problem([(6, 5), (7,), (4,), (3,)], 5)
    chosen = [
        {},
        {"update_rule": "Lion"},
        {"update_rule": "SGD", "momentum": 0.9, "weight_decay": 0.1},
        {"update_rule": "Lamb"},
    ]
    apart = [
        TorchRun(
            group.get("update_rule", "AdamW"),
            [x.clone()],
            lr=0.1,
            **{k: v for k, v in group.items() if k != "update_rule"},
        )
        for group, x in zip(chosen, start, strict=True)
    ]
    arrays, tensors = as_numpy(start), [x.clone() for x in start]

    def build():
        nest = [adamite.Group(x, **group) for x, group in zip(arrays, chosen, strict=True)]
        groups = [{"params": [x], **group} for x, group in zip(tensors, chosen, strict=True)]
        return adamite.AdamW(nest, lr=0.1, max_grad_norm=2.0), adamite.torch.AdamW(
            groups, lr=0.1, max_grad_norm=2.0
        )

    opts = build()
    for gradients in stream:
        saved, opts = [opt.state_dict() for opt in opts], build()
        for opt, state in zip(opts, saved, strict=True):
            opt.load_state_dict(state)
        scale = min(
            1, 2 / (torch.cat([g.flatten() for g in gradients if g is not None]).norm() + 1e-6)
        )
        for run, tensor, gradient in zip(apart, tensors, gradients, strict=True):
            tensor.grad = gradient
            run.step(None if gradient is None else gradient * scale)
        opts[0].step(as_numpy(gradients))
        opts[1].step()
    for ours in (tensors, [*map(torch.tensor, arrays)]):
        assert_close(ours, [run.params[0] for run in apart])


@pytest.mark.parametrize("decoupled", [False, True])
@pytest.mark.parametrize("outer", [adamite.torch.AdamW, adamite.torch.Lion])
def test_a_lion_group_decays_as_lion_does(outer, decoupled):
    weight = torch.ones(1)
    group = {"update_rule": "Lion", "weight_decay": 0.5, "decoupled_weight_decay": decoupled}
    opt = outer([{"params": [weight], **group}], lr=0.1)
    weight.grad = torch.ones(1)
    opt.step()
    assert_close(weight.item(), (0.5 if decoupled else 0.95) - 0.1, rtol=1e-6, atol=0)


def test_a_rule_set_by_hand_needs_its_options():
    weight = torch.ones(1)
    weight.grad, opt = torch.ones(1), adamite.torch.SGD([weight], lr=0.25)
    opt.param_groups[0]["update_rule"] = "Lion"
    with pytest.raises(ValueError, match=r"'Lion' needs \['betas\[0\]', 'betas\[1\]'\]"):
        opt.step()
    opt.param_groups[0]["betas"] = (0.9, 0.99)
    opt.step()
    assert weight.item() == 0.75


def test_a_step_with_no_groups_does_nothing():
    weight = torch.ones(1)
    weight.grad, opt = torch.ones(1), adamite.torch.SGD([weight], lr=0.25)
    opt.step()
    opt.param_groups.clear()
    opt.step()
    assert weight.item() == 0.75


def test_an_unknown_rule_for_a_group_is_refused():
    with pytest.raises(ValueError, match="update_rule must be one of"):
        adamite.torch.Adam([{"params": [torch.zeros(1)], "update_rule": "Tiger"}])


def test_what_cannot_work_is_refused():
    with pytest.raises(ValueError, match="all tensors at once"):
        TorchProbe([nn.Parameter(torch.ones(2))]).step_in_backward()
    groups = [{"params": [torch.ones(2)]}, {"params": [torch.ones(2)], "lines": False}]
    with pytest.raises(ValueError, match="same rule and flags"):
        TorchProbe(groups).step()
    flat = torch.ones(4)
    flat.grad, flat._is_flat_param = torch.ones(4), True
    with pytest.raises(ValueError, match="flat or partial tensors"):
        adamite.torch.AdamW([flat], cautious=True).step()


@pytest.mark.parametrize(
    ("descent", "message"),
    [
        (lambda xp, g, s: setattr(s, "peak", g), "reduce it first"),
        (lambda xp, g, s: setattr(s, "reach", xp.sum(g)), "depend on one tensor"),
    ],
)
def test_a_scalar_of_the_wrong_scope_is_refused(descent, message):
    @dataclass(frozen=True)
    class Wrong(ProbeRule):
        def descent(self, xp, c, g, s):
            descent(xp, g, s)
            return g

    with mock.patch.object(Probe, "rule", Wrong), pytest.raises(TypeError, match=message):
        Probe(np.ones(2)).step(np.ones(2))


@pytest.mark.parametrize("portable", [0, 1])
def test_two_engines_pool_their_sums_and_share_scalars(portable):
    start, stream = problem()
    params = [x.clone() for x in start]
    groups = [{"params": params[:1]}, {"params": params[1:]}]
    groups[portable]["engine"] = "portable"
    opt = TorchProbe(groups, max_grad_norm=0.5)
    for gradients in stream:
        for parameter, gradient in zip(params, gradients, strict=True):
            parameter.grad = gradient
        opt.step()
    wanted = expected(*as_numpy((start, stream)), max_grad_norm=0.5)
    for ours, exact in zip(params, wanted, strict=True):
        assert_allclose(ours, exact, rtol=1e-9)
