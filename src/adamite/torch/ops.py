"""`Ops` on torch tensors, for the portable engine."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import cache
from math import prod
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from adamite.engines.portable.arrays import MutableOps
from adamite.ops import Array
from adamite.spec import Dims
from adamite.torch import transfers
from adamite.torch.internals import is_traced
from adamite.torch.sharded import is_distributed, local, on_whole

_REAL = {torch.complex32: "float16", torch.complex64: "float32", torch.complex128: "float64"}


@cache
def real_name(dtype: torch.dtype) -> str:
    return _REAL.get(dtype) or str(dtype).removeprefix("torch.")


def widest(like: Tensor) -> torch.dtype:
    """The widest float that this tensor's device is sure to have."""
    return torch.float64 if like.is_cpu or like.is_cuda else torch.float32


def _dtype(name: str, like: Tensor) -> torch.dtype:
    return (
        widest(like) if name == "float64" and like.dtype != torch.float64 else getattr(torch, name)
    )


@cache
def _multiplies_bfloat16(device: str) -> bool:
    """Whether the hardware does. Emulation is many times slower than float32."""
    if device == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    if device == "cpu":
        has: Any = getattr(torch.cpu, "get_capabilities", dict)()
        return any(has.get(name) for name in ("avx512_bf16", "amx_bf16"))
    return device == "xpu"


class TorchOps(MutableOps):
    chunk = 2**21  # an operation on fewer elements takes a GPU less time than its launch

    capturing = staticmethod(transfers.capturing)
    keep_for_replay = staticmethod(transfers.keep_for_replay)

    def sqrt(self, x: Array) -> Array:
        return torch.sqrt(x)

    def exp(self, x: Array) -> Array:
        return torch.exp(x)

    def expm1(self, x: Array) -> Array:
        return torch.expm1(x)

    def where(self, condition: Array, a: Array, b: Array) -> Array:
        if type(a) in (float, int) and type(b) is Tensor and b.ndim and condition.shape == b.shape:
            return b.masked_fill(condition, a)  # it need not first make a tensor of `a`
        return torch.where(condition, a, b)

    def at_least(self, x: Array, limit: Array) -> Array:
        return torch.clamp(x, min=limit)

    def at_most(self, x: Array, limit: Array) -> Array:
        return torch.clamp(x, max=limit)

    def cast(self, x: Array, dtype: str) -> Array:
        x = x if isinstance(x, Tensor) else torch.as_tensor(x, device="cpu")
        return x.to(_dtype(dtype, x))

    def bitcast(self, x: Array, dtype: str) -> Array:
        return x.view(getattr(torch, dtype))

    def block_max(self, x: Array) -> Array:
        return x.amax(-1, keepdim=True)

    def block_min(self, x: Array) -> Array:
        return x.amin(-1, keepdim=True)

    def dtype(self, x: Tensor) -> str:
        return real_name(x.dtype)

    def real(self, x: Array) -> Array:
        x = local(x)
        return torch.view_as_real(x) if x.is_complex() else x

    def permute(self, x: Array, order: Dims) -> Array:
        return x.permute(order)

    def padded(self, x: Array, length: int) -> Array:
        return torch.cat([x, x.new_zeros(length - len(x))])

    def positions(self, start: int, shape: Dims, like: Array) -> Array:
        counted = torch.arange(prod(shape), device=like.device).to(torch.int32).reshape(shape)
        return counted + ((start + 2**31) % 2**32 - 2**31) if start else counted

    def broadcast(self, x: Array, shape: Dims) -> Array:
        return x.expand(shape)

    def reduce_dims(self, op: str, x: Array, dims: Dims) -> Array:
        wide = _dtype("float64", x)
        if not dims:
            return x.to(wide, copy=True)
        if op == "max" and x.numel():
            return x.amax(dims, True).to(wide)
        total = x.sum(dims, True, dtype=wide)
        return total - torch.inf if op == "max" else total

    def upload(self, x: NDArray[Any] | np.generic, like: Array) -> Array:
        dtype = _dtype(x.dtype.name, like)
        if isinstance(x, np.generic):
            return torch.full((), x.item(), dtype=dtype, device=like.device)
        source = torch.tensor(x, dtype=dtype, device="cpu")
        return (
            source
            if like.is_cpu
            else transfers.send(source, torch.empty_like(source, device=like.device))
        )

    def table(self, shape: Dims, like: Array, dtype: str = "float64") -> Array:
        return torch.zeros(shape, dtype=_dtype(dtype, like), device=like.device)

    def window(self, flat: Array, start: int, shape: Dims, strides: Dims) -> Array:
        return flat.as_strided(shape, strides, start)

    def is_contiguous(self, x: Array) -> bool:
        return bool(x.is_contiguous())

    def concatenate(self, arrays: Sequence[Array]) -> Array:
        return torch.cat(list(arrays))

    def copy(self, x: Array) -> Array:
        return x.clone()

    def copy_all(self, targets: Sequence[Array], sources: Sequence[Array]) -> None:
        torch._foreach_copy_(list(targets), list(sources))

    def fill(self, target: Array, value: Array) -> None:
        if isinstance(value, np.generic):
            target.fill_(value.item())
        else:
            target.copy_(self.upload(value, target) if isinstance(value, np.ndarray) else value)

    def entries(self, gradient: Tensor) -> tuple[tuple[Tensor, ...], Tensor]:
        summed = gradient.to(torch.promote_types(gradient.dtype, torch.float32)).coalesce()
        return tuple(summed.indices()), self.real(summed.values())

    def must_stay(self, x: Tensor) -> bool:
        return x.requires_grad or not x.is_cpu or is_traced()

    def settled(self, x: Array) -> Array:
        # `numpy()` would make the storage of a user's tensor unresizable for good.
        return x if self.must_stay(x) else np.array(x.tolist(), np.float64)

    def to_device(self, x: Array, like: Array) -> Array:
        if x.device == like.device:
            return x
        return (x.to(widest(like)) if x.dtype == torch.float64 else x).to(like.device)

    def beside(self, x: Array, like: Array) -> Array:
        return self.cast(self.to_device(x, like), "float64")

    def dtype_for_products(self, x: Array) -> str:
        is_fast = x.dtype == torch.float32 and _multiplies_bfloat16(x.device.type)
        return "bfloat16" if is_fast else self.dtype(x)

    def add_product(self, a: float, x: Array, b: float, left: Array, right: Array) -> Array:
        return torch.baddbmm(x, left, right, beta=a, alpha=b)

    def on_whole(self, function: Callable[[Array], Array], x: Array, parameter: Array) -> Array:
        return on_whole(function, x, parameter) if is_distributed(parameter) else function(x)

    def recording(self, on: bool) -> AbstractContextManager[Any]:
        return torch.set_grad_enabled(on)
