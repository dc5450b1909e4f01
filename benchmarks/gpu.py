"""The GPU benchmark: `python -m benchmarks.gpu [suite ...]`. It needs only torch, Triton and Numba.

Each row is timed twice. "From idle" is the wall clock, from an idle GPU until it has finished.
"Queued" is the GPU's own time, when it still has earlier work as the step is called.
"""

import sys
from contextlib import suppress
from functools import partial
from importlib import import_module
from math import prod
from statistics import median
from time import perf_counter

import torch

import adamite.torch
from benchmarks.shapes import SHAPES, gpt2
from benchmarks.timing import Contender, report

GPT2, LORA = SHAPES["GPT-2"], SHAPES["LoRA"]
_MOST_CYCLES_A_SECOND = 3e9


def optimizer(cls, shapes, dtype=torch.float32, clip=False, **options):
    params = [
        torch.randn(shape, dtype=dtype, device="cuda", requires_grad=True) for shape in shapes
    ]
    opt = cls(params, **options)
    getattr(opt, "train", tuple)()
    gradients = [[*map(torch.randn_like, params)] for _ in range(1 + (len(shapes) < 500))]

    def before():
        """As in training, the rate changes, and so may the gradients' addresses."""
        gradients.reverse()
        for parameter, gradient in zip(params, gradients[0], strict=True):
            parameter.grad = gradient.detach()
        opt.param_groups[0]["lr"] *= 0.999

    def step():
        if clip:
            torch.nn.utils.clip_grad_norm_(params, 1.0, foreach=True)
        opt.step()

    return Contender(step, before)


def ours(name, *given, **options):
    return {"adamite": optimizer(getattr(adamite.torch, name), *given, **options)}


def torchs(name, *given, modes=("fused",), **options):
    cls = getattr(torch.optim, name)
    return {f"torch {x}": optimizer(cls, *given, **options, **{x: True}) for x in modes}


def installed(path, *given, **options):
    """Another package's optimizer, if it is there."""
    module, name = path.rsplit(".", 1)
    with suppress(ImportError):
        return {
            path.split(".")[0]: optimizer(getattr(import_module(module), name), *given, **options)
        }
    return {}


def copy(shapes, bytes_a_weight):
    """A device copy that reads and writes as many bytes in all, two gigabytes at a time."""
    left = int(sum(map(prod, shapes)) * bytes_a_weight / 2) // 1024 * 1024
    source, target = torch.randint(256, (2, min(left, 2**31)), dtype=torch.uint8, device="cuda")

    def step():
        for start in range(0, left, len(source)):
            target[: left - start].copy_(source[: left - start])

    return {"copy": Contender(step)}


def _from_idle(contender):
    contender.before()
    torch.cuda.synchronize()
    start = perf_counter()
    contender.step()
    torch.cuda.synchronize()
    return perf_counter() - start


def _queued(contender, behind):
    contender.before()
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.cuda._sleep(int(behind * _MOST_CYCLES_A_SECOND))
    start.record()
    contender.step()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1e3


def race(title, contenders, rounds=7):
    idle, queued = ({name: [] for name in contenders} for _ in range(2))
    for contender in [*contenders.values()] * 2:
        _from_idle(contender)
    for _ in range(rounds):
        for name, contender in contenders.items():
            idle[name] += [_from_idle(contender) for _ in range(2)]
            queued[name].append(_queued(contender, idle[name][-1] + 1e-3))
    for clock, samples in (("from idle", idle), ("queued", queued)):
        seconds = {name: median(times) for name, times in samples.items()}
        report(f"{title}, {clock}", seconds, references=("copy",))


def adamw():
    for title, shapes in SHAPES.items():
        peers = torchs("AdamW", shapes, modes=("fused", "foreach")) | copy(shapes, 28)
        race(f"AdamW, {title}", ours("AdamW", shapes) | peers)
    for title, shapes in {"GPT-2": GPT2, "LoRA": LORA}.items():
        peers = torchs("AdamW", shapes, clip=True) | copy(shapes, 32)
        race(f"Clip and AdamW, {title}", ours("AdamW", shapes, max_grad_norm=1.0) | peers)
    # Three optimizers of this size would not fit in 80 GB.
    if torch.cuda.get_device_properties(0).total_memory > 70 * 2**30:
        shapes = gpt2(1600, 48)
        race("AdamW, 1.5B", ours("AdamW", shapes) | torchs("AdamW", shapes) | copy(shapes, 28))


def formats():
    # The bytes that are read and written for a weight.
    moved = {
        (torch.float32, 16): 20,
        (torch.float32, 8): 16.125,
        (torch.float32, 4): 14.16,
        (torch.bfloat16, None): 18,
        (torch.float16, None): 18,
        (torch.bfloat16, 8): 12.125,
    }
    for (dtype, bits), traffic in moved.items():
        contenders = ours("AdamW", GPT2, dtype, state_bits=bits) | torchs("AdamW", GPT2, dtype)
        if bits == 8:
            contenders |= installed("bitsandbytes.optim.AdamW8bit", GPT2, dtype)
        if bits == 8 and dtype == torch.bfloat16:
            contenders |= installed("flashoptim.FlashAdamW", GPT2, dtype)
        race(f"AdamW, GPT-2, {dtype}, state_bits={bits}", contenders | copy(GPT2, traffic))
    peers = installed("bitsandbytes.optim.AdamW8bit", LORA) | torchs("AdamW", LORA)
    race("AdamW, LoRA, state_bits=8", ours("AdamW", LORA, state_bits=8) | peers)


def rules():
    foreach = partial(torchs, modes=("foreach",))
    peers = {name: partial(foreach, name) for name in ("Adamax", "NAdam", "RAdam", "RMSprop")}
    peers |= {
        "SGD": partial(torchs, "SGD", modes=("fused", "foreach")),
        "Adagrad": partial(foreach, "Adagrad"),
        "Lamb": partial(installed, "timm.optim.Lamb"),
        "Lion": partial(installed, "timm.optim.Lion"),
        "Prodigy": partial(installed, "prodigyopt.Prodigy"),
        "ScheduleFreeAdamW": partial(installed, "schedulefree.AdamWScheduleFree"),
        "AdEMAMix": partial(installed, "bitsandbytes.optim.AdEMAMix32bit"),
    }
    for name, peer in peers.items():
        for title, shapes in {"GPT-2": GPT2, "LoRA": LORA}.items():
            race(f"{name}, {title}", ours(name, shapes) | peer(shapes), rounds=3)


def matrices():
    for title in ("GPT-2", "LoRA", "ResNet-50"):
        shapes = SHAPES[title]
        peers = torchs("Adafactor", shapes, modes=("foreach",))
        race(f"Adafactor, {title}", ours("Adafactor", shapes) | peers, rounds=3)
    for title, shapes in {"GPT-2": [x for x in GPT2[2:] if len(x) == 2], "LoRA": LORA}.items():
        peers = {"torch": optimizer(torch.optim.Muon, shapes)}
        race(f"Muon, {title}", ours("Muon", shapes) | peers, rounds=3)


def portable():
    """What a GPU gets without Triton."""
    for title, shapes in {"GPT-2": GPT2, "LoRA": LORA}.items():
        for dtype in (torch.float32, torch.bfloat16):
            peers = torchs("AdamW", shapes, dtype, modes=("fused", "foreach"))
            contenders = ours("AdamW", shapes, dtype, engine="portable") | peers
            race(f"Portable AdamW, {title}, {dtype}", contenders, rounds=3)


SUITES = {suite.__name__: suite for suite in (adamw, formats, rules, matrices, portable)}

if __name__ == "__main__":
    if not torch.cuda.is_available():
        sys.exit("This benchmark needs a CUDA device.")
    print(torch.cuda.get_device_name(), "with torch", torch.__version__)
    for suite in sys.argv[1:] or SUITES:
        SUITES[suite]()
