"""How compiled code reads a tensor. It is found out once, when adamite.torch is imported."""

import ctypes
from functools import cache

import torch
from torch import Tensor

from adamite.engines.cpu.objects import Reader
from adamite.torch import sharded

_DLPACK_MAJOR = 1
_DESCRIBE_TENSOR = 5  # the word of DLPackExchangeAPI that holds dltensor_from_py_object_no_sync


def _dlpack_function() -> int:
    open_capsule = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
        ("PyCapsule_GetPointer", ctypes.pythonapi)
    )
    if not hasattr(Tensor, "__dlpack_c_exchange_api__"):
        raise ImportError(f"adamite.torch needs torch 2.11 or later, not {torch.__version__}")
    table = open_capsule(Tensor.__dlpack_c_exchange_api__, b"dlpack_exchange_api")
    if (major := ctypes.c_uint32.from_address(table).value) != _DLPACK_MAJOR:
        raise ImportError(f"torch {torch.__version__} has DLPack {major}. Upgrade adamite")
    return ctypes.c_int64.from_address(table + 8 * _DESCRIBE_TENSOR).value


def _offset(owner: int, value: int, words: int) -> int:
    for offset in range(0, 8 * words, 8):
        if ctypes.c_int64.from_address(owner + offset).value == value:
            return offset
    raise ImportError(f"torch {torch.__version__} has unfamiliar tensors. Upgrade adamite")


def _storage_offsets() -> tuple[int, int, int, int]:
    """DLPack does not say how large a storage is, so look where a known tensor keeps that."""
    probe = torch.empty(1237, dtype=torch.uint8, device="cpu")
    storage = probe.untyped_storage()
    return (
        _offset(id(probe), probe._cdata, 5),
        _offset(probe._cdata, storage._cdata, 8),
        _offset(storage._cdata, storage.data_ptr(), 8),
        _offset(storage._cdata, storage.nbytes(), 10),
    )


_READER = Reader(
    Tensor,
    (Tensor, torch.nn.Parameter),
    _dlpack_function(),
    _storage_offsets(),
    Tensor.is_neg,
    Tensor.is_conj,
)


def reader() -> Reader:
    return _with_wrapper(sharded.dtensor_type())


@cache
def _with_wrapper(wrapper: type | None) -> Reader:
    return _READER._replace(wrapper_type=wrapper, inner="_local_tensor", placement="_spec")
