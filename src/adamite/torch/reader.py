"""How compiled code reads a tensor. It is found out once, when adamite.torch is imported."""

import ctypes
from functools import cache

import torch
from torch import Tensor

from adamite.engines.cpu.objects import HEADER_WORDS, INLINE_RANK, Offsets, Reader
from adamite.torch import sharded

_UNFAMILIAR = f"torch {torch.__version__} has unfamiliar tensors. Upgrade adamite"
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
    raise ImportError(_UNFAMILIAR)


def _offsets() -> Offsets:
    """Look where a known tensor keeps what DLPack omits, or is slow to tell."""
    probe = torch.empty(1237, dtype=torch.uint8, device="cpu").as_strided((3, 5), (77, 11), 123)
    impl, storage = probe._cdata, probe.untyped_storage()
    rank, keys = _offset(impl, 2, 12), torch._C._dispatch_keys(probe).raw_repr()
    data, size = (_offset(storage._cdata, x, 10) for x in (storage.data_ptr(), storage.nbytes()))

    def header(x: Tensor) -> list[int]:
        return list((ctypes.c_int64 * HEADER_WORDS).from_address(x._cdata + rank))

    words, retyped = header(probe), probe.view(torch.int8)
    known = words[1:3], words[1 + INLINE_RANK :][:2], words[-4:-2], words[-1]
    if known != ([3, 5], [77, 11], [123, 15], keys) or words[-2] == header(retyped)[-2]:
        raise ImportError(_UNFAMILIAR)
    pointers = _offset(id(probe), impl, 5), _offset(impl, storage._cdata, 8)
    return Offsets(*pointers, data, size, rank, rank + 8 * (HEADER_WORDS - 1))


_READER = Reader(Tensor, (Tensor, torch.nn.Parameter), _dlpack_function(), _offsets())


def reader() -> Reader:
    return _with_wrapper(sharded.dtensor_type())


@cache
def _with_wrapper(wrapper: type | None) -> Reader:
    return _READER._replace(wrapper_type=wrapper, inner="_local_tensor", placement="_spec")
