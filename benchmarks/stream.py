"""A loop that moves a step's bytes and does next to no arithmetic."""

from concurrent.futures import ThreadPoolExecutor
from math import prod

import numba
import numpy as np
import torch

from benchmarks.timing import Contender


@numba.njit(nogil=True)
def _stream(gradient, a, b, c, d):
    for i in range(len(gradient)):
        g = gradient[i]
        a[i] += g
        if b is not None:
            b[i] += g
        if c is not None:
            c[i] += g
        if d is not None:
            d[i] += g


@numba.njit(nogil=True, fastmath=True)
def _read(gradient, a, b, c):
    total = np.float32(0)
    for i in range(len(gradient)):
        total += gradient[i] + a[i]
        if b is not None:
            total += b[i]
        if c is not None:
            total += c[i]
    return total


def _both(part, read_first):
    if read_first:
        _read(*(x if k < read_first else None for k, x in enumerate(part[:4])))
    _stream(*part)


def stream(shapes, written=3, read_first=0):
    """Reads one float32 array and rewrites `written` others, on torch's number of threads.

    Before that, a pass of its own reads `read_first` of the arrays.
    """
    threads = torch.get_num_threads()
    size = sum(map(prod, shapes)) // threads
    pool = ThreadPoolExecutor(threads)
    parts = [
        # Arrays that start at the same place in a page would compete for the same cache sets.
        [np.ones(size + 208 * k, np.float32)[208 * k :] if k <= written else None for k in range(5)]
        for _ in range(threads)
    ]

    def step():
        others = [pool.submit(_both, part, read_first) for part in parts[1:]]
        _both(parts[0], read_first)
        for other in others:
            other.result()

    return Contender(step)
