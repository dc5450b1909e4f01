"""What torch expects of an optimizer."""

import copy
import io
import pickle
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from table import CONFIGS, ONE_OF_EACH, Oracle, TorchRun, assert_same, each, noise, snapshot
from torch import nn
from torch.optim import lr_scheduler as lr
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)
from torch.testing import assert_close

import adamite.torch


def test_torchs_own_table():
    # Importing the table freezes backend flags, so it gets a process of its own.
    script = Path(__file__).with_name("torch_table.py")
    done = subprocess.run([sys.executable, script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert int(done.stdout) > 150


SCHEDULERS = {
    "lambda": lambda o: lr.LambdaLR(o, lambda t: 1 / (1 + t)),
    "multiplicative": lambda o: lr.MultiplicativeLR(o, lambda t: 0.9),
    "step": lambda o: lr.StepLR(o, 3),
    "multistep": lambda o: lr.MultiStepLR(o, [2, 5]),
    "polynomial": lambda o: lr.PolynomialLR(o, 6),
    "cosine": lambda o: lr.CosineAnnealingLR(o, 5),
    "restarts": lambda o: lr.CosineAnnealingWarmRestarts(o, 4),
    "cyclic": lambda o: lr.CyclicLR(o, 1e-3, 1e-1, 3),
    "one cycle": lambda o: lr.OneCycleLR(o, 0.1, total_steps=13),
    "sequential": lambda o: lr.SequentialLR(o, [lr.LinearLR(o), lr.ExponentialLR(o, 0.9)], [4]),
    "chained": lambda o: lr.ChainedScheduler([lr.ConstantLR(o), lr.ExponentialLR(o, 0.9)]),
    "plateau": lambda o: lr.ReduceLROnPlateau(o, patience=1),
    "swa": lambda o: torch.optim.swa_utils.SWALR(o, 0.05),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("scheduler", SCHEDULERS)
@pytest.mark.parametrize("kind", [float, lambda x: torch.tensor(x, dtype=torch.float64)])
def test_schedulers(scheduler, kind):
    results = []
    for make in (TorchRun, Oracle):
        run = make("AdamW", [torch.ones(9).double()], lr=kind(0.01))
        schedule = SCHEDULERS[scheduler](run.opt)
        for gradient in noise(9, 12):
            run.step(gradient)
            schedule.step(*[1.0] * (scheduler == "plateau"))
        results.append(run.params)
    assert_close(*results, rtol=1e-12, atol=1e-12)


def _move(run):
    run.params[0].data = run.params[0].data.clone()


def _transpose(run):
    run.params[0].data = run.params[0].data.t()


def _share(run):
    run.params[0].share_memory_()


def _swap(run):
    run.opt.zero_grad()
    torch.utils.swap_tensors(run.params[0], torch.ones(4, 4).double())


def _shift(run):
    """Only the offset changes."""
    memory = torch.arange(32.0).double()
    run.params[0].data = memory[:16].view(4, 4)
    run.opt.step()
    run.params[0].data = memory[16:].view(4, 4)


def _replace_moment(run):
    run.state()["exp_avg"] = torch.ones(4, 8).double()[:, ::2]


def _swap_moments(run):
    first, second = run.state(0), run.state(1)
    first["exp_avg"], second["exp_avg"] = second["exp_avg"], first["exp_avg"]


def _replace_count(run):
    run.state()["step"] = torch.tensor(40.0)


def _reset_one(run):
    del run.opt.state[run.params[1]]


def _reset_all(run):
    run.opt.state = type(run.opt.state)(dict)


def _replace_parameter(run):
    del run.opt.state[run.params[1]]
    run.params[1] = run.opt.param_groups[0]["params"][1] = torch.ones(4, 4).double()


def _replace_list(run):
    run.opt.param_groups[0]["params"] = run.opt.param_groups[0]["params"][:1]


def _add_group(run):
    run.params.append(torch.ones(4, 4).double())
    run.opt.add_param_group({"params": run.params[-1], "lr": 0.5, "amsgrad": True})


def _change_options(run):
    run.opt.param_groups[0].update(weight_decay=0, maximize=True, eps=0.1)


def _change_betas_in_place(run):
    betas = run.opt.param_groups[0]["betas"] = [0.9, 0.99]
    run.opt.step()
    betas[0] = 0.5


@pytest.mark.parametrize(
    "change",
    [
        _move,
        _transpose,
        _share,
        _swap,
        _shift,
        _replace_moment,
        _swap_moments,
        _replace_count,
        _reset_one,
        _reset_all,
        _replace_parameter,
        _replace_list,
        _add_group,
        _change_options,
        _change_betas_in_place,
    ],
)
def test_changes_between_steps_are_noticed(change):
    results = []
    for make in (TorchRun, Oracle):
        run = make("AdamW", [x.double() for x in noise((4, 4), 2)])
        for step in range(5):
            if step == 2:
                change(run)
            run.step(*noise((4, 4), len(run.params), seed=step))
        results.append(run.params)
    assert_close(*results, rtol=1e-12, atol=1e-12)


@pytest.mark.parametrize("rank", [2, 5, 6, 8])
def test_new_strides_are_noticed_at_any_rank(rank):
    results, shape = [], (2,) * rank
    for make in (TorchRun, Oracle):
        run = make("Adam", [torch.zeros(shape).double() for _ in "ab"])
        for step in range(4):
            run.step(*noise(shape, 2, seed=step))
            run.params[1].transpose_(-1, -2)
        results.append(run.params)
    assert_close(*results, rtol=1e-12, atol=1e-12)


def test_ordinary_training_keeps_its_first_plan():
    model = torch.nn.Sequential(torch.nn.Conv2d(2, 2, 1), torch.nn.Conv2d(2, 2, 1))
    opt, plans = adamite.torch.AdamW(model.parameters()), []
    for step in range(4):
        with torch.autocast("cpu", enabled=step == 2):
            model(torch.ones(1, 2, 3, 3)).sum().backward()
        opt.step()
        opt.zero_grad(set_to_none=step == 1)
        model[0].weight.data.clamp_(-1, 1)
        torch.save([model.state_dict(), opt.state_dict()], io.BytesIO())
        plans.append(opt._stepper.plan)
    assert all(plan is plans[0] for plan in plans)


def test_a_lazy_clone_of_the_weights_is_left_alone():
    run = TorchRun("SGD", [torch.zeros(4)], lr=1.0)
    run.step(torch.ones(4))
    clone = torch._lazy_clone(run.params[0])
    run.step(torch.ones(4))
    assert (clone[0], run.params[0][0]) == (-1, -2)


def test_a_gradient_that_turns_into_a_lazy_view_is_noticed():
    run = TorchRun("SGD", [torch.zeros(4, dtype=torch.complex64)], lr=1.0)
    gradient = torch.full((4,), 1 + 2j)
    run.run([gradient, gradient.conj(), gradient, gradient._neg_view()])
    assert (run.params[0] == -2).all()


def test_state_widens_with_a_model_that_changes_dtype():
    model = nn.Linear(3, 2)
    opt = adamite.torch.Adam(model.parameters())
    for dtype, kept in [
        (torch.bfloat16,) * 2,
        (torch.float32,) * 2,
        (torch.float16, torch.float32),
        (torch.float64,) * 2,
    ]:
        model.to(dtype)(torch.ones(3, dtype=dtype)).sum().backward()
        opt.step()
        opt.zero_grad()
        assert opt.state[model.bias]["exp_avg"].dtype == kept
    assert opt.state[model.bias]["exp_avg"].tolist() == pytest.approx([1 - 0.9**4] * 2, rel=0.01)


def test_the_closure_runs_first_with_gradients_on():
    weights = nn.Parameter(torch.ones(2))
    opt = adamite.torch.SGD([weights], lr=0.25)

    def closure():
        loss = weights.square().sum()
        loss.backward()
        return loss

    with torch.no_grad():
        assert opt.step(closure) == 2
    assert weights.tolist() == [0.5, 0.5]


def test_a_stale_graph_raises_but_only_for_stepped_weights():
    stepped, idle = nn.Parameter(torch.ones(2)), nn.Parameter(torch.ones(2))
    opt = adamite.torch.Adam([stepped, idle])
    stepped.grad = torch.ones(2)
    for _ in range(2):
        losses = stepped.square().sum(), idle.square().sum()
        opt.step()
        torch.autograd.grad(losses[1], idle)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            losses[0].backward()


class _Subclass(adamite.torch.Adam):
    def step(self, closure=None):
        return super().step(closure)


@pytest.mark.parametrize("cls", [adamite.torch.Adam, _Subclass])
def test_hooks_and_the_profiler_see_each_step_once(cls):
    opt, calls = cls([torch.zeros(1)]), []
    for register in (
        opt.register_step_pre_hook,
        opt.register_step_post_hook,
        register_optimizer_step_post_hook,
        register_optimizer_step_pre_hook,
    ):
        with register(lambda *_: calls.append(1)):
            opt.step()
    opt.step()
    assert len(calls) == 4
    with torch.profiler.profile() as profile:
        opt.step()
    assert [e.name for e in profile.events()].count(f"Optimizer.step#{cls.__name__}.step") == 1


def test_a_pre_hook_sees_and_replaces_the_arguments():
    opt = adamite.torch.Adam([torch.zeros(1)])
    opt.register_step_pre_hook(
        lambda _, args, kwargs: (args, {"closure": lambda: 1 + kwargs["closure"]()})
    )
    assert opt.step(closure=lambda: 1) == 2


@each(ONE_OF_EACH)
@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_copies_go_on_alone(fused, name, options, clone):
    run = fused(name, [torch.ones(5000)], state_bits=8, max_grad_norm=1.0, **options)
    run.run(noise(5000, 3))
    twin = clone(run)
    if hasattr(twin, "arrays"):
        twin.params = [torch.from_numpy(array) for array in twin.arrays]
    for each_run in (run, twin):
        each_run.run(noise(5000, 3, seed=1))
    assert_same(snapshot(twin), snapshot(run))


def test_adagrad_starts_each_group_from_its_own_value():
    a, b = torch.zeros(2), torch.zeros(2)
    opt = adamite.torch.Adagrad([{"params": [a]}, {"params": [b], "initial_accumulator_value": 5}])
    opt.share_memory()
    assert (opt.state[a]["sum"].tolist(), opt.state[b]["sum"].tolist()) == ([0, 0], [5, 5])
    assert opt.state[b]["sum"].is_shared()


@each([*CONFIGS, ("Adopt", {}), ("Adam", {"max_grad_norm": 0.5})])
def test_differentiable_steps(name, options):
    def three_steps(start, gradient, rate):
        weights = start.clone()
        opt = getattr(adamite.torch, name)([weights], differentiable=True, **options | {"lr": rate})
        for shift in (0.0, 0.3, -0.2):
            weights.grad = gradient + shift * weights
            opt.step()
        return weights

    inputs = [*(0.5 + torch.rand(2, 5).double()), torch.tensor(0.1).double()]
    assert torch.autograd.gradcheck(three_steps, [x.requires_grad_() for x in inputs])


def test_differentiable_refuses_stochastic_rounding():
    with pytest.raises(ValueError, match="no derivative"):
        TorchRun("Adam", [torch.ones(2)], differentiable=True, state_bits=16).step(torch.ones(2))


def test_another_device_uses_torchs_operations():
    run = TorchRun(
        "AdamW", [torch.ones(3, 5, device="meta"), torch.ones(2)], lr=0.5, weight_decay=0
    )
    run.step(torch.ones(3, 5, device="meta"), torch.ones(2))
    assert run.state()["exp_avg"].device.type == "meta"
    assert run.state()["step"] == 1
    assert_close(run.params[1], torch.full((2,), 0.5))


@pytest.mark.parametrize("set_to_none", [True, False])
def test_zero_grad(set_to_none):
    run = TorchRun("Adam", [torch.ones(2)])
    run.step(torch.ones(2))
    run.opt.zero_grad(set_to_none)
    gradient = run.params[0].grad
    assert gradient is None if set_to_none else gradient.tolist() == [0, 0]
