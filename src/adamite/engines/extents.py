"""The ranges of memory that a step writes to."""

from bisect import bisect_left
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from adamite.engines.memory import Rows

Spans = NDArray[np.int64]
"""(rows, arrays, 2): the first byte of each array, and the one past its last."""

_MOST_RECENT = 512


class Extents:
    """Two sorted lists, so that adding a few spans to many is cheap: the bulk, and recent ones.

    Each has starts, and the furthest end of any span that starts no later. They may still hold
    spans that have been removed, until `refresh`.
    """

    def __init__(self, row_count: int) -> None:
        self._spans = np.zeros((row_count, 0, 2), np.int64)
        self.header = np.zeros(4, np.int64)
        """For compiled code: each list's address and length."""
        self._recent: list[list[int]] | None = []  # None if there are too many
        self._lists = [_sorted(self._spans)] * 2
        self._publish()

    def remove(self, rows: Rows) -> None:
        self._spans[rows] = 0

    def add(self, rows: Rows, spans: Spans) -> None:
        if (width := spans.shape[1]) > self._spans.shape[1]:
            wider = np.zeros((len(self._spans), width, 2), np.int64)
            wider[:, : self._spans.shape[1]] = self._spans
            self._spans = wider
        self._spans[rows, :width] = spans
        if self._recent is not None and len(self._recent) + spans.size // 2 <= _MOST_RECENT:
            self._recent += spans.reshape(-1, 2).tolist()
        else:
            self._recent = None

    def commit(self) -> None:
        """Make what was added visible."""
        if self._recent is None:
            self.refresh()
        else:
            self._lists[1] = _sorted(np.array(self._recent, np.int64))
            self._publish()

    def refresh(self) -> None:
        self._lists, self._recent = [_sorted(self._spans), _sorted(self._spans[:0])], []
        self._publish()

    def _publish(self) -> None:
        self._views = [(each[0].data, each[1].data) for each in self._lists]
        self.header[:] = [x for each in self._lists for x in (each.ctypes.data, each.shape[1])]

    def touches(self, start: int, end: int) -> bool:
        """Whether these bytes may be written."""
        (starts, ends), (recent_starts, recent_ends) = self._views
        return end > start and (
            ends[bisect_left(starts, end) - 1] > start
            or recent_ends[bisect_left(recent_starts, end) - 1] > start
        )

    def would_overlap(self, spans: Spans) -> bool:
        """Whether the ranges of these spans meet each other, or any that have been added."""
        spans = spans.reshape(-1, 2)
        if len(spans) <= _MOST_RECENT // 8:
            listed = sorted(span for span in spans.tolist() if span[1] > span[0])
            if any(a[1] > b[0] for a, b in pairwise(listed)):
                return True
            if not any(self.touches(*span) for span in listed):
                return False
        starts, ends = _sorted(np.concatenate([self._spans.reshape(-1, 2), spans]))
        return bool((starts[1:] < ends[:-1]).any())

    def owners(self, start: int, end: int) -> Rows:
        hits = (self._spans[..., 0] < end) & (self._spans[..., 1] > start)
        return np.flatnonzero(hits.any(1)).tolist()


def _sorted(spans: Spans) -> NDArray[np.int64]:
    """Two rows, which begin with an empty span at zero."""
    spans = spans.reshape(-1, 2)
    spans = spans[spans[:, 1] > spans[:, 0]]
    result = np.zeros((2, len(spans) + 1), np.int64)
    result[:, 1:] = spans[spans[:, 0].argsort()].T
    np.maximum.accumulate(result[1], out=result[1])
    return result
