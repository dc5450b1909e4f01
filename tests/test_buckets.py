"""Like parameters are checked, planned and loaded in bulk. None may notice."""

import weakref
from unittest import mock

import pytest
import torch
from table import ONE_OF_EACH, TorchRun, assert_same, each, snapshot

import adamite.torch
from adamite.core.placement import Placer
from adamite.core.state import FoundState

STORAGE = pytest.mark.parametrize(
    ("dtype", "storage"),
    [
        (torch.float32, {}),
        (torch.complex64, {"state_bits": 16}),
        (torch.float16, {"state_bits": 8, "ema_decay": 0.9}),
    ],
    ids=str,
)


def weights(dtype, count=4):
    torch.manual_seed(0)
    return [torch.randn(70, 60).to(dtype).t() for _ in range(count)]


def assert_each_as_if_alone(together, alone):
    for index, run in enumerate(alone):
        assert torch.equal(together.params[index], run.params[0])
        assert together.state(index).keys() == run.state().keys()
        for key, value in run.state().items():
            assert torch.equal(torch.as_tensor(together.state(index)[key]), torch.as_tensor(value))


@STORAGE
def test_a_bucket_step_as_they_would_alone(make, dtype, storage):
    together = make("NAdam", weights(dtype), **storage)
    alone = [make("NAdam", [w], **storage) for w in weights(dtype)]
    wide = torch.promote_types(dtype, torch.float64)
    forms = {
        "-": lambda g: None,
        "=": lambda g: g,
        "c": lambda g: g.contiguous(),
        "w": lambda g: g.to(wide),
        "s": lambda g: g.to(wide).to_sparse(),
    }
    for letters in ("-=-=", "s=c=", "====", "=w=s", "cc-c", "w==="):
        gradients = [forms[letter](torch.randn(70, 60).to(dtype).t()) for letter in letters]
        together.step(*gradients)
        for run, gradient in zip(alone, gradients, strict=True):
            run.step(gradient)
    assert_each_as_if_alone(together, alone)


@each(ONE_OF_EACH)
@STORAGE
@pytest.mark.parametrize("receiver", [{}, {"state_bits": 32, "residual_bits": 16}], ids=str)
def test_a_bucket_load_as_they_would_alone(name, options, dtype, storage, receiver):
    def resumed(params, gradients):
        first = TorchRun(name, params, **options, **storage)
        first.step(*gradients)
        second = TorchRun(name, params, **options, **storage | receiver)
        second.opt.load_state_dict(first.opt.state_dict())
        before = snapshot(first)[len(params) :]
        second.step(*gradients)
        assert_same(snapshot(first)[len(params) :], before)
        return second

    gradients = [w.flip(0) for w in weights(dtype)]
    alone = [resumed([w], [g]) for w, g in zip(weights(dtype), gradients, strict=True)]
    assert_each_as_if_alone(resumed(weights(dtype), gradients), alone)


def test_a_bucket_keep_their_own_groups_options():
    params = [torch.zeros(5) for _ in range(4)]
    chosen = [(0.1, 0.0), (0.2, 0.0), (0.1, 3.0), (0.1, 3.0)]
    opt = adamite.torch.Adagrad(
        [
            {"params": [p], "lr": lr, "initial_accumulator_value": start}
            for p, (lr, start) in zip(params, chosen, strict=True)
        ]
    )
    opt.state.clear()
    for parameter in params:
        parameter.grad = torch.ones(5)
    opt.step()
    assert [p[0].item() for p in params] == pytest.approx([-0.1, -0.2, -0.05, -0.05])


def test_the_norm_does_not_depend_on_which_are_buckets():
    norms = []
    for kind in (torch.Tensor, type("Unusual", (torch.Tensor,), {})):
        torch.manual_seed(0)
        params = [torch.zeros(30 + k % 3).double().as_subclass(kind) for k in range(60)]
        run = TorchRun("Adam", params, max_grad_norm=1.0)
        run.step(*(10.0 ** (k % 5) * torch.randn(30 + k % 3).double() for k in range(60)))
        norms.append(run.opt.grad_norm)
    assert norms[0] == norms[1]


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda s: s[2]["step"].fill_(-1), "parameter 2 of group 0: its 'step' is -1"),
        (lambda s: s[2].update(exp_avg=torch.zeros(4)), "parameter 2 of group 0: its 'exp_avg'"),
        (lambda s: [s[k].update(format_version=torch.tensor(2 + k // 2)) for k in s], "version 3"),
    ],
)
def test_a_checkpoint_with_one_bad_member_is_refused(spoil, message):
    run = TorchRun("Adam", [torch.zeros(8) for _ in range(3)])
    run.step(*[torch.ones(8)] * 3)
    saved, before = run.save(), snapshot(run)
    spoil(saved["state"])
    with pytest.raises(ValueError, match=message):
        run.opt.load_state_dict(saved)
    assert_same(snapshot(run), before)


def test_a_bucket_that_share_state_are_refused():
    run = TorchRun("Adam", [torch.zeros(8) for _ in range(4)])
    run.step(*[torch.ones(8)] * 4)
    run.opt.state[run.params[3]]["exp_avg"] = run.opt.state[run.params[2]]["exp_avg_sq"]
    with pytest.raises(ValueError, match=r"of parameter [23] .* of parameter [23] .* overlap"):
        run.step(*[torch.ones(8)] * 4)


def test_a_late_first_gradient_does_not_recheck_every_parameter(fused):
    run, ones = fused("Adam", [torch.zeros(8) for _ in range(200)]), torch.ones(8)
    run.step(*[ones] * 199, None)
    with mock.patch.object(
        FoundState, "check", autospec=True, side_effect=FoundState.check
    ) as check:
        run.step(*[ones] * 200)
    assert check.call_count == 1
    assert [run.state(k)["step"].item() for k in (0, 198, 199)] == [2, 2, 1]


def test_loading_frees_the_old_state():
    run = TorchRun("Adam", [torch.zeros(8) for _ in range(3)])
    run.step(*[torch.ones(8)] * 3)
    old = [weakref.ref(entry["exp_avg"]) for entry in run.opt.state.values()]
    run.opt.load_state_dict(run.save())
    assert [ref() for ref in old] == [None] * 3


@pytest.mark.parametrize("name", ["Adam", "Adagrad"])
def test_state_is_in_the_order_of_the_parameters(name):
    run = TorchRun(name, [torch.zeros(2 + k % 2) for k in range(6)])
    run.step(*map(torch.ones_like, run.params))
    assert list(run.opt.state_dict()["state"]) == list(range(6))
    run.opt.load_state_dict(run.save())
    assert list(run.opt.state_dict()["state"]) == list(range(6))


@pytest.mark.parametrize("mode", [torch.inference_mode, lambda: torch.device("meta")])
@pytest.mark.parametrize("shape", [(), (0, 3), (1, 3, 1), (2,) * 6, (2,) * 7])
def test_a_bucket_of_odd_shapes_in_torchs_modes(shape, mode):
    run, ones = TorchRun("Adam", [torch.zeros(shape) for _ in range(3)]), torch.ones(shape)
    with mode():
        run.step(ones, ones, ones)
        run.opt.load_state_dict(run.save())
    run.step(ones, ones, ones)
    assert all(torch.allclose(p, -2e-3 * ones) for p in run.params)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.complex64], ids=str)
@pytest.mark.parametrize(
    "storage", [{}, {"state_bits": 16, "ema_decay": 0.5}, {"state_bits": 8}], ids=str
)
def test_different_shapes_step_and_load_as_they_would_alone(fused, dtype, storage):
    shapes = [(3,), (1,), (5000,), (40,), (2, 9), (9, 2), (70, 70), (1, 1), (4, 3)]

    def resumed(params):
        runs = [fused("Adam", params, **storage) for _ in "ab"]
        runs[0].step(*(p.flip(0).clone() for p in params))
        runs[1].opt.load_state_dict(runs[0].save())
        for form in (torch.clone, lambda p: p.t().contiguous().t()):
            runs[1].step(*(form(p.flip(0)) for p in params))
        return runs[1]

    start = [torch.randn(shape).to(dtype) for shape in shapes]
    alone = [resumed([p.clone()]) for p in start]
    assert_each_as_if_alone(resumed(start), alone)


def test_many_shapes_are_checked_once(fused):
    run = fused("Adam", [torch.zeros(2 + k) for k in range(50)])
    with mock.patch.object(
        FoundState, "check", autospec=True, side_effect=FoundState.check
    ) as check:
        run.step(*map(torch.ones_like, run.params))
    assert check.call_count == 1


@pytest.mark.parametrize("change", ["note", "limit", "data", "few"])
def test_a_small_change_checks_only_its_own_rows(change):
    run = TorchRun("Adam", [torch.zeros(8) for _ in range(300)], lr=1.0, max_grad_norm=1e3)
    gradients = [torch.ones(8)] * 300
    for _ in range(2):
        run.step(*gradients)
        run.state(7)["note"] = torch.ones(8)
    plan = run.opt._stepper.plan
    with mock.patch.object(Placer, "check", autospec=True, side_effect=Placer.check) as check:
        for step in range(3):
            if change == "note":
                run.state(7)["note"] = torch.ones(8)
            elif change == "limit":
                run.opt.param_groups[0]["max_grad_norm"] += 1
            elif change == "data":
                run.params[7].data = run.params[7].data.clone()
            run.step(
                *(g if change != "few" or k in (7, step) else None for k, g in enumerate(gradients))
            )
    assert [call.args[1] for call in check.call_args_list] == [[7]] * 3 * (change == "data")
    assert run.opt._stepper.plan is plan
    assert run.params[7][0].item() == pytest.approx(-5, abs=1e-4)


def test_a_few_gradients_among_many_are_all_found():
    class Lazy(torch.Tensor):
        grad = property(lambda _: torch.ones(1))

    params = [torch.nn.Parameter(torch.zeros(1)) if k % 2 else torch.zeros(1) for k in range(600)]
    opt = adamite.torch.SGD([*params, lazy := torch.zeros(1).as_subclass(Lazy)], lr=1.0)
    for start in range(5):
        for parameter in params[start::97]:
            parameter.grad = torch.ones(1)
        opt.step()
        for parameter in params:
            parameter.grad = None
    assert [-int(p.item()) for p in params] == [int(k % 97 < 5) for k in range(600)]
    assert lazy == -5


def test_memory_that_an_idle_parameter_has_left_can_be_used_again():
    memory = torch.zeros(8)
    run = TorchRun("SGD", [memory[:4], torch.zeros(4), torch.zeros(4)], lr=1.0)
    run.step(*[torch.ones(4)] * 3)
    run.params[0].data = torch.zeros(4)
    run.step(None, memory[:4], None)
    run.params[2].data = memory[2:6]
    run.step(None, None, torch.ones(4))
    run.step(torch.ones(4), None, None)
    assert [p.tolist() for p in run.params] == [[-1] * 4, [0] * 4, [-2, -2, -1, -1]]
