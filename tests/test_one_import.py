"""Programs that work with torch.optim work with adamite.torch in its place."""

import warnings
from copy import deepcopy

import pytest
import torch
import torch.distributed.checkpoint as dcp
from table import CONFIGS, ONE_OF_EACH, Oracle, TorchRun, assert_same, each, noise
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.fx.experimental.proxy_tensor import make_fx
from torch.optim import lr_scheduler
from torch.optim.optimizer import ParamsT as TorchParams
from torch.testing import assert_close
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.flop_counter import FlopCounterMode

import adamite.torch


@pytest.mark.parametrize("name", sorted({*dict(CONFIGS), "SparseAdam"}))
def test_each_class_is_a_subclass_of_torchs(name):
    opt = getattr(adamite.torch, name)([torch.zeros(1)])
    assert isinstance(opt, getattr(torch.optim, name))
    assert isinstance(opt, torch.optim.AdamW) == (name == "AdamW")


def test_other_names_are_torchs_own():
    from adamite.torch.lr_scheduler import StepLR
    from adamite.torch.optimizer import ParamsT

    assert (StepLR, ParamsT) == (lr_scheduler.StepLR, TorchParams)
    for name in ("lr_scheduler", "swa_utils", "LBFGS", "Optimizer", "Adadelta"):
        assert getattr(adamite.torch, name) is getattr(torch.optim, name)
    assert set(torch.optim.__all__) < set(dir(adamite.torch))
    assert not hasattr(adamite.torch, "Nothing")


ENDING_PAST_ZERO = {
    "linear": lambda o: lr_scheduler.LinearLR(o, 1.0, 0.0, 100),
    "default start": lambda o: lr_scheduler.LinearLR(o, end_factor=0, total_iters=100),
    "one cycle": lambda o: lr_scheduler.OneCycleLR(
        o, 0.1, 101, anneal_strategy="linear", base_momentum=0
    ),
    "cyclic": lambda o: lr_scheduler.CyclicLR(o, 0, 0.1, 10, base_momentum=0),
    "below": lambda o: lr_scheduler.LambdaLR(o, lambda t: 1 - t / 99),
}


@each([c for c in CONFIGS if c[0] != "Adagrad" and c != ("RMSprop", {})])
@pytest.mark.parametrize("scheduler", ENDING_PAST_ZERO)
def test_schedules_that_end_at_or_past_zero_finish_and_their_checkpoints_load(
    name, options, scheduler
):
    runs = [make(name, [torch.ones(5).double()], **options) for make in (TorchRun, Oracle)]
    for run in runs:
        schedule = ENDING_PAST_ZERO[scheduler](run.opt)
        for gradient in noise(5, 101):
            run.step(gradient)
            schedule.step()
    assert_close(runs[0].params, runs[1].params, rtol=1e-6, atol=1e-6)
    for run in runs:
        resumed = TorchRun(name, [run.params[0].clone()], **options)
        resumed.opt.load_state_dict(run.save())
        assert_close(resumed.run(noise(5, 1)), run.run(noise(5, 1)))


@pytest.mark.parametrize(
    ("name", "group"),
    [
        ("Adam", {"lr": -0.1}),
        ("AdamW", {"weight_decay": -0.1}),
        ("SGD", {"nesterov": True}),
        ("SGD", {"nesterov": True, "momentum": 0.9, "dampening": 0.5}),
        ("SGD", {"momentum": -0.5}),
        ("RMSprop", {"momentum": -1e-17}),
        ("Adamax", {"betas": (0.9, 1.0)}),
        ("NAdam", {"betas": (1.0, 0.9)}),
    ],
    ids=str,
)
def test_a_group_may_hold_what_torchs_constructor_would_refuse(name, group):
    results = []
    for module in (adamite.torch, torch.optim):
        weights = torch.ones(5).double()
        opt = getattr(module, name)([{"params": [weights], **group}])
        for gradient in noise(5, 4):
            weights.grad = gradient.double()
            opt.step()
        results.append(weights)
    assert_close(*results)


def _two_groups(rate):
    params = [torch.zeros(1), torch.zeros(1)]
    for parameter in params:
        parameter.grad = torch.ones(1)
    return params, adamite.torch.SGD([{"params": [p]} for p in params], lr=rate)


@pytest.mark.filterwarnings("ignore:Detected call")
def test_groups_that_share_a_tensor_rate_are_scheduled_apart():
    params, opt = _two_groups(torch.tensor(1.0))
    lr_scheduler.LambdaLR(opt, [lambda _: 1, lambda _: 0.1])
    opt.step()
    assert torch.cat(params).tolist() == pytest.approx([-1, -0.1])

    params, opt = _two_groups(torch.tensor(1.0))
    plateau = lr_scheduler.ReduceLROnPlateau(opt, factor=0.5, patience=0)
    for _ in range(2):
        plateau.step(1.0)
    opt.step()
    assert torch.cat(params).tolist() == [-0.5, -0.5]


def test_groups_that_share_a_tensor_rate_follow_the_users_writes():
    rate = torch.tensor(1.0)
    params, opt = _two_groups(rate)
    for rate, params, opt in (rate, params, opt), deepcopy((rate, params, opt)):  # noqa: B020
        for parameter in params:
            parameter.grad = torch.ones(1)
        opt.step()
        rate.fill_(2)
        assert opt.state_dict()["param_groups"][1]["lr"] == 2
        opt.step()
        assert torch.cat(params).tolist() == [-3, -3]


class OnADevice(torch.Tensor):
    is_cpu = False


@pytest.mark.parametrize("option", ["lr", "weight_decay", "max_grad_norm"])
def test_an_option_on_a_device_reaches_parameters_on_the_cpu(option):
    value = torch.tensor(0.5).as_subclass(OnADevice)
    runs = [TorchRun("AdamW", [torch.ones(3)], **{option: x}) for x in (value, 0.5)]
    for run in runs:
        run.step(torch.ones(3))
    value.fill_(0.25)
    runs[1].opt.param_groups[0][option] = 0.25
    assert_close(*(run.run(noise(3, 2)) for run in runs), check_device=False)


@each(CONFIGS)
@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16], ids=str)
def test_a_wrapper_subclass_steps_as_under_torch(name, options, dtype):
    start = [x.to(dtype) for x in noise((70, 60), 2)]
    ours = TorchRun(name, [TwoTensor(*deepcopy(start))], **options)
    apart = (
        TorchRun(name, deepcopy(start), **options)
        if dtype.itemsize == 2
        else Oracle(name, deepcopy(start), **options)
    )
    for seed in range(3):
        gradients = [x.to(dtype) for x in noise((70, 60), 2, seed + 1)]
        ours.step(TwoTensor(*gradients))
        apart.step(*gradients)
        ours.opt.load_state_dict(ours.opt.state_dict())
    assert_close([ours.params[0].a, ours.params[0].b], apart.params)


@pytest.mark.parametrize("storage", [{}, {"state_bits": 8, "max_grad_norm": 1e3}], ids=str)
@pytest.mark.parametrize("name", ["Adam", "SGD", "RAdam"])
def test_torchaos_trainable_int8_weights(name, storage):
    from torchao.prototype.quantized_training import Int8QuantizedTrainingLinearWeight as Int8

    results = []
    for make, options in ((TorchRun, storage), (Oracle, {})):
        torch.manual_seed(0)
        weights = nn.Parameter(Int8.from_float(torch.randn(70, 60)))
        opt = getattr(make.module, name)([weights], lr=0.1, **options)
        for gradient in noise((70, 60), 5):
            weights.grad = gradient + 1
            opt.step()
        results.append(weights.dequantize())
    assert_close(*results, rtol=0, atol=0.1 if storage else 0.03)


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize(
    "options", [{}, {"momentum": 0.9, "nesterov": True, "weight_decay": 0.1}], ids=str
)
@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr])
def test_sgd_steps_sparse_parameters_beside_dense_ones(layout, options):
    results = []
    for module in (adamite.torch, torch.optim):
        params = [torch.eye(3).to_sparse(layout=layout), torch.ones(2)]
        opt = module.SGD(params, lr=0.1, **options)
        for step in range(3):
            params[0].grad = (torch.eye(3) * (1 + step)).to_sparse(layout=layout)
            params[1].grad = torch.ones(2)
            opt.step()
            opt.load_state_dict(opt.state_dict())
        results.append([x.to_dense() for x in params])
    assert_close(*results)


def _under_fake_mode(step):
    with FakeTensorMode(allow_non_fake_inputs=True):
        step()


TRANSFORMS = {
    "grad": lambda step: torch.func.grad(lambda x: (step(), x.sum())[1])(torch.ones(1)),
    "functionalize": lambda step: torch.func.functionalize(lambda x: (step(), x + 1)[1])(
        torch.ones(1)
    ),
    "vmap": lambda step: torch.func.vmap(lambda x: (step(), x + 1)[1])(torch.ones(1)),
    "fake": _under_fake_mode,
}


@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("before", [0, 2])
@pytest.mark.parametrize("options", [{}, {"state_bits": 8, "max_grad_norm": 1e3}], ids=str)
def test_a_step_under_a_transform_runs_or_raises_and_later_ones_are_right(
    transform, before, options
):
    run = TorchRun("Adam", [torch.zeros(5000), torch.zeros(5000)], lr=1.0, **options)
    for parameter in run.params:
        parameter.grad = torch.ones(5000)
    for _ in range(before):
        run.opt.step()
    try:
        TRANSFORMS[transform](run.opt.step)
    except RuntimeError:
        assert run.params[0][0].item() == pytest.approx(-before, abs=0.05)
    run.opt.step()
    for index, parameter in enumerate(run.params):
        assert_close(parameter, -run.state(index)["step"].float().expand(5000), rtol=0.02, atol=0)


def test_a_fake_model_steps():
    with FakeTensorMode():
        model = nn.Linear(128, 128)
        opt = adamite.torch.AdamW(model.parameters(), state_bits=8, max_grad_norm=1.0)
        for _ in range(2):
            model(torch.ones(128)).sum().backward()
            opt.step()
    assert opt.state[model.weight]["exp_avg_codes"].shape == (128, 128)


@pytest.mark.parametrize("pre_dispatch", [False, True])
@pytest.mark.parametrize("options", [{}, {"max_grad_norm": 1.0}], ids=str)
def test_make_fx_traces_the_update(pre_dispatch, options):
    traced, plain = (TorchRun("Adam", [torch.zeros(6)], lr=0.1, **options) for _ in "ab")
    stream = [g * 3**k for k, g in enumerate(noise(6, 5))]
    traced.step(stream[0])
    graph = make_fx(lambda g: traced.step(g), pre_dispatch=pre_dispatch)(stream[1])
    for gradient in stream[2:]:
        graph(gradient)
    assert_close(traced.params[0], plain.run(stream))


def test_a_step_under_a_mode_that_only_watches():
    watched, plain = (TorchRun("Adam", [torch.zeros(6)]) for _ in "ab")
    with FlopCounterMode(display=False):
        watched.run(noise(6, 2))
    assert_close(watched.run(noise(6, 2)), plain.run(noise(6, 2) * 2))


@each(CONFIGS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("kept", [8, 16])
def test_half_precision_state_goes_through_torch_optim_and_back(name, options, dtype, kept):
    options = options | ({} if name == "SGD" else {"eps": 1e-3})
    weights, saved = torch.ones(30, dtype=dtype), None
    stream = [g.abs() + 0.5 for g in noise(30, 9)]
    for leg, make in enumerate((TorchRun, Oracle, TorchRun)):
        own = {"residual_bits": kept, "ema_decay": 0.9} if make is TorchRun else {}
        run = make(name, [weights], **options, **own)
        if saved:
            run.opt.load_state_dict(saved)
        run.run(stream[3 * leg : 3 * leg + 3])
        saved = run.save()
    assert run.state()["residual"].dtype == getattr(torch, f"int{kept}")
    exact = Oracle(name, [torch.ones(30).double()], **options).run(stream)
    assert_close(weights.double(), exact, rtol=0, atol=0.02)


@pytest.mark.parametrize("name", ["Adam", "RMSprop", "Adagrad"])
def test_a_second_moment_that_torch_let_overflow_does_not_become_nan(name):
    theirs = Oracle(name, [torch.zeros(2)])
    ours = TorchRun(name, [theirs.run([torch.tensor([1e25, 1.0])]).clone()])
    ours.opt.load_state_dict(theirs.save())
    assert_close(ours.run([torch.ones(2)])[1], theirs.run([torch.ones(2)])[1])
    assert ours.params[0].isfinite().all()


@pytest.mark.parametrize(
    ("saved_by", "name", "loads"),
    [
        ("Adam", "Adopt", False),
        ("NAdam", "Adopt", False),
        ("RAdam", "Adopt", False),
        ("Adopt", "AdamW", False),
        ("Adopt", "RAdam", False),
        ("Adam", "Lion", False),
        ("Lamb", "Adopt", False),
        ("Adam", "RAdam", True),
        ("NAdam", "Adam", True),
    ],
)
def test_state_of_another_rule_loads_only_if_it_means_the_same(saved_by, name, loads):
    source, run = TorchRun(saved_by, [torch.zeros(2)]), TorchRun(name, [torch.zeros(2)])
    lr_scheduler.OneCycleLR(source.opt, 0.1, 10)
    source.run(noise(2, 3))
    if loads:
        run.opt.load_state_dict(source.save())
    else:
        with pytest.raises(ValueError, match="means something else"):
            run.opt.load_state_dict(source.save())
    assert bool(run.opt.state) == loads


def test_a_checkpoint_of_an_old_torch_loads():
    run = TorchRun("Adam", [torch.zeros(2)], lr=1.0)
    group = {"lr": 0.5, "betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 0, "params": [140]}
    entry = {"step": 1, "exp_avg": torch.full((2,), 0.1), "exp_avg_sq": torch.full((2,), 0.001)}
    run.opt.load_state_dict({"state": {140: entry}, "param_groups": [group]})
    assert_close(run.run([torch.ones(2)]), torch.full((2,), -0.5))


@each(ONE_OF_EACH)
@pytest.mark.parametrize("storage", [{}, {"state_bits": 8}], ids=str)
def test_a_distributed_checkpoint_in_one_process_with_an_unused_parameter(
    name, options, storage, tmp_path
):
    def build():
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(70, 70), nn.Linear(70, 70)).bfloat16()
        return model, getattr(adamite.torch, name)(model.parameters(), **options, **storage)

    def train(layers, opt):
        for x in noise(70, 2):
            layers(x.bfloat16()).sum().backward()
            opt.step()
            opt.zero_grad()
        return list(layers.parameters())

    first, second = build(), build()
    train(first[0][0], first[1])
    with warnings.catch_warnings(action="ignore"):
        dcp.save(dict(zip("mo", get_state_dict(*first), strict=True)), checkpoint_id=tmp_path)
        state = dict(zip("mo", get_state_dict(*second), strict=True))
        dcp.load(state, checkpoint_id=tmp_path)
    set_state_dict(*second, model_state_dict=state["m"], optim_state_dict=state["o"])
    assert_same(train(*second), train(*first))


def test_wrappers_with_an_optimizer_for_each_parameter_refuse_a_norm():
    from torch.distributed.optim import _apply_optimizer_in_backward

    with pytest.raises(ValueError, match="one part at a time"):
        _apply_optimizer_in_backward(
            adamite.torch.Adam, nn.Linear(2, 2).parameters(), {"max_grad_norm": 1.0}
        )


def test_state_and_parameters_can_be_swapped_in_for_a_step():
    results = []
    for module in (adamite.torch, torch.optim):
        own, other = torch.zeros(3), torch.ones(3)
        own.grad, other.grad = torch.ones(3), torch.full((3,), -2.0)
        (opt := module.Adam([own])).step()
        saved = deepcopy(opt.state_dict())
        with module.swap_in_optimizer_params_and_state(opt, {"w": other}, saved):
            opt.step()
        opt.step()
        results.append([own, other, saved["state"][0]["exp_avg"]])
    assert_close(*results)


def test_one_optimizer_for_each_tensor_gives_the_same_run_and_resumes():
    """As torchao's CPUOffloadOptimizer builds them, which itself needs a GPU."""
    apart, together = ([torch.zeros(5000), torch.zeros(3)] for _ in "ab")
    whole, saved = TorchRun("AdamW", together, state_bits=8, fused=True), []
    for step in range(3):
        runs = [TorchRun("AdamW", [weight], state_bits=8, fused=True) for weight in apart]
        for run, state in zip(runs, saved, strict=False):
            run.opt.load_state_dict(state)
        whole.step(*(grads := [noise(weight.shape, 1, step)[0] for weight in apart]))
        for run, gradient in zip(runs, grads, strict=True):
            run.step(gradient)
        saved = [run.save() for run in runs]
    assert_close(apart, together, rtol=0, atol=0)
