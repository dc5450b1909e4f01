"""Where this torch keeps things in a tensor, found by looking at known ones."""

from functools import cache

import torch
from torch import Tensor

from adamite.snapshots.layouts import (
    DTYPE_AND_DEVICE,
    HEADER_WORDS,
    INLINE_RANK,
    Layout,
    Unfamiliar,
    check_python,
    expect,
    give_up,
    offset_of,
    slot_offset,
    words,
)
from adamite.torch import sharded


def _probe() -> Layout:
    check_python()
    sample = torch.empty(1237, dtype=torch.uint8, device="cpu").as_strided((3, 5), (77, 11), 123)
    impl, storage = sample._cdata, sample.untyped_storage()
    rank, keys = offset_of(impl, 2, 12), torch._C._dispatch_keys(sample).raw_repr()
    data, size = (offset_of(storage._cdata, x, 10) for x in (storage.data_ptr(), storage.nbytes()))

    def header(x: Tensor) -> list[int]:
        return words(x._cdata + rank, HEADER_WORDS)

    found = header(sample)
    known = found[1:3], found[1 + INLINE_RANK :][:2], found[-4:-2], found[-1]
    expect(known == ([3, 5], [77, 11], [123, 15], keys), "a field has moved")
    others = sample, sample.view(torch.int8), sample.to("meta")
    expect(len({header(x)[-2] & DTYPE_AND_DEVICE for x in others}) == 3, "the dtype has moved")
    deep = sample.as_strided((2,) * 6, (13, 11, 7, 5, 3, 1))
    expect(header(deep)[0] == 6 and header(deep)[1] > 2**16, "long shapes have moved")
    expect(words(header(deep)[1], 12) == [*deep.shape, *deep.stride()], "long shapes have moved")
    pointers = offset_of(id(sample), impl, 5), offset_of(impl, storage._cdata, 8)
    return Layout(Tensor, torch.nn.Parameter, *pointers, rank, data, size)


def _probed() -> Layout | Exception:
    try:
        return _probe()
    except (Unfamiliar, AttributeError, RuntimeError, TypeError) as error:
        return error


_FOUND = _probed()  # now, while no mode or transform is likely to be active


def layout() -> Layout | None:
    """None if compiled code cannot read this torch's tensors."""
    return _with_wrapper(sharded.dtensor_type())


@cache
def _with_wrapper(wrapper: type | None) -> Layout | None:
    if isinstance(_FOUND, Exception):
        _warn(_FOUND)
        return None
    try:
        slots = (
            [slot_offset(wrapper, name) for name in ("_local_tensor", "_spec")]
            if wrapper
            else [0, 0]
        )
    except Unfamiliar as error:
        _warn(error)
        return None
    return _FOUND._replace(wrapper_type=wrapper, inner=slots[0], placement=slots[1])


@cache
def _warn(cause: Exception) -> None:
    give_up(f"torch {torch.__version__}", cause)
