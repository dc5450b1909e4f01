"""Measurements that need a process of their own: `python -m benchmarks.processes NAME ARGS`."""

import os
import subprocess
import sys
import tempfile
from time import perf_counter

from benchmarks.timing import Contender, race, report

_MODULE = "benchmarks.processes"


def _spawn(function, *args, **environment):
    command = [sys.executable, "-m", _MODULE, function.__name__, *map(str, args)]
    done = subprocess.run(command, env=os.environ | environment, stdout=subprocess.PIPE, check=True)
    return [float(word) for word in done.stdout.split()]


def _train(first, problem):
    if first == "adamite":
        import numpy as np

        import adamite

        adamite.Adam(np.zeros(2**20)).step(np.ones(2**20))
    import torch

    import adamite.torch
    from benchmarks import problems

    def contender(cls, **options):
        model, batch_loss, _ = getattr(problems, problem)(0)
        opt = cls(model.parameters(), **options)

        def step():
            batch_loss().backward()
            opt.step()
            opt.zero_grad()

        return Contender(step)

    ours, theirs = contender(adamite.torch.AdamW), contender(torch.optim.AdamW, fused=True)
    print(*race({"adamite": ours, "torch": theirs}, rounds=61).values())


def training():
    """A whole training step, with either library imported and used first."""
    for problem in ("transformer", "wide_network"):
        for first in ("torch", "adamite"):
            ours, theirs = _spawn(_train, first, problem)
            report(
                f"Training a {problem}, {first} first",
                {"adamite": ours, "torch fused": theirs},
                counted=False,
            )


def _first_step():
    import torch

    from adamite.torch import AdamW

    weights = torch.zeros(1000)
    weights.grad = torch.ones(1000)
    opt, start = AdamW([weights]), perf_counter()
    opt.step()
    print(perf_counter() - start)


def first_step():
    """The first step of a process."""
    with tempfile.TemporaryDirectory() as folder:
        for cache in ("cold", "warm"):
            print(f"{cache} cache: {_spawn(_first_step, NUMBA_CACHE_DIR=folder)[0]:.2f} s")


def _resident(field):
    with open("/proc/self/status") as status:
        return next(1024 * int(line.split()[1]) for line in status if line.startswith(field))


def _peak(kind):
    import torch

    from adamite.torch import AdamW

    lean = kind.startswith("lean")
    dtype = torch.bfloat16 if lean else torch.float32
    options = {"state_bits": int(kind.split()[-1])} | ({"residual_bits": 0} if lean else {})

    def train(width, layers):
        weights = [torch.full((width, width), 1 / width, dtype=dtype) for _ in range(layers)]
        opt = AdamW([w.requires_grad_() for w in weights], **options)
        if lean:
            opt.step_in_backward()
        for _ in range(3):
            x = torch.ones(width, dtype=dtype)
            for w in weights:
                x = w @ x
            x.sum().backward()
            opt.step()
            opt.zero_grad()

    train(512, 2)  # loads the libraries and the kernels
    before = _resident("VmRSS")
    train(4096, 24)
    gradients = 4096**2 * dtype.itemsize * (1 if lean else 24)
    print((_resident("VmHWM") - before - gradients) / (24 * 4096**2))


def memory():
    """Peak resident bytes a weight, less the gradients that must exist. 403M weights; Linux."""
    titles = {
        "32": "float32 weights and state",
        "8": "float32 weights, 8-bit state",
        "4": "float32 weights, 4-bit state",
        "lean 8": "bfloat16 weights, 8-bit state, no residual, stepping in backward",
        "lean 4": "the same with 4-bit state",
    }
    for kind, title in titles.items():
        print(f"{title}: {_spawn(_peak, kind)[0]:.3f}", flush=True)


def _shards():
    import torch
    import torch.distributed as dist
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    from adamite.torch import AdamW

    rank, store = int(os.environ["RANK"]), dist.FileStore(os.environ["STORE"], 2)
    torch.set_num_threads(1)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=2)

    def contender(width, layers, cls, sharded, **options):
        model = torch.nn.Sequential(*(torch.nn.Linear(width, width) for _ in range(layers)))
        fully_shard(model, mesh=init_device_mesh("cpu", (2,)))
        model(torch.randn(2, width)).sum().backward()
        params = list(model.parameters())
        grads = [p.grad + 0.01 for p in params]
        if not sharded:
            params, grads = ([x.to_local().detach().clone() for x in xs] for xs in (params, grads))
        opt = cls(params, **options)

        def before():
            for parameter, gradient in zip(params, grads, strict=True):
                parameter.grad = gradient.clone()

        return Contender(opt.step, before, opt.zero_grad)

    for size in ((32, 250), (2048, 12)):
        contenders = {
            "shards": contender(*size, AdamW, True),
            "plain": contender(*size, AdamW, False),
            "torch": contender(*size, torch.optim.AdamW, True, fused=True),
        }
        # One step a turn: new DTensors take longer to make, so bursts would differ in warmth.
        print(*race(contenders, rounds=41, burst=0).values())
    sys.stdout.flush()
    dist.barrier()
    os._exit(0)  # gloo's threads can abort an interpreter that is shutting down


def sharded():
    """The step on one of two FSDP2 ranks, with one thread each."""
    from concurrent.futures import ThreadPoolExecutor

    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(2) as pool:
        shared = {"STORE": f"{folder}/store", "GLOO_SOCKET_IFNAME": "lo"}
        seconds, _ = pool.map(lambda rank: _spawn(_shards, RANK=rank, **shared), "01")
    for title, start in (("500 small tensors", 0), ("50M weights", 3)):
        row = zip(("adamite", "plain tensors", "torch fused"), seconds[start:], strict=False)
        report(f"FSDP2 shards, {title}", dict(row), references=("plain tensors",))


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
