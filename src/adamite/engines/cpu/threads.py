"""Runs one native function on several threads at once."""

import ctypes
import os
import sys
from functools import cache
from typing import Any

from adamite.engines.cpu.native import Native
from adamite.engines.cpu.pool import Pool

_forked = False


def thread_count() -> int:
    """torch's thread count if torch is loaded, and otherwise Numba's."""
    if torch := sys.modules.get("torch"):
        return int(torch.get_num_threads())
    return int(sys.modules["numba"].config.NUMBA_NUM_THREADS)


def run_on_threads(function: Native, argument: int, threads: int, beside_torch: bool) -> None:
    """Call `function` on up to `threads` threads. Any one of them can finish the work alone."""
    # torch's threads spin for a while after each operation, so a second pool would fight them.
    if beside_torch and not _forked and (parallel := torch_openmp()):
        parallel(function.address, argument, threads, 0)
        return
    _pool().run(function.address, argument, threads - 1)


@cache
def torch_openmp() -> Any:
    """`GOMP_parallel` of the OpenMP runtime that torch is linked to, where there is one."""
    if sys.platform != "linux":
        return None
    parallel = getattr(ctypes.CDLL(sys.modules["torch"]._C.__file__), "GOMP_parallel", None)
    if parallel:
        parallel.argtypes = ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint
        parallel.restype = None
    return parallel


_pool = cache(Pool)


def _after_fork() -> None:
    """A child has none of its parent's threads, and OpenMP would wait for them for ever."""
    global _forked
    _forked = True
    _pool.cache_clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
