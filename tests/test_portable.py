"""The portable engine's own concerns. The shared tests also run on it, through `make`."""

import gc
import subprocess
import sys
import weakref
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from stand_in import Operations
from table import (
    CONFIGS,
    ONE_OF_EACH,
    Oracle,
    PortableNumpyRun,
    PortableRun,
    TorchRun,
    each,
    gradients,
    relative_error,
    sparse,
)
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves

import adamite.torch
from adamite.engines.portable.arrays import NumpyOps
from adamite.engines.portable.batches import _boxes
from adamite.torch.ops import TorchOps


def test_a_device_without_float64_or_addresses(pytestconfig):
    command = [sys.executable, "-m", "pytest", "-q", Path(__file__).with_name("on_stand_in.py")]
    command += ["--sample"] * pytestconfig.getoption("--sample")
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.fixture
def _small_chunks():
    with mock.patch.object(TorchOps, "chunk", 2048), mock.patch.object(NumpyOps, "chunk", 2048):
        yield


def _awkward(dtype):
    """Tensors that are packed, alone or in slabs; and dense, transposed or with gaps."""
    shapes = (3,), (100, 3), (0, 2), (), (700,), (1500,), (33, 200)
    plain = [torch.randn(shape).to(dtype) for shape in shapes]
    big = torch.randn(3, 2, 50, 70).to(dtype)
    return [
        *plain,
        big[0].permute(2, 0, 1),
        big[1, :, ::2],
        big[2, :, :5, :9],
        plain[1].t().clone(),
    ]


@pytest.mark.usefixtures("_small_chunks")
@each(ONE_OF_EACH)
@pytest.mark.parametrize("make", [PortableRun, PortableNumpyRun])
@pytest.mark.parametrize(("dtype", "bits"), [(torch.float32, None), (torch.bfloat16, 8)], ids=str)
def test_batches_of_any_layout_follow_the_kernels(name, options, make, dtype, bits):
    options = options | {"lr": 0.05, "state_bits": bits, "max_grad_norm": 5.0, "ema_decay": 0.9}
    results = []
    for each_make in (make, TorchRun):
        torch.manual_seed(0)
        run = each_make(name, _awkward(dtype), **options)
        start = [p.double() for p in run.params]
        for step in range(5):
            grads = [(0.5 + torch.randn(p.shape)).to(dtype) for p in run.params]
            grads[step] = None
            run.step(*grads)
        results.append([p.double() - x for p, x in zip(run.params, start, strict=True)])
    for ours, theirs in zip(*results, strict=True):
        assert (ours - theirs).norm() <= (0.01 if bits else 1e-5) * theirs.norm() + 1e-6


@pytest.mark.usefixtures("_small_chunks")
@each(CONFIGS)
@pytest.mark.parametrize("clip", [None, 1e3])
def test_torchs_own_operations_take_the_steps_that_they_can(name, options, clip):
    shapes = (5000,), (30, 7), (1,)
    ours = TorchRun(
        name, [torch.zeros(s) for s in shapes], engine="portable", max_grad_norm=clip, **options
    )
    exact = Oracle(name, [torch.zeros(shape, dtype=torch.float64) for shape in shapes], **options)
    for step, grads in enumerate(zip(*(gradients(shape, 60) for shape in shapes), strict=True)):
        grads = [grads[0], grads[1] if step % 2 else None, grads[2]]
        given = [g if g is None else g.clone() for g in grads]
        with Operations() as operations:
            ours.step(*given)
        assert_close(given, grads, rtol=0, atol=0)
        norm = torch.cat([g.flatten().double() for g in grads if g is not None]).norm()
        scale = min(1, (clip or torch.inf) / (norm + 1e-6))
        exact.step(*(g if g is None else g.double() * scale for g in grads))
    assert max(map(relative_error, ours.params, exact.params)) < 2e-5
    differs = options.get("centered") or options.get("dampening")
    assert any(
        x.startswith(("_fused", "_foreach_addc", "_foreach_add_")) for x in operations.names
    ) != bool(differs)


def test_a_skipped_step_is_not_handed_to_torch():
    run = TorchRun("Adam", [torch.zeros(2)], engine="portable", skip_nonfinite=True)
    run.step(torch.tensor([1, torch.inf]))
    assert (run.params[0].tolist(), run.state()["step"], run.opt.step_skipped) == ([0, 0], 0, True)


@pytest.mark.parametrize(
    ("dtype", "bits", "most"),
    [
        (torch.float32, None, 20),
        (torch.bfloat16, None, 200),
        (torch.float32, 8, 400),
        (torch.bfloat16, 8, 400),
    ],
)
def test_operations_on_192_lora_tensors(dtype, bits, most):
    weights = [torch.ones(shape, dtype=dtype) for shape in [(8, 768), (768, 8)] * 96]
    run = TorchRun("AdamW", weights, engine="portable", state_bits=bits)
    run.step(*map(torch.ones_like, weights))
    with Operations() as operations:
        run.opt.step()
    assert len(operations.names) <= most


class _Largest(Operations):
    size = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        if not op.is_view and not op._schema.is_mutable:
            made = [x for x in tree_leaves(result) if isinstance(x, torch.Tensor)]
            self.size = max(self.size, sum(x.numel() for x in made))
        return result


@pytest.mark.usefixtures("_small_chunks")
@pytest.mark.parametrize(
    ("name", "options"),
    [("NAdam", {}), ("Adam", {"max_grad_norm": 1.0}), ("Lamb", {"state_bits": 8})],
)
@pytest.mark.parametrize("gaps", [False, True])
def test_no_temporary_is_larger_than_a_chunk(name, options, gaps):
    weights = [torch.ones(200, 300)[:, :: 1 + gaps], *(torch.ones(300) for _ in range(30))]
    run = TorchRun(name, weights, engine="portable", **options)
    run.step(*(torch.ones(w.shape) for w in weights))
    with _Largest() as largest:
        run.opt.step()
    assert 0 < largest.size <= 2048


def test_boxes_cover_any_range_in_order():
    random = np.random.default_rng(0)
    for _ in range(200):
        shape = tuple(random.integers(1, 5, random.integers(1, 5)).tolist())
        numbers = np.arange(np.prod(shape)).reshape(shape)
        start, stop = sorted(random.integers(0, numbers.size + 1, 2).tolist())
        boxes = list(_boxes(shape, start, stop))
        assert [x for box in boxes for x in numbers[box].flat] == list(range(start, stop))
        assert len(boxes) < 2 * len(shape)


@pytest.mark.parametrize("bits", [None, 8])
def test_it_keeps_neither_state_nor_gradients_alive(bits):
    run = TorchRun(
        "Adam", [torch.ones(n) for n in (5000, 5000)], engine="portable", state_bits=bits
    )
    run.step(torch.ones(5000), torch.ones(5000))
    held = [weakref.ref(x.untyped_storage()) for x in (*run.state().values(), run.params[0].grad)]
    run.opt.state.clear()
    run.opt.zero_grad()
    gc.collect()
    assert not any(ref() is not None for ref in held)


def test_a_group_chooses_its_engine_and_may_change_it():
    weights = [torch.zeros(4, dtype=torch.float64) for _ in "ab"]
    opt = adamite.torch.Adam(
        [{"params": weights[:1], "engine": "portable"}, {"params": weights[1:]}], lr=1.0
    )
    for engine, seen in ((None, 1), ("portable", 2), (None, 1)):
        opt.param_groups[1]["engine"] = engine
        weights[0].grad, weights[1].grad = torch.ones(2, 4, dtype=torch.float64)
        with mock.patch.object(torch, "_fused_adam_", wraps=torch._fused_adam_) as fused:
            opt.step()
        assert fused.call_count == seen
    assert_close(torch.stack(weights), torch.full((2, 4), -3.0, dtype=torch.float64))


def test_a_gradient_may_turn_sparse_and_dense_again():
    runs = [
        make("Adam", [torch.zeros(6, 2), torch.zeros(3)], lazy=True)
        for make in (PortableRun, TorchRun)
    ]
    for gradient in (torch.randn(6, 2), sparse((6, 2), 3, 1, torch.float32), torch.randn(6, 2)):
        for run in runs:
            run.step(gradient, torch.ones(3))
    assert_close(runs[0].params, runs[1].params)


def test_a_load_leaves_the_engine_as_it_is():
    portable, usual = (TorchRun("Adam", [torch.ones(1)], engine=x) for x in ("portable", None))
    saved = portable.save(), usual.save()
    usual.opt.load_state_dict(saved[0])
    portable.opt.load_state_dict(saved[1])
    assert [run.opt.param_groups[0].get("engine") for run in (portable, usual)] == [
        "portable",
        None,
    ]


def test_an_unknown_engine_is_refused():
    with pytest.raises(ValueError, match="engine must be None or 'portable'"):
        adamite.torch.Adam([torch.ones(1)], engine="triton")


@pytest.mark.parametrize("options", [{}, {"max_grad_norm": 1.0}])
def test_meta_tensors_step(options):
    run = TorchRun("Lamb", [torch.ones(3, device="meta")], **options)
    run.step(torch.ones(3, device="meta"))
    assert run.state()["exp_avg"].is_meta
