"""Finds arrays that share memory, which threads would race to write."""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from adamite.engines.memory import View
from adamite.ops import ITEMSIZE
from adamite.spec import Dims

_MOST_WORK = 10**6


def check_distinct(name: str, view: View) -> None:
    """Refuse a view whose own elements share memory."""
    if _repeats(view.shape, view.strides, ITEMSIZE[view.dtype]):
        raise ValueError(
            f"{name} overlaps itself in memory (shape {view.shape}, strides {view.strides} "
            "bytes), so its elements cannot be updated separately. Copy it"
        )


def sharing(views: Sequence[View]) -> Iterator[tuple[int, int]]:
    """The rising indices of views that share a byte. Interleaved ones, such as columns, do not."""
    spans = []
    for index, view in enumerate(views):
        low, high = view.reach
        if view.address and high > low:
            spans.append((view.address + low, view.address + high, index))

    unfinished: list[tuple[int, int]] = []
    for start, end, index in sorted(spans):
        unfinished = [span for span in unfinished if span[0] > start]
        for _, other in unfinished:
            if _share(views[other], views[index]):
                yield min(other, index), max(other, index)
        unfinished.append((end, index))


@lru_cache(maxsize=4096)
def _repeats(shape: Dims, strides: Dims, itemsize: int) -> bool:
    covered = itemsize
    for stride, length in sorted(zip(map(abs, strides), shape, strict=True)):
        if length > 1 and stride < covered:
            return 0 not in shape
        covered += (length - 1) * stride
    return False


def _share(a: View, b: View) -> bool:
    if a.device != b.device:
        return False
    try:
        return np.shares_memory(_outline(a), _outline(b), max_work=_MOST_WORK)
    except np.exceptions.TooHardError:
        return True


@lru_cache(maxsize=4096)
def _outline(view: View) -> NDArray[Any]:
    """An array with the view's geometry. It is never read, so it may lie on any device."""
    interface = {
        "version": 3,
        "data": (view.address, True),
        "shape": view.shape,
        "strides": view.strides,
        "typestr": f"|V{ITEMSIZE[view.dtype]}",
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))
