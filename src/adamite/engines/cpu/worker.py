"""The function that each thread runs: take shares of the table until none is left."""

from typing import Any

import numpy as np

from adamite.engines.cpu.native import (
    call,
    copy_bytes,
    fetch_add,
    helper,
    offset_of,
    pointer,
    prefetch,
    record,
    stack,
    struct,
)

JOB = struct(
    "ticket ready measuring threads claimed front back row_count rows pieces share_count "
    "shares sums",
    floats="scale",
)
"""One pass over all tensors. Each thread takes a ticket, and the first prepares the rows."""

ROW = struct(
    "gradient operands operand_count scalars scalar_count numbers coefficients uniforms "
    "advance step squares walk layout alone"
)
"""One tensor. `gradient` is where its address is kept: zero there means that it has none.

A row is `alone` if some of its scalars are not float64.
"""

PIECE = struct("row first count")
"""A run of one tensor's elements. A share is a run of pieces."""

_ROWS_AHEAD = 8
MOST_SCALARS = 16
_SCALAR_BYTES = 8 * MOST_SCALARS
_READY, _CLAIMED = offset_of(JOB, "ready"), offset_of(JOB, "claimed")
_FRONT, _SCALE = offset_of(JOB, "front"), offset_of(JOB, "scale")


@helper
def _prepare(job: Any, scale: int) -> None:
    """Take up the gradients' addresses, and for a step advance the scalars."""
    before = pointer(stack(_SCALAR_BYTES), np.int64)
    last, have_last = record(job.rows, ROW, 0), False
    for index in range(job.row_count):
        row = record(job.rows, ROW, index)
        gradient = pointer(row.operands, np.int64)[0] = pointer(row.gradient, np.int64)[0]
        if gradient == 0 or job.measuring != 0:
            continue
        if index + _ROWS_AHEAD < job.row_count:
            prefetch(pointer(record(job.rows, ROW, index + _ROWS_AHEAD).scalars, np.int64)[0])
        # Neighbours are mostly at the same step, and can share the powers that it takes.
        cells = pointer(row.scalars, np.int64)
        same = have_last and row.advance == last.advance and row.numbers == last.numbers
        same &= row.alone == 0
        for k in range(row.scalar_count if row.alone == 0 else 0):
            value = pointer(cells[k], np.int64)[0]
            same &= value == before[k]
            before[k] = value
        if same:
            for k in range(row.scalar_count):
                copy_bytes(cells[k], pointer(last.scalars, np.int64)[k], 8)
        else:
            call(row.advance, (row.scalars, scale, row.numbers, row.coefficients))
            last, have_last = row, True
        row.uniforms = last.coefficients


@helper
def _run_pieces(job: Any, start: int, stop: int) -> None:
    for index in range(start, stop):
        piece = record(job.pieces, PIECE, index)
        row = record(job.rows, ROW, piece.row)
        kernel, uniforms = row.step, row.uniforms
        if job.measuring != 0:
            # Each piece has its own sum, so the total does not depend on the threads.
            kernel, uniforms = row.squares, job.sums + 16 * index
            pointer(uniforms, np.float64)[0] = job.scale
            pointer(uniforms, np.float64)[1] = 0.0
        if pointer(row.operands, np.int64)[0] == 0:
            continue
        if piece.first == 0 and piece.row + 1 < job.row_count and job.measuring == 0:
            # A small tensor is over before the hardware has noticed a stream.
            following = record(job.rows, ROW, piece.row + 1)
            for k in range(following.operand_count):
                for line in range(0, 512, 64):
                    prefetch(pointer(following.operands, np.int64)[k] + line)
        if row.walk == 0:
            call(kernel, (row.operands, piece.first, piece.count, uniforms))
        else:
            span = (piece.first, piece.count, uniforms)
            call(row.walk, (row.layout, job.measuring, kernel, row.operands) + span)  # noqa: RUF005


def work(address: int) -> int:
    job = record(address, JOB, 0)
    ticket = fetch_add(address, 1)
    if ticket == 0:
        job.claimed = job.front = job.back = 0
        # Counts advance in the same call as the weights, so an interrupt cannot part them.
        _prepare(job, address + _SCALE)
        fetch_add(address + _READY, 1)
    while fetch_add(address + _READY, 0) == 0:
        pass

    # Threads work from both ends, so at each step they tend to find their tensors in cache.
    shares, from_back = pointer(job.shares, np.int64), ticket & 1
    while True:
        # Long runs keep a thread's prefetches its own, and short last ones even out the finish.
        count = max((job.share_count - job.claimed) // (4 * job.threads), 1)
        count = min(count, job.share_count - fetch_add(address + _CLAIMED, count))
        if count <= 0:
            return 0
        first = fetch_add(address + _FRONT + 8 * from_back, count)
        if from_back:
            first = job.share_count - first - count
        _run_pieces(job, shares[first], shares[first + count])
