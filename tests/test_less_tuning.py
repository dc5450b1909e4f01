"""Prodigy, schedule-free AdamW and AdEMAMix, against their packages."""

import io
import itertools
from copy import deepcopy

import numpy as np
import prodigyopt
import pytest
import schedulefree
import torch
from table import (
    NumpyRun,
    Oracle,
    TorchRun,
    assert_same,
    each,
    gradients,
    noise,
    relative_error,
    snapshot,
    sparse,
)
from torch.testing import assert_close

import adamite
import adamite.torch

SHAPES = [(5, 7), (), (0, 2), (1300,)]
PRODIGY = [
    ("Prodigy", {}),
    ("Prodigy", {"slice_p": 11, "weight_decay": 0.1, "use_bias_correction": True, "d0": 1e-3}),
    (
        "Prodigy",
        {"betas": (0.0, 0.9), "beta3": 0.8, "weight_decay": 0.1, "decouple": False, "lr": 0.5}
        | {"safeguard_warmup": True, "d_coef": 2.0, "growth_rate": 1.3},
    ),
]
SCHEDULE_FREE = [
    ("ScheduleFreeAdamW", {}),
    ("ScheduleFreeAdamW", {"weight_decay": 0.1, "warmup_steps": 5, "r": 1.0, "weight_lr_power": 0}),
]
ADEMAMIX = [
    ("AdEMAMix", {}),
    ("AdEMAMix", {"alpha": 8.0, "alpha_warmup": 6, "beta3_warmup": 9, "weight_decay": 0.1}),
]
ALL = [*PRODIGY, *SCHEDULE_FREE, *ADEMAMIX]
ONE_OF_EACH = [PRODIGY[1], SCHEDULE_FREE[0], ADEMAMIX[1]]


class PaperAdEMAMix(torch.optim.Optimizer):
    """The paper's algorithm. test_optax_relatives.py has optax's for an oracle."""

    def __init__(self, params, lr=1e-3, alpha=5.0, alpha_warmup=1, beta3_warmup=1, weight_decay=0):
        super().__init__(params, {"lr": lr})
        self.options = alpha, alpha_warmup, beta3_warmup, weight_decay

    def step(self):
        (group,), (alpha, alpha_warmup, beta3_warmup, decay) = self.param_groups, self.options
        for p in (p for p in group["params"] if p.grad is not None):
            t, m, n, v = self.state[p].get("all", (0, 0, 0, 0))
            t, done = t + 1, min((t + 1) / beta3_warmup, 1)
            first, last = np.log(0.9), np.log(0.9999)
            beta3 = np.exp(first * last / ((1 - done) * last + done * first))
            m, n = 0.9 * m + 0.1 * p.grad, beta3 * n + (1 - beta3) * p.grad
            v = 0.999 * v + 0.001 * p.grad**2
            mixed = m / (1 - 0.9**t) + alpha * min(t / alpha_warmup, 1) * n
            p -= group["lr"] * (mixed / ((v / (1 - 0.999**t)).sqrt() + 1e-8) + decay * p)
            self.state[p]["all"] = t, m, n, v


class Package(Oracle):
    class module:
        Prodigy, AdEMAMix = prodigyopt.Prodigy, PaperAdEMAMix

        def ScheduleFreeAdamW(params, **options):
            opt = schedulefree.AdamWScheduleFree(params, **options)
            opt.train()
            return opt


def weights(shapes=SHAPES, dtype=torch.float64):
    generator = torch.Generator().manual_seed(1)
    return [torch.randn(shape, generator=generator).to(dtype) for shape in shapes]


def descend(run, steps, first=0):
    """On noisy quadratics, as Prodigy needs gradients that follow the weights."""
    for step in range(first, first + steps):
        errors = [noise(p.shape, 1, step)[0] for p in run.params]
        run.step(
            *(
                p.to(torch.promote_types(p.dtype, torch.float32)) - 3 + e
                for p, e in zip(run.params, errors, strict=True)
            )
        )
    return run.params


@each(ALL)
def test_weights_follow_the_package(make, name, options):
    runs = [each(name, weights(), **options) for each in (make, Package)]
    for run, step in itertools.product(runs, range(12)):
        grads = [p - 3 + noise(p.shape, 1, step)[0] for p in run.params]
        grads[0] = None if step % 3 == 1 else grads[0]
        run.step(*grads)
    assert_close(*(run.params for run in runs), rtol=1e-11, atol=1e-12)
    for key in runs[0].opt.rule.shared:
        assert float(runs[0].opt.param_groups[0][key]) == pytest.approx(
            runs[1].opt.param_groups[0][key]
        )


@each(ONE_OF_EACH)
def test_a_long_run_follows_the_package(fast, name, options):
    # Under gradients that never turn, Prodigy's d would grow without end.
    options = options | ({"growth_rate": 1.001} if name == "Prodigy" else {})
    stream = list(gradients(301, 3000))
    exact = Package(name, weights([301]), **options).run(stream)
    assert_close(fast(name, weights([301]), **options).run(stream), exact, rtol=1e-9, atol=1e-11)
    ours = fast(name, weights([301], torch.float32), **options).run(stream)
    assert relative_error(ours, exact) < 1e-4


FORMATS = [(torch.bfloat16, None), (torch.float16, 8), (torch.float32, 4)]


@each(ONE_OF_EACH)
@pytest.mark.parametrize(("dtype", "bits"), FORMATS, ids=str)
def test_compact_formats_follow_float64_and_resume_exactly(fused, name, options, dtype, bits):
    start, options = weights([(70, 64), 9], dtype), options | {"max_grad_norm": 50.0}
    options |= {} if name == "Prodigy" else {"lr": 0.01}
    exact = descend(TorchRun(name, [p.double() for p in start], **options), 60)
    first = fused(name, [p.clone() for p in start], state_bits=bits, **options)
    descend(first, 30)
    second = fused(name, [p.clone() for p in first.params], state_bits=bits, **options)
    second.opt.load_state_dict(first.save())
    for run in (first, second):
        descend(run, 30, 30)
    assert_same(snapshot(first), snapshot(second))
    error = relative_error(first.params[0].double() - start[0], exact[0] - start[0])
    assert error < (0.1 if bits == 4 else 0.03)


@each(ONE_OF_EACH)
def test_engines_agree_in_a_compact_format_and_skip_together(make, name, options):
    options = options | {"state_bits": 8, "skip_nonfinite": True}
    runs = [
        each(name, [w.t() for w in weights([(70, 64), 9, 9], torch.bfloat16)], **options)
        for each in (make, TorchRun)
    ]
    descend(runs[0], 2)
    before = (
        snapshot(runs[0]),
        [float(runs[0].opt.param_groups[0][k]) for k in runs[0].opt.rule.shared],
    )
    runs[0].step(*(torch.full(p.shape, torch.nan) for p in runs[0].params))
    assert_same(snapshot(runs[0]), before[0])
    assert [float(runs[0].opt.param_groups[0][k]) for k in runs[0].opt.rule.shared] == before[1]
    assert relative_error(descend(runs[0], 2, 2)[0], descend(runs[1], 4)[0].double()) < 1e-3


@each([*PRODIGY[:2], SCHEDULE_FREE[1]])
def test_checkpoints_go_both_ways(name, options):
    def start():
        kernel, *others = weights([(4, 3, 2, 2), (5, 7), 3])
        return [
            kernel.contiguous(memory_format=torch.channels_last),
            *others,
            torch.zeros(6).double(),
        ]

    expected = descend(Package(name, start(), **options), 12)
    run, saved = Package(name, start(), **options), None
    for leg, make in enumerate((Package, TorchRun, Package)):
        run = make(name, run.params, **options)
        if saved:
            run.opt.load_state_dict(torch.load(io.BytesIO(saved.getvalue()), weights_only=True))
        descend(run, 4, 4 * leg)
        wanted = {"portable": True} if make is TorchRun else {}
        torch.save(run.opt.state_dict(**wanted), saved := io.BytesIO())
    assert_close(run.params, expected, rtol=1e-10, atol=1e-12)


@each(ONE_OF_EACH)
def test_a_sparse_gradient_is_a_dense_one(fused, name, options):
    runs = [each(name, weights([(300, 9)]), **options) for each in (fused, Package)]
    for gradient in (sparse((300, 9), 200) for _ in range(4)):
        runs[0].step(gradient)
        runs[1].step(gradient.to_dense())
    assert_close(*(run.params for run in runs))


@pytest.mark.parametrize("engine", [None, "portable"])
def test_samples_line_up_across_chunks_and_threads(engine):
    torch.set_num_threads(2)
    options = {"slice_p": 11, "d0": 0.01}
    ours = NumpyRun("Prodigy", weights([(401, 503)]), engine=engine, **options)
    exact = Package("Prodigy", weights([(401, 503)]), **options)
    assert_close(descend(ours, 4), descend(exact, 4))
    assert_close(ours.state()["s"], exact.state()["s"])


def test_prodigys_state_with_8_bits_and_slices_is_under_3_bytes():
    run = TorchRun("Prodigy", weights([(512, 512)], torch.float32), state_bits=8, slice_p=11)
    descend(run, 1)
    assert sum(x.nbytes for x in run.state().values()) < 2.8 * 512**2


def test_prodigy_finds_its_rate_from_bfloat16_weights():
    runs = [TorchRun("Prodigy", weights([5000], x)) for x in (torch.bfloat16, torch.float64)]
    for run in runs:
        descend(run, 100)
    assert runs[0].opt.found_lr == pytest.approx(runs[1].opt.found_lr, rel=0.3)
    assert (runs[0].params[0].float().mean() - 3).abs() < 0.1


def test_prodigy_waits_through_a_rate_of_zero_and_zero_gradients(fused):
    runs = [each("Prodigy", weights()) for each in (fused, Package)]
    for run in runs:
        run.step(*(torch.zeros_like(p) for p in run.params))
        for step, rate in enumerate((0.0, 0.5, 1.0, 1.0, 0.0, 1.0)):
            run.opt.param_groups[0]["lr"] = rate
            descend(run, 1, step)
    assert_close(*(run.params for run in runs), rtol=1e-12, atol=0)
    assert runs[0].opt.param_groups[0]["k"] == runs[1].opt.param_groups[0]["k"] == 4


def test_prodigys_groups_share_one_rate_and_a_new_group_takes_it_up():
    a, b, frozen, late = params = weights([9, 9, 9, 9])
    opt = adamite.torch.Prodigy([{"params": [frozen], "lr": 0.0}, {"params": [a]}, {"params": [b]}])
    exact = Package("Prodigy", weights([9, 9]))
    for _ in range(20):
        for p in params:
            p.grad = p - 3
        opt.step()
        exact.step(*(p - 3 for p in exact.params))
    assert_close([a, b, frozen], [*exact.params, weights([9, 9, 9])[2]])
    opt.add_param_group({"params": [late]})
    found = exact.opt.param_groups[0]["d"]
    assert [group["d"] for group in opt.param_groups] == pytest.approx([found] * 4)


def test_each_schedule_free_group_has_its_own_average():
    runs = [each("ScheduleFreeAdamW", weights([9])) for each in (TorchRun, Package)]
    for run in runs:
        descend(run, 3)
        run.params += weights([5])
        run.opt.add_param_group({"params": run.params[1:], "lr": 0.1, "warmup_steps": 3})
        run.opt.train()
        descend(run, 5)
        run.opt.eval()
    assert_close(*(run.params for run in runs))


@pytest.mark.parametrize(
    "dtype", [torch.float32, torch.bfloat16, torch.float16, torch.complex64], ids=str
)
def test_switching_modes_loses_nothing_and_either_mode_resumes(fused, dtype):
    def start(params):
        return fused("ScheduleFreeAdamW", [p.clone() for p in params], lr=0.1)

    plain, switched = (start(weights([(30, 20), ()], dtype)) for _ in range(2))
    descend(plain, 20)
    for leg in range(4):
        descend(switched, 5, 5 * leg)
        trained = switched.params[0].clone()
        if leg % 2:
            switched.opt.eval()
            switched.opt.eval()
            assert not torch.equal(switched.params[0], trained)
        saved, switched = switched.save(), start(switched.params)
        switched.opt.load_state_dict(saved)
        if leg % 2:
            with pytest.raises(RuntimeError, match="not in train mode"):
                descend(switched, 1)
        switched.opt.train()
    assert_same(snapshot(switched), snapshot(plain))


def test_the_average_of_half_precision_weights_is_rounded_once():
    runs = [
        TorchRun("ScheduleFreeAdamW", [w.to(x) for w in weights([2000], torch.bfloat16)])
        for x in (torch.bfloat16, torch.float64)
    ]
    for run in runs:
        run.run(noise(2000, 200))
        run.opt.eval()
    assert (runs[0].params[0] == runs[1].params[0].bfloat16()).float().mean() > 0.9


def test_a_weight_that_is_set_in_eval_mode_is_the_new_average():
    ours, exact = (each("ScheduleFreeAdamW", weights(), lr=0.1) for each in (TorchRun, Package))
    for run in (ours, exact):
        descend(run, 5)
        run.opt.eval()
        run.params[0][2:] = 7
    loaded = TorchRun("ScheduleFreeAdamW", deepcopy(exact.params))
    loaded.opt.load_state_dict(exact.save())
    for run in (ours, exact, loaded):
        run.opt.train()
    assert_close(ours.params, exact.params)
    assert_close(loaded.params, exact.params)


@pytest.mark.parametrize("bits", [16, 8, 4])
def test_the_slow_average_stays_unbiased(bits):
    steady, steps = torch.linspace(0.5, 2, 4096), 10_000
    run, errors = TorchRun("AdEMAMix", [torch.zeros(4096)], state_bits=bits), noise(4096, 97)
    exact = torch.zeros(4096, dtype=torch.float64)
    for step in range(steps):
        run.step(gradient := steady + errors[step % 97])
        exact += 1e-4 * (gradient - exact)
    ratio = run.state()["exp_avg_slow"] / exact
    assert abs(ratio.mean() - 1) < 0.003
    assert ratio.std() < 0.06


@pytest.mark.parametrize(
    ("name", "options", "words"),
    [
        ("Prodigy", {"slice_p": 0}, "slice_p must be a positive integer"),
        ("Prodigy", {"d0": 0.0}, "d0 must be positive"),
        ("ScheduleFreeAdamW", {"betas": (0.0, 0.9)}, r"betas\[0\] must be positive"),
        ("AdEMAMix", {"betas": (0.9, 0.999)}, "betas must be three numbers"),
        ("AdEMAMix", {"alpha": -1.0}, "alpha must be finite and not negative"),
    ],
)
def test_bad_options_are_refused(fused, name, options, words):
    with pytest.raises(ValueError, match=words):
        fused(name, weights(), **options)


def test_what_cannot_work_is_refused():
    weight = torch.ones(30, requires_grad=True)
    with pytest.raises(ValueError, match="cannot be an update_rule"):
        adamite.torch.AdamW([{"params": [weight], "update_rule": "ScheduleFreeAdamW"}])
    with pytest.raises(ValueError, match="cannot be lazy"):
        adamite.torch.Prodigy([{"params": [weight], "lazy": True}])
    with pytest.raises(ValueError, match="cannot work with step_in_backward"):
        adamite.torch.Prodigy([weight]).step_in_backward()
    run = TorchRun("Prodigy", weights([30]), slice_p=11)
    descend(run, 1)
    run.opt.param_groups[0]["slice_p"] = 2
    with pytest.raises(ValueError, match=r"'s' has shape \(3,\), not \(15,\)"):
        descend(run, 1)
