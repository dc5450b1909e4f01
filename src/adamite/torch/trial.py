"""Tries each GPU kernel on scratch tensors, beside the portable engine, before it is first used."""

import warnings
from collections.abc import Callable, Iterator
from functools import cache, partial
from importlib.util import find_spec
from math import prod

import numpy as np
import torch
from torch import Tensor

from adamite.core.host import Host
from adamite.core.joins import StageRunner
from adamite.engines.memory import Engine, Tables, Task
from adamite.engines.portable.engine import PortableEngine
from adamite.engines.portable.frame import Frame
from adamite.engines.stages import stages_of
from adamite.formats.base import decode_slots
from adamite.program import Program
from adamite.torch.transfers import capturing

TRITON_ON = {"cuda"}

_CASES = {"whole tiles": (4096, 0), "a tail": (2048 + 300, 0), "an odd address": (2048 + 37, 1)}
_MARGIN = 64  # elements on each side, which must not change
_NUMBERS = {"lr": 0.1, "direction": 1.0, "beta1": 0.8, "beta2": 0.9, "eps": 1e-6, "eps_root": 0.0}
_TOLERANCE = 1e-4
_OUTLIERS = 0.01  # a last bit can tip a sign, or a rounding

_passed: set[tuple[object, torch.device]] = set()
_failures: dict[torch.device, str] = {}


@cache
def _is_installed() -> bool:
    return find_spec("triton") is not None


def why_not_triton(device: torch.device) -> str | None:
    """None if this device is to get Triton's kernels."""
    if device.type not in TRITON_ON:
        return f"there are no kernels for {device.type}"
    return _failures.get(device) if _is_installed() else "Triton is not installed"


def passes(host: Host, program: Program, device: torch.device, capturable: bool = False) -> bool:
    """After one failure, a device takes no more kernels."""
    trials: dict[object, Callable[[], None]] = {program: partial(_compare, host, program, device)}
    if capturable:
        trials["capture"] = partial(_check_words, device)
    for key, trial in trials.items():
        if (key, device) in _passed or device in _failures:
            continue
        if capturing():
            raise RuntimeError("take one ordinary step, with like gradients, before capturing")
        try:
            trial()
            _passed.add((key, device))
        except torch.OutOfMemoryError:
            raise  # this says nothing of the kernel
        except Exception as error:
            _failures[device] = f"a kernel failed its trial ({type(error).__name__}: {error})"
            warnings.warn(
                f"adamite uses its portable engine on {device}, as {_failures[device]}. The "
                "results are the same, but slower. `python -m adamite check` gives a report",
                RuntimeWarning,
                stacklevel=2,
            )
    return device not in _failures


def _check_words(device: torch.device) -> None:
    from adamite.engines.triton import engine, source

    words = np.arange(source.WORDS_AT_ONCE) * (2**55 + 1) - 2**61
    engine.write_words(target := torch.empty(len(words), dtype=torch.int64, device=device), words)
    if target.tolist() != words.tolist():
        raise ArithmeticError("it stored the wrong table for a CUDA graph")


class _Scratch:
    """A tensor for each case, with its gradient and state. Each array lies between margins."""

    def __init__(self, host: Host, program: Program, memory: list[dict[str, Tensor]]) -> None:
        self._host, self._program, self.memory = host, program, memory
        self.arrays = [
            {name: x[_MARGIN + offset : -_MARGIN] for name, x in each.items()}
            for each, (_, offset) in zip(memory, _CASES.values(), strict=True)
        ]

    @classmethod
    def on_cpu(cls, host: Host, program: Program) -> _Scratch:
        random, memory = np.random.default_rng(0), []
        for size, offset in _CASES.values():
            kinds = {o.name: (prod(o.shape((size,))), o.dtype) for o in program.operands}
            kinds |= {name: (1, program.scalar_dtype(name)) for name in program.scalars}
            memory.append(
                {
                    name: torch.ones(
                        length + offset + 2 * _MARGIN, dtype=getattr(torch, dtype), device="cpu"
                    )
                    for name, (length, dtype) in kinds.items()
                }
            )
        scratch = cls(host, program, memory)
        for arrays in scratch.arrays:
            for name, x in arrays.items():
                x.fill_(5 if name == "step" else program.scalars.get(name, 0))
            arrays["weight"].copy_(torch.from_numpy(random.standard_normal(len(arrays["weight"]))))
        return scratch

    def to(self, device: torch.device | str) -> _Scratch:
        memory = [
            {name: x.to(device, copy=True) for name, x in each.items()} for each in self.memory
        ]
        return _Scratch(self._host, self._program, memory)

    def draw_gradients(self, seed: int) -> None:
        random = np.random.default_rng(seed)
        for x in (arrays["gradient"] for arrays in self.arrays):
            x.copy_(
                torch.from_numpy(
                    random.standard_normal(len(x)) * 10 ** random.uniform(-2, 1, len(x))
                )
            )

    def step(self, make_engine: Callable[[Tables], Engine]) -> list[float]:
        """Gives the program's reports."""
        host, program, stages = self._host, self._program, [stages_of(self._program, True)]
        values = {name: _NUMBERS.get(name, 0.5) for name in program.numbers} | dict(
            program.rule.shared
        )
        weights, gradients = ([x[name] for x in self.arrays] for name in ("weight", "gradient"))
        groups, sizes = np.zeros(len(weights), np.int64), host.sizes(weights)
        numbers = np.array([[*values.values()]], np.float64)
        tables = Tables.of(weights, groups, sizes, numbers, [values], stages, groups)
        engine = make_engine(tables)
        for row, arrays in enumerate(self.arrays):
            views = {name: host.view(x, name) for name, x in arrays.items()}
            gradient = views.pop("gradient")
            addresses = np.array([[view.address for view in views.values()]], np.int64)
            engine.place(task := Task(program, [row], views, addresses, sizes[row : row + 1]))
            tables.gradients[row] = gradient.address
            engine.bind(task, [row], gradients[row], gradient, arrays)
        if engine.finds_arrays:
            engine.find_arrays(dict(enumerate(self.arrays)), range(len(weights)), gradients)
        StageRunner(host, tables, {}, None).run([engine], 1.0)
        return [float(engine.report(None, column)) for column in range(len(program.reports))]

    def values(self) -> Iterator[tuple[str, Tensor]]:
        """What each case holds, decoded."""
        host, program = self._host, self._program
        for case, arrays in zip(_CASES, self.arrays, strict=True):
            frame = Frame(host, arrays["weight"].shape, program.blocked, arrays["weight"])
            stored = {o.name: frame.loaded(arrays[o.name], o) for o in program.operands}
            found = decode_slots(host, program.slots, stored, program.precision)
            found["weight"] = program.decode_weight(host, stored)
            found |= {name: stored[name] for name in ("gradient", "ema") if name in stored}
            yield from ((f"{k!r} with {case}", frame.from_lanes(x)) for k, x in found.items())
            yield from ((f"{k!r} with {case}", arrays[k]) for k in program.scalars)


def _compare(host: Host, program: Program, device: torch.device) -> None:
    """The portable engine runs on the CPU, where none of its operations has to be loaded first."""
    from adamite.engines.triton.engine import TritonEngine

    expected = _Scratch.on_cpu(host, program)
    portable = partial(PortableEngine, host, like=expected.arrays[0]["weight"])
    expected.draw_gradients(1)
    expected.step(portable)  # so that the state is not all zeros
    expected.draw_gradients(2)
    tried = expected.to(device)
    reports = tried.step(partial(TritonEngine, host, device=device, passes=lambda *_: True))
    tried = tried.to("cpu")
    if not np.allclose(reports, expected.step(portable), _TOLERANCE, 0):
        raise ArithmeticError("it disagrees with the portable engine on the norm or the scale")

    for (what, ours), (_, wanted) in zip(tried.values(), expected.values(), strict=True):
        size = float(wanted.nan_to_num().abs().max())
        agrees = np.isclose(ours.numpy(), wanted.numpy(), _TOLERANCE, 1e-6 * size, True)
        if agrees.mean() < 1 - _OUTLIERS:
            raise ArithmeticError(f"it disagrees with the portable engine on {what}")
    for case, memory in zip(_CASES, tried.memory, strict=True):
        for name, x in memory.items():
            if not (torch.cat([x[: _MARGIN + _CASES[case][1]], x[-_MARGIN:]]) == 1).all():
                raise ArithmeticError(f"it wrote outside {name!r} with {case}")
