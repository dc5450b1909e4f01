"""Writes a traced graph as the source of a Triton kernel.

All kernels read one table. A row of it is a tensor: its size, its first tile, its row in the
plan, the offset of its hyperparameters, then the addresses of its operands after the
gradient, then those of its scalars.
"""

import struct
from collections.abc import Callable, Iterable
from textwrap import indent

from adamite.engines.stages import Cell, Stages
from adamite.engines.trace import COMPARISONS, Graph, Node, Varies
from adamite.ops import BLOCK, HALVES, Operand

TILE = 8 * BLOCK
"""Elements for each Triton program: 16 a thread, so even bytes move 16 at a time."""

ROWS_AT_ONCE = 64
TILES_AT_ONCE = 256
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


def _constant(value: float, dtype: str) -> str:
    if "float" not in dtype:
        return f"tl.full((), {value}, tl.{dtype})"
    # By its bits: Triton reads a Python float as float32, and has no literal for infinity.
    real, whole = ("d", "q") if dtype == "float64" else ("f", "i")
    (bits,) = struct.unpack(whole, struct.pack(real, value))
    return f"tl.full((), {bits}, tl.int{dtype[-2:]}).to(tl.{dtype}, bitcast=True)"


def _expression(node: Node) -> str:
    if node.op == "constant":
        return _constant(node.detail, node.dtype)
    form = _EXACT[node.op] if node.dtype == "float32" and node.op in _EXACT else _FORMS[node.op]
    if node.op in COMPARISONS and node.varies == Varies.BY_CALL:
        form = f"({form}).to(tl.int32) != 0"  # the interpreter cannot broadcast it otherwise
    return form.format(*(f"v{arg.index}" for arg in node.args), dtype=node.dtype)


def _assignments(nodes: Iterable[Node], read: Callable[[Node], str]) -> list[str]:
    inputs = ("uniform", "load", "position", "inside")
    return [f"v{n.index} = {read(n) if n.op in inputs else _expression(n)}" for n in nodes]


def _in_memory(operand: Operand) -> str:
    return "tl.int16" if operand.dtype in HALVES else f"tl.{operand.dtype}"


def _block(lines: Iterable[str]) -> str:
    return indent("\n".join(lines), "    ")


def _tile(graph: Graph, whole: bool, sum_count: int) -> list[str]:
    """The work on one tile. Only a whole, aligned one can promise 16-byte accesses."""
    lines, places = [], {}
    for k, operand in graph.used:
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
        if node.op == "inside":
            return "element < left"
        _, pointer, mask = places[node.detail]
        return f"tl.load({pointer}{mask}{mask and ', other=0'}).to(tl.{node.dtype})"

    lines += _assignments((n for n in graph.nodes if n.varies != Varies.BY_CALL), read)
    if any(operand.per_block and operand.name in graph.outputs for operand in graph.operands):
        lines.append("tl.debug_barrier()")  # many threads read a scale that one overwrites
    for name, node in graph.outputs.items():
        operand, pointer, mask = places[name]
        lines.append(f"tl.store({pointer}, v{node.index}.to({_in_memory(operand)}){mask})")
    for k, (op, summed) in enumerate(graph.sums):
        if summed is not None:
            total = f"tl.{op}(tl.{op}(v{summed.index}, axis=1), axis=0)"
        else:
            total = (
                f"tl.minimum(left, {TILE}).to(tl.float64)"
                if op == "count"
                else "tl.full((), 0, tl.float64)"
            )
        lines.append(f"tl.store(sums + tile * {sum_count} + {k}, {total})")
    return lines


def elementwise(stages: Stages, stage: int) -> str:
    """A kernel over every tile of every row. Each tile has sums of its own."""
    graph, uniforms = stages.stages[stage].elementwise, f"uniforms + index * {stages.uniform_count}"
    body = [f"a{k} = tl.load(row + {HEADER - 1 + k})" for k, _ in graph.used if k]
    body += _assignments(
        (node for node in graph.nodes if node.varies == Varies.BY_CALL),
        lambda node: f"tl.load({uniforms} + {node.detail})",
    )
    lanes = " | ".join(f"a{k}" for k, operand in graph.used if not operand.per_block) or "a0"
    body += [
        f"start = (tile - tl.load(row + 1)) * {TILE}",
        "left = tl.load(row) - start",
        f"block = tl.arange(0, {TILE // BLOCK})[:, None]",
        f"element = block * {BLOCK} + tl.arange(0, {BLOCK})[None, :]",
        f"if (left >= {TILE}) & ((({lanes}) & 15) == 0):",
        _block(_tile(graph, True, len(stages.reductions))),
        "else:",
        _block(_tile(graph, False, len(stages.reductions))),
    ]
    is_last = stage == len(stages.stages) - 1
    lines = [
        "tile = tl.program_id(0).to(tl.int64)",
        "index = tl.load(row_of_tile + tile).to(tl.int64)",
        "row = table + index * width",
        "a0 = tl.load(gradients + tl.load(row + 2))",
        f"if (a0 != 0) & (tl.load({uniforms}) == tl.load({uniforms})):"
        if is_last
        else "if a0 != 0:",
        _block(body),
    ]
    return f"def fused(table, width, gradients, row_of_tile, uniforms, sums):\n{_block(lines)}\n"


def join_tiles(stages: Stages, stage: int) -> str:
    """A kernel that joins each row's tiles' sums, in a fixed order."""
    body = [
        "place, first = tl.load(row + 2), tl.load(row + 1)",
        f"count = (tl.load(row) + {TILE - 1}) // {TILE}",
    ]
    for k, each in enumerate(stages.stages[stage].sums):
        joined, reduce = (
            ("tl.maximum({0}, {1})", "max") if each.op == "max" else ("{0} + {1}", "sum")
        )
        identity = _constant(each.identity, "float64")
        cells = f"sums + (first + at{k}) * {len(stages.reductions)} + {k}"
        loaded = f"tl.where(at{k} < count, tl.load({cells}, mask=at{k} < count), {identity})"
        target = (
            "parts + place * part_count" if each.over == "all" else "totals + place * total_count"
        )
        body += [
            f"best{k} = tl.zeros(({TILES_AT_ONCE},), tl.float64) + {identity}",
            f"done{k} = count * 0",
            f"while done{k} < count:",
            _block(
                [
                    f"at{k} = done{k} + tl.arange(0, {TILES_AT_ONCE})",
                    f"best{k} = {joined.format(f'best{k}', loaded)}",
                    f"done{k} += {TILES_AT_ONCE}",
                ]
            ),
            f"tl.store({target} + {each.column}, tl.{reduce}(best{k}, axis=0))",
        ]
    lines = [
        "row = table + tl.program_id(0).to(tl.int64) * width",
        "if tl.load(gradients + tl.load(row + 2)) != 0:",
        _block(body),
    ]
    arguments = "table, width, gradients, sums, parts, part_count, totals, total_count"
    return f"def join_tiles({arguments}):\n{_block(lines)}\n"


def prepare(stages: Stages, stage: int) -> str:
    """A kernel that writes each row's uniforms. For the last stage, it advances the scalars."""
    graph = stages.stages[stage].prepare

    def place(cell: Cell, dtype: str) -> str:
        if cell.table == "scalars":
            column = HEADER - 1 + len(stages.operands) + cell.column
            return f"tl.load(row + {column}).to(tl.pointer_type(tl.{dtype}))"
        offsets = {
            "numbers": "tl.load(row + 3)",
            "common": "0 * index",
            "totals": "tl.load(row + 2) * total_count",
            "uniforms": f"index * {stages.uniform_count}",
        }
        return f"{cell.table} + {offsets[cell.table]} + {cell.column}"

    lines = [
        f"index = tl.program_id(0) * {ROWS_AT_ONCE} + tl.arange(0, {ROWS_AT_ONCE})",
        "row = table + tl.minimum(index, rows - 1).to(tl.int64) * width",
        "live = (index < rows) & (tl.load(gradients + tl.load(row + 2)) != 0)",
    ]
    # A row that has no gradient has not been checked on this step, so it is not even read.
    lines += _assignments(
        graph.nodes, lambda node: f"tl.load({place(node.detail, node.dtype)}, mask=live, other=1)"
    )
    lines += [
        f"tl.store({place(cell, x.dtype)}, v{x.index}, mask=live)"
        for cell, x in graph.outputs.items()
    ]
    arguments = "table, width, gradients, rows, numbers, common, totals, total_count, uniforms"
    return f"def prepare({arguments}):\n{_block(lines)}\n"


def write_words() -> str:
    """A kernel that stores its own arguments."""
    arguments = ", ".join(f"w{k}: tl.int64" for k in range(WORDS_AT_ONCE))
    stores = (f"tl.store(target + {k}, w{k})" for k in range(WORDS_AT_ONCE))
    return f"def write_words(target, {arguments}):\n{_block(stores)}\n"
