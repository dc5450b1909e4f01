"""The function that each thread runs: take batches of the work items until none is left."""

from typing import Any

import numpy as np

from adamite.engines.cpu.native import (
    call,
    copy_bytes,
    fetch_add,
    helper,
    larger,
    offset_of,
    pointer,
    prefetch,
    record,
    smaller,
    stack,
    word,
)
from adamite.engines.cpu.tables import ITEM, JOB, PROGRAM, ROW, is_present, prepare, run_chunk

MOST_SCALARS = 16
_SCALAR_BYTES = 8 * MOST_SCALARS
_ROWS_AHEAD = 8
_READY, _CLAIMED, _FRONT = (offset_of(JOB, name) for name in ("ready", "claimed", "front"))


@helper
def _begin(job: Any) -> None:
    """Take up the gradients' addresses, and prepare each row's first stage."""
    before = pointer(stack(_SCALAR_BYTES), np.int64)
    last = job.first_row = -1
    for index in range(job.row_count):
        if not is_present(job, index):
            continue
        row = record(job.rows, ROW, index)
        program = record(row.program, PROGRAM, 0)
        cells = pointer(job.addresses + index * job.address_bytes, np.int64)
        cells[program.scalar_count] = pointer(job.gradients, np.int64)[index]
        row.done, row.ready = 0, smaller(job.first_stage, program.last_stage)
        if row.ready == program.last_stage and job.finishing == 0:
            continue
        if index + _ROWS_AHEAD < job.row_count:
            prefetch(word(job.addresses + (index + _ROWS_AHEAD) * job.address_bytes))
        # Neighbours are mostly at the same step, and can share the powers that it takes.
        other = record(job.rows, ROW, larger(last, 0))
        same = (last >= 0) & (row.program == other.program) & (row.numbers == other.numbers)
        count = program.scalar_count if program.alone == 0 else 0
        for k in range(count):
            same &= word(cells[k]) == before[k]
            before[k] = word(cells[k])
        if same and program.alone == 0:
            for k in range(count):
                copy_bytes(cells[k], word(job.addresses + last * job.address_bytes + 8 * k), 8)
            row.uniforms = other.uniforms
        else:
            prepare(job, index, row.ready)
            job.first_row, last = index if last < 0 else job.first_row, index


@helper
def _run_items(job: Any, address: int, start: int, stop: int) -> None:
    for index in range(start, stop):
        item = record(job.items, ITEM, index)
        if not is_present(job, item.row):
            continue
        row = record(job.rows, ROW, item.row)
        program = record(row.program, PROGRAM, 0)
        if item.stage < program.last_stage:
            if job.first_stage <= item.stage <= job.last_stage:
                call(job.reduce, (address, index))
            continue
        if job.finishing == 0 or item.stage > program.last_stage:
            continue
        if job.ordered != 0:
            while fetch_add(job.rows + item.row * _ROW_BYTES + _ROW_READY, 0) < item.stage:
                pass
        if item.first == 0 and item.row + 1 < job.row_count:
            # A small tensor is over before the hardware has noticed a stream.
            following = job.addresses + (item.row + 1) * job.address_bytes
            for k in range(
                smaller(program.operand_count, (job.address_bytes >> 3) - program.scalar_count)
            ):
                for line in range(0, 512, 64):
                    prefetch(word(following + 8 * (program.scalar_count + k)) + line)
        scale = pointer(row.uniforms, np.float64)[0]
        if scale == scale:
            run_chunk(job, item.row, item.stage, item.first, item.count, np.int64(0))


_ROW_BYTES, _ROW_READY = ROW.itemsize, offset_of(ROW, "ready")


def work(address: int) -> int:
    job = record(address, JOB, 0)
    ticket = fetch_add(address, 1)
    if ticket == 0:
        job.claimed = job.front = job.back = 0
        if job.joining != 0:
            call(job.join, (address,))
        # Counts advance in the same call as the weights, so an interrupt cannot part them.
        _begin(job)
        fetch_add(address + _READY, 1)
    while fetch_add(address + _READY, 0) == 0:
        pass

    # Threads work from both ends, so at each step they tend to find their tensors in cache. Where
    # an item waits for earlier ones, they go in order instead, so those are always under way.
    batches, from_back = pointer(job.batches, np.int64), ticket & 1 & ~job.ordered
    while True:
        # Long runs keep a thread's prefetches its own, and short last ones even out the finish.
        count = larger((job.batch_count - job.claimed) // (4 * job.threads) * (1 - job.ordered), 1)
        count = smaller(count, job.batch_count - fetch_add(address + _CLAIMED, count))
        if count <= 0:
            return 0
        first = fetch_add(address + _FRONT + 8 * from_back, count)
        if from_back:
            first = job.batch_count - first - count
        _run_items(job, address, batches[first], batches[first + count])
