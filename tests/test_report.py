"""`opt.report()`, against what steps really do."""

import json
from copy import deepcopy
from unittest import mock

import pytest
import torch
from table import (
    ONE_OF_EACH,
    NumpyRun,
    TorchRun,
    assert_same,
    each,
    noise,
    snapshot,
    sparse,
    to_numpy,
)
from torch import nn

from adamite.core import mixin
from adamite.torch import AdamW

SHAPES = [(64, 80), (9, 3)]
EVERY_RULE = [
    *ONE_OF_EACH,
    ("Adafactor", {}),
    ("Muon", {}),
    ("AdEMAMix", {}),
    ("ScheduleFreeAdamW", {}),
]


def started(make, name, dtype=torch.float64, **options):
    run = make(name, [torch.randn(shape).to(dtype) for shape in SHAPES], **options)
    for grads in zip(*(noise(shape, 3) for shape in SHAPES), strict=True):
        run.step(*(g.to(dtype) for g in grads))
    return run


def report(run, *grads):
    if isinstance(run, NumpyRun):
        return run.opt.report([*map(to_numpy, grads)] or None)
    for parameter, gradient in zip(run.params, grads or [None] * len(run.params), strict=True):
        parameter.grad = gradient
    return run.opt.report()


def ratios(run, *grads):
    before = [p.clone() for p in run.params]
    run.step(*grads)
    return [float((p - old).norm() / old.norm()) for p, old in zip(run.params, before, strict=True)]


@each([*EVERY_RULE, ("SGD", {"max_grad_norm": 0.1}), ("Prodigy", {"d0": 0.01, "slice_p": 3})])
def test_it_foretells_the_step_and_changes_nothing(fused, name, options):
    run, grads = started(fused, name, **options), [torch.randn(s).double() for s in SHAPES]
    before, groups = snapshot(run), repr(run.opt.param_groups)
    rows = report(run, *grads).parameters
    assert_same(snapshot(run), before)
    assert repr(run.opt.param_groups) == groups
    assert [x.gradient_norm for x in rows] == pytest.approx([float(g.norm()) for g in grads])
    assert [x.update_ratio for x in rows] == pytest.approx(ratios(run, *grads), rel=1e-4)
    assert [(x.engine, x.not_finite) for x in rows] == [
        ("portable" if name == "Muon" else "cpu", ())
    ] * 2


@pytest.mark.parametrize("options", [{}, {"maximize": True}])
def test_without_gradients_adams_moments_tell_of_the_last_step(fused, options):
    run = started(fused, "AdamW", lr=0.01, betas=(0.9, 0.9999), **options)
    for _ in range(200):
        last = ratios(run, *(3 * torch.randn(shape).double() for shape in SHAPES))
    row = report(run).parameters[0]
    assert row.update_ratio == pytest.approx(last[0], rel=0.01)
    assert row.gradient_norm == pytest.approx(3 * 5120**0.5, rel=0.02)
    assert report(started(fused, "SGD")).parameters[0][5:7] == (None, None)


@pytest.mark.parametrize(
    ("dtype", "options", "format", "size"),
    [
        (torch.float32, {}, "float32", 8 * 5120),
        (torch.float32, {"state_bits": 8}, "8-bit", 2 * 5120 + 20 * 16),
        (torch.bfloat16, {"ema_decay": 0.9}, "bfloat16 + residual + average", 9 * 5120),
    ],
)
def test_it_counts_bytes_beside_torchs(fused, dtype, options, format, size):
    found = report(started(fused, "Adam", dtype, **options))
    assert (found.parameters[0].format, found.parameters[0].state_bytes) == (format, size)
    stock = torch.optim.Adam(weights := [torch.zeros(s, dtype=dtype) for s in SHAPES])
    for weight in weights:
        weight.grad = torch.ones_like(weight)
    stock.step()
    held = sum(x.nbytes for entry in stock.state.values() for x in entry.values() if x.ndim)
    assert found.torch_bytes == held
    assert 1e-4 < found.parameters[0].update_ratio < 1e-3


def test_it_names_what_is_not_finite(fused):
    run, grads = started(fused, "Adam"), [torch.full(s, 1e200, dtype=torch.float64) for s in SHAPES]
    assert report(run, *grads).as_dict()["not_finite"] == 0
    run.params[0][0, 0], run.state(1)["exp_avg"][0, 0], grads[1][0, 0] = (
        torch.inf,
        torch.nan,
        torch.nan,
    )
    found = report(run, *grads)
    assert [x.not_finite for x in found.parameters] == [("weight",), ("exp_avg", "gradient")]
    assert "exp_avg, gradient" in str(found)


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
def test_a_sparse_gradient_before_any_step(fused, dtype):
    run, gradient = (
        fused("SparseAdam", [torch.randn(30, 4, dtype=dtype)]),
        sparse((30, 4), 9, dtype=dtype),
    )
    (row,) = report(run, gradient).parameters
    assert (row.state_bytes, row.torch_bytes, len(run.opt.state)) == (0, 0, 0)
    assert row.gradient_norm == pytest.approx(float(gradient.to_dense().norm()))
    assert [row.update_ratio] == pytest.approx(ratios(run, gradient))


def test_the_table_and_the_loggers_names():
    model = nn.Sequential(nn.Linear(2, 500))
    nn.init.ones_(model[0].weight), nn.init.zeros_(model[0].bias)
    opt = AdamW(model.parameters(), weight_decay=0)
    model[0].weight.grad = torch.full((500, 2), 2.0)
    opt.step()
    assert str(opt.report(model)).splitlines() == [
        "State: 8 kB. In torch.optim: 8 kB.",
        "parameter  engine  format   state  gradient  update/weight  not finite",
        "0.weight   cpu     float32  8 kB   6.3e+01   1.0e-03",
        "0.bias     cpu     float32  0 B    -         -",
    ]
    assert [x.name for x in opt.report().parameters] == ["0.0", "0.1"]
    named = AdamW(model.named_parameters()).report().as_dict()
    assert json.loads(json.dumps(named))["update_ratio/0.weight"] == pytest.approx(
        1.01e-3, rel=1e-2
    )


def test_each_parameter_is_measured_once_and_only_when_asked():
    with mock.patch.object(mixin, "measure", wraps=mixin.measure) as measure:
        run = started(TorchRun, "Adam")
        assert not measure.called
        deepcopy(run.opt).report()
    assert measure.call_count == len(SHAPES)


def test_a_quantised_weight_is_left_out():
    named = [("base", torch.zeros(4, dtype=torch.uint8)), ("adapter", torch.zeros(4))]
    assert [row.name for row in AdamW(named).report().parameters] == ["adapter"]
