"""Huge pages for large state, as NumPy asks for by itself and torch does not."""

import ctypes
import mmap

HUGE_PAGE = 2**21


def prefer_huge_pages(address: int, size: int) -> None:
    """A hint for memory not yet touched. It spares page faults and TLB misses, on Linux alone."""
    if advice := getattr(mmap, "MADV_HUGEPAGE", None):
        start, end = -(-address // HUGE_PAGE) * HUGE_PAGE, (address + size) // HUGE_PAGE * HUGE_PAGE
        ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(end - start), advice)
