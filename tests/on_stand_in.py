"""Tests on the device of `stand_in`. test_portable.py runs them in a process of their own."""

import warnings
from copy import deepcopy
from unittest import mock

import pytest
import stand_in
import torch
from stand_in import DEVICE, Operations
from table import ALL_CONFIGS, CONFIGS, ONE_OF_EACH, Oracle, TorchRun, each, noise, relative_error
from torch.testing import assert_close

import adamite.torch
from adamite.__main__ import main
from adamite.torch import delegates
from adamite.torch.host import HOST

stand_in.install()

SHAPES = [(40, 128), (40, 128), (7, 3), (0,), ()]


@pytest.fixture(autouse=True)
def _queue_is_sound():
    yield
    stand_in.synchronize()


class DeviceRun(TorchRun):
    """Steps copies on the device, and checks that no step waits for it."""

    def __init__(self, name, params, **options):
        super().__init__(name, [p.to(DEVICE) for p in params], **options)

    def step(self, *grads):
        grads = [g if g is None else g.to(DEVICE) for g in grads]
        stand_in.waits.clear()
        super().step(*grads)
        assert not stand_in.waits


def _flat(run):
    return torch.cat([p.cpu().flatten().double() for p in run.params])


def _beside(reference, name, options, dtype=torch.float32, steps=8, bad_step=None):
    """The device's run, and the reference's. The second tensor misses some steps."""
    start = [0.01 * torch.randn(shape) for shape in SHAPES]
    exact = torch.float64 if reference is Oracle else dtype
    runs = [
        make(name, [x.to(dtype).to(to, copy=True) for x in start], **{"lr": 0.01} | options)
        for make, to in ((DeviceRun, dtype), (reference, exact))
    ]
    for step in range(steps):
        grads = [(0.5 + torch.randn(shape)).to(dtype) for shape in SHAPES]
        grads[1] = None if step % 3 == 1 else grads[1]
        grads[2] *= torch.nan if step == bad_step else 1
        for run in runs:
            run.step(*grads)
    return runs


@each(CONFIGS)
@pytest.mark.parametrize("delegated", [True, False])
def test_rules_follow_torch_in_float64(name, options, delegated):
    with mock.patch.object(delegates, "_SAME_STEP", delegates._SAME_STEP if delegated else ()):
        ours, exact = _beside(Oracle, name, options)
    assert relative_error(_flat(ours), _flat(exact)) < 1e-5


@each(ONE_OF_EACH)
@pytest.mark.parametrize(("dtype", "bits"), [(torch.float16, None), (torch.bfloat16, 8)], ids=str)
def test_compact_formats_follow_the_cpu(name, options, dtype, bits):
    ours, cpu = _beside(TorchRun, name, options | {"state_bits": bits}, dtype, steps=4)
    assert relative_error(_flat(ours), _flat(cpu)) < 2e-3


@each([*ALL_CONFIGS[-4:], ("RAdam", {"betas": (0.9, 0.9999)}), ("NAdam", {"ema_decay": 0.99})])
def test_clipping_and_skipping_stay_on_the_device(name, options):
    ours, cpu = _beside(TorchRun, name, options | {"max_grad_norm": 1.0}, bad_step=2)
    assert relative_error(_flat(ours), _flat(cpu)) < 2e-5
    assert (ours.opt.skipped_steps, ours.opt.grad_norm) == (1, pytest.approx(cpu.opt.grad_norm))
    assert [float(ours.state(k).get("step", 0)) for k in (0, 1)] == [
        float(cpu.state(k).get("step", 0)) for k in (0, 1)
    ]


@each(
    [
        ("Prodigy", {"lr": 1.0, "d0": 0.01, "slice_p": 3}),
        ("ScheduleFreeAdamW", {}),
        ("AdEMAMix", {"beta3_warmup": 20}),
    ]
)
@pytest.mark.parametrize("clipping", [{}, {"max_grad_norm": 1.0}], ids=str)
def test_shared_scalars_stay_on_the_device(name, options, clipping):
    ours, cpu = _beside(TorchRun, name, options | clipping, bad_step=2 if clipping else None)
    assert relative_error(_flat(ours), _flat(cpu)) < 2e-5


def test_muon_never_waits():
    runs = [
        make("Muon", [torch.zeros(s) for s in SHAPES[:3]], max_grad_norm=1.0)
        for make in (DeviceRun, TorchRun)
    ]
    for grads in zip(*(noise(shape, 3) for shape in SHAPES[:3]), strict=True):
        with mock.patch("adamite.torch.ops._multiplies_bfloat16", return_value=False):
            for run in runs:
                run.step(*grads)
    assert relative_error(*map(_flat, runs)) < 1e-4


@pytest.mark.parametrize("beta2", [0.999, 0.99999])
def test_counts_on_the_device_give_exact_bias_corrections(beta2):
    run = DeviceRun("Adam", [torch.zeros(1)], lr=1.0, betas=(0.9, beta2), skip_nonfinite=True)
    assert run.run([torch.ones(1)] * 3).item() == pytest.approx(-3, rel=2e-6)


@pytest.mark.parametrize("options", [{}, {"max_grad_norm": 1.0}])
def test_torchs_fused_step_is_called(options):
    devices = {DEVICE}
    with (
        mock.patch.dict(delegates._FUNCTIONS) as functions,
        mock.patch.object(delegates, "SKIPS_ON", devices),
    ):
        rule = adamite.rules.Adam
        functions[rule] = functions[rule]._replace(fused_on=devices)
        ours, cpu = _beside(TorchRun, "AdamW", options, bad_step=3 if options else None)
        with Operations() as operations:
            ours.opt.step()
        cpu.opt.step()
    assert operations.names.count("_fused_adamw_") == 1
    assert relative_error(_flat(ours), _flat(cpu)) < 1e-5


@pytest.mark.parametrize(
    ("name", "dtype", "options", "most"),
    [
        ("AdamW", torch.float32, {}, 30),
        ("AdamW", torch.bfloat16, {}, 200),
        ("AdamW", torch.bfloat16, {"max_grad_norm": 1.0}, 200),
        ("AdamW", torch.bfloat16, {"state_bits": 8}, 400),
        ("Lamb", torch.float32, {}, 200),
    ],
)
def test_operations_do_not_grow_with_the_tensors(name, dtype, options, most):
    counts = []
    for tensors in (2, 24):
        run = DeviceRun(name, [torch.ones(8, 768, dtype=dtype)] * tensors, **options)
        run.step(*[torch.ones(8, 768, dtype=dtype)] * tensors)
        run.opt.step()
        with Operations() as operations:
            run.opt.step()
        # torch's foreach step reads each count on the host.
        counts.append(sum(name != "_local_scalar_dense" for name in operations.names))
    assert counts[0] == counts[1] <= most


def test_groups_with_rates_of_their_own_step_together_without_waiting():
    weights = [torch.zeros(3, dtype=torch.bfloat16).to(DEVICE) for _ in range(4)]
    opt = adamite.torch.SGD([{"params": [w], "lr": 2.0**k} for k, w in enumerate(weights)])
    for weight in weights:
        weight.grad = torch.ones_like(weight)
    stand_in.waits.clear()
    for _ in range(3):
        opt.step()
    assert not stand_in.waits
    assert [w.cpu().tolist() for w in weights] == [[-3 * 2.0**k] * 3 for k in range(4)]


def test_a_rate_on_the_device_is_followed_there():
    lr = torch.tensor(0.5).to(DEVICE)
    run = DeviceRun("Adam", [torch.zeros(2), torch.zeros(3)], lr=lr)
    for _ in range(2):
        run.step(torch.ones(2), torch.ones(3))
        lr.mul_(0.5)
    assert_close(_flat(run), torch.full((5,), -0.75, dtype=torch.float64))


def test_weights_that_share_memory_both_step():
    memory = torch.zeros(6).to(DEVICE)
    weights = [memory[:4], memory[2:]]
    opt = adamite.torch.Lion(weights, lr=1.0)
    for weight in weights:
        weight.grad = torch.ones_like(weight)
    for _ in range(2):
        opt.step()
    assert memory.cpu().tolist() == [-2, -2, -4, -4, -2, -2]


def test_state_that_shares_memory_is_refused():
    run = DeviceRun("Adam", [torch.zeros(2), torch.zeros(2)])
    run.step(torch.ones(2), torch.ones(2))
    run.state(1)["exp_avg"] = run.state(0)["exp_avg"]
    with pytest.raises(ValueError, match="overlap in memory"):
        run.opt.step()


def test_steady_steps_place_nothing_again_on_either_engine():
    weights = [torch.zeros(3), torch.zeros(3).to(DEVICE), torch.zeros(3).to(DEVICE)]
    opt = adamite.torch.AdamW(weights, lr=1.0, weight_decay=0)
    for step in range(3):
        for weight in weights:
            weight.grad = torch.ones_like(weight)
        with mock.patch.object(HOST, "view", wraps=HOST.view) as view:
            opt.step()
        assert view.called == (step == 0)
    assert_close(torch.stack([w.cpu() for w in weights]), torch.full((3, 3), -3.0))


def test_one_norm_covers_the_host_and_the_device():
    weights = torch.zeros(1), torch.zeros(1).to(DEVICE)
    opt = adamite.torch.SGD(weights, lr=1.0, max_grad_norm=1.0)
    for value in (4.0, torch.nan):
        weights[0].grad, weights[1].grad = torch.tensor([3.0]), torch.tensor([value]).to(DEVICE)
        opt.step()
    assert [*(w.item() for w in weights), opt.skipped_steps] == pytest.approx([-0.6, -0.8, 1])


@pytest.mark.parametrize("options", [{}, {"max_grad_norm": 1.0}])
@pytest.mark.parametrize("scale_on", [DEVICE, "cpu"])
def test_a_grad_scalers_scale_is_undone_wherever_it_is(options, scale_on):
    run = DeviceRun("SGD", [torch.zeros(1)], lr=1.0, momentum=0.5, fused=True, **options)
    for overflowed in (1.0, 0.0):
        run.opt.grad_scale, run.opt.found_inf = (
            torch.tensor(x).to(scale_on) for x in (8.0, overflowed)
        )
        run.step(torch.tensor([4.0]))
    assert (run.params[0].item(), run.opt.skipped_steps) == (-0.5, 1)


@pytest.mark.parametrize("options", [{}, {"max_grad_norm": 1.0, "state_bits": 8}])
def test_it_steps_and_loads_as_the_default_device(options):
    stream = noise(4096, 4)
    cpu = TorchRun("Adam", [torch.zeros(4096)], **options)
    cpu.run(stream[:2])
    saved = cpu.save()
    with torch.device(DEVICE):
        run = DeviceRun("Adam", [cpu.params[0].clone()], **options)
        run.opt.load_state_dict(saved)
        run.run(stream[2:])
        host = TorchRun("Adam", [cpu.params[0].clone()], **options)
        host.opt.load_state_dict(saved)
        host.run(stream[2:])
        portable = run.opt.state_dict(portable=True)
    cpu.run(stream[2:])
    assert max(relative_error(_flat(x), _flat(cpu)) for x in (run, host)) < 1e-3
    assert portable["state"][0]["step"].device.type == "cpu"
    assert portable["state"][0]["step"] == 4


def test_a_checkpoint_moves_to_the_device_and_back():
    ours, cpu = _beside(TorchRun, "NAdam", {"max_grad_norm": 1.0})
    back = TorchRun("NAdam", [p.cpu() for p in ours.params])
    back.opt.load_state_dict(ours.opt.state_dict())
    ours.opt.load_state_dict(deepcopy(cpu.opt.state_dict()))
    for run in (ours, back, cpu):
        run.step(*(torch.ones(shape) for shape in SHAPES))
    assert max(relative_error(_flat(x), _flat(cpu)) for x in (ours, back)) < 1e-5


def test_a_streak_of_skips_is_reported_without_waiting():
    run = DeviceRun("SGD", [torch.zeros(1)], skip_nonfinite=True)
    with warnings.catch_warnings(record=True, action="always") as caught:
        for _ in range(30):
            run.step(torch.tensor([torch.nan]))
            stand_in.synchronize()
    assert ["parameter 0 of group 0" in str(each.message) for each in caught] == [True]


def test_the_check_finds_the_device(capsys):
    with mock.patch("adamite.check.cases._STEPS", 3):
        assert main(["check", DEVICE, "--no-timings"]) == 0
    assert "Engine: portable, as there are no kernels for standin" in capsys.readouterr().out
