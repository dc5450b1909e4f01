"""torch tensors, as the shared code needs them."""

from collections.abc import Callable, Hashable, Sequence
from functools import lru_cache, partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from adamite.core.groups import Roster
from adamite.core.host import Host, Shards, check_gradient, check_indices
from adamite.core.stepper import Stepper
from adamite.engines.cpu.engine import CpuEngine
from adamite.engines.cpu.pages import HUGE_PAGE, prefer_huge_pages
from adamite.engines.memory import Engine, Sparse, Tables, View
from adamite.engines.portable.engine import PortableEngine
from adamite.engines.stages import stages_of
from adamite.ops import FLOATS, Array, Operand
from adamite.program import Program
from adamite.snapshots.layouts import Layout
from adamite.spec import Dims, Settings
from adamite.torch import entries, sharded, structs, transfers, trial
from adamite.torch.attributes import (
    ATTRIBUTES,
    address_of,
    has_memory,
    has_storage,
    is_opaque,
    is_within_storage,
    kind,
    kind_to_copy,
)
from adamite.torch.delegates import TorchDelegates
from adamite.torch.internals import is_intercepted, is_traced
from adamite.torch.ops import TorchOps, real_name, widest
from adamite.torch.sharded import PLAIN

_WORTH_JOINING = 2**20  # elements, in tensors for which one call each would cost more


def _usable(new: Tensor, parameter: Tensor) -> Tensor:
    if (
        not has_storage(new)
        and has_storage(sharded.local(parameter))
        and new.device == parameter.device
    ):
        raise RuntimeError(
            "cannot create state for real parameters inside a torch.func transform or "
            "FakeTensorMode, as it would not outlive them. Step outside it"
        )
    return new


@lru_cache(maxsize=4096)
def _geometry(shape: Dims, strides: Dims, dtype: torch.dtype) -> tuple[Dims, Dims, str]:
    """A view's shape, strides and dtype."""
    shape, strides = tuple(shape), tuple(dtype.itemsize * stride for stride in strides)
    if dtype.is_complex:
        shape, strides = (*shape, 2), (*strides, dtype.itemsize // 2)
    return shape, strides, real_name(dtype)


def _on_huge_pages(arrays: list[Tensor]) -> list[Tensor]:
    for x in arrays:
        if x.nbytes >= 2 * HUGE_PAGE and x.is_cpu and has_memory(x):
            prefer_huge_pages(x.data_ptr(), x.nbytes)
    return arrays


def gradients_of(parameters: list[Tensor]) -> list[Tensor | None]:
    return [parameter.grad for parameter in parameters]


def drop_unseen_plan(stepper: Stepper) -> None:
    """For a step that is intercepted: kernels would write unseen, and a tracer sees no plan."""
    if stepper.plan and (is_traced() or not stepper.plan.is_portable):
        stepper.forget_plans()


class TorchHost(TorchOps, Host):
    array_type = Tensor
    attributes = ATTRIBUTES
    kind, kind_to_copy = staticmethod(kind), staticmethod(kind_to_copy)

    def struct_layout(self) -> Layout | None:
        return structs.layout()

    def key(self, parameter: Array, name: str) -> Hashable:
        return parameter

    def keys(self, roster: Roster) -> list[Any]:
        return roster.parameters

    def sizes(self, arrays: Sequence[Array]) -> NDArray[np.int64]:
        sizes = np.fromiter(map(Tensor.numel, arrays), np.int64, len(arrays))
        return sizes * 2 if len(arrays) and arrays[0].is_complex() else sizes

    def addresses(self, arrays: Sequence[Array]) -> list[int]:
        return [
            *map(Tensor.data_ptr if arrays[0].is_cpu or arrays[0].is_cuda else address_of, arrays)
        ]

    def parameter(self, parameter: Array, name: str) -> View:
        view = self.view(parameter, name)
        if view.dtype not in FLOATS:
            raise TypeError(
                f"{name} is {parameter.dtype}, but must be float64, float32, float16, bfloat16 "
                "or complex"
            )
        return view

    def gradient(self, gradient: Array, parameter: Array, name: str) -> Array:
        check_gradient(gradient, parameter, [x.is_complex() for x in (gradient, parameter)], name)
        if gradient.device != parameter.device:
            raise ValueError(
                f"{name} is on {parameter.device}, but its gradient on {gradient.device}"
            )
        if sharded.is_distributed(parameter):
            gradient = sharded.redistributed(gradient, parameter, name)
            check_gradient(sharded.local(gradient), sharded.local(parameter), [], name)
        if self.dtype(gradient) not in FLOATS:
            gradient = gradient.float()
        if gradient.layout == torch.strided:
            if gradient._is_zerotensor():
                return torch.zeros(gradient.shape, dtype=gradient.dtype, device=gradient.device)
            if gradient.is_conj() or gradient.is_neg():
                gradient = gradient.resolve_conj().resolve_neg()
            self.view(gradient, f"the gradient of {name}")
            if is_opaque(gradient) and has_storage(parameter):
                gradient = torch.empty_like(parameter, dtype=gradient.dtype).copy_(
                    gradient.detach()
                )
            self.check_placement(gradient, parameter, f"the gradient of {name}")
            return gradient
        if not gradient.is_sparse:
            raise TypeError(f"{name}: its gradient is {gradient.layout}, not dense or sparse COO")
        indices, values = gradient._indices(), gradient._values()
        for part in (indices, values.resolve_conj().resolve_neg()):
            self.view(part, f"the sparse gradient of {name}")
        check_indices(indices, parameter.shape, name)
        return gradient

    def view(self, x: Array, name: str) -> View:
        x = sharded.local(x)
        if not isinstance(x, Tensor):
            raise TypeError(f"{name} is a {type(x).__name__}, not a tensor")
        if x.layout != torch.strided or x.is_nested:
            raise TypeError(f"{name} must be a dense tensor, not {x.layout}")
        if x.is_conj() or x.is_neg():
            raise ValueError(f"{name} is a lazily conjugated or negated view. Resolve it first")
        geometry = _geometry(x.shape, x.stride(), x.dtype)
        device = "cpu" if x.is_cpu else str(x.device)
        if not has_storage(x):
            return View(0, *geometry, device)
        if not is_within_storage(x):
            raise ValueError(
                f"{name} reaches past the end of its storage, which was freed or shrunk"
            )
        return View(address_of(x), *geometry, device)

    def is_sparse(self, gradient: Array) -> bool:
        return bool(gradient.is_sparse)

    def sparse(self, gradient: Array, parameter: Array, name: str) -> Sparse:
        if not entries.is_usual(gradient, parameter):
            gradient = self.gradient(gradient, parameter, name)
        return entries.of(gradient, parameter, name)

    def zeros(self, shape: Dims, dtype: str, order: Dims, like: Array) -> Array:
        x = self.empty(shape, dtype, order, like)
        return x if is_opaque(x) else x.zero_()

    def empty(self, shape: Dims, dtype: str, order: Dims, like: Array) -> Array:
        if is_opaque(like) and not like.is_complex() and shape == sharded.local(like).shape:
            # A subclass decides what its state is, as it does under torch.optim.
            return torch.zeros_like(sharded.local(like), dtype=getattr(torch, dtype))
        x = torch.empty_permuted(shape, order, dtype=getattr(torch, dtype), device=like.device)
        return _on_huge_pages([_usable(x, like)])[0]

    def can_copy(self, source: Any, target: Array) -> bool:
        return (
            type(source) in PLAIN
            and source.shape == target.shape
            and source.is_floating_point() == target.is_floating_point()
            and (source.is_floating_point() or source.dtype == target.dtype)
        )

    def new_like(
        self, models: Sequence[Array], dtype: Any, sources: Sequence[Array] | None
    ) -> list[Array]:
        make = (
            torch.empty_like if models[0].dtype == dtype else partial(torch.empty_like, dtype=dtype)
        )
        arrays = _on_huge_pages([*map(make, models)])
        if sources is None:
            torch._foreach_zero_(arrays)
            return arrays
        pair = arrays[0], sources[0]
        if any(x.dtype == torch.float64 for x in pair) and not all(map(self.has_float64, pair)):
            sources = [x.cpu().to(dtype) for x in sources]  # where both dtypes exist
        torch._foreach_copy_(arrays, list(sources))
        return arrays

    def as_parameter(self, x: Array, parameter: Array) -> Array:
        if parameter.is_complex() and x.dtype in (torch.float32, torch.float64):
            x = torch.view_as_complex(x)
        return self.shard_like(x, parameter)

    def keeps_scalars_on_device(self, parameter: Array, settings: Settings) -> bool:
        if parameter.is_cpu:
            return False
        if parameter.is_cuda and (settings.capturable or self._wants_triton(parameter, settings)):
            return True
        # The host cannot know, without waiting, what the device has summed or has skipped.
        summed = settings.rule.scalars and stages_of(settings.program("float32", 0), True).calls
        return settings.clips or settings.counts_on_device or bool(summed)

    def has_float64(self, like: Array) -> bool:
        return widest(like) == torch.float64

    def scalar(self, value: Array, parameter: Array, on_device: bool) -> Array:
        # float32, as torch.optim has it, stops counting at 2^24.
        device, dtype = (
            (parameter.device, widest(parameter)) if on_device else ("cpu", torch.float64)
        )
        if not isinstance(value, Tensor):
            number = float(value.item() if hasattr(value, "item") else value)
            return _usable(torch.full((), number, dtype=dtype, device=device), parameter)
        value = value.detach().reshape(())
        # The conversion is made where both dtypes exist.
        moved = value.to(dtype).to(device) if value.is_cpu else value.to(device).to(dtype)
        return _usable(moved.clone(), parameter)

    def scalar_dtype(self, value: object, parameter: Array, on_device: bool) -> str | None:
        if not isinstance(value, Tensor) or value.numel() != 1:
            return None
        placed = value.device == parameter.device if on_device else value.is_cpu
        usable = placed and (has_storage(value) or not has_storage(sharded.local(parameter)))
        return self.dtype(value) if usable and not value.is_complex() else None

    def wrap(self, x: Array) -> Array:
        return torch.from_numpy(x) if isinstance(x, np.ndarray) else x

    def detached(self, x: Array) -> Array:
        return x.detach()

    def plain(self, x: Array) -> Array:
        return sharded.local(x).detach().to(torch.promote_types(x.dtype, torch.float32))

    def integers(self, values: Sequence[int]) -> Array:
        return torch.tensor(values, device="cpu")

    def any_negative(self, arrays: Sequence[Array]) -> bool:
        if (
            not self.can_fetch(arrays[0])
            or is_opaque(arrays[0])
            or not self.real(arrays[0]).numel()
        ):
            return False
        if len(arrays) > 1 and sum(map(Tensor.numel, arrays)) < _WORTH_JOINING:
            arrays = [
                torch.cat([x.reshape(-1) for x in arrays] if arrays[0].dim() != 1 else list(arrays))
            ]
        return not all(self.real(x).amin() >= 0 for x in arrays)

    def can_fetch(self, x: Array) -> bool:
        fake = isinstance(x, Tensor) and (x.is_meta or hasattr(x, "fake_mode"))
        return not (fake or self.capturing() or is_traced())

    def fetch(self, x: Array) -> Callable[[], Any]:
        return transfers.fetch(x) if isinstance(x, Tensor) else super().fetch(x)

    def non_finite(self, gradients: Sequence[Array]) -> Array:
        values = (g._values() if g.is_sparse else sharded.local(g) for g in gradients)
        flags = [~x.isfinite().all() for x in values]
        like = next((flag for flag in flags if not flag.is_cpu), None)
        if like is not None:
            flags = [
                self.upload(np.bool_(x.item()), like) if x.is_cpu else x.to(like.device)
                for x in flags
            ]
        return torch.stack(flags) if flags else []

    def assign(self, parameter: Array, values: Array) -> None:
        with torch.no_grad():
            parameter.copy_(values)

    def engine_for(self, parameter: Array, settings: Settings, program: Program) -> str:
        distributed = sharded.is_distributed(parameter)
        if settings.differentiable and distributed:
            raise ValueError("differentiable=True does not work on DTensors")
        local = sharded.local(parameter)
        if settings.differentiable or is_traced() or not has_storage(local):
            return "whole"
        on_triton = self._wants_triton(local, settings)
        if settings.portable or not (local.is_cpu or on_triton):
            return "portable"
        if (stages := stages_of(program, True)).has_matrices:
            return "portable"
        if is_intercepted():
            return "whole"  # so that the kernels take over again afterwards
        if (distributed or on_triton) and stages.lines:
            return "portable"  # only its lines are tensors, which ranks can pool
        if not on_triton:
            return "cpu"
        return (
            "triton"
            if trial.passes(self, program, local.device, settings.capturable)
            else "portable"
        )

    def _wants_triton(self, parameter: Array, settings: Settings) -> bool:
        return not (settings.portable or trial.why_not_triton(parameter.device))

    def engine(self, name: str, tables: Tables, like: Array) -> Engine:
        if name == "cpu":
            return CpuEngine(tables, beside_torch=True)
        if name != "triton":
            return PortableEngine(self, tables, like, name == "whole", TorchDelegates(self))
        from adamite.engines.triton.engine import TritonEngine

        return TritonEngine(self, tables, like.device, partial(trial.passes, self))

    def will_write(self, parameters: Sequence[Array]) -> None:
        # Without this, a backward pass through an older graph would silently use new weights.
        torch.autograd.graph.increment_version(parameters)

    def shard_like(self, x: Array, parameter: Array, line: Operand | None = None) -> Array:
        return sharded.to_dtensor(x, parameter, line) if sharded.is_distributed(parameter) else x

    def keeps_blocks_whole(self, parameter: Array) -> bool:
        if is_opaque(parameter):
            return False
        return not sharded.is_distributed(parameter) or sharded.keeps_blocks_whole(parameter)

    def can_sample(self, parameter: Array) -> bool:
        return not (is_opaque(parameter) or sharded.is_distributed(parameter))

    def check_placement(
        self, x: Array, parameter: Array, name: str, line: Operand | None = None
    ) -> None:
        if type(x) is Tensor and type(parameter) in PLAIN and has_storage(x):
            return
        sharded.check_placement(x, parameter, name, line)
        # A subclass with no memory of its own has no address for a kernel to use.
        if not has_storage(sharded.local(x)) and has_storage(sharded.local(parameter)):
            raise TypeError(f"{name} is a {type(x).__name__} on {x.device}, not a plain tensor")

    def shards(self, parameters: Sequence[Array], all_differ: bool) -> Shards | None:
        if sharded.dtensor_type() in set(map(type, parameters)):
            return sharded.Ranks(parameters)
        return sharded.World(parameters) if all_differ and sharded.several_ranks() else None


HOST = TorchHost()
