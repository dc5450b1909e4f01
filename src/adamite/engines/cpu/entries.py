"""Checks and sorts the entries of all of a step's sparse gradients, in one compiled call."""

import ctypes
from collections.abc import Sequence
from math import prod

import numpy as np

from adamite.engines.cpu.native import (
    address_of,
    compiled,
    fill_bytes,
    helper,
    pointer,
    record,
    stack,
    struct,
)
from adamite.engines.cpu.tables import LAYOUT
from adamite.engines.memory import Sparse
from adamite.spec import Dims

_GIVEN = struct("row layout count indices values")
WORDS = len(_GIVEN.names or ())
_DIGIT = 8
_BUCKET_BYTES = 8 << _DIGIT


def sort(given: Sequence[int], gradients: int) -> tuple[int | None, object]:
    """`given` has `WORDS` for each gradient, and `gradients` is the table for their addresses.

    Returns a row that has an index out of range, and memory to hold through the step.
    """
    table = np.array(given, np.int64)
    scratch = np.empty(4 * sum(given[2::WORDS]) + 1, np.int64)
    bad = compiled(_sort).call(
        address_of(table), len(given) // WORDS, address_of(scratch), gradients
    )
    return None if bad < 0 else bad, scratch


def keeps_runs(leading: int, order: Dims) -> bool:
    """Whether each entry's values are consecutive elements, in this order of the dimensions."""
    return order[leading:] == tuple(range(leading, len(order)))


def scattered(entries: Sparse, shape: Dims) -> Sparse:
    """The same gradient, with an entry for each value."""
    inner, count, leading = shape[entries.leading :], entries.count, entries.leading
    indices = np.zeros((leading, count), np.int64)
    ctypes.memmove(address_of(indices), entries.indices, indices.nbytes)
    within = np.indices(inner).reshape(len(inner), -1)
    indices = np.vstack([indices.repeat(prod(inner), axis=1), np.tile(within, count)])
    return entries._replace(
        leading=len(shape),
        count=indices.shape[1],
        indices=address_of(indices),
        memory=(indices, entries.memory),
    )


@helper
def _radix_pass(source: int, target: int, count: int, shift: int) -> None:
    """Each of the two holds `count` keys, and then their entries' numbers."""
    place = stack(_BUCKET_BYTES)
    starts, old, new = (
        pointer(place, np.int64),
        pointer(source, np.int64),
        pointer(target, np.int64),
    )
    fill_bytes(place, 0, _BUCKET_BYTES)
    for i in range(count):
        starts[old[i] >> shift & 255] += 1
    total = 0
    for digit in range(1 << _DIGIT):
        starts[digit], total = total, total + starts[digit]
    for i in range(count):
        digit = old[i] >> shift & 255
        new[starts[digit]], new[count + starts[digit]] = old[i], old[count + i]
        starts[digit] += 1


def _sort(table: int, length: int, scratch: int, gradients: int) -> int:
    for index in range(length):
        given = record(table, _GIVEN, index)
        layout, count = record(given.layout, LAYOUT, 0), given.count
        indices, keys = pointer(given.indices, np.int64), pointer(scratch, np.int64)
        # For each leading dimension: its length, and what a step along it adds to a key.
        dims, in_order, bits = pointer(layout.leading, np.int64), True, 0
        for i in range(count):
            key = 0
            for dim in range(layout.leading_count):
                along = indices[dim * count + i]
                if not 0 <= along < dims[2 * dim]:
                    return int(given.row)
                key += along * dims[2 * dim + 1]
            in_order &= i == 0 or keys[i - 1] <= key
            keys[i], keys[count + i], bits = key, i, bits | key
        # A stable sort, so that repeats are summed in the order given.
        source, target, shift = scratch, scratch + 16 * count, 0
        while not in_order and shift < 64 and bits >> shift != 0:
            _radix_pass(source, target, count, shift)
            source, target, shift = target, source, shift + _DIGIT
        layout.entry_count, layout.keys, layout.sources = count, source, source + 8 * count
        pointer(gradients, np.int64)[given.row] = max(given.values, 1)
        scratch += 32 * count
    return -1
