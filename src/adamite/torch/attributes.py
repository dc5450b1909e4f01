"""Reads tensors through their public attributes, at the least cost that these allow."""

from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from adamite.snapshots.public import Attributes
from adamite.torch.sharded import local

PLAIN = (Tensor, torch.nn.Parameter)


def kind(x: Any, shape: Sequence[int] | None) -> Hashable:
    """As `Host.kind`."""
    if type(x) not in PLAIN:
        return None
    try:
        own, size, device = x.shape, x.nbytes, x.get_device()
        if not x.data_ptr() or x.is_conj() or x.is_neg() or not (device < 0 or x.is_cuda):
            return None
        fit = own if size == x.itemsize else True if own == shape or shape is None else (own, shape)
        strides = None
        if not x.is_contiguous():
            strides = own, x.stride()
            size = x.itemsize * (1 + sum((n - 1) * step for n, step in zip(*strides, strict=True)))
        if x.storage_offset() * x.itemsize + size > x.untyped_storage().nbytes():
            return None
    except RuntimeError:  # it is sparse, nested or a wrapper
        return None
    return x.dtype, device, fit, strides


def _of_written(x: Tensor) -> tuple[Any, ...]:
    if (kind := type(x)) not in PLAIN:
        x = local(x)
    # A tensor's storage can be freed or shrunk under it.
    room = x.untyped_storage().nbytes() - x.storage_offset() * x.itemsize
    return kind, x.data_ptr(), x.shape, x.stride(), x.dtype, x.is_conj(), x.is_neg(), room


def _of_gradient(x: Tensor) -> tuple[Any, int, int]:
    kind: Any = type(x)
    if kind not in PLAIN:
        kind, x = (kind, getattr(x, "placements", None), type(local(x))), local(x)
    room = x.untyped_storage().nbytes() - x.storage_offset() * x.itemsize
    layout = kind, x.shape, x.stride(), x.dtype, x.get_device(), x.is_conj(), x.is_neg()
    return layout, x.data_ptr(), room


ATTRIBUTES = Attributes(_of_written, _of_gradient)
