"""Writes a traced graph as the source of a Triton kernel.

All kernels read one table. A row of it is a tensor: its size, its first tile, its row in the
plan, the offset of its hyperparameters, then the addresses of its operands after the
gradient, then those of its scalars.
"""

import struct
from collections.abc import Callable, Iterable
from math import nan
from textwrap import indent

from adamite.engines.stages import SCALE, Cell, Reduction, Stages
from adamite.engines.trace import COMPARISONS, Graph, Node, Varies, ancestors
from adamite.ops import BLOCK, HALVES, Operand

TILE = 8 * BLOCK
WARPS = 8
"""A program takes a tile, and each of its warps a block. More for a thread costs registers."""

MASKED_BLOCKS = 2  # at a time, where a tile is not whole or not aligned
ROWS_AT_ONCE = 64
SUMS_AT_ONCE = 512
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


def _narrow(summed: Node) -> tuple[Node, int]:
    """A value, in float32 if it was widened from that, and the power of it that is summed."""
    squared = summed.op == "mul" and summed.args[0] is summed.args[1]
    wide = summed.args[0] if squared else summed
    if wide.op == "cast" and wide.args[0].dtype == "float32":
        return wide.args[0], 1 + squared
    return summed, 1


def _nodes(graph: Graph) -> list[Node]:
    summed = (_narrow(node)[0] for _, node in graph.sums if node is not None)
    return ancestors([*graph.outputs.values(), *summed])


def _reduced(k: int, op: str, summed: Node) -> list[str]:
    """Sets `part{k}`. float64 is slow on consumer GPUs, so it widens only the result."""
    node, power = _narrow(summed)
    x = f"v{node.index}"
    if node.dtype == "float64" or (op == "max" and power == 1):
        return [f"part{k} = tl.{op}({x}).to(tl.float64)"]
    # Dividing by the largest value's power of two is exact, and keeps squares in range.
    return [
        f"peak{k} = tl.max({x}.to(tl.int32, bitcast=True) & {0xFF << 23})",
        f"peak{k} = tl.minimum(tl.maximum(peak{k}, {1 << 23}), {253 << 23})",
        f"x{k} = {x} * ({254 << 23} - peak{k}).to(tl.float32, bitcast=True)",
        f"unit{k} = peak{k}.to(tl.float32, bitcast=True).to(tl.float64)",
        f"part{k} = tl.{op}({' * '.join([f'x{k}'] * power)}).to(tl.float64)"
        + f" * unit{k}" * power,
    ]


def _blocks(graph: Graph, whole: bool) -> list[str]:
    """The work on `left` elements from `start`, or on as many as it takes at once.

    Only a whole, aligned tile can promise wide accesses.
    """
    count, places = TILE // BLOCK if whole else MASKED_BLOCKS, {}
    sampled: dict[str, str] = {}
    lines = [
        f"block = tl.arange(0, {count})[:, None]",
        f"element = block * {BLOCK} + tl.arange(0, {BLOCK})[None, :]",
    ]
    for k, operand in graph.used:
        pointer = f"a{k}.to(tl.pointer_type({_in_memory(operand)}))"
        if operand.per_block:
            lines.append(f"p{k} = {pointer} + (start >> {BLOCK.bit_length() - 1}) + block")
            mask = f", mask=block * {BLOCK} < left"
        elif operand.every > 1:
            lines.append(f"p{k} = {pointer} + (start + element) // {operand.every}")
            lines.append(f"in{k} = ((start + element) % {operand.every} == 0) & (element < left)")
            places[operand.name] = operand, f"p{k}", f", mask=in{k}"
            sampled[operand.name] = f"in{k}"
            continue
        else:
            pointer = f"tl.multiple_of({pointer}, 16)" if whole else pointer
            lines.append(f"p{k} = {pointer} + start + element")
            mask = ", mask=element < left"
        places[operand.name] = operand, f"p{k}", "" if whole else mask

    def read(node: Node) -> str:
        if node.op == "position":
            return "start.to(tl.int32) + element"
        if node.op == "inside":
            return "element >= 0" if whole else "element < left"
        _, pointer, mask = places[node.detail]
        value = f"tl.load({pointer}{mask}{mask and ', other=0'}).to(tl.{node.dtype})"
        if node.detail in sampled:
            return f"tl.where({sampled[node.detail]}, {value}, {_constant(nan, node.dtype)})"
        return value

    def store(name: str) -> str:
        operand, pointer, mask = places[name]
        return f"tl.store({pointer}, v{graph.outputs[name].index}.to({_in_memory(operand)}){mask})"

    # A value that is stored as soon as it is known frees its registers.
    scales = [name for name in graph.outputs if places[name][0].per_block]
    due = {name: node for name, node in graph.outputs.items() if name not in scales}
    nodes = (node for node in _nodes(graph) if node.varies != Varies.BY_CALL)
    for node in sorted(nodes, key=lambda node: node.op != "load"):
        lines += _assignments([node], read)
        for name in [name for name, x in due.items() if x is node and node.op != "load"]:
            lines.append(store(name))
            del due[name]
    lines += map(store, due)
    if scales:  # many threads read a scale that one overwrites
        lines += ["tl.debug_barrier()", *map(store, scales)]
    for k, (op, summed) in enumerate(graph.sums):
        if summed is not None:
            lines += [*_reduced(k, op, summed), f"sum{k} = {_joined(op, f'sum{k}', f'part{k}')}"]
    return lines


def _joined(op: str, a: str, b: str) -> str:
    return f"tl.maximum({a}, {b})" if op == "max" else f"{a} + {b}"


def elementwise(stages: Stages, stage: int) -> str:
    """A kernel over every tile of every row. Each tile has sums of its own."""
    _, graph, sums, _ = stages.stages[stage]
    uniforms = f"uniforms + index * {stages.uniform_count}"
    body = [f"a{k} = tl.load(row + {HEADER - 1 + k})" for k, _ in graph.used if k]
    body += _assignments(
        (node for node in _nodes(graph) if node.varies == Varies.BY_CALL),
        lambda node: f"tl.load({uniforms} + {node.detail})",
    )
    body += [
        f"start = (tile - tl.load(row + 1)) * {TILE}",
        f"left = tl.minimum(tl.load(row) - start, {TILE}).to(tl.int32)",
    ]
    for k, each in enumerate(sums):
        start = "left.to(tl.float64)" if each.op == "count" else _constant(each.identity, "float64")
        body.append(f"sum{k} = {start}")
    lanes = " | ".join(f"a{k}" for k, operand in graph.used if not operand.per_block) or "a0"
    some = MASKED_BLOCKS * BLOCK
    body += [
        f"if (left == {TILE}) & ((({lanes}) & 15) == 0):",
        _block(_blocks(graph, True)),
        "else:",
        _block(
            [
                "while left > 0:",
                _block([*_blocks(graph, False), f"start += {some}", f"left -= {some}"]),
            ]
        ),
    ]
    body += [
        f"tl.store(sums + tile * {len(stages.reductions)} + {k}, sum{k})" for k in range(len(sums))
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


def _gathered(name: str, each: Reduction, count: str, cells: str, mask: str = "") -> list[str]:
    """Sets `name` to the reduction of `count` values, in a fixed order. `{}` is their index."""
    at, identity = f"at_{name}", _constant(each.identity, "float64")
    wanted = f"({at} < {count})"
    lines = [f"{at} = done_{name} + tl.arange(0, {SUMS_AT_ONCE})", f"in_{name} = {wanted}"]
    if mask:
        lines.append(f"in_{name} &= tl.load({mask.format(at)}, mask={wanted}, other=0) != 0")
    loaded = f"tl.where(in_{name}, tl.load({cells.format(at)}, mask=in_{name}), {identity})"
    lines += [
        f"all_{name} = {_joined(each.op, f'all_{name}', loaded)}",
        f"done_{name} += {SUMS_AT_ONCE}",
    ]
    return [
        f"all_{name} = tl.zeros(({SUMS_AT_ONCE},), tl.float64) + {identity}",
        f"done_{name} = {count} * 0",
        f"while done_{name} < {count}:",
        _block(lines),
        f"{name} = tl.{'max' if each.op == 'max' else 'sum'}(all_{name})",
    ]


def join_tiles(stages: Stages, stage: int) -> str:
    """A kernel that joins each row's tiles' sums, in a fixed order."""
    body = [
        "place, first = tl.load(row + 2), tl.load(row + 1)",
        f"count = (tl.load(row) + {TILE - 1}) // {TILE}",
    ]
    for k, each in enumerate(stages.stages[stage].sums):
        cells = f"sums + (first + {{}}) * {len(stages.reductions)} + {k}"
        table = (
            "parts + place * part_count" if each.over == "all" else "totals + place * total_count"
        )
        body += [
            *_gathered(f"sum{k}", each, "count", cells),
            f"tl.store({table} + {each.column}, sum{k})",
        ]
    lines = [
        "row = table + tl.program_id(0).to(tl.int64) * width",
        "if tl.load(gradients + tl.load(row + 2)) != 0:",
        _block(body),
    ]
    arguments = "table, width, gradients, sums, parts, part_count, totals, total_count"
    return f"def join_tiles({arguments}):\n{_block(lines)}\n"


def prepare(stages: Stages, stage: int) -> str:
    """A kernel that writes each row's uniforms. For the last stage, it advances the scalars.

    Given `pooled` rows, it adds up their `parts` itself. So one kernel makes the scale of a clip.
    """
    graph = stages.stages[stage].prepare

    def place(cell: Cell, dtype: str) -> str:
        if cell.table == "scalars":
            column = HEADER - 1 + len(stages.operands) + cell.column
            return f"tl.load(row + {column}).to(tl.pointer_type(tl.{dtype}))"
        offsets = {
            "numbers": "tl.load(row + 3)",
            "totals": "tl.load(row + 2) * total_count",
            "uniforms": f"index * {stages.uniform_count}",
        }
        return (
            "scale + 0 * index"
            if cell == SCALE
            else f"{cell.table} + {offsets[cell.table]} + {cell.column}"
        )

    lines = [
        f"index = tl.program_id(0) * {ROWS_AT_ONCE} + tl.arange(0, {ROWS_AT_ONCE})",
        "row = table + tl.minimum(index, rows - 1).to(tl.int64) * width",
        "live = (index < rows) & (tl.load(gradients + tl.load(row + 2)) != 0)",
    ]
    overall = {Cell("common", 1 + each.column): each for each in stages.overall}

    def read(node: Node) -> str:
        if (each := overall.get(node.detail)) is None:
            # A row that has no gradient has not been checked on this step, so it is not even read.
            return f"tl.load({place(node.detail, node.dtype)}, mask=live, other=1)"
        k = each.column
        lines.extend(
            _gathered(
                f"sum{k}", each, "pooled", f"parts + {{}} * part_count + {k}", "gradients + {}"
            )
        )
        return f"tl.where(pooled > 0, sum{k}, tl.load(overall + {k} + 0 * index))"

    assignments = _assignments(graph.nodes, read)
    stores = (
        f"tl.store({place(cell, x.dtype)}, v{x.index}, mask=live)"
        for cell, x in graph.outputs.items()
    )
    arguments = (
        "table, width, gradients, rows, numbers, scale, overall, parts, part_count, pooled, "
        "totals, total_count, uniforms"
    )
    return f"def prepare({arguments}):\n{_block([*lines, *assignments, *stores])}\n"


def write_words() -> str:
    """A kernel that stores its own arguments."""
    arguments = ", ".join(f"w{k}: tl.int64" for k in range(WORDS_AT_ONCE))
    stores = (f"tl.store(target + {k}, w{k})" for k in range(WORDS_AT_ONCE))
    return f"def write_words(target, {arguments}):\n{_block(stores)}\n"
