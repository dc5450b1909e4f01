"""torch tensors, as the shared code needs them."""

from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager
from functools import cache, lru_cache, partial
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from adamite.core.groups import Roster
from adamite.core.host import Host, Shards, check_gradient, check_indices
from adamite.engines.array import ArrayEngine
from adamite.engines.cpu.engine import CpuEngine
from adamite.engines.cpu.pages import HUGE_PAGE, prefer_huge_pages
from adamite.engines.memory import Engine, Sparse, Tables, View
from adamite.engines.stages import stages_of
from adamite.ops import FLOATS, Array
from adamite.program import Program
from adamite.snapshots.layouts import Layout
from adamite.spec import Dims, Settings
from adamite.torch import entries, sharded, structs
from adamite.torch.attributes import (
    ATTRIBUTES,
    has_memory,
    is_opaque,
    is_within_storage,
    kind,
    kind_to_copy,
)
from adamite.torch.internals import is_intercepted
from adamite.torch.ops import TorchOps, has_float64, real_name
from adamite.torch.sharded import PLAIN

_WORTH_JOINING = 2**20  # elements, in tensors for which one call each would cost more


def _usable(new: Tensor, parameter: Tensor) -> Tensor:
    if (
        not has_memory(new)
        and has_memory(sharded.local(parameter))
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


@cache
def _has_triton() -> bool:
    return find_spec("triton") is not None


def gradients_of(parameters: list[Tensor]) -> list[Tensor | None]:
    return [parameter.grad for parameter in parameters]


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
        return [*map(Tensor.data_ptr, arrays)]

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
            if is_opaque(gradient) and has_memory(parameter):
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
        if not has_memory(x):
            return View(0, *geometry, device)
        if not is_within_storage(x):
            raise ValueError(
                f"{name} reaches past the end of its storage, which was freed or shrunk"
            )
        return View(x.data_ptr(), *geometry, device)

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
        if is_opaque(like) and not like.is_complex():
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
        else:
            torch._foreach_copy_(arrays, list(sources))
        return arrays

    def as_parameter(self, x: Array, parameter: Array) -> Array:
        if parameter.is_complex() and x.dtype in (torch.float32, torch.float64):
            x = torch.view_as_complex(x)
        return self.shard_like(x, parameter)

    def scalar(self, value: Array, parameter: Array) -> Array:
        # float32, as torch.optim has it, stops counting at 2^24.
        result = self.number(value, parameter)
        return _usable(result.detach().clone() if isinstance(value, Tensor) else result, parameter)

    def scalar_dtype(self, value: object, parameter: Array) -> str | None:
        if not isinstance(value, Tensor) or value.numel() != 1:
            return None
        placed = value.device == parameter.device if has_float64(parameter) else value.is_cpu
        usable = placed and (has_memory(value) or not has_memory(sharded.local(parameter)))
        return self.dtype(value) if usable and not value.is_complex() else None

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
        return not (fake or self.capturing() or is_intercepted())

    def fetch(self, x: Array) -> Callable[[], Any]:
        if not isinstance(x, Tensor):
            return super().fetch(x)
        copy = x.to("cpu", non_blocking=True, copy=True)
        if x.is_cpu:
            return copy.tolist
        done = torch.Event(x.device)
        done.record(torch.accelerator.current_stream(x.device))
        return lambda: copy.tolist() if done.query() else None

    def non_finite(self, gradients: Sequence[Array]) -> Array:
        values = (g._values() if g.is_sparse else sharded.local(g) for g in gradients)
        flags = [~x.isfinite().all() for x in values]
        device = next((flag.device for flag in flags if not flag.is_cpu), "cpu")
        return torch.stack([x.to(device, non_blocking=True) for x in flags]) if flags else []

    def assign(self, parameter: Array, values: Array) -> None:
        with torch.no_grad():
            parameter.copy_(values)

    def engine_for(self, parameter: Array, settings: Settings, program: Program) -> str:
        distributed = sharded.is_distributed(parameter)
        if settings.differentiable and distributed:
            raise ValueError("differentiable=True does not work on DTensors")
        if settings.differentiable or is_intercepted() or not has_memory(sharded.local(parameter)):
            return "array"
        if distributed and stages_of(program, True).lines:
            return "array"  # only its lines are tensors that ranks can pool
        return "cpu" if parameter.is_cpu else "triton" if _has_triton() else "array"

    def engine(self, name: str, tables: Tables, like: Array) -> Engine:
        if name == "cpu":
            return CpuEngine(tables, beside_torch=True)
        if name == "array":
            return _AutogradAwareEngine(self, tables)
        from adamite.engines.triton.engine import TritonEngine

        return TritonEngine(self, tables, like.device)

    def will_write(self, parameters: Sequence[Array]) -> None:
        # Without this, a backward pass through an older graph would silently use new weights.
        torch.autograd.graph.increment_version(parameters)

    def shard_like(self, x: Array, parameter: Array) -> Array:
        return sharded.to_dtensor(x, parameter) if sharded.is_distributed(parameter) else x

    def keeps_blocks_whole(self, parameter: Array) -> bool:
        if is_opaque(parameter):
            return False
        return not sharded.is_distributed(parameter) or sharded.keeps_blocks_whole(parameter)

    def check_placement(self, x: Array, parameter: Array, name: str) -> None:
        if type(x) is Tensor and type(parameter) in PLAIN and has_memory(x):
            return
        sharded.check_placement(x, parameter, name)
        # A subclass with no memory of its own has no address for a kernel to use.
        if not has_memory(sharded.local(x)) and has_memory(sharded.local(parameter)):
            raise TypeError(f"{name} is a {type(x).__name__} on {x.device}, not a plain tensor")

    def shards(self, parameters: Sequence[Array]) -> Shards | None:
        return (
            sharded.Ranks(parameters)
            if sharded.dtensor_type() in set(map(type, parameters))
            else None
        )


class _AutogradAwareEngine(ArrayEngine):
    def recording(self, on: bool) -> AbstractContextManager[Any]:
        return torch.set_grad_enabled(on)


HOST = TorchHost()
