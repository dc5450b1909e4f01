"""The GPU engine's own concerns. The shared tests also run on it, through the `make` fixture."""

import json
import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
from table import (
    DEVICE,
    ON_DEVICE,
    ONE_OF_EACH,
    TorchRun,
    TritonRun,
    assert_same,
    each,
    noise,
    relative_error,
    snapshot,
    triton_engine,
)
from torch.testing import assert_close

import adamite.torch
from adamite.core.joins import StageRunner
from adamite.engines.triton import engine, kernels
from adamite.torch import host, trial

needs_cuda = pytest.mark.skipif(DEVICE != "cuda", reason="needs a CUDA device")


@pytest.mark.triton
@pytest.mark.parametrize(
    "target",
    [
        "sm_80",
        "sm_89",
        "sm_90",
        "gfx942",
        *(pytest.param(f"{x} all", marks=pytest.mark.whole) for x in ("sm_90", "gfx942")),
    ],
)
def test_kernels_compile_with_wide_accesses_and_few_registers(target, tmp_path):
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, Path(__file__).with_name("triton_compile.py"), *target.split()]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    found = json.loads(done.stdout)
    most = {"float32": 80, "bfloat16": 80, "float32, 8-bit": 80, "bfloat16, 8-bit": 112}
    assert found.keys() == most.keys()
    for title, used in found.items() if target.startswith("sm") else ():
        assert used["registers"] <= most[title], title
        assert used["spilled"] == 0, title


@ON_DEVICE
@each(ONE_OF_EACH)
@pytest.mark.parametrize(("dtype", "bits"), [(torch.float32, 8), (torch.bfloat16, None)], ids=str)
def test_compact_formats_follow_the_cpu_and_move_between_engines(name, options, dtype, bits):
    stream = [g + 0.5 for g in noise(4500, 6)]
    weights, saved = torch.zeros(4500, dtype=dtype), None
    for leg, make in enumerate((TritonRun, TorchRun, TritonRun)):
        run = make(name, [weights], state_bits=bits, **options)
        if saved:
            run.opt.load_state_dict(saved)
        run.run(stream[2 * leg : 2 * leg + 2])
        saved = run.save()
    on_cpu = TorchRun(name, [torch.zeros(4500, dtype=dtype)], state_bits=bits, **options)
    assert relative_error(weights, on_cpu.run(stream).double()) < 2e-3


@ON_DEVICE
def test_whole_tiles_tails_and_unaligned_tensors_agree():
    memory = torch.zeros(3 * 5008)
    params = [memory[start : start + 5000] for start in (0, 5009, 10_016)]
    run = TritonRun("Adam", params)
    for gradient in noise(5001, 3):
        run.step(gradient[1:].clone(), gradient[1:].clone(), gradient[1:])
    assert_close(params[1:], [params[0]] * 2)
    assert memory.count_nonzero() == 15_000


@ON_DEVICE
def test_one_launch_for_all_groups_and_no_kernel_for_a_new_lr():
    params = [torch.ones(size, device=DEVICE) for size in range(70)]
    opt = adamite.torch.SGD([{"params": [p]} for p in params], lr=0.125, momentum=0.5)
    for parameter in params:
        parameter.grad = torch.ones_like(parameter)
    with triton_engine():
        opt.step()
        defined = kernels._define.cache_info().currsize
        for group in opt.param_groups:
            group.update(lr=0.25, momentum=1.0)
        with mock.patch.object(kernels, "elementwise", wraps=kernels.elementwise) as launches:
            opt.step()
    assert (launches.call_count, kernels._define.cache_info().currsize) == (1, defined)
    assert (torch.cat(params) == 1 - 0.125 - 0.5).all()


@ON_DEVICE
def test_the_table_is_sent_only_when_it_changes():
    run = TritonRun("Adam", [torch.ones(3)])
    run.step(torch.ones(3))
    with triton_engine(), mock.patch.object(engine, "_upload", wraps=engine._upload) as upload:
        run.opt.step()
        assert upload.call_count == 0
        kept = run.mirrors[0].grad
        run.mirrors[0].grad = -kept
        run.opt.step()
    assert upload.call_count == 1
    assert_close(run.state()["exp_avg"], torch.full((3,), 0.071))


@ON_DEVICE
def test_one_optimizer_spans_engines():
    here, there = torch.zeros(1), torch.zeros(1, device=DEVICE)
    opt = adamite.torch.SGD([here, there], lr=1.0, max_grad_norm=1.0)

    def chosen(_, parameter, settings, program):
        return "cpu" if parameter is here else "triton"

    for value in (4.0, float("nan")):
        here.grad, there.grad = torch.full_like(here, 3), torch.full_like(there, value)
        with triton_engine(), mock.patch.object(host.TorchHost, "engine_for", chosen):
            opt.step()
    assert (here.item(), there.item(), opt.skipped_steps) == pytest.approx((-0.6, -0.8, 1))


@pytest.mark.triton
@pytest.mark.skipif(DEVICE == "cuda", reason="the real capture is tested instead")
def test_the_launches_made_for_capture():
    plain, captured = (TritonRun("Adam", [torch.ones(9)], capturable=True) for _ in "ab")
    for step, gradient in enumerate(noise(9, 3)):
        plain.step(gradient)
        with (
            mock.patch.object(host.TorchHost, "capturing", return_value=step == 1),
            mock.patch.object(adamite.torch.Adam, "_check_capture"),
            mock.patch.object(engine, "_upload", wraps=engine._upload) as upload,
        ):
            captured.step(gradient)
        assert upload.called == (step != 1)
    assert_same(snapshot(captured), snapshot(plain))


@ON_DEVICE
@pytest.mark.parametrize("size", [1e-30, 1.0, 1e30])
def test_a_norm_is_right_at_any_size_and_its_scale_takes_one_kernel(size):
    run = TritonRun("SGD", [torch.zeros(n) for n in (5000, 3)], max_grad_norm=1.0)
    grads = [size * torch.randn(n) for n in (5000, 3)]
    run.step(*grads)
    with (
        triton_engine(),
        mock.patch.object(kernels, "prepare", wraps=kernels.prepare) as prepare,
        mock.patch.object(StageRunner, "_pool") as pool,
    ):
        run.opt.step()
    assert (prepare.call_count, pool.call_count) == (1, 0)
    assert run.opt.grad_norm == pytest.approx(
        float(torch.cat(grads).double().norm()), rel=1e-6, abs=0
    )


@pytest.mark.parametrize(
    ("capturable", "message"), [(False, "capturable=True"), (True, "is on cpu")]
)
def test_capture_is_refused_where_it_would_not_replay(capturable, message):
    run = TorchRun("Adam", [torch.ones(2)], capturable=capturable)
    capturing = mock.patch.object(host.TorchHost, "capturing", return_value=True)
    with capturing, pytest.raises(RuntimeError, match=message):
        run.step(torch.ones(2))


def _on_cuda(**options):
    weights = torch.ones(10_000, device="cuda")
    weights.grad = torch.ones_like(weights)
    opt = adamite.torch.AdamW([weights], **options)
    opt.step()
    return weights, opt


@needs_cuda
@pytest.mark.gpu
@pytest.mark.parametrize("triton", [True, False])
def test_graph_replay(triton):
    results = []
    with mock.patch.object(trial, "_is_installed", return_value=triton):
        for replayed in (True, False):
            lr = torch.tensor(0.01, device="cuda")
            weights, opt = _on_cuda(lr=lr, capturable=True, state_bits=8, max_grad_norm=1.0)
            if replayed:
                with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                    opt.step()
            for step, gradient in enumerate(noise(10_000, 5)):
                weights.grad.copy_(gradient * (float("nan") if step == 2 else 1))
                lr.mul_(0.5)
                graph.replay() if replayed else opt.step()
            assert opt.skipped_steps == 1
            results.append([weights])
    assert_same(*results)


@needs_cuda
@pytest.mark.gpu
def test_capture_without_capturable_raises():
    _, opt = _on_cuda()
    with pytest.raises(RuntimeError, match="capturable"), torch.cuda.graph(torch.cuda.CUDAGraph()):
        opt.step()


@needs_cuda
@pytest.mark.gpu
def test_steps_queue_on_the_current_stream_without_waiting():
    weights, opt = _on_cuda(max_grad_norm=1.0, weight_decay=0)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10**9)  # every table below is sent before any is used
        kept = [torch.ones_like(weights) for _ in range(50)]
        torch.cuda.set_sync_debug_mode("error")
        try:
            for step, weights.grad in enumerate(kept):
                opt.param_groups[0]["lr"] = 1e-4 * step
                opt.step()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    torch.cuda.synchronize()
    assert_close(weights, torch.full_like(weights, 1 - 1e-3 - 1e-4 * sum(range(50))))


@needs_cuda
@pytest.mark.gpu
def test_more_than_two_to_the_31_elements():
    if torch.cuda.mem_get_info()[0] < 20 * 2**30:
        pytest.skip("needs 20 GiB of GPU memory")
    weights = torch.zeros(2**31 + 5000, dtype=torch.bfloat16, device="cuda")
    weights.grad = torch.ones_like(weights)
    adamite.torch.Adam([weights], lr=0.5, state_bits=8).step()
    assert weights.aminmax() == (-0.5, -0.5)
