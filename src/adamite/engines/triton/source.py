"""Writes a traced graph as the source of a Triton kernel.

All kernels read one table. A row of it is a tensor: its size, its first tile, the index of its
gradient, the offset of its hyperparameters, then the addresses of its operands after the
gradient, then those of its scalars.
"""

import struct
from collections.abc import Callable, Iterable
from textwrap import indent

from adamite.engines.trace import COMPARISONS, Graph, Node, Varies
from adamite.ops import BLOCK, HALVES, Operand

TILE = 8 * BLOCK
"""Elements for each Triton program: 16 a thread, so even bytes move 16 at a time."""

ROWS_AT_ONCE = 64
WORDS_AT_ONCE = 128
HEADER = 4

_OPERATORS = {
    "add": "+",
    "sub": "-",
    "mul": "*",
    "div": "/",
    "and": "&",
    "or": "|",
    "xor": "^",
    "shl": "<<",
    "shr": ">>",
    "lt": "<",
    "le": "<=",
    "gt": ">",
    "ge": ">=",
    "eq": "==",
    "ne": "!=",
}
_FORMS = {op: f"{{0}} {symbol} {{1}}" for op, symbol in _OPERATORS.items()} | {
    "neg": "-{0}",
    "abs": "tl.abs({0})",
    "sqrt": "tl.sqrt({0})",
    "pow": "tl.exp({1} * tl.log({0}))",
    "where": "tl.where({0}, {1}, {2})",
    "cast": "{0}.to(tl.{dtype})",
    "bitcast": "{0}.to(tl.{dtype}, bitcast=True)",
    "block_max": "tl.max({0}, axis=1)[:, None]",
    "block_min": "tl.min({0}, axis=1)[:, None]",
}
# In float32 the plain forms are approximate.
_EXACT = {"sqrt": "tl.sqrt_rn({0})", "div": "tl.div_rn(*tl.broadcast({0}, {1}))"}


def _expression(node: Node) -> str:
    if node.op == "constant" and "float" in node.dtype:
        # By its bits: Triton reads a Python float as float32, and has no literal for infinity.
        real, whole = ("d", "q") if node.dtype == "float64" else ("f", "i")
        (bits,) = struct.unpack(whole, struct.pack(real, node.detail))
        return f"tl.full((), {bits}, tl.int{node.dtype[-2:]}).to(tl.{node.dtype}, bitcast=True)"
    if node.op == "constant":
        return f"tl.full((), {node.detail}, tl.{node.dtype})"
    form = _EXACT[node.op] if node.dtype == "float32" and node.op in _EXACT else _FORMS[node.op]
    if node.op in COMPARISONS and node.varies == Varies.BY_CALL:
        form = f"({form}).to(tl.int32) != 0"  # the interpreter cannot broadcast it otherwise
    return form.format(*(f"v{arg.index}" for arg in node.args), dtype=node.dtype)


def _assignments(nodes: Iterable[Node], read: Callable[[Node], str]) -> list[str]:
    inputs = ("uniform", "load", "position")
    return [f"v{n.index} = {read(n) if n.op in inputs else _expression(n)}" for n in nodes]


def _in_memory(operand: Operand) -> str:
    return "tl.int16" if operand.dtype in HALVES else f"tl.{operand.dtype}"


def _block(lines: Iterable[str]) -> str:
    return indent("\n".join(lines), "    ")


def _tile(graph: Graph, whole: bool) -> list[str]:
    """The work on one tile. Only a whole, aligned one can promise 16-byte accesses."""
    lines, places = [], {}
    for k, operand in enumerate(graph.operands):
        pointer = f"a{k}.to(tl.pointer_type({_in_memory(operand)}))"
        if operand.per_block:
            lines.append(f"p{k} = {pointer} + start // {BLOCK} + block")
            mask = f", mask=block * {BLOCK} < left"
        else:
            pointer = f"tl.multiple_of({pointer}, 16)" if whole else pointer
            lines.append(f"p{k} = {pointer} + start + element")
            mask = ", mask=element < left"
        places[operand.name] = operand, f"p{k}", "" if whole else mask

    def read(node: Node) -> str:
        if node.op == "position":
            return "start.to(tl.int32) + element"
        _, pointer, mask = places[node.detail]
        return f"tl.load({pointer}{mask}{mask and ', other=0'}).to(tl.{node.dtype})"

    lines += _assignments((n for n in graph.nodes if n.varies != Varies.BY_CALL), read)
    if any(operand.per_block for operand in graph.operands):
        lines.append("tl.debug_barrier()")  # many threads read a scale that one overwrites
    for name, node in graph.outputs.items():
        if name == "total":
            lines.append(f"tl.store(sums + tile, tl.sum(tl.sum(v{node.index}, axis=1), axis=0))")
        else:
            operand, pointer, mask = places[name]
            lines.append(f"tl.store({pointer}, v{node.index}.to({_in_memory(operand)}){mask})")
    return lines


def span(graph: Graph) -> str:
    """A kernel over every tile of every row. A graph with a total reads `scale` as its uniform."""
    measuring = "total" in graph.outputs
    uniforms = "scale" if measuring else f"out + index * {len(graph.uniforms)}"
    body = [f"a{k} = tl.load(row + {HEADER - 1 + k})" for k in range(1, len(graph.operands))]
    body += _assignments(
        (node for node in graph.nodes if node.varies == Varies.BY_CALL),
        lambda node: f"tl.load({uniforms} + {graph.uniforms.index(node.detail)})",
    )
    lanes = " | ".join(f"a{k}" for k, operand in enumerate(graph.operands) if not operand.per_block)
    body += [
        f"start = (tile - tl.load(row + 1)) * {TILE}",
        "left = tl.load(row) - start",
        f"block = tl.arange(0, {TILE // BLOCK})[:, None]",
        f"element = block * {BLOCK} + tl.arange(0, {BLOCK})[None, :]",
        f"if (left >= {TILE}) & ((({lanes}) & 15) == 0):",
        _block(_tile(graph, whole=True)),
        "else:",
        _block(_tile(graph, whole=False)),
    ]
    out = "sums" if measuring else "out"
    lines = [
        "tile = tl.program_id(0).to(tl.int64)",
        "index = tl.load(row_of_tile + tile).to(tl.int64)",
        "row = table + index * width",
        "a0 = tl.load(gradients + tl.load(row + 2))",
        "if (a0 != 0) & (tl.load(scale) == tl.load(scale)):",
        _block(body),
    ]
    if measuring:
        lines += ["else:", _block(["tl.store(sums + tile, tl.full((), 0, tl.float64))"])]
    return f"def fused(table, width, gradients, scale, row_of_tile, {out}):\n{_block(lines)}\n"


def advance(graph: Graph, operand_count: int) -> str:
    """A kernel that advances each row's scalars, and writes its coefficients."""
    split = graph.uniforms.index("scale")
    count = len(graph.outputs) - split
    lines = [
        f"index = tl.program_id(0) * {ROWS_AT_ONCE} + tl.arange(0, {ROWS_AT_ONCE})",
        "row = table + tl.minimum(index, rows - 1).to(tl.int64) * width",
        "live = (index < rows) & (tl.load(gradients + tl.load(row + 2)) != 0)",
        "scales = scale + 0 * index",
        "live = live & (tl.load(scales) == tl.load(scales))",
    ]
    cells = {"scale": "scales"}
    for k, name in enumerate(graph.uniforms[:split]):
        column, dtype = HEADER - 1 + operand_count + k, graph.outputs[name].dtype
        lines.append(f"s{k} = tl.load(row + {column}).to(tl.pointer_type(tl.{dtype}))")
        cells[name] = f"s{k}"
    for k, name in enumerate(graph.uniforms[split + 1 :]):
        cells[name] = f"numbers + tl.load(row + 3) + {k}"
    for k, name in enumerate(list(graph.outputs)[split:]):
        cells[name] = f"out + index * {count} + {k}"
    lines += _assignments(graph.nodes, lambda node: f"tl.load({cells[node.detail]})")
    lines += [
        f"tl.store({cells[k]}, v{node.index}, mask=live)" for k, node in graph.outputs.items()
    ]
    return f"def advance(table, width, gradients, scale, numbers, rows, out):\n{_block(lines)}\n"


def write_words() -> str:
    """A kernel that stores its own arguments."""
    arguments = ", ".join(f"w{k}: tl.int64" for k in range(WORDS_AT_ONCE))
    stores = (f"tl.store(target + {k}, w{k})" for k in range(WORDS_AT_ONCE))
    return f"def write_words(target, {arguments}):\n{_block(stores)}\n"
