"""The Numba kernels for a program, compiled from its traced graphs on first use."""

from collections.abc import Iterable
from functools import cache
from hashlib import sha256
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from adamite.engines.cpu import access
from adamite.engines.cpu.access import word_at
from adamite.engines.cpu.instructions import TYPES, emit, scratch
from adamite.engines.cpu.loops import Loop
from adamite.engines.cpu.native import (
    BYTES,
    WORD,
    Native,
    address_of,
    keep_for_ever,
    target_features,
)
from adamite.engines.cpu.tables import PROGRAM, STAGE
from adamite.engines.stages import Cell, Stage, Stages, stages_of
from adamite.engines.trace import Graph
from adamite.ops import ITEMSIZE, LINE_KINDS
from adamite.program import Program

# Numba caches a closure only if it can pickle it, so kernels name their graph by digest.
_GRAPHS: dict[str, tuple[Graph, int]] = {}


# Without the instruction, LLVM would call a library that Numba does not link.
_HAS_FLOAT16 = "+f16c" in target_features()


def stages(program: Program) -> Stages:
    return stages_of(program, _HAS_FLOAT16)


@cache
def program_record(program: Program, lanes: int) -> int:
    """The address of a `PROGRAM`, whose kernels are compiled."""
    found = stages(program)
    table = np.array(
        [_stage_record(found, number, lanes) for number in range(len(found.stages))], STAGE
    )
    alone = bool(
        program.scalar_dtypes
        or found.totals
        or found.lines
        or len(found.stages) > 1 + program.clips
    )
    sizes = len(found.stages) - 1, len(program.scalars), len(program.operands)
    record = np.array([(address_of(table), *sizes, alone)], PROGRAM)
    keep_for_ever(table, record)
    return address_of(record)


def _stage_record(found: Stages, number: int, lanes: int) -> tuple[int, ...]:
    def mask(flags: Iterable[object]) -> int:
        return sum(bool(flag) << k for k, flag in enumerate(flags))

    stage: Stage = found.stages[number]
    graph, names = stage.elementwise, [operand.name for operand in found.operands]
    lines = {
        line.operand.name: line.op for line in found.lines if line.operand.name in graph.outputs
    }
    parts, totals = ([r.column for r in stage.sums if r.over == over] for over in ("all", "tensor"))
    return (
        _kernel(stage.prepare, 1).address if stage.prepare.outputs else 0,
        _kernel(graph, lanes).address,
        mask(name in graph.reads for name in names),
        mask(name in graph.outputs for name in names),
        mask(name in lines for name in names),
        mask(lines.get(name) == "max" for name in names),
        min(parts, default=0),
        len(parts),
        min(totals, default=0),
        len(totals),
        mask(reduction.op == "max" for reduction in stage.sums),
        *(_kernel(stage.lines[k], lanes).address if k in stage.lines else 0 for k in LINE_KINDS),
        number == len(found.stages) - 1,
    )


def _kernel(graph: Graph, lanes: int) -> Native:
    digest = sha256(f"{graph} {lanes}".encode()).hexdigest()
    _GRAPHS[digest] = graph, lanes
    return _compile(digest)


@cache
def _compile(digest: str) -> Native:
    def fused(a: int, b: int, c: int, d: int, e: int) -> Any:
        return _body(digest, a, b, c, d, e)

    return Native(fused, digest)


@intrinsic(prefer_literal=True)
def _body(_: Any, digest: Any, a: Any, b: Any, c: Any, d: Any, e: Any) -> Any:
    graph, lanes = _GRAPHS[digest.literal_value]

    def build(context: Any, builder: Any, _: Any, args: Any) -> Any:
        if graph.operands:
            _emit_span(builder, graph, lanes, *args[1:])
        else:
            _emit_prepare(builder, graph, args[1:])
        return WORD(0)

    return types.int64(digest, a, b, c, d, e), build


def _emit_span(
    builder: Any,
    graph: Graph,
    lanes: int,
    table: Any,
    first: Any,
    count: Any,
    uniforms: Any,
    sums: Any,
) -> None:
    """Run `count` elements from element `first` of the operands whose addresses are in `table`.

    A last, partial unit is copied to the stack and back. So no access passes the end of an
    array, and every element goes through the same instructions.
    """
    loop = Loop(builder.module, graph, lanes)
    whole = builder.and_(count, WORD(-loop.unit))
    operands, end = [operand for _, operand in graph.used], builder.add(first, count)
    bases = [builder.load(word_at(builder, table, k)) for k, _ in graph.used]
    for k, (op, _) in enumerate(graph.sums):
        if op == "count":
            cell = word_at(builder, sums, k, TYPES["float64"])
            builder.store(
                builder.fadd(builder.load(cell), builder.sitofp(count, TYPES["float64"])), cell
            )

    def addresses(position: Any) -> list[Any]:
        pairs = zip(bases, operands, strict=True)
        return [access.element(builder, base, operand, position) for base, operand in pairs]

    with builder.if_then(builder.icmp_signed(">", whole, WORD(0))):
        builder.call(loop.function, [first, whole, end, uniforms, sums, *addresses(first)])
    with builder.if_then(builder.icmp_signed(">", count, whole)):
        start, rest = builder.add(first, whole), builder.sub(count, whole)
        places, copies = addresses(start), []
        for k, operand in enumerate(operands):
            if operand.per_block:
                continue
            itemsize = ITEMSIZE[operand.dtype]
            padded = scratch(builder, ir.IntType(8), loop.unit * itemsize)
            real = builder.inttoptr(places[k], BYTES)
            cgutils.memset(builder, padded, WORD(loop.unit * itemsize), 0)
            cgutils.raw_memcpy(builder, padded, real, rest, itemsize)
            places[k] = builder.ptrtoint(padded, WORD)
            if operand.name in graph.outputs:
                copies.append((real, padded, rest, itemsize))
        builder.call(loop.function, [start, WORD(loop.unit), end, uniforms, sums, *places])
        for copy in copies:
            cgutils.raw_memcpy(builder, *copy)


def _emit_prepare(b: Any, graph: Graph, tables: Any) -> None:
    """Its arguments are the tables of `Cell`. That of the scalars holds their addresses."""
    bases = dict(zip(("scalars", "numbers", "totals", "common", "uniforms"), tables, strict=True))

    def place(cell: Cell, dtype: str) -> Any:
        if cell.table == "scalars":
            return word_at(b, b.load(word_at(b, bases["scalars"], cell.column)), 0, TYPES[dtype])
        return word_at(b, bases[cell.table], cell.column, TYPES[dtype])

    values: dict[int, Any] = {}
    for node in graph.nodes:
        if node.op == "uniform":
            values[node.index] = b.load(place(node.detail, node.dtype), align=1)
        else:
            values[node.index] = emit(b, node, [values[arg.index] for arg in node.args], 1)
    for cell, node in graph.outputs.items():
        b.store(values[node.index], place(cell, node.dtype), align=1)
