"""Reads tensors through their public attributes, at the least cost that these allow."""

from collections.abc import Hashable, Sequence
from itertools import count
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from adamite.engines.memory import UNREADABLE
from adamite.snapshots.public import Attributes
from adamite.torch.sharded import PLAIN, local

_MADE_UP = WeakIdKeyDictionary()  # each storage's address
_SERIALS = count()


def has_storage(x: Tensor) -> bool:
    """Whether the tensor's values are simply the bytes that its strides point at."""
    if type(x).__torch_dispatch__ is not Tensor.__torch_dispatch__ or x.is_meta:
        return False
    return torch._C._has_storage(x) and not torch._is_functional_tensor(x)


def has_memory(x: Tensor) -> bool:
    """Whether it also has a true address. On MPS, `data_ptr` starts from a buffer's handle."""
    return (x.is_cpu or x.is_cuda) and has_storage(x)


def address_of(x: Tensor) -> int:
    """For a tensor that `has_storage`. Where the true one is hidden, it is made up."""
    if x.is_cpu or x.is_cuda:
        return x.data_ptr()
    storage = x.untyped_storage()
    if storage not in _MADE_UP:
        _MADE_UP[storage] = UNREADABLE + next(_SERIALS) % 2**24 * 2**38
    return int(_MADE_UP[storage] + x.storage_offset() * x.itemsize)


def is_opaque(x: Tensor) -> bool:
    """Whether a tensor may offer only elementwise arithmetic. A fake one offers everything."""
    x = local(x)
    wrapper = type(x).__torch_dispatch__ is not Tensor.__torch_dispatch__
    return (wrapper and not hasattr(x, "fake_mode")) or x.layout != torch.strided


def is_within_storage(x: Tensor) -> bool:
    """A storage can be freed or shrunk under its tensor, which keeps its shape."""
    itemsize, span = x.itemsize, x.nbytes
    if span and not x.is_contiguous():
        span = itemsize * (
            1 + sum((n - 1) * step for n, step in zip(x.shape, x.stride(), strict=True))
        )
    return not (span and x.storage_offset() * itemsize + span > x.untyped_storage().nbytes())


def kind(x: Any, shape: Sequence[int] | None) -> Hashable:
    """As `Host.kind`."""
    if type(x) not in PLAIN:
        return None
    try:
        own, size, dtype, device = x.shape, x.nbytes, x.dtype, x.get_device()
        if not x.data_ptr() or x.is_neg() or (dtype.is_complex and x.is_conj()):
            return None
        fit: Any = own == shape or shape is None
        fit = (own, fit) if size == dtype.itemsize or dtype.is_complex else fit or (own, shape)
        # The usual case is spelt out, as a call would cost as much as the rest.
        if x.is_contiguous() and x.storage_offset() == 0 and size <= x.untyped_storage().nbytes():
            return dtype, device, fit, None
        if not is_within_storage(x):
            return None
        strides = None if x.is_contiguous() else (own, x.stride())
    except RuntimeError:  # it is sparse, nested or a wrapper
        return None
    return dtype, device, fit, strides


def kind_to_copy(x: Any, shape: Sequence[int]) -> Hashable:
    """As `Host.kind_to_copy`."""
    if type(x) not in PLAIN or x.layout is not torch.strided:
        return None
    own = x.shape
    fits = own == shape
    return x.dtype, x.get_device(), (own, fits) if own.numel() < 2 else fits or (own, shape)


def _of_written(x: Tensor) -> tuple[Any, ...]:
    if (kind := type(x)) not in PLAIN:
        x = local(x)
    room, dtype = x.untyped_storage().nbytes(), x.dtype
    lazy = x.is_neg() or (dtype.is_complex and x.is_conj())
    return kind, x.data_ptr(), x.storage_offset(), x.shape, x.stride(), dtype, lazy, room


def _of_scalar(x: Tensor) -> tuple[Any, ...]:
    return (
        type(x),
        x.data_ptr(),
        x.storage_offset(),
        x.numel(),
        x.dtype,
        x.untyped_storage().nbytes(),
    )


def _of_gradient(x: Tensor) -> tuple[Any, int, Any]:
    kind: Any = type(x)
    if kind not in PLAIN:
        kind, x = (kind, getattr(x, "placements", None), type(local(x))), local(x)
    dtype = x.dtype
    lazy = x.is_neg() or (dtype.is_complex and x.is_conj())
    room = x.untyped_storage().nbytes() - x.storage_offset() * dtype.itemsize
    return (kind, x.shape, x.stride(), dtype, x.get_device(), lazy), x.data_ptr(), room


ATTRIBUTES = Attributes(_of_written, _of_scalar, _of_gradient)
