"""Finds arrays that share memory, which threads would race to write."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from adamite.engines.memory import Dims, View
from adamite.ops import ITEMSIZE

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


def extents(placed: Iterable[tuple[Mapping[str, View], NDArray[np.int64]]]) -> NDArray[np.int64]:
    """Two rows: sorted starts, and the furthest end of any array that starts no later.

    Each set of views comes with rows of addresses, which have a column for each view.
    """
    parts: list[NDArray[Any]] = [np.zeros((1, 2), np.int64)]
    for views, addresses in placed:
        parts.append(
            (addresses[..., None] + [view.reach for view in views.values()]).reshape(-1, 2)
        )
    spans = np.concatenate(parts)
    empty = spans[:, 0] == spans[:, 1]
    empty[0] = False
    starts, ends = spans[~empty].T
    order = starts.argsort()
    return np.array([starts[order], np.maximum.accumulate(ends[order])])


def lie_apart(extents: NDArray[np.int64]) -> bool:
    return bool((extents[0, 1:] >= extents[1, :-1]).all())


def touches(extents: NDArray[np.int64], start: int, end: int) -> bool:
    """Whether these bytes may share memory with any of the `extents`."""
    return bool(end > start and extents[1, extents[0].searchsorted(end) - 1] > start)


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
        return np.shares_memory(_outline(a), _outline(b), max_work=_MOST_WORK)  # type: ignore[arg-type]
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
