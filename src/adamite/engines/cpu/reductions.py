"""The stages that only gather sums and maxima. They are compiled for programs that have any.

Each chunk has sums of its own, which are joined in order. So the bits do not depend on the threads.
"""

from typing import Any

import numpy as np

from adamite.engines.cpu.native import exchange, fetch_add, helper, offset_of, pointer, record
from adamite.engines.cpu.tables import (
    ITEM,
    JOB,
    PROGRAM,
    ROW,
    STAGE,
    is_present,
    prepare,
    run_chunk,
)

MOST_SUMS = 62
_ROW_BYTES, _DONE, _READY = ROW.itemsize, offset_of(ROW, "done"), offset_of(ROW, "ready")


@helper
def _joined(a: float, b: float, is_max: int) -> float:
    return max(a, b) if is_max & 1 else a + b


@helper
def _stage(job: Any, index: int, number: int) -> Any:
    return record(record(record(job.rows, ROW, index).program, PROGRAM, 0).stages, STAGE, number)


@helper
def gather_chunk(job: Any, index: int, number: int, first: int, count: int, chunk: int) -> None:
    stage, place = _stage(job, index, number), job.partials + chunk * job.partial_bytes
    for k in range(stage.part_count + stage.total_count):
        pointer(place, np.float64)[k] = -np.inf if stage.max_sums >> k & 1 else 0.0
    run_chunk(job, index, number, first, count, place)


@helper
def join_chunks(job: Any, index: int, number: int) -> None:
    stage, row = _stage(job, index, number), record(job.rows, ROW, index)
    parts = pointer(job.parts + index * job.part_bytes, np.float64)
    totals = pointer(job.totals + index * job.total_bytes, np.float64)
    for k in range(stage.part_count + stage.total_count):
        value = pointer(job.partials + row.first_chunk * job.partial_bytes, np.float64)[k]
        for chunk in range(row.first_chunk + 1, row.first_chunk + row.chunk_count):
            more = pointer(job.partials + chunk * job.partial_bytes, np.float64)[k]
            value = _joined(value, more, stage.max_sums >> k)
        if k < stage.part_count:
            parts[stage.first_part + k] = value
        else:
            totals[stage.first_total + k - stage.part_count] = value


@helper
def join_rows(job: Any, number: int) -> None:
    """Finish a stage's reductions over all tensors, where this engine has them all."""
    overall, begun = pointer(job.common + 8, np.float64), False
    for index in range(job.row_count):
        if not is_present(job, index):
            continue
        if number < record(record(job.rows, ROW, index).program, PROGRAM, 0).last_stage:
            stage = _stage(job, index, number)
            parts = pointer(job.parts + index * job.part_bytes, np.float64)
            for k in range(stage.first_part, stage.first_part + stage.part_count):
                is_max = stage.max_sums >> (k - stage.first_part)
                overall[k] = _joined(overall[k], parts[k], is_max) if begun else parts[k]
            begun |= stage.part_count > 0


def reduce(address: int, place: int) -> int:
    """Run one item. Whoever ends a tensor's stage joins its chunks, and prepares the next."""
    job = record(address, JOB, 0)
    item = record(job.items, ITEM, place)
    row, at = record(job.rows, ROW, item.row), job.rows + item.row * _ROW_BYTES
    while fetch_add(at + _READY, 0) < item.stage:
        pass
    gather_chunk(job, item.row, item.stage, item.first, item.count, item.chunk)
    if row.chunk_count == 1 or fetch_add(at + _DONE, 1) + 1 == row.chunk_count:
        join_chunks(job, item.row, item.stage)
        row.done, following = 0, item.stage + 1
        is_last = following == record(row.program, PROGRAM, 0).last_stage
        if job.finishing != 0 or (following <= job.last_stage and not is_last):
            prepare(job, item.row, following)
            exchange(at + _READY, following)
    return 0


def join(address: int) -> int:
    job = record(address, JOB, 0)
    join_rows(job, job.first_stage - 1)
    return 0
