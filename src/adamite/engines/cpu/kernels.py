"""The Numba kernels for a program, compiled from its traced graphs on first use."""

from functools import cache
from hashlib import sha256
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from adamite.engines.cpu import access
from adamite.engines.cpu.access import word_at
from adamite.engines.cpu.instructions import TYPES, emit, scratch
from adamite.engines.cpu.loops import LANES, Loop
from adamite.engines.cpu.native import BYTES, WORD, Native, target_features
from adamite.engines.trace import Graph, trace_advance, trace_squares, trace_step
from adamite.ops import ITEMSIZE
from adamite.program import Program

# Numba caches a closure only if it can pickle it, so kernels name their graph by digest.
_GRAPHS: dict[str, tuple[Graph, int]] = {}


# Without the instruction, LLVM would call a library that Numba does not link.
_HAS_FLOAT16 = "+f16c" in target_features()


@cache
def advance(program: Program) -> int:
    """The address of `(addresses of scalars, address of scale, numbers, coefficients)`.

    It advances the scalars in place.
    """
    return _kernel(trace_advance(program), 1).address


@cache
def step(program: Program, lanes: int = LANES) -> int:
    """The address of `(addresses of operands, first, count, coefficients)`."""
    return _kernel(trace_step(program, _HAS_FLOAT16), lanes).address


def coefficient_count(program: Program) -> int:
    """How many float64 values `advance` writes for `step`."""
    return len(trace_step(program, _HAS_FLOAT16).uniforms)


@cache
def squares(dtype: str) -> int:
    """As `step`, with a scale for coefficients. It adds the sum to the float64 after that."""
    return _kernel(trace_squares(dtype, _HAS_FLOAT16), LANES).address


def _kernel(graph: Graph, lanes: int) -> Native:
    digest = sha256(f"{graph} {lanes}".encode()).hexdigest()
    _GRAPHS[digest] = graph, lanes
    return _compile(digest)


@cache
def _compile(digest: str) -> Native:
    def fused(a: int, b: int, c: int, d: int) -> Any:
        return _body(digest, a, b, c, d)

    return Native(fused, digest)


@intrinsic(prefer_literal=True)
def _body(_: Any, digest: Any, a: Any, b: Any, c: Any, d: Any) -> Any:
    graph, lanes = _GRAPHS[digest.literal_value]

    def build(context: Any, builder: Any, _: Any, args: Any) -> Any:
        if graph.operands:
            _emit_span(builder, graph, lanes, *args[1:])
        else:
            _emit_advance(builder, graph, *args[1:])
        return WORD(0)

    return types.int64(digest, a, b, c, d), build


def _emit_span(
    builder: Any, graph: Graph, lanes: int, table: Any, first: Any, count: Any, uniforms: Any
) -> None:
    """Run `count` elements from element `first` of the operands whose addresses are in `table`.

    A last, partial unit is copied to the stack and back. So no access passes the end of an
    array, and every element goes through the same instructions.
    """
    loop = Loop(builder.module, graph, lanes)
    whole = builder.and_(count, WORD(-loop.unit))
    bases = [builder.load(word_at(builder, table, k)) for k in range(len(graph.operands))]

    def addresses(position: Any) -> list[Any]:
        pairs = zip(bases, graph.operands, strict=True)
        return [access.element(builder, base, operand, position) for base, operand in pairs]

    with builder.if_then(builder.icmp_signed(">", whole, WORD(0))):
        builder.call(loop.function, [first, whole, uniforms, *addresses(first)])
    with builder.if_then(builder.icmp_signed(">", count, whole)):
        start, rest = builder.add(first, whole), builder.sub(count, whole)
        places, copies = addresses(start), []
        for k, operand in enumerate(graph.operands):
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
        builder.call(loop.function, [start, WORD(loop.unit), uniforms, *places])
        for copy in copies:
            cgutils.raw_memcpy(builder, *copy)


def _emit_advance(b: Any, graph: Graph, table: Any, scale: Any, numbers: Any, out: Any) -> None:
    real = TYPES["float64"]
    split = graph.uniforms.index("scale")
    cells = {"scale": word_at(b, scale, 0, real)}
    for k, name in enumerate(graph.uniforms[:split]):
        cells[name] = word_at(b, b.load(word_at(b, table, k)), 0, TYPES[graph.outputs[name].dtype])
    for k, name in enumerate(graph.uniforms[split + 1 :]):
        cells[name] = word_at(b, numbers, k, real)
    for k, name in enumerate(list(graph.outputs)[split:]):
        cells[name] = word_at(b, out, k, real)

    values: dict[int, Any] = {}
    for node in graph.nodes:
        if node.op == "uniform":
            values[node.index] = b.load(cells[node.detail], align=1)
        else:
            values[node.index] = emit(b, node, [values[arg.index] for arg in node.args], 1)
    for name, node in graph.outputs.items():
        b.store(values[node.index], cells[name], align=1)
