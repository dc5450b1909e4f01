"""Bad input gets a clear error, and changes nothing."""

import math

import numpy as np
import pytest
import torch
from table import TorchRun, assert_same, snapshot

import adamite
import adamite.torch


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("Adam", {"lr": -1}, "learning rate"),
        ("Adam", {"lr": math.nan}, "learning rate"),
        ("Adam", {"lr": math.inf}, "learning rate"),
        ("Adam", {"lr": "small"}, "lr must be a number"),
        ("Adam", {"betas": (0.9, 1)}, "index 1"),
        ("Adam", {"betas": 0.9}, "pair"),
        ("Adam", {"eps_root": -1e-8}, "eps_root"),
        ("Adam", {"amsgrad": "no"}, "amsgrad"),
        ("Adam", {"state_bits": 2}, "state_bits"),
        ("Adam", {"state_bits": 4, "amsgrad": True}, "too coarse"),
        ("Adam", {"residual_bits": 3}, "residual_bits"),
        ("Adam", {"max_grad_norm": 0}, "max_grad_norm"),
        ("Adam", {"ema_decay": 1}, "ema_decay"),
        ("Adam", {"statebits": 8}, "unexpected keyword argument 'statebits'"),
        ("SGD", {"eps_root": 1e-8}, "unexpected keyword argument 'eps_root'"),
        ("SGD", {"nesterov": True}, "Nesterov"),
        ("RMSprop", {"alpha": 1.5}, "alpha"),
        ("Adagrad", {"initial_accumulator_value": -1}, "initial_accumulator_value"),
    ],
)
def test_bad_options(fused, name, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        fused(name, [torch.zeros(1)], **options)


def test_a_bad_group_is_refused_when_added():
    opt = adamite.torch.Adam([torch.zeros(1)], max_grad_norm=1.0)
    for options in ({"betas": (0.9, 1.5)}, {"lr": math.inf}, {"max_grad_norm": 2.0}):
        with pytest.raises(ValueError, match=r"Invalid|all groups"):
            opt.add_param_group({"params": [torch.zeros(1)], **options})
    assert len(opt.param_groups) == 1
    with pytest.raises(ValueError, match="index 0"):
        adamite.Adam([adamite.Group(np.zeros(1), betas=(2, 0.9))])


@pytest.mark.parametrize("change", [{"eps": -1.0}, {"lr": math.nan}, {"betas": (0.9, 1.0)}])
def test_an_option_spoiled_between_steps(fused, change):
    run = fused("Adam", [torch.zeros(3)])
    run.step(torch.ones(3))
    before = snapshot(run)
    run.opt.param_groups[0].update(change)
    for _ in range(2):
        with pytest.raises(ValueError, match="Invalid"):
            run.step(torch.ones(3))
    assert_same(snapshot(run), before)


@pytest.mark.parametrize("steps_before", [0, 2])
@pytest.mark.parametrize(
    ("bad", "message"),
    [
        (np.ones(5), r"'49' has shape \(4,\), but its gradient has shape \(5,\)"),
        (np.ones((4, 1)), "shape"),
        (1.0, "shape"),
        (np.ones(4, complex), "both real or both complex"),
        (np.array(list("abcd")), "not a number"),
        (np.ma.masked_array(np.ones(4)), "masked"),
    ],
)
def test_numpy_bad_last_gradient(steps_before, bad, message):
    params = [np.zeros(4) for _ in range(50)]
    opt = adamite.Adam(params)
    for _ in range(steps_before):
        opt.step([np.ones(4)] * 50)
    weights, state = np.array(params), opt.state_dict()
    with pytest.raises((ValueError, TypeError), match=message):
        opt.step([np.ones(4)] * 49 + [bad])
    np.testing.assert_equal((np.array(params), opt.state_dict()), (weights, state))


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"a": np.zeros(2, int)}, "'a' is int64"),
        ({"a": [np.broadcast_to(0.0, 1)]}, "'a.0' is read-only"),
        ([1.0, 2.0], "cannot be updated in place"),
        (np.float32(1), "cannot be updated in place"),
        (np.zeros(2, ">f4"), "byte order"),
        ([], "no parameters"),
    ],
)
def test_numpy_bad_parameters(params, message):
    with pytest.raises((ValueError, TypeError), match=message):
        adamite.Adam(params)


@pytest.mark.parametrize(
    "grads",
    [
        {"a": [0.0, 0.0]},
        {"a": [0.0], "b": 0.0},
        {"a": [0.0, 0.0], "c": 0.0},
        {"a": [0.0, 0.0], "b": 0.0, "c": 0.0},
        [[0.0, 0.0], 0.0],
        {"a": np.zeros(2), "b": 0.0},
    ],
)
def test_numpy_bad_nesting(grads):
    opt = adamite.Adam({"a": [np.zeros(()), np.zeros(())], "b": np.zeros(())})
    with pytest.raises(ValueError, match="but the gradients are"):
        opt.step(grads)
    assert not opt.state


def test_numpy_array_changed_in_place():
    weights = np.zeros(6)
    opt = adamite.Adam(weights)
    opt.step(np.ones(6))
    before = weights.copy()
    weights.flags.writeable = False
    with pytest.raises(ValueError, match="read-only"):
        opt.step(np.ones(6))
    assert np.array_equal(weights, before)


def _shrink_state(run):
    run.state(-1)["exp_avg"] = torch.zeros(2)


def _grow_weights(run):
    run.params[-1].data = torch.zeros(8)


def _shrink_gradient(run):
    run.params[-1].grad.data = torch.zeros(2)


def _share_state(run):
    run.state(-1)["exp_avg"] = run.state(0)["exp_avg"]


def _share_count(run):
    run.state(-1)["step"] = run.state(0)["step"]


def _integer_state(run):
    run.state(-1)["exp_avg"] = torch.zeros(4, dtype=torch.int32)


@pytest.mark.parametrize(
    "spoil",
    [_shrink_state, _grow_weights, _shrink_gradient, _share_state, _share_count, _integer_state],
)
def test_torch_bad_last_tensor(spoil):
    run = TorchRun("Adam", [torch.zeros(4) for _ in range(50)])
    run.step(*torch.ones(50, 4))
    spoil(run)
    before = snapshot(run)
    with pytest.raises((ValueError, TypeError), match="parameter 49 of group 0"):
        run.opt.step()
    assert_same(snapshot(run), before)


@pytest.mark.parametrize("which", ["weights", "gradient", "state"])
@pytest.mark.parametrize("size", [0, 16, 1596])
def test_torch_freed_or_shrunk_storage(which, size):
    run = TorchRun("Adam", [torch.zeros(400)])
    run.step(torch.ones(900)[500:])
    weights = run.params[0]
    tensor = {"weights": weights, "gradient": weights.grad, "state": run.state()["exp_avg"]}[which]
    tensor.untyped_storage().resize_(size)
    with pytest.raises(ValueError, match="storage"):
        run.opt.step()
    assert run.state()["step"] == 1


def test_frozen_integer_parameters_are_left_alone():
    frozen = torch.arange(3)
    run = TorchRun("Adagrad", [frozen, torch.zeros(1)])
    run.params[1].grad = torch.ones(1)
    run.opt.step()
    assert frozen.tolist() == [0, 1, 2]
    assert run.params[1] < 0
