"""A loop that moves a step's bytes and does next to no arithmetic."""

from concurrent.futures import ThreadPoolExecutor
from math import prod

import numba
import numpy as np
import torch

from benchmarks.timing import Contender


@numba.njit(nogil=True)
def _stream(gradient, a, b, c):
    for i in range(len(gradient)):
        g = gradient[i]
        a[i] += g
        if b is not None:
            b[i] += g
        if c is not None:
            c[i] += g


def stream(shapes, written=3):
    """Reads one float32 array and rewrites `written` others, on torch's number of threads."""
    threads = torch.get_num_threads()
    size = sum(map(prod, shapes)) // threads
    pool = ThreadPoolExecutor(threads)
    parts = [
        [np.ones(size, np.float32) if k <= written else None for k in range(4)]
        for _ in range(threads)
    ]

    def step():
        others = [pool.submit(_stream, *part) for part in parts[1:]]
        _stream(*parts[0])
        for other in others:
            other.result()

    return Contender(step)
