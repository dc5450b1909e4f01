"""`opt.state` and `param_groups` belong to the user as well."""

import fractions
import gc
import io
import weakref
from collections import UserDict, deque
from copy import deepcopy

import numpy as np
import pytest
import safetensors.torch
import torch
from omegaconf import OmegaConf
from table import (
    CONFIGS,
    ELEMENTWISE,
    Oracle,
    TorchRun,
    assert_same,
    each,
    noise,
    python,
    relative_error,
    snapshot,
)
from torch import nn
from torch.testing import assert_close

import adamite.torch

HALVES = [torch.bfloat16, torch.float16]
SCALARS = ("step", "mu_product")


@pytest.mark.parametrize("container", [tuple, nn.ParameterList, deque, dict.fromkeys, iter])
def test_any_container_of_parameters_is_followed(container):
    weights = nn.Parameter(torch.zeros(50_000))
    weights.grad = torch.ones(50_000)
    opt = adamite.torch.SGD([weights], lr=1.0)
    opt.param_groups[0]["params"] = container([weights])
    opt.step()
    old, weights.data = weights.data, torch.full((50_000,), 5.0)
    opt.step()
    weights.share_memory_()
    opt.step()
    assert (old == -1).all()
    assert (weights == 3).all()


def test_a_parameter_list_that_changes_is_followed():
    a, b = nn.Parameter(torch.zeros(1)), nn.Parameter(torch.zeros(1))
    a.grad = b.grad = torch.ones(1)
    opt = adamite.torch.SGD([a], lr=1.0)
    listed = opt.param_groups[0]["params"] = nn.ParameterList([a])
    opt.step()
    listed[0] = b
    opt.step()
    assert (a, b) == (-1, -1)


@pytest.mark.parametrize("outer", [False, True])
def test_state_in_another_kind_of_mapping_is_followed(outer):
    run = TorchRun("SGD", [torch.zeros(4)], lr=1.0, momentum=1.0)
    run.step(torch.ones(4))
    if outer:
        run.opt.state = UserDict(run.opt.state)
    else:
        run.opt.state[run.params[0]] = UserDict(run.state())
    run.step(torch.ones(4))
    old, run.state()["momentum_buffer"] = run.state()["momentum_buffer"], torch.zeros(4)
    run.step(torch.ones(4))
    assert (old[0], run.params[0][0]) == (2, -4)


def test_state_that_contains_itself_is_left_alone():
    run = TorchRun("SGD", [torch.zeros(1)], lr=1.0, momentum=0.5)
    run.step(torch.ones(1))
    run.state()["loop"] = loop = []
    loop.append(loop)
    assert run.run([torch.zeros(1)] * 2) == -1.75


@pytest.mark.parametrize(
    "drop", [lambda opt: opt.state.clear(), lambda opt: setattr(opt, "state", {})]
)
def test_dropped_state_is_freed(make, drop):
    run = make("Adam", [torch.zeros(300), torch.zeros(300)])
    run.step(torch.ones(300), torch.ones(300))
    watched = [weakref.ref(x) for entry in run.opt.state.values() for x in entry.values()]
    drop(run.opt)
    gc.collect()
    assert [ref() for ref in watched] == [None] * 6


def _resize(run, change, keys):
    """As Gaussian splatting does it: a new parameter takes over the old one's state."""
    entry = run.opt.state.pop(run.params[0], {})
    run.params[0] = run.opt.param_groups[0]["params"][0] = change(run.params[0])
    entry.update({key: change(entry[key]) for key in keys if key in entry})
    run.opt.state[run.params[0]] = entry


@each(CONFIGS)
@pytest.mark.parametrize("dtype", HALVES, ids=str)
@pytest.mark.parametrize("change", [lambda x: x[5:].clone(), lambda x: torch.cat([x, x[:7]])])
def test_resizing_a_parameter_and_torchs_state(name, options, dtype, change):
    ours = TorchRun(name, [torch.zeros(40, 3, dtype=dtype)], ema_decay=0.5, **options)
    exact = Oracle(name, [torch.zeros(40, 3).double()], **options)
    for run in (exact, ours):
        run.run(g + 1 for g in noise((40, 3), 5))
        _resize(run, change, exact.state().keys() - SCALARS)
        run.run(g + 1 for g in noise(run.params[0].shape, 5, seed=1))
    assert relative_error(ours.params[0], exact.params[0]) < 0.01
    assert ours.state()["ema_weight"] == 1 - 0.5**5
    assert ours.state()["residual"].shape == ours.params[0].shape


@each(ELEMENTWISE)
@pytest.mark.parametrize("dtype", [torch.float32, *HALVES], ids=str)
def test_default_state_has_the_parameters_shape_and_can_all_be_sliced(name, options, dtype):
    whole, sliced = (TorchRun(name, [torch.ones(9, 4, dtype=dtype)], **options) for _ in "ab")
    for run in (whole, sliced):
        run.run(noise((9, 4), 3))
    _resize(sliced, lambda x: x[:5].clone(), sliced.state().keys() - SCALARS)
    for run in (whole, sliced):
        run.run(g[: len(run.params[0])] for g in noise((9, 4), 3))
    assert torch.equal(sliced.params[0], whole.params[0][:5])


@pytest.mark.parametrize("storage", [{}, {"state_bits": 8, "ema_decay": 0.9}], ids=str)
def test_all_state_is_tensors_that_can_move_and_be_saved(storage):
    runs = [TorchRun("NAdam", [torch.ones(70, 90).bfloat16().t()], **storage) for _ in "ab"]
    for run in runs:
        run.run(noise((90, 70), 2))
    moved = {key: x.to("cpu", copy=True).contiguous() for key, x in runs[0].state().items()}
    runs[0].state().update(safetensors.torch.load(safetensors.torch.save(moved)))
    for run in runs:
        run.run(noise((90, 70), 2))
    assert_same(*map(snapshot, runs))


@pytest.mark.parametrize("bits", [8, 16, 32])
def test_moments_that_the_user_sets_override_compact_state(make, bits):
    run = make("Adam", [torch.zeros(5000)], state_bits=bits)
    run.run(noise(5000, 3))
    ((entry,), before) = run.opt.state.values(), run.params[0].clone()
    zeros = run.opt.param_groups[0]["params"][0] * 0
    entry.update(exp_avg=zeros + 0, exp_avg_sq=zeros + 0)
    assert torch.equal(run.run([torch.zeros(5000)]), before)
    assert ("exp_avg_codes" in entry) == (bits == 8) != ("exp_avg" in entry)


@pytest.mark.parametrize("key", ["exp_avg", "exp_avg_sq"])
def test_one_moment_that_the_user_sets_leaves_the_others_codes_their_meaning(key):
    runs = (
        TorchRun("Adam", [torch.zeros(5000)], state_bits=8),
        Oracle("Adam", [torch.zeros(5000).double()]),
    )
    for run in runs:
        run.run(noise(5000, 9))
        run.state()[key] = torch.full_like(run.params[0], 0.05)
        run.params[0].zero_()
        run.run(noise(5000, 2, seed=1))
    assert relative_error(*(run.params[0] for run in runs)) < 0.03


@each(CONFIGS)
@pytest.mark.parametrize("count", [torch.float32, torch.float64, torch.int64], ids=str)
def test_tensors_that_the_user_supplies_are_updated_in_place(make, name, options, count):
    if make.__name__ in ("NumpyRun", "TritonRun") and torch.cuda.is_available():
        pytest.skip("the tensors would be on another device")
    exact = Oracle(name, [torch.zeros(33)], **options)
    exact.run(noise(33, 2))
    ours, given = make(name, [exact.params[0].clone()], **options), deepcopy(exact.state())
    given.update({"step": given["step"].to(count)} if "step" in given else {})
    (parameter,), numpy = ours.opt.param_groups[0]["params"], "Numpy" in make.__name__
    key = "parameter '0'" if numpy else parameter
    ours.opt.state[key] = {k: x.numpy() if numpy else x for k, x in given.items()}
    for run in (ours, exact):
        run.run(noise(33, 3, seed=1))
    assert_close(given, exact.state(), check_dtype=False)
    assert_close(ours.params, exact.params)


def test_float32_moments_supplied_for_half_weights_stay_float32():
    run = TorchRun("Adam", [torch.zeros(4).bfloat16()])
    given = {"step": torch.zeros(1), "exp_avg": torch.zeros(4), "exp_avg_sq": torch.zeros(4)}
    run.opt.state[run.params[0]] = dict(given)
    run.step(torch.ones(4))
    assert [x[0].item() for x in given.values()] == pytest.approx([1, 0.1, 0.001])


def test_workers_share_state_in_shared_memory():
    code = """
        import os, torch, adamite.torch
        weights = torch.zeros(3).share_memory_()
        opt = adamite.torch.Adam([weights], lr=0.1)
        state = {"step": torch.zeros(()), "exp_avg": torch.zeros(3), "exp_avg_sq": torch.zeros(3)}
        opt.state[weights] = {key: x.share_memory_() for key, x in state.items()}
        for worker in range(4):
            if os.fork() == 0:
                weights.grad = torch.ones(3)
                for _ in range(5):
                    opt.step()
                os._exit(0)
            os.wait()
        print(round(weights[0].item(), 4), int(state["step"]))
    """
    assert python(code) == "-2.0 20"


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    "value", [torch.full((4,), 0.3), torch.arange(9) / 7, 0.5, [1, 2]], ids=str
)
@pytest.mark.parametrize("key", ["ema", "residual", "other"])
def test_the_users_own_keys_are_left_alone(dtype, value, key):
    run = TorchRun("Adam", [torch.zeros(4, dtype=dtype)], lr=0.25)
    run.step(torch.ones(4))
    mine = run.state()[key] = deepcopy(value)
    run.step(torch.ones(4))
    assert run.state()[key] is mine
    run.opt.load_state_dict(run.save())
    run.step(torch.ones(4))
    assert_close(run.opt.state_dict(portable=True)["state"][0][key], value)
    assert run.params[0].tolist() == pytest.approx([-0.75] * 4, abs=0.01)


def test_an_average_that_the_user_supplies_goes_on_in_place():
    run = TorchRun("SGD", [torch.zeros(1)], lr=1.0, ema_decay=0.75)
    average = run.opt.state[run.params[0]]["ema"] = torch.full((1,), 3.0)
    run.step(torch.ones(1))
    assert average == 2


def test_dropping_sgds_momentum_starts_it_again_undampened():
    runs = [
        make("SGD", [torch.zeros(3).double()], momentum=0.9, dampening=0.5)
        for make in (TorchRun, Oracle)
    ]
    for run in runs:
        run.run(noise(3, 3))
        run.state()["momentum_buffer"] = None
        run.run(noise(3, 3))
    assert_close(*(run.params for run in runs))


@pytest.mark.parametrize("missing", ["betas", "weight_decay", "lr", "eps"])
@pytest.mark.parametrize("appended", [True, False])
def test_a_group_that_lacks_an_option_takes_the_default(missing, appended):
    ours, exact = (make("AdamW", [torch.ones(2).double()], lr=0.1) for make in (TorchRun, Oracle))
    for run in (ours, exact):
        run.step(torch.ones(2))
        if appended:
            run.params.append(torch.ones(2).double())
            run.opt.param_groups.append(run.opt.param_groups[0] | {"params": run.params[1:]})
    del ours.opt.param_groups[-1][missing]
    for run in (ours, exact):
        run.step(*noise(2, len(run.params)))
    assert_close(ours.params, exact.params)


def test_a_tensor_for_the_clipping_limit_is_followed(make):
    limit = torch.tensor(1.0)
    run = make("SGD", [torch.zeros(1)], lr=1.0, max_grad_norm=limit)
    run.step(torch.full((1,), 9.0))
    limit.fill_(4)
    assert run.run([torch.full((1,), 9.0)]).item() == pytest.approx(-5)


def test_a_new_clipping_limit_must_reach_every_group():
    a, b = torch.zeros(1), torch.zeros(1)
    a.grad, b.grad = torch.tensor([3.0]), torch.tensor([4.0])
    opt = adamite.torch.SGD([{"params": a}, {"params": b}], lr=1.0, max_grad_norm=1.0)
    opt.step()
    opt.param_groups[1]["max_grad_norm"] = 2.0
    for _ in range(2):
        with pytest.raises(ValueError, match="all groups"):
            opt.step()
    opt.param_groups[0]["max_grad_norm"] = 2.0
    opt.step()
    assert b.item() == pytest.approx(-2.4)


def test_a_checkpoint_has_plain_values_whatever_the_options_came_in():

    config = OmegaConf.create({"betas": [0.8, 0.9], "tags": {"a": [1]}})
    groups = [{"params": [torch.zeros(1)], "tags": config.tags}, {"params": [torch.zeros(1)]}]
    options = {"eps": fractions.Fraction(1, 8), "amsgrad": np.True_, "state_bits": np.int64(32)}
    opt = adamite.torch.Adam(groups, np.float32(0.5), config.betas, **options)
    torch.optim.lr_scheduler.LambdaLR(opt, lambda step: np.cos(step))
    opt.param_groups[1].update(betas=config.betas, weight_decay=np.array(0.25))
    file = io.BytesIO()
    torch.save(opt.state_dict(), file)
    file.seek(0)
    first, second = torch.load(file, weights_only=True)["param_groups"]
    assert (first["tags"], first["lr"], first["eps"]) == ({"a": (1,)}, 0.5, 0.125)
    assert (first["betas"], second["betas"], second["weight_decay"]) == (
        (0.8, 0.9),
        (0.8, 0.9),
        0.25,
    )
    assert type(opt.defaults["betas"]) is tuple
