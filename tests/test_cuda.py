"""Programs that people run on a GPU. The kernels' own tests are in test_triton.py."""

import warnings
from contextlib import contextmanager
from copy import deepcopy

import pytest
import torch
import torch.distributed as dist
from table import ALL_CONFIGS, TorchRun, assert_same, each, noise, relative_error
from torch import nn
from torch.testing import assert_close

import adamite.torch
from adamite.torch import AdamW

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device"),
]

SHAPES = [(40, 256), (40, 256), (300, 77), (7, 3), (1, 1)]
EVERY_RULE = [
    *dict(ALL_CONFIGS).items(),
    ("Adafactor", {}),
    ("Muon", {}),
    ("Prodigy", {"d0": 0.01}),
    ("ScheduleFreeAdamW", {}),
    ("AdEMAMix", {}),
]


@contextmanager
def no_waiting():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def flat(tensors):
    return torch.cat([x.detach().cpu().flatten().double() for x in tensors])


@each(EVERY_RULE)
@pytest.mark.parametrize("engine", [None, "portable"])
@pytest.mark.parametrize("clipping", [{}, {"max_grad_norm": 1.0}], ids=str)
def test_each_rule_follows_float64_and_never_waits(name, options, engine, clipping):
    start, options = [0.01 * torch.randn(shape) for shape in SHAPES], options | clipping
    exact = TorchRun(name, [x.double() for x in start], **options)
    run = TorchRun(name, [x.cuda() for x in start], engine=engine, **options)
    for step, grads in enumerate(zip(*(noise(shape, 6) for shape in SHAPES), strict=True)):
        exact.step(*(g.double() for g in grads))
        grads = [g.cuda() for g in grads]
        with warnings.catch_warnings(action="error", category=RuntimeWarning):
            if step == 0:  # a kernel's trial waits
                run.step(*grads)
                continue
            with no_waiting():
                run.step(*grads)
    error = relative_error(*(flat(x.params) - flat(start) for x in (run, exact)))
    assert error < (0.03 if name == "Muon" else 1e-3)  # Muon multiplies in bfloat16


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(256, 256), nn.Tanh(), nn.Linear(256, 3))


def train(model, opt, steps=range(6), after_backward=tuple):
    for step in steps:
        model(noise((8, 256), 1, step)[0].cuda()).square().mean().backward()
        after_backward()
        opt.step()
        opt.zero_grad()
    return [*model.parameters()]


def reference(max_grad_norm=torch.inf):
    model = network().cuda()
    opt = torch.optim.AdamW(model.parameters(), eps=1e-4)
    return train(
        model,
        opt,
        after_backward=lambda: nn.utils.clip_grad_norm_(model.parameters(), max_grad_norm),
    )


@pytest.mark.parametrize("fused", [None, True])
def test_autocast_with_a_grad_scaler(fused):
    results = []
    for cls in (AdamW, torch.optim.AdamW):
        model, scaler = network().cuda(), torch.amp.GradScaler(init_scale=2.0**22)
        opt = cls(model.parameters(), eps=1e-2, fused=fused)
        for batch in noise((8, 256), 12):
            with torch.autocast("cuda"):
                loss = model(batch.cuda()).square().mean()
            scaler.scale(loss).backward()
            scaler.step(opt)
            scaler.update()
            opt.zero_grad()
        results.append([*model.parameters(), scaler.get_scale()])
    assert results[0][-1] < 2**22
    assert_close(*results)


def test_a_compiled_training_step():
    model = network().cuda()
    opt = AdamW(model.parameters(), eps=1e-4)
    opt.step = torch.compile(opt.step)
    assert_close(train(torch.compile(model, backend="aot_eager"), opt), reference())


def test_stepping_during_backward():
    model = network().cuda()
    opt = AdamW(model.parameters(), eps=1e-4)
    opt.step_in_backward()
    assert_close(train(model, opt), reference())


def test_a_whole_training_step_in_a_graph():
    model, batch = network().cuda(), torch.zeros(8, 256, device="cuda")
    opt = AdamW(model.parameters(), eps=1e-4, max_grad_norm=0.1, capturable=True)
    with torch.cuda.stream(torch.cuda.Stream()):
        train(model, opt, range(2))
    torch.cuda.synchronize()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        model(batch).square().mean().backward()
        opt.step()
    for step in range(2, 6):
        batch.copy_(noise((8, 256), 1, step)[0])
        graph.replay()
    assert_close([*model.parameters()], reference(0.1))


@pytest.mark.parametrize("fused", [None, True])
@pytest.mark.parametrize("order", [1, -1])
def test_a_run_passes_between_torch_and_us_through_a_file(tmp_path, fused, order):
    model = network().cuda()
    classes = (AdamW, torch.optim.AdamW)[::order]
    first, second = (cls(model.parameters(), eps=1e-4, fused=fused) for cls in classes)
    train(model, first, range(3))
    torch.save(first.state_dict(), tmp_path / "saved")
    second.load_state_dict(torch.load(tmp_path / "saved", map_location="cpu"))
    assert_close(train(model, second, range(3, 6)), reference())


@pytest.mark.parametrize("bits", [None, 8, 4])
def test_a_run_resumes_exactly_after_its_state_has_been_on_the_host(bits):
    model = network().cuda()
    opt = AdamW(model.parameters(), state_bits=bits)
    train(model, opt, range(3))
    twin = deepcopy((model, opt))
    for device in ("cpu", "cuda"):
        for entry in opt.state.values():
            entry.update({name: x.to(device) for name, x in entry.items()})
    assert_same(train(model, opt, range(3, 6)), train(*twin, range(3, 6)))


def test_an_embedding_with_sparse_gradients():
    results = []
    for module in (adamite.torch, torch.optim):
        torch.manual_seed(0)
        table = nn.Embedding(1000, 48, sparse=True, device="cuda")
        opt = module.SparseAdam(table.parameters(), eps=1e-20)
        for rows in torch.randint(1000, (5, 300), device="cuda"):
            table(rows).square().sum().backward()
            opt.step()
            opt.zero_grad()
        results.append(table.weight)
    assert_close(*results)


@pytest.fixture
def _one_rank_over_nccl():
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


@pytest.mark.usefixtures("_one_rank_over_nccl")
def test_ddp():
    model = nn.parallel.DistributedDataParallel(network().cuda(), gradient_as_bucket_view=True)
    assert_close(
        train(model, AdamW(model.parameters(), eps=1e-4, max_grad_norm=0.1)), reference(0.1)
    )


@pytest.mark.usefixtures("_one_rank_over_nccl")
@pytest.mark.parametrize("offload", [False, True])
def test_fsdp2(offload):
    from torch.distributed import fsdp

    policy = fsdp.CPUOffloadPolicy() if offload else fsdp.OffloadPolicy()
    model = fsdp.fully_shard(network(), offload_policy=policy)
    found = train(model, AdamW(model.parameters(), eps=1e-4, max_grad_norm=0.1))
    assert_close([x.to_local().cuda() for x in found], reference(0.1))


def test_torchaos_offload():
    offload = pytest.importorskip("torchao.optim").CPUOffloadOptimizer
    model = network().cuda()
    found = train(model, offload(model.parameters(), AdamW, eps=1e-4))
    torch.cuda.synchronize()
    assert_close(found, reference())
