"""`Ops` on torch tensors, for the array engine."""

from functools import cache
from math import prod

import numpy as np
import torch
from torch import Tensor

from adamite.engines.frame import ArrayOps
from adamite.ops import Array, Reducer
from adamite.spec import Dims
from adamite.torch.internals import is_intercepted
from adamite.torch.sharded import local

_REAL = {torch.complex32: "float16", torch.complex64: "float32", torch.complex128: "float64"}


@cache
def real_name(dtype: torch.dtype) -> str:
    return _REAL.get(dtype) or str(dtype).removeprefix("torch.")


def has_float64(x: Tensor) -> bool:
    """Whether counts and coefficients can live on this tensor's device."""
    return x.is_cpu or x.is_cuda


class TorchOps(ArrayOps):
    def sqrt(self, x: Array) -> Array:
        return torch.sqrt(x)

    def where(self, condition: Array, a: Array, b: Array) -> Array:
        if type(a) is float and type(b) is Tensor and b.ndim and condition.shape == b.shape:
            return b.masked_fill(condition, a)  # it need not first make a tensor of `a`
        return torch.where(condition, a, b)

    def cast(self, x: Array, dtype: str) -> Array:
        x = x if isinstance(x, Tensor) else torch.as_tensor(x, device="cpu")
        return x.to(getattr(torch, dtype))

    def bitcast(self, x: Array, dtype: str) -> Array:
        return x.view(getattr(torch, dtype))

    def block_max(self, x: Array) -> Array:
        return x.amax(-1, keepdim=True)

    def block_min(self, x: Array) -> Array:
        return x.amin(-1, keepdim=True)

    def real(self, x: Array) -> Array:
        x = local(x)
        return torch.view_as_real(x) if x.is_complex() else x

    def permute(self, x: Array, order: Dims) -> Array:
        return x.permute(order)

    def padded(self, x: Array, length: int) -> Array:
        return torch.cat([x, x.new_zeros(length - len(x))])

    def positions(self, start: int, shape: Dims, like: Array) -> Array:
        counted = torch.arange(start, start + prod(shape), device=like.device)
        return counted.to(torch.int32).reshape(shape)

    def broadcast(self, x: Array, shape: Dims) -> Array:
        return x.expand(shape)

    def reduce_dims(self, op: Reducer, x: Array, dims: Dims) -> Array:
        wide = torch.float64 if has_float64(x) else torch.float32
        if not dims:
            return (x.to(wide).square() if op == "squares" else x.to(wide)).clone()
        if op == "max":
            return (
                x.amax(dims, True).to(wide)
                if x.numel()
                else x.sum(dims, True, dtype=wide) - torch.inf
            )
        if op == "squares" and wide == torch.float32 and len(dims) == x.dim() and x.numel():
            # Dividing by the largest first keeps the squares in range.
            peak = x.detach().abs().max().clamp_min(torch.finfo(x.dtype).tiny)
            return self.number((x / peak).square().sum(), x) * self.number(peak, x).square()
        return (x.to(wide).square() if op == "squares" else x).sum(dims, True, dtype=wide)

    def table(self, shape: Dims, like: Array) -> Array:
        return torch.zeros(
            shape, dtype=torch.float64, device=like.device if has_float64(like) else "cpu"
        )

    def wrap(self, x: Array) -> Array:
        return torch.from_numpy(x) if isinstance(x, np.ndarray) else x

    def detached(self, x: Array) -> Array:
        return x.detach()

    def dtype(self, x: Tensor) -> str:
        return real_name(x.dtype)

    def copy(self, x: Array) -> Array:
        return x.clone()

    def to_device(self, x: Array, like: Array) -> Array:
        return x.to(like.device)

    def number(self, value: Array, like: Tensor) -> Tensor:
        """A float64 scalar that can meet `like`."""
        device = like.device if has_float64(like) else torch.device("cpu")
        if isinstance(value, Tensor):
            if value.dim() or value.device != device:
                value = value.reshape(()).to(device)
            return value.double()
        value = float(value.item() if hasattr(value, "item") else value)
        return torch.full((), value, dtype=torch.float64, device=device)

    def capturing(self) -> bool:
        """Whether the current stream is recording a CUDA graph."""
        return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()

    def entries(self, gradient: Tensor) -> tuple[tuple[Tensor, ...], Tensor]:
        """A sparse gradient's distinct indices, and their values summed in 32 bits or more."""
        summed = gradient.to(torch.promote_types(gradient.dtype, torch.float32)).coalesce()
        return tuple(summed.indices()), self.real(summed.values())

    def densified(self, gradient: Tensor, lazy: bool) -> dict[str, Tensor]:
        """The operand "gradient", and for a lazy step on a sparse one also "present"."""
        if not gradient.is_sparse:
            return {"gradient": gradient}
        where, values = self.entries(gradient)
        dense = values.new_zeros(gradient.shape + (2,) * gradient.is_complex())
        dense[where] = values
        if not lazy:
            return {"gradient": dense}
        present = torch.zeros_like(dense, dtype=torch.uint8)
        present[where] = 1
        return {"gradient": dense, "present": present}

    def must_stay(self, x: Tensor) -> bool:
        return x.requires_grad or not x.is_cpu or is_intercepted()
