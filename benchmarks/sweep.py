"""A sweep over sizes, layouts and conditions, to find the worst rows."""

import io
import json
import os
import subprocess
import sys
from contextlib import contextmanager

import torch

import adamite
import adamite.optax
import adamite.torch
from benchmarks.contenders import forget_gradients, in_jax, in_numpy, in_torch, scikit_learn
from benchmarks.shapes import MIXED
from benchmarks.timing import ROWS, Contender, race, report


def _row(title, ours, peers):
    report(title, race({"adamite": ours} | peers, rounds=5, burst=0.02))


def sizes():
    """From 10 weights to 500M, and from 1 tensor to 10,000, through each front end."""
    import optax

    cases = [
        (1, 10),
        (1, 3001),
        (1, 100_003),
        (7, 140_001),
        (100, 37),
        (10_000, 101),
        (30, 1_000_003),
    ]
    for count, size in [*cases, (5, 100_000_007)]:
        shapes, title = [(size,)] * count, f"{count:,} x {size:,}"
        peers = {"torch fused": in_torch(shapes, torch.optim.AdamW, fused=True)}
        _row(f"AdamW, {title}", in_torch(shapes, adamite.torch.AdamW), peers)
        del peers
        if count * size < 10**8:
            ours = in_numpy(shapes, lambda parameters: adamite.Adam(parameters).step)
            _row(f"NumPy Adam, {title}", ours, {"scikit-learn": scikit_learn(shapes)})
        if count * size < 10**8 and count <= 100:
            tx, peers = adamite.optax.adamw(1e-3), {"optax": in_jax(shapes, optax.adamw(1e-3))}
            _row(f"JAX step, {title}", in_jax(shapes, tx, tx.step), peers)
        forget_gradients()


def _arranged(cls, weights, gradient=torch.randn_like, groups=False, missing=False, **options):
    params = [torch.nn.Parameter(w) for w in weights()]
    sources = [gradient(p.detach()) for p in params]
    opt = cls([{"params": [p]} for p in params] if groups else params, **options)

    # State is made at a parameter's first gradient. `chores` times that, so it is done here.
    for parameter, source in zip(params, sources, strict=True):
        parameter.grad = source
    opt.step()

    def before():
        for parameter, source, dice in zip(params, sources, torch.rand(len(params)), strict=True):
            parameter.grad = None if missing and dice < 0.3 else source.clone()
        for group in opt.param_groups:
            group["lr"] *= 0.9999

    return Contender(opt.step, before, opt.zero_grad)


def layouts():
    """Other layouts and groupings. Where torch's fused is wrong, the peers are its other modes."""

    def convolutions():
        return [
            torch.randn(250, 130, 3, 3).to(memory_format=torch.channels_last) for _ in range(30)
        ]

    def small():
        return [torch.randn(301) for _ in range(300)]

    def contiguous(x):
        return torch.randn(x.shape)

    cases = {
        "channels_last": (True, {"weights": convolutions}),
        "channels_last, contiguous gradients": (
            False,
            {"weights": convolutions, "gradient": contiguous},
        ),
        "column slices": (
            False,
            {"weights": lambda: [torch.randn(999, 1500)[:, :777] for _ in range(9)]},
        ),
        "every other element": (
            False,
            {"weights": lambda: [torch.randn(2_000_001)[::2] for _ in range(5)]},
        ),
        "transposed gradients": (
            False,
            {
                "weights": lambda: [torch.randn(1024, 1000).t() for _ in range(8)],
                "gradient": contiguous,
            },
        ),
        "a group for each parameter": (True, {"weights": small, "groups": True}),
        "30% of gradients missing": (True, {"weights": small, "missing": True}),
    }
    for title, (fused_is_right, case) in cases.items():
        modes = {"fused": True} if fused_is_right else {"foreach": True}
        peers = {f"torch {next(iter(modes))}": _arranged(torch.optim.AdamW, **case, **modes)}
        if not fused_is_right:
            peers["torch"] = _arranged(torch.optim.AdamW, **case)
        _row(f"AdamW, {title}", _arranged(adamite.torch.AdamW, **case), peers)


def _chores(cls, shapes, **options):
    params = [torch.nn.Parameter(torch.randn(shape)) for shape in shapes]
    grads = [torch.randn(shape) for shape in shapes]

    def give_gradients():
        for parameter, gradient in zip(params, grads, strict=True):
            parameter.grad = gradient

    give_gradients()
    source, opt = cls(params, **options), cls(params, **options)
    source.step()
    saved, file = source.state_dict(), io.BytesIO()
    torch.save(saved, file)

    def resume():
        file.seek(0)
        resumed = cls(params, **options)
        resumed.load_state_dict(torch.load(file, weights_only=True))
        resumed.step()

    return {
        "zero_grad": Contender(source.zero_grad, give_gradients),
        "construction": Contender(lambda: cls(params, **options)),
        "construction and first step": Contender(
            lambda: cls(params, **options).step(), give_gradients
        ),
        "state_dict": Contender(source.state_dict),
        "load_state_dict": Contender(lambda: opt.load_state_dict(saved)),
        "torch.load, load_state_dict and a step": Contender(resume, give_gradients),
    }


def _waking(cls, **options):
    """A run in which tensors get their first gradients one at a time, as experts may."""
    params = [torch.nn.Parameter(torch.randn(301 + k % 4)) for k in range(500)]
    grads = [torch.randn_like(parameter) for parameter in params]

    def before():
        for index, (parameter, gradient) in enumerate(zip(params, grads, strict=True)):
            parameter.grad = gradient if index >= 20 else None

    def run():
        opt = cls(params, **options)
        for parameter, gradient in zip(params[:20], grads, strict=False):
            parameter.grad = gradient
            opt.step()

    return Contender(run, before)


def chores():
    """What is not the step, on 500 small tensors and on 48 larger ones."""
    for title, shapes in {"500 small": [(301,)] * 500, "11M weights": MIXED}.items():
        ours, theirs = (
            _chores(adamite.torch.AdamW, shapes),
            _chores(torch.optim.AdamW, shapes, fused=True),
        )
        for chore in ours:
            _row(f"{chore}, {title}", ours[chore], {"torch fused": theirs[chore]})
    # We plan once for each distinct shape, so this is our worst case.
    shapes = [(100 + k,) for k in range(500)]
    ours, theirs = (
        _chores(adamite.torch.AdamW, shapes),
        _chores(torch.optim.AdamW, shapes, fused=True),
    )
    for chore in ("construction and first step", "load_state_dict"):
        _row(f"{chore}, 500 different shapes", ours[chore], {"torch fused": theirs[chore]})
    peers = {"torch fused": _waking(torch.optim.AdamW, fused=True)}
    _row("a first gradient at each of 20 steps, 500 small", _waking(adamite.torch.AdamW), peers)


@contextmanager
def _busy_neighbour():
    neighbour = subprocess.Popen([sys.executable, "-c", "for _ in range(10**10): pass"])
    try:
        yield
    finally:
        neighbour.kill()
        neighbour.wait()


def _three_sizes(condition):
    cases = {"3k weights": [(3001,)], "300 x 1,001": [(1001,)] * 300, "11M weights": MIXED}
    for title, shapes in cases.items():
        peers = {"torch fused": in_torch(shapes, torch.optim.AdamW, fused=True)}
        _row(f"AdamW, {title}, {condition}", in_torch(shapes, adamite.torch.AdamW), peers)


def conditions():
    """One thread, a busy neighbouring core, and AVX2 alone for both libraries."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    _three_sizes("one thread")
    torch.set_num_threads(threads)
    with _busy_neighbour():
        _three_sizes("busy neighbour")
    if torch.backends.cpu.get_cpu_capability() == "AVX512":
        avx2 = {
            "NUMBA_CPU_NAME": "haswell",
            "NUMBA_CPU_FEATURES": "+avx2,+fma,+f16c",
            "ATEN_CPU_CAPABILITY": "avx2",
        }
        command = [sys.executable, "-m", __name__]
        done = subprocess.run(command, env=os.environ | avx2, stdout=subprocess.PIPE, check=True)
        for row in json.loads(done.stdout.splitlines()[-1]):
            report(
                row["title"],
                {"adamite": row["seconds"], row["peer"]: row["seconds"] * row["ratio"]},
            )


if __name__ == "__main__":
    _three_sizes("AVX2")
    print(json.dumps(ROWS))
