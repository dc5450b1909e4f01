"""Builds the vector loop that runs a traced graph over contiguous memory.

The loop takes one *unit* at a time: a vector, or a block if the graph has blocks. Blocks go
through each pass several at a time.
"""

from collections.abc import Sequence
from math import inf
from typing import Any

from llvmlite import ir
from numba.core import cgutils

from adamite.engines.cpu import access
from adamite.engines.cpu.instructions import (
    TYPES,
    builtin,
    emit,
    halves,
    narrowed,
    reduce_each,
    scratch,
    splat,
    vector_of,
)
from adamite.engines.cpu.native import WORD, emit_prefetch, target_features
from adamite.engines.cpu.passes import Passes
from adamite.engines.trace import BLOCK_REDUCTIONS, Graph, Node, Varies
from adamite.ops import BLOCK, ITEMSIZE, Operand

# Two registers wide hides latency, and more would spill. LLVM splits vectors to fit the CPU.
LANES = 32 if "+avx512f" in target_features() else 16
_PREFETCH_BYTES = 2048
_BLOCKS_TOGETHER = 8
_PARTIAL_LANES = LANES // 2
_REDUCERS = {"block_max": ("smax", -(2**31)), "block_min": ("smin", 2**31 - 1)}
_FLOAT64 = TYPES["float64"]


class Loop:
    """The function `(first, count, end, uniforms, sums, *addresses)`, for a whole number of units.

    Elements from `end` on are padding. The graph's sums are joined to those that are in `sums`.
    """

    def __init__(self, module: Any, graph: Graph, lanes: int) -> None:
        kind = ir.FunctionType(ir.VoidType(), [WORD] * (5 + len(graph.used)))
        self.function = ir.Function(module, kind, module.get_unique_name("units"))
        self.function.linkage = "internal"
        self.function.attributes.add("noinline")
        blocked = any(operand.per_block for _, operand in graph.used)
        self.unit, self._together = (BLOCK, _BLOCKS_TOGETHER) if blocked else (lanes, 1)

        self._graph, self._nodes, self._lanes = graph, graph.nodes, lanes
        self._builder = ir.IRBuilder(self.function.append_basic_block())
        self._first, count, self._end, self._uniforms, self._sums, *addresses = self.function.args
        self._operands = {o.name: (o, a) for (_, o), a in zip(graph.used, addresses, strict=True)}
        self._order = access.lane_order([operand for _, operand in graph.used], lanes)
        self._passes = Passes(graph)
        self._reserve()
        self._emit(count)

    def _reserve(self) -> None:
        """Room for what one pass leaves to another."""
        b, blocks = self._builder, self._together
        self._kept: dict[int, Any] = {}
        self._partial: dict[int, Any] = {}
        for node in self._passes.carried.values():
            kind = vector_of(TYPES[node.dtype], self._lanes)
            self._kept[node.index] = scratch(b, kind, blocks * self.unit // self._lanes)
        for node in (node for node in self._nodes if node.varies == Varies.BY_BLOCK):
            self._kept[node.index] = scratch(b, TYPES[node.dtype], blocks)
            if node.op in BLOCK_REDUCTIONS:
                kind = vector_of(TYPES[node.dtype], _PARTIAL_LANES)
                self._partial[node.index] = scratch(b, kind, blocks)

    def _emit(self, count: Any) -> None:
        b = self._builder
        self._constants: dict[int, Any] = {}
        for node in self._nodes:
            if node.op == "uniform":
                cell = access.word_at(b, self._uniforms, node.detail, _FLOAT64)
                self._constants[node.index] = b.load(cell)
            elif node.varies == Varies.BY_CALL:
                args = [self._constants[arg.index] for arg in node.args]
                self._constants[node.index] = emit(b, node, args, 1)
        self._start_ramps()
        # Fewer lanes than an element has leave registers for the rest of the loop.
        self._running = {
            k: cgutils.alloca_once_value(
                b, splat(b, _FLOAT64(-inf if op == "max" else 0), self._lanes // 2)
            )
            for k, (op, node) in enumerate(self._graph.sums)
            if node is not None
        }

        stride = WORD(self.unit * self._together)
        with cgutils.for_range_slice(b, WORD(0), count, stride) as (first, _):
            left = b.udiv(b.sub(count, first), WORD(self.unit))
            most = WORD(self._together)
            units = (
                b.select(b.icmp_signed("<", left, most), left, most) if self._together > 1 else most
            )
            for stage in range(self._passes.last + 1):
                self._emit_block_values(stage, first, units)
                with cgutils.for_range(b, units) as unit:
                    self._emit_pass(
                        stage, b.add(first, b.mul(unit.index, WORD(self.unit))), unit.index
                    )

        for k, running in self._running.items():
            cell, total = access.word_at(b, self._sums, k, _FLOAT64), b.load(running)
            while total.type.count > 1:
                total = self._joined(k, *halves(b, total))
            b.store(self._joined(k, b.load(cell), b.extract_element(total, WORD(0))), cell)
        b.ret_void()

    def _joined(self, k: int, a: Any, b: Any) -> Any:
        if self._graph.sums[k][0] == "max":
            return self._builder.select(self._builder.fcmp_ordered("<", a, b), b, a)
        return self._builder.fadd(a, b, flags=("contract",))

    def _start_ramps(self) -> None:
        """A value that is linear in the position, as noise is, costs one addition a vector."""
        b, lanes, integer = self._builder, self._lanes, TYPES["int32"]
        values, rises = dict(self._constants), dict[int, Any]()
        for node in self._nodes:
            varying = [arg.index for arg in node.args if arg.varies != Varies.BY_CALL]
            if node.op == "position":
                first = splat(b, b.trunc(self._first, integer), lanes)
                values[node.index] = b.add(first, ir.Constant(first.type, self._order))
                rises[node.index] = integer(lanes)
            elif node.op in ("add", "mul") and len(varying) == 1 and varying[0] in rises:
                values[node.index] = emit(b, node, [values[arg.index] for arg in node.args], lanes)
                factors = [rises.get(arg.index, values[arg.index]) for arg in node.args]
                rises[node.index] = b.mul(*factors) if node.op == "mul" else rises[varying[0]]
        self._ramps = {
            index: (cgutils.alloca_once_value(b, values[index]), splat(b, rise, lanes))
            for index, rise in rises.items()
        }

    def _recall(self, nodes: Sequence[Node], unit: Any) -> dict[int, Any]:
        """The scalars that `nodes` may use."""
        b, values = self._builder, dict(self._constants)
        for arg in (arg for node in nodes for arg in node.args if arg.varies == Varies.BY_BLOCK):
            values[arg.index] = b.load(b.gep(self._kept[arg.index], [unit]))
        return values

    def _emit_block_values(self, stage: int, start: Any, units: Any) -> None:
        """What each block has one of, for all the blocks at once: a block to a lane."""
        b, lanes, values = self._builder, self._together, dict(self._constants)
        for node in (node for node in self._nodes if node.varies == Varies.BY_BLOCK):
            cell = b.bitcast(
                self._kept[node.index], vector_of(TYPES[node.dtype], lanes).as_pointer()
            )
            if self._passes.stage[node.index] != stage:
                values[node.index] = b.load(cell)
                continue
            if node.op == "load":
                value = access.load_first(b, *self._place(node.detail, start), units, lanes)
            elif node.op in BLOCK_REDUCTIONS:
                rows = [b.load(b.gep(self._partial[node.index], [WORD(k)])) for k in range(lanes)]
                value = reduce_each(b, _REDUCERS[node.op][0], rows)
            else:
                value = emit(b, node, [values[arg.index] for arg in node.args], lanes)
            values[node.index] = value
            b.store(value, cell)
        for name, node in self._graph.outputs.items():
            if node.varies == Varies.BY_BLOCK and self._passes.stage[node.index] == stage:
                access.store_first(b, self._place(name, start)[1], values[node.index], units)

    def _emit_pass(self, stage: int, start: Any, unit: Any) -> None:
        """One pass over a unit. It leaves each of its reductions as a vector."""
        b, lanes, integer = self._builder, self._lanes, TYPES["int32"]
        reductions = []
        for node in self._nodes:
            if node.op in BLOCK_REDUCTIONS and self._passes.stage[node.index] == stage + 1:
                name, identity = _REDUCERS[node.op]
                best = cgutils.alloca_once_value(b, splat(b, integer(identity), lanes))
                reductions.append((node, name, best))

        scalars, turns = self._recall(self._passes.nodes[stage], unit), WORD(self.unit // lanes)
        with cgutils.for_range(b, turns) as turn:
            offset = b.add(start, b.mul(turn.index, WORD(lanes)))
            self._prefetch(stage, offset)
            place = b.add(b.mul(unit, turns), turn.index)
            values = self._emit_vectors(self._passes.nodes[stage], dict(scalars), offset, place)
            for node, name, best in reductions:
                b.store(builtin(b, name, "int32", [b.load(best), values[node.args[0].index]]), best)
            for name, node in self._graph.outputs.items():
                if node.varies == Varies.BY_ELEMENT and stage == self._passes.last:
                    self._store(name, values, offset)
            for k, running in self._running.items():
                value = values[self._graph.sums[k][1].index]  # type: ignore[union-attr]
                b.store(
                    self._joined(k, b.load(running), self._joined(k, *halves(b, value))), running
                )
        for node, name, best in reductions:
            partial = narrowed(b, name, b.load(best), _PARTIAL_LANES)
            b.store(partial, b.gep(self._partial[node.index], [unit]))

    def _emit_vectors(
        self, nodes: Sequence[Node], values: dict[int, Any], offset: Any, place: Any
    ) -> dict[int, Any]:
        b, lanes = self._builder, self._lanes
        for node in nodes:
            for arg in node.args:
                if arg.index not in values:
                    values[arg.index] = b.load(b.gep(self._kept[arg.index], [place]))
            if node.op == "load":
                value = access.load(b, *self._place(node.detail, offset), self._order)
            elif node.op == "inside":
                left = b.sub(b.sub(self._end, self._first), offset)
                value = access.first_lanes(
                    b,
                    b.select(b.icmp_signed("<", left, WORD(lanes)), left, WORD(lanes)),
                    self._order,
                )
            elif node.index in self._ramps:
                cell, rise = self._ramps[node.index]
                value = b.load(cell)
                b.store(b.add(value, rise), cell)
            else:
                value = emit(b, node, [values[arg.index] for arg in node.args], lanes)
            values[node.index] = value
            if node.index in self._kept:
                b.store(value, b.gep(self._kept[node.index], [place]))
        return values

    def _prefetch(self, stage: int, offset: Any) -> None:
        """Ask for what this pass will load from the next units."""
        b = self._builder
        for node in (node for node in self._passes.nodes[stage] if node.op == "load"):
            operand, address = self._place(node.detail, offset)
            size = ITEMSIZE[operand.dtype]
            ahead = max(_PREFETCH_BYTES, size * self.unit * self._together)
            for line in range(0, self._lanes * size, 64):
                emit_prefetch(b, b.add(address, WORD(ahead + line)))

    def _place(self, name: str, offset: Any) -> tuple[Operand, Any]:
        operand, base = self._operands[name]
        return operand, access.element(self._builder, base, operand, offset)

    def _store(self, name: str, values: dict[int, Any], offset: Any) -> None:
        node, (operand, address) = self._graph.outputs[name], self._place(name, offset)
        part = access.shifted_part(node, operand)
        source = node if part is None else node.args[0]
        access.store(self._builder, operand, address, values[source.index], self._order, part or 0)
