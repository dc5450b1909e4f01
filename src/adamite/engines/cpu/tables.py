"""The records that the CPU engine's Python code fills, and its compiled code works through."""

from typing import Any

import numpy as np

from adamite.engines.cpu.native import call, helper, pointer, record, struct

JOB = struct(
    "ticket ready first_stage last_stage finishing joining ordered threads claimed front back "
    "first_row row_count rows gradients items batch_count batches common walk reduce join "
    "addresses address_bytes uniforms uniform_bytes totals total_bytes parts part_bytes "
    "partials partial_bytes"
)
"""One native call: the stages from `first_stage` to `last_stage`, or to the end if `finishing`.

Each table that has a `_bytes` field holds that many for a row, or `partials` for a chunk. A row of
`addresses` has those of the scalars, then those of the operands. A row of `parts` is the tensor's
part of each reduction over all tensors.
"""

JOB_TABLES = (
    *("rows", "gradients", "items", "batches", "common"),
    *("addresses", "uniforms", "totals", "parts", "partials"),
)
JOB_FUNCTIONS = ("walk", "reduce", "join")
"""The fields of a job that are addresses."""

ROW = struct("program numbers uniforms layout first_chunk chunk_count done ready")
"""One parameter. `program` is zero if another engine has it, and `layout` if it is contiguous."""

PROGRAM = struct("stages last_stage scalar_count operand_count alone")
"""A row is `alone` if its uniforms cannot serve a neighbour that is at the same step."""

STAGE = struct(
    "prepare kernel reads writes adds maxes first_part part_count first_total total_count max_sums "
    "row_kernel column_kernel is_last"
)
"""Functions; masks of the operands; and where its sums go, and which of them are maxima."""

LAYOUT = struct(
    "ndim shape operand_count operands granule skips mask "
    "sparse leading leading_count run entry_count keys sources "
    "size rows columns pieces piece_length transfer begin borrow pool lock done"
)
"""Of a tensor that is stepped in tiles. The last fields are for `lines.py`.

A sparse entry covers `run` elements from `key * run`. `sources` locate the entries' values. `mask`
is the index of the operand that says which elements are present, or zero.
"""

OPERAND = struct("itemsize strides length offset count every")
"""`strides` is zero for a contiguous operand, and `itemsize` too if it has one value a block.

Only a line has a `length`. In borrowed memory it lies at `offset`, and holds any `count`. An
operand with a value for only `every` so many elements is contiguous, but has `strides` too.
"""

ITEM = struct("row stage first count chunk")
"""One stage of one chunk of a tensor. Threads take a batch, which is a run of items, at a time."""


@helper
def is_present(job: Any, index: int) -> bool:
    if pointer(job.gradients, np.int64)[index] == 0:
        return False
    return bool(record(job.rows, ROW, index).program != 0)


@helper
def prepare(job: Any, index: int, stage: int) -> None:
    """Compute a row's uniforms for a stage. For the last, this also advances its scalars."""
    row = record(job.rows, ROW, index)
    function = record(record(row.program, PROGRAM, 0).stages, STAGE, stage).prepare
    row.uniforms = job.uniforms + index * job.uniform_bytes
    if function != 0:
        scalars, totals = (
            job.addresses + index * job.address_bytes,
            job.totals + index * job.total_bytes,
        )
        call(function, (scalars, row.numbers, totals, job.common, row.uniforms))
    if row.layout != 0 and record(row.layout, LAYOUT, 0).begin != 0:
        program = record(row.program, PROGRAM, 0)
        operands = job.addresses + index * job.address_bytes + 8 * program.scalar_count
        place = program.stages + stage * _STAGE_BYTES
        call(
            record(row.layout, LAYOUT, 0).begin, (row.layout, place, stage, operands, row.uniforms)
        )


@helper
def run_chunk(job: Any, index: int, stage: int, first: int, count: int, sums: int) -> None:
    row = record(job.rows, ROW, index)
    program = record(row.program, PROGRAM, 0)
    operands = job.addresses + index * job.address_bytes + 8 * program.scalar_count
    if row.layout == 0:
        kernel = record(program.stages, STAGE, stage).kernel
        call(kernel, (operands, first, count, row.uniforms, sums))
    else:
        place = program.stages + stage * _STAGE_BYTES
        call(job.walk, (row.layout, place, operands, first, count, row.uniforms, sums))


_STAGE_BYTES = STAGE.itemsize
