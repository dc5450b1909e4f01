"""The entries of a sparse COO gradient, for the CPU engine."""

import torch
from torch import Tensor

from adamite.engines.memory import Sparse
from adamite.torch.attributes import is_within_storage
from adamite.torch.ops import real_name

_WIDE = torch.float32, torch.float64


def is_usual(gradient: Tensor, parameter: Tensor) -> bool:
    """Whether it needs no more checks than `of` makes."""
    return (
        gradient.dtype == parameter.dtype and gradient.shape == parameter.shape and gradient.is_cpu
    )


def of(gradient: Tensor, parameter: Tensor, name: str) -> Sparse:
    indices, values = _dense(gradient._indices(), name), _dense(gradient._values(), name)
    leading, count = indices.shape
    if values.shape != (count, *parameter.shape[leading:]) or leading > parameter.ndim:
        raise ValueError(f"{name}: its sparse gradient has not one run of values for each index")
    if values.dtype not in _WIDE or values.is_neg():
        values = values.detach().resolve_conj().resolve_neg()
        values = torch.view_as_real(values) if values.is_complex() else values
        values = values if values.dtype in _WIDE else values.float()
    addresses = indices.data_ptr(), values.data_ptr()
    return Sparse(
        leading, count, *addresses, values.nbytes, real_name(values.dtype), (indices, values)
    )


def _dense(x: Tensor, name: str) -> Tensor:
    if not is_within_storage(x):
        raise ValueError(f"the sparse gradient of {name} reaches past the end of its storage")
    return x.contiguous()
