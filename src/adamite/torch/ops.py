"""`Ops` on torch tensors, for the array engine."""

from collections.abc import Sequence
from functools import cache, reduce
from math import hypot

import torch
from torch import Tensor
from torch.fx.experimental.proxy_tensor import get_proxy_mode

from adamite.engines.array import ArrayOps
from adamite.engines.memory import Dims
from adamite.ops import Array
from adamite.torch.sharded import local

_dispatch_modes, _function_modes = (
    torch._C._len_torch_dispatch_stack,
    torch._C._len_torch_function_stack,
)
_transformed, _tracing = torch._C._are_functorch_transforms_active, torch._C._is_tracing

_REAL = {torch.complex32: "float16", torch.complex64: "float32", torch.complex128: "float64"}


@cache
def real_name(dtype: torch.dtype) -> str:
    return _REAL.get(dtype) or str(dtype).removeprefix("torch.")


def has_float64(x: Tensor) -> bool:
    """Whether counts and coefficients can live on this tensor's device."""
    return x.is_cpu or x.is_cuda


def is_intercepted() -> bool:
    """Whether a tracer, transform or dispatch mode must see each operation."""
    return bool(
        _dispatch_modes()
        or _transformed()
        or _tracing()
        or (_function_modes() and get_proxy_mode())
    )


class TorchOps(ArrayOps):
    def sqrt(self, x: Array) -> Array:
        return torch.sqrt(x)

    def where(self, condition: Array, a: Array, b: Array) -> Array:
        return torch.where(condition, a, b)

    def cast(self, x: Array, dtype: str) -> Array:
        x = x if isinstance(x, Tensor) else torch.as_tensor(x, device="cpu")
        return x.to(getattr(torch, dtype))

    def bitcast(self, x: Array, dtype: str) -> Array:
        return x.view(getattr(torch, dtype))

    def block_max(self, x: Array) -> Array:
        return x.amax(1, keepdim=True)

    def block_min(self, x: Array) -> Array:
        return x.amin(1, keepdim=True)

    def real(self, x: Array) -> Array:
        x = local(x)
        return torch.view_as_real(x) if x.is_complex() else x

    def permute(self, x: Array, order: Dims) -> Array:
        return x.permute(order)

    def padded(self, x: Array, length: int) -> Array:
        return torch.cat([x, x.new_zeros(length - len(x))])

    def arange(self, start: int, stop: int, like: Array) -> Array:
        return torch.arange(start, stop, device=like.device).to(torch.int32)

    def dtype(self, x: Tensor) -> str:
        return real_name(x.dtype)

    def copy(self, x: Array) -> Array:
        return x.clone()

    def beside(self, x: Array, like: Array) -> Array:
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

    def norm(self, gradient: Tensor) -> Tensor:
        x = self.entries(gradient)[1] if gradient.is_sparse else self.real(gradient)
        if not x.numel():
            return self.number(0.0, x)
        x = x.to(torch.promote_types(x.dtype, torch.float32))
        # Dividing by the largest first keeps the squares in range.
        peak = x.detach().abs().max().clamp_min(torch.finfo(x.dtype).tiny)
        return self.number((x / peak).square().sum().sqrt(), x) * self.number(peak, x)

    def must_stay_tensor(self, x: Tensor) -> bool:
        """Whether reading a scalar would wait for a device, or cut a derivative or a trace."""
        return x.requires_grad or not x.is_cpu or is_intercepted()

    def hypot(self, norms: Sequence[Array]) -> Array:
        kept = [x for x in norms if isinstance(x, Tensor) and self.must_stay_tensor(x)]
        if not kept:
            return hypot(*map(float, norms))
        parts = (self.number(x, kept[0]) for x in norms if isinstance(x, Tensor) or x != 0)
        return reduce(torch.hypot, parts)
