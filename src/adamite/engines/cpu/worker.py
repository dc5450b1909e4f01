"""The function that each thread runs: take the next share of the table until none is left."""

import numpy as np

from adamite.engines.cpu.native import call, fetch_add, pointer, record, struct

JOB = struct(
    "ticket ready measuring row_count rows pieces share_count shares sums",
    floats="scale",
)
"""One pass over all tensors. Ticket 0 prepares the rows, and each later one is a share."""

ROW = struct(
    "gradient operands scalars numbers coefficients advance step squares walk layout",
)
"""One tensor. `gradient` is where its address is kept: zero there means that it has none."""

PIECE = struct("row first count")
"""A run of one tensor's elements. A share is a run of pieces."""

_READY = JOB.fields["ready"][1]  # type: ignore[index]
_SCALE = JOB.fields["scale"][1]  # type: ignore[index]


def work(address: int) -> int:
    job = record(address, JOB, 0)
    ticket = fetch_add(address, 1)
    if ticket == 0:
        # Counts advance in the same call as the weights, so an interrupt cannot part them.
        for index in range(job.row_count):
            row = record(job.rows, ROW, index)
            gradient = pointer(row.gradient, np.int64)[0]
            pointer(row.operands, np.int64)[0] = gradient
            if gradient != 0 and job.measuring == 0:
                call(row.advance, (row.scalars, address + _SCALE, row.numbers, row.coefficients))
        fetch_add(address + _READY, 1)
        ticket = fetch_add(address, 1)
    while fetch_add(address + _READY, 0) == 0:
        pass

    shares = pointer(job.shares, np.int64)
    while ticket <= job.share_count:
        for index in range(shares[ticket - 1], shares[ticket]):
            piece = record(job.pieces, PIECE, index)
            row = record(job.rows, ROW, piece.row)
            kernel, uniforms = row.step, row.coefficients
            if job.measuring != 0:
                # Each piece has its own sum, so the total does not depend on the threads.
                kernel, uniforms = row.squares, job.sums + 16 * index
                pointer(uniforms, np.float64)[0] = job.scale
                pointer(uniforms, np.float64)[1] = 0.0
            if pointer(row.operands, np.int64)[0] == 0:
                continue
            if row.walk == 0:
                call(kernel, (row.operands, piece.first, piece.count, uniforms))
            else:
                span = (piece.first, piece.count, uniforms)
                call(row.walk, (row.layout, job.measuring, kernel, row.operands) + span)  # noqa: RUF005
        ticket = fetch_add(address, 1)
    return 0
