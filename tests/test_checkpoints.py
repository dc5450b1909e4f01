"""Saving, resuming, converting, and refusing what does not fit."""

import io
from copy import deepcopy

import numpy as np
import pytest
import torch
from table import (
    CONFIGS,
    ONE_OF_EACH,
    NumpyRun,
    Oracle,
    TorchRun,
    assert_same,
    each,
    noise,
    relative_error,
    snapshot,
)
from torch.testing import assert_close

import adamite
import adamite.torch

STORAGE = {
    "plain": (torch.float32, {}),
    "16": (torch.float32, {"state_bits": 16, "ema_decay": 0.9}),
    "8": (torch.bfloat16, {"state_bits": 8}),
    "float16": (torch.float16, {"residual_bits": 16}),
}


def through_a_file(run):
    file = io.BytesIO()
    if isinstance(run, NumpyRun):
        np.savez(file, **run.opt.state_dict())
        file.seek(0)
        return np.load(file)
    torch.save(run.opt.state_dict(), file)
    file.seek(0)
    return torch.load(file, weights_only=True)


@each(ONE_OF_EACH)
@pytest.mark.parametrize("storage", STORAGE)
def test_a_resume_is_bit_exact(fused, name, options, storage):
    dtype, chosen = STORAGE[storage]
    start = [torch.randn(6, 25, 30).to(dtype).permute(1, 2, 0), torch.ones(3), torch.ones(2)]
    first = fused(name, start, **options, **chosen)
    for gradient in noise((25, 30, 6), 4):
        first.step(gradient, torch.ones(3), None)
    second = fused(name, [p.clone() for p in start], **options, **chosen)
    second.opt.load_state_dict(through_a_file(first))
    for run in (first, second):
        for gradient in noise((25, 30, 6), 4, seed=1):
            run.step(gradient, torch.ones(3), torch.ones(2))
    assert_same(snapshot(second), snapshot(first))


@each(CONFIGS)
@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
def test_to_and_from_torch_optim(name, options, dtype):
    stream = [torch.randn(30, dtype=dtype) for _ in range(12)]
    weights, saved = torch.ones(30, dtype=dtype), None
    for leg, make in enumerate((Oracle, TorchRun, Oracle, TorchRun)):
        run = make(name, [weights], **({} if saved else options))
        if saved:
            run.opt.load_state_dict(saved)
        run.run(stream[3 * leg : 3 * leg + 3])
        saved = through_a_file(run)
    assert_close(weights, Oracle(name, [torch.ones(30, dtype=dtype)], **options).run(stream))


@pytest.mark.parametrize("source", [32, 16, 8])
@pytest.mark.parametrize("target", [32, 16, 8])
def test_the_receivers_storage_wins(fused, source, target):
    shape, stream = (300, 301), [g + 0.5 for g in noise((300, 301), 10)]
    first = fused("Adam", [torch.zeros(shape[::-1]).t()], amsgrad=True, state_bits=source)
    second = fused("Adam", [first.run(stream[:5]).contiguous()], amsgrad=True, state_bits=target)
    second.opt.load_state_dict(through_a_file(first))
    assert sum(x.nbytes for x in snapshot(second)[1:]) / 90300 == pytest.approx(
        {32: 12, 16: 6, 8: 4}[target],
        rel=0.05,  # AMSGrad's v takes two bytes of codes
    )
    exact = Oracle("Adam", [torch.zeros(shape).double()], amsgrad=True).run(stream)
    assert relative_error(second.run(stream[5:]), exact) < 0.015


@pytest.mark.parametrize(("source", "target"), [(8, 16), (16, 8), (16, 0), (0, 8)])
def test_residuals_change_width(fused, source, target):
    first = fused("SGD", [torch.ones(50, dtype=torch.bfloat16)], lr=2.0**-10, residual_bits=source)
    first.step(torch.ones(50))
    second = fused("SGD", [first.params[0]], lr=2.0**-10, residual_bits=target)
    second.opt.load_state_dict(first.save())
    if target:
        assert (second.state()["residual"] == (-(2**target) // 4 if source else 0)).all()
    else:
        assert "residual" not in second.state()


def test_compact_state_goes_to_torch_optim_only_when_made_portable():
    ours = TorchRun("AdamW", [torch.zeros(5000)], state_bits=8, ema_decay=0.9)
    theirs = Oracle("AdamW", [ours.run(noise(5000, 5)).clone()])
    theirs.opt.load_state_dict(ours.save())
    with pytest.raises(KeyError):
        theirs.step(torch.ones(5000))
    theirs.opt.load_state_dict(deepcopy(ours.opt.state_dict(portable=True)))
    assert theirs.state().keys() == {"step", "exp_avg", "exp_avg_sq"}
    assert_close(theirs.run([torch.ones(5000)]), ours.run([torch.ones(5000)]))


def test_float32_state_survives_loading_for_float16_weights():
    theirs, ours = Oracle("Adam", [torch.ones(2)]), TorchRun("Adam", [torch.ones(2).half()])
    theirs.step(torch.full((2,), 1e-3))
    ours.opt.load_state_dict(theirs.save())
    assert_close(ours.state()["exp_avg_sq"].float(), torch.full((2,), 1e-9), rtol=0.01, atol=0)


def test_an_eight_bit_file_is_compact(fused):
    run = fused("AdamW", [torch.zeros(1_000_000)], state_bits=8)
    run.step(torch.randn(1_000_000))
    file = io.BytesIO()
    saved = run.opt.state_dict()
    np.savez(file, **saved) if fused is NumpyRun else torch.save(saved, file)
    assert file.tell() < 2_100_000


def test_loading_does_not_share_memory_with_the_source(fused):
    first, second = (fused("Adam", [torch.zeros(4)]) for _ in "ab")
    first.step(torch.ones(4))
    before = snapshot(first)
    second.opt.load_state_dict(first.opt.state_dict(**{"copy": False} if fused is NumpyRun else {}))
    second.step(torch.ones(4))
    assert_same(snapshot(first), before)


def test_loading_its_own_state_copies_nothing():
    run = TorchRun("Adam", [torch.zeros(4)])
    run.step(torch.ones(4))
    moment = run.state()["exp_avg"]
    run.opt.load_state_dict(run.opt.state_dict())
    assert run.state()["exp_avg"] is moment


def test_named_parameters_are_matched_by_name():
    a, b = torch.zeros(2), torch.zeros(2)
    a.grad, b.grad = torch.ones(2), -torch.ones(2)
    theirs = torch.optim.Adam([("a", a), ("b", b)])
    theirs.step()
    for names, order in ((["b", "a"], [b, a]), (["net.a", "net.b"], [a, b])):
        ours = adamite.torch.Adam(list(zip(names, order, strict=True)))
        ours.load_state_dict(theirs.state_dict())
        assert ours.state[a]["exp_avg"][0] > 0 > ours.state[b]["exp_avg"][0]
        assert ours.param_groups[0]["param_names"] == names
    with pytest.raises(ValueError, match="neither by name nor by position"):
        adamite.torch.Adam([("b", b), ("c", a)]).load_state_dict(theirs.state_dict())


def test_our_options_outlast_a_stock_checkpoint_and_hooks_run():
    ours, calls = TorchRun("AdamW", [torch.zeros(2)], max_grad_norm=1.0), []
    ours.opt.register_load_state_dict_pre_hook(lambda *_: calls.append("before"))
    ours.opt.register_load_state_dict_post_hook(lambda *_: calls.append("after"))
    ours.opt.load_state_dict(Oracle("Adam", [torch.zeros(2)], lr=0.5).save())
    group = ours.opt.param_groups[0]
    assert (group["lr"], group["max_grad_norm"], group["decoupled_weight_decay"]) == (
        0.5,
        1.0,
        True,
    )
    assert calls == ["before", "after"]


def _last(saved):
    return saved["state"][1]


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda s: s["state"][0].update(exp_avg=torch.zeros(4)), r"shape \(4,\), not \(8,\)"),
        (lambda s: s["state"][0].pop("exp_avg_sq"), "no 'exp_avg_sq'"),
        (lambda s: _last(s).pop("step"), "no 'step'"),
        (lambda s: _last(s).update(step=-1), "'step' is -1"),
        (lambda s: _last(s).pop("exp_avg_unit"), "no 'exp_avg_unit'"),
        (lambda s: _last(s).update(exp_avg_sq_low=torch.zeros(3)), "shape"),
        (lambda s: _last(s).update(exp_avg_codes=torch.zeros(5000)), "not int8"),
        (lambda s: _last(s).update(dim_order=(1, 0)), "dim_order"),
        (lambda s: _last(s).update(format_version=3), "format version 3"),
        (lambda s: s["param_groups"][0].update(lr=float("nan")), "learning rate"),
        (lambda s: s["param_groups"][0].pop("betas"), "no 'betas'"),
        (lambda s: s["param_groups"][0]["params"].pop(), "has 1 parameters"),
        (lambda s: s["param_groups"].append({}), "number of parameter groups"),
        (lambda s: s.pop("state"), "no 'state'"),
    ],
)
def test_torch_refuses_a_bad_checkpoint(spoil, message):
    run = TorchRun("Adam", [torch.zeros(8), torch.zeros(5000)], state_bits=8)
    run.step(torch.ones(8), torch.ones(5000))
    saved = run.save()
    run.step(torch.ones(8), torch.ones(5000))
    before = snapshot(run)
    spoil(saved)
    with pytest.raises((ValueError, TypeError), match=message):
        run.opt.load_state_dict(saved)
    assert_same(snapshot(run), before)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda s: s.update({"1/exp_avg": np.zeros(4)}), "shape"),
        (lambda s: s.update({"1/shape": np.array([4])}), "saved with shape"),
        (lambda s: [s.pop(f"1/{k}") for k in ("step", "exp_avg", "exp_avg_sq")], "incomplete"),
        (lambda s: s.update(format_version=np.array(7)), "format version 7"),
        (lambda s: s.update(rule=np.array("SGD")), "of SGD"),
        (lambda s: s.update(adamite.Adam({"x": np.zeros(1)}).state_dict()), "not both"),
        (lambda s: s.clear(), "not a whole"),
    ],
)
def test_numpy_refuses_a_bad_checkpoint(spoil, message):
    run = NumpyRun("Adam", [torch.zeros(8), torch.zeros(8)])
    run.step(torch.ones(8), torch.ones(8))
    saved = run.opt.state_dict()
    run.step(torch.ones(8), torch.ones(8))
    before = snapshot(run)
    spoil(saved)
    with pytest.raises(ValueError, match=message):
        run.opt.load_state_dict(saved)
    assert_same(snapshot(run), before)
