"""Hands the portable engine's plain steps to torch's own fused and foreach operations."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.optim.adagrad import adagrad
from torch.optim.adam import adam
from torch.optim.adamax import adamax
from torch.optim.nadam import nadam
from torch.optim.radam import radam
from torch.optim.rmsprop import rmsprop
from torch.optim.sgd import sgd

from adamite import rules
from adamite.engines.portable.batches import StoredBatch
from adamite.engines.portable.cohort import Vector
from adamite.engines.portable.evaluate import is_number
from adamite.engines.portable.stage import Arrays
from adamite.formats.floats import Floats
from adamite.ops import Array
from adamite.program import Program
from adamite.torch.ops import TorchOps, widest

FUSED_ON = {"cpu", "cuda", "mps", "xpu"}
SKIPS_ON = {"cuda"}
"""Where the fused operations are known to heed `found_inf`."""


class _Function(NamedTuple):
    """One of torch.optim's functions. After the weights and gradients, it takes `lists`."""

    call: Callable[..., None]
    lists: str
    flags: tuple[str, ...] = ()  # those of the rule's that it takes
    fused_on: set[str] = set()  # noqa: RUF012
    decouples: bool = False


_MOMENTS = "exp_avg exp_avg_sq"
_FUNCTIONS = {
    rules.Adam: _Function(adam, f"{_MOMENTS} max_exp_avg_sq step", ("amsgrad",), FUSED_ON, True),
    rules.NAdam: _Function(nadam, f"{_MOMENTS} mu_product step", decouples=True),
    rules.RAdam: _Function(radam, f"{_MOMENTS} step", decouples=True),
    rules.Adamax: _Function(adamax, "exp_avg exp_inf step"),
    rules.Adagrad: _Function(adagrad, "sum step", fused_on={"cpu"}),
    rules.RMSprop: _Function(rmsprop, "square_avg grad_avg momentum_buffer step", ("centered",)),
    rules.SGD: _Function(sgd, "momentum_buffer", ("nesterov",), FUSED_ON),
}
# Centered RMSprop is left out, as torch lets its variance round below zero.
_SAME_STEP = {
    *(rule() for rule in _FUNCTIONS),
    rules.Adam(amsgrad=True),
    rules.RMSprop(momentum=True),
    *(rules.SGD(momentum=True, nesterov=nesterov) for nesterov in (False, True)),
}


class TorchDelegates:
    def __init__(self, xp: TorchOps) -> None:
        self._xp = xp

    def has(self, program: Program) -> bool:
        plain = program.weight == program.precision and not (program.averaged or program.masked)
        return (
            plain
            and program.rule in _SAME_STEP
            and set(program.formats) <= {Floats(program.weight)}
            and (program.decay != "decoupled" or _FUNCTIONS[type(program.rule)].decouples)
            # The norm of float64 gradients is taken in two parts, so that it cannot overflow.
            and not (program.clips and program.weight == "float64")
        )

    def make(self, program: Program, count: int, like: Array) -> _Delegate:
        return _Delegate(self._xp, program, count, like)


class _Delegate:
    def __init__(self, xp: TorchOps, program: Program, count: int, like: Tensor) -> None:
        self._xp, self._program, self._like = xp, program, like
        self._function = function = _FUNCTIONS[type(program.rule)]
        self._fused = like.device.type in function.fused_on
        self._options: dict[str, Any] = {k: getattr(program.rule, k) for k in function.flags}
        self._options["fused" if self._fused else "foreach"] = True
        if function.decouples:
            self._options["decoupled_weight_decay"] = program.decay == "decoupled"
        # torch gets copies of the scalars, as it would advance a large tensor's at each slab.
        home, dtype = (
            (like, "float32") if self._fused else (like.new_empty(0, device="cpu"), "float64")
        )
        self._copies = {
            name: Vector(xp, [()] * count, home, dtype)
            for name in function.lists.split()
            if name in program.scalars
        }

    def accepts(
        self, numbers: Mapping[str, Array], scalars: Mapping[str, Array], scale: Array
    ) -> bool:
        names = "lr", "weight_decay", *self._program.rule.numbers
        on_device = {name for name in names if not is_number(numbers[name])}
        if not self._fused:
            on_device.update(name for name, x in scalars.items() if isinstance(x, Tensor))
        elif self._like.is_cuda:
            on_device.discard("lr")
        if on_device or numbers.get("eps_root", 0) != 0:
            return False
        return is_number(scale) or (self._fused and self._like.device.type in SKIPS_ON)

    def squares(self, gradients: Sequence[Array]) -> Array:
        return torch.stack(torch._foreach_norm(list(gradients), 2, widest(self._like))).square()

    def step(
        self,
        batches: Sequence[StoredBatch],
        arrays: Arrays,
        numbers: Mapping[str, Array],
        scalars: Mapping[str, Array],
        scale: Array,
    ) -> None:
        program, options = self._program, self._options.copy()
        for name in {"lr", "weight_decay", *program.rule.numbers} - {"eps_root"}:
            options[name] = float(x) if is_number(x := numbers[name]) else x.float()
        options["maximize"] = bool(numbers["direction"] < 0)
        if not is_number(scale):
            options["found_inf"], scale = scale.isnan().float(), scale.to(arrays["weight"][0].dtype)
        elif np.isnan(scale):
            return
        else:
            scale = None if scale == 1 else float(scale)

        if self._fused and scale is None:  # there are no temporaries to keep small
            return self._call(arrays, slice(None), scalars, options)
        for batch in batches:
            views = {operand.name: batch.views(arrays, operand) for operand in program.operands}
            if scale is not None:
                views["gradient"] = torch._foreach_mul(list(views["gradient"]), scale)
            self._call(views, batch.places, scalars, options)
        return None

    def _call(
        self, arrays: Arrays, places: slice, scalars: Mapping[str, Array], options: dict[str, Any]
    ) -> None:
        lists = {name: list(some) for name, some in arrays.items()}
        for name, vector in self._copies.items():
            value = scalars[name]
            self._xp.fill(vector.values[places], value[places] if value.ndim else value)
            lists[name] = vector.views[places]
        if self._function.call is sgd:  # it wants a place for each momentum, if only None
            lists.setdefault("momentum_buffer", [None] * len(lists["weight"]))
        given = (lists.get(name, []) for name in self._function.lists.split())
        self._function.call(lists["weight"], lists["gradient"], *given, **options)
