"""A GPU kernel is tried on scratch tensors before it touches a user's weights."""

import re
import warnings
from unittest import mock

import numpy as np
import pytest
import torch
from table import DEVICE, ON_DEVICE, ONE_OF_EACH, TorchRun, each
from torch.testing import assert_close

from adamite import rules
from adamite.engines.triton import engine, kernels, source
from adamite.spec import Settings
from adamite.torch import trial
from adamite.torch.host import HOST

pytestmark = ON_DEVICE


@pytest.fixture(autouse=True)
def _nothing_tried_yet():
    """Without a GPU, the CPU counts as one, and Triton's interpreter runs the kernels."""
    with (
        mock.patch.multiple(trial, TRITON_ON={DEVICE}, _passed=set(), _failures={}),
        np.errstate(all="ignore"),
    ):
        yield
    for kernel in (kernels.elementwise, kernels.prepare, kernels.write_words):
        kernel.cache_clear()


def _run(name="Adam", dtype=torch.float32, gradient=None, **options):
    """Two steps of 0.25. Gives the weights, the warnings, and whether kernels ran on them."""
    weights = torch.zeros(4500, dtype=dtype, device=DEVICE)
    run = TorchRun(name, [weights], **options | {"lr": 0.25})
    with warnings.catch_warnings(record=True, action="always") as caught:
        run.run([torch.ones_like(weights, dtype=gradient)] * 2)
    said = [str(each.message) for each in caught if "adamite" in str(each.message)]
    on_kernels = isinstance(run.opt._stepper.plan.engines[0], engine.TritonEngine)
    return weights.cpu(), said, on_kernels


@each([*ONE_OF_EACH, ("Prodigy", {"slice_p": 3}), ("ScheduleFreeAdamW", {}), ("AdEMAMix", {})])
@pytest.mark.parametrize(("dtype", "bits"), [(torch.float32, None), (torch.bfloat16, 8)], ids=str)
def test_right_kernels_pass(name, options, dtype, bits):
    options = options | {"state_bits": bits, "max_grad_norm": 1.0}
    options |= {} if name == "ScheduleFreeAdamW" else {"ema_decay": 0.5}
    assert _run(name, dtype, **options)[1:] == ([], True)


def test_each_kernel_is_tried_once():
    with mock.patch.object(trial, "_compare", wraps=trial._compare) as compare:
        for dtype in (torch.float32, torch.float32, torch.bfloat16):
            _run(dtype=dtype)
        _run(gradient=torch.float16)
    assert [(c.args[1].weight, c.args[1].gradient) for c in compare.call_args_list] == [
        ("float32", "float32"),
        ("bfloat16", "bfloat16"),
        ("float32", "float16"),
    ]


def _spoilt(kind, old, new):
    write = getattr(source, kind)
    getattr(kernels, kind).cache_clear()
    return mock.patch.object(source, kind, lambda *given: write(*given).replace(old, new))


@pytest.mark.parametrize(
    ("kind", "old", "new", "cause"),
    [
        ("elementwise", "tl.sqrt_rn(", "1.01 * tl.sqrt_rn(", "disagrees .* with whole tiles"),
        ("elementwise", "while left > 0", "while left > 511", "disagrees .* with a tail"),
        ("elementwise", "mask=element < left", "mask=element <= left", "wrote outside"),
        ("elementwise", "tl.program_id(0)", "tl.no_such_thing(0)", "no_such_thing"),
        ("prepare", "tl.exp(", "0.9 * tl.exp(", "disagrees"),
        ("write_words", "target + 7,", "target + 6,", "wrong table"),
    ],
)
def test_a_wrong_kernel_gives_way_to_the_portable_engine(kind, old, new, cause):
    with _spoilt(kind, old, new):
        weights, (said,), on_kernels = _run(capturable=True)
        assert _run("SGD")[1:] == ([], False)
    assert_close(weights, torch.full_like(weights, -0.5))
    assert not on_kernels
    assert re.search(cause, said)


def test_a_launcher_that_cannot_be_built_gives_way_too():
    with mock.patch.object(engine._Launch, "run", side_effect=RuntimeError("no C compiler")):
        weights, (said,), _ = _run()
    assert_close(weights, torch.full_like(weights, -0.5))
    assert "portable engine" in said
    assert "no C compiler" in trial.why_not_triton(weights.to(DEVICE).device)


def test_a_kernel_for_another_gradient_may_fail_alone():
    _run()
    with _spoilt("elementwise", "tl.sqrt_rn(", "2 * tl.sqrt_rn("):
        weights, said, _ = _run(gradient=torch.float16)
    assert_close(weights, torch.full_like(weights, -0.5))
    assert len(said) == 1


def test_no_trial_runs_during_capture():
    program = Settings(rules.Adam()).program("float32", 1)
    with (
        mock.patch.object(trial, "capturing", return_value=True),
        pytest.raises(RuntimeError, match="before capturing"),
    ):
        trial.passes(HOST, program, torch.device(DEVICE))


@pytest.mark.parametrize(("name", "loaded"), [("SGD", True), ("Adagrad", True), ("Adam", False)])
def test_the_capture_kernel_is_loaded_by_an_ordinary_step_if_capture_is_allowed(name, loaded):
    with mock.patch.object(engine, "write_words", wraps=engine.write_words) as write_words:
        _run(name)
    assert write_words.called == loaded
