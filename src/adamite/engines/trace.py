"""Runs a program on symbolic values, to get the graph that the compiling engines lower."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property
from math import inf
from typing import Any

from adamite.ops import Operand, Ops, Over, Reducer

COMPARISONS = ("lt", "le", "gt", "ge", "eq", "ne")
BLOCK_REDUCTIONS = ("block_max", "block_min")


class Varies(IntEnum):
    """How often a value changes."""

    BY_CALL = 0
    BY_BLOCK = 1
    BY_ELEMENT = 2


def _operator(op: str, reflected: bool = False) -> Callable[[Node, Any], Any]:
    def method(self: Node, other: Any) -> Node:
        a, b = self.tracer.unify(other, self) if reflected else self.tracer.unify(self, other)
        return self.tracer.node(op, (a, b), "bool" if op in COMPARISONS else a.dtype)

    return method


@dataclass(frozen=True, eq=False)
class Node:
    """One operation. `detail` is a constant's value, or the name of an input."""

    tracer: Tracer
    index: int
    op: str
    args: tuple[Node, ...]
    dtype: str
    detail: Any
    varies: Varies
    line: Over | None  # it is the same along each "row", or each "column"

    __add__, __radd__ = _operator("add"), _operator("add", True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", True)
    __pow__, __rpow__ = _operator("pow"), _operator("pow", True)
    __and__, __or__, __xor__ = _operator("and"), _operator("or"), _operator("xor")
    __lshift__, __rshift__ = _operator("shl"), _operator("shr")
    __rrshift__ = _operator("shr", True)
    __lt__, __le__ = _operator("lt"), _operator("le")
    __gt__, __ge__ = _operator("gt"), _operator("ge")
    __eq__, __ne__ = _operator("eq"), _operator("ne")
    __hash__ = None  # type: ignore[assignment]

    def __neg__(self) -> Node:
        return self.tracer.node("neg", (self,), self.dtype)

    def __abs__(self) -> Node:
        return self.tracer.node("abs", (self,), self.dtype)

    def __bool__(self) -> bool:
        raise TypeError("a traced value cannot steer an `if`: use xp.where, or a flag of the rule")


class Tracer(Ops):
    """Records operations, each distinct one once."""

    def __init__(self, has_float16: bool = True) -> None:
        self.has_float16 = has_float16
        self._nodes: dict[tuple[Any, ...], Node] = {}
        self.present: Node | None = None  # if only some elements count in a reduction
        self.reductions: list[Node] = []  # one for each call

    def node(
        self,
        op: str,
        args: tuple[Node, ...],
        dtype: str,
        detail: Any = None,
        varies: Varies | None = None,
        line: Over | None = None,
    ) -> Node:
        key = (op, tuple(arg.index for arg in args), dtype, repr(detail))
        if key not in self._nodes:
            if varies is None:
                varies = max((arg.varies for arg in args), default=Varies.BY_CALL)
                lines = {arg.line for arg in args if arg.varies != Varies.BY_CALL}
                line = lines.pop() if len(lines) == 1 else None
            self._nodes[key] = Node(self, len(self._nodes), op, args, dtype, detail, varies, line)
        return self._nodes[key]

    def constant(self, value: float, dtype: str) -> Node:
        return self.node("constant", (), dtype, (float if "float" in dtype else int)(value))

    def uniform(self, name: Any, dtype: str = "float64") -> Node:
        """An input that holds for a whole call, as float64."""
        return self.cast(self.node("uniform", (), dtype, name), "float64")

    def load(self, operand: Operand) -> Node:
        dtype = operand.dtype if operand.dtype in ("float32", "float64") else "int32"
        varies = Varies.BY_BLOCK if operand.per_block else Varies.BY_ELEMENT
        return self.node("load", (), dtype, operand.name, varies, operand.over)

    def position(self) -> Node:
        return self.node("position", (), "int32", varies=Varies.BY_ELEMENT)

    def dtype(self, x: Node) -> str:
        return x.dtype

    def reduce(self, op: Reducer, over: Over, x: Node | None) -> Node:
        args: tuple[Node, ...] = ()
        # A kernel knows how many elements it has been given.
        counted = op == "count" and self.present is None
        if x is not None and not counted:
            # Kernels pad a tensor's last vector, and "inside" is false for the padding.
            counts = self.node("inside", (), "bool", varies=Varies.BY_ELEMENT)
            if self.present is not None:
                counts = counts & (self.present != 0)
            x = self.constant(1, "float32") if op == "count" else x
            x = self.cast(self.where(counts, x, -inf if op == "max" else 0.0), "float64")
            args = (x * x if op == "squares" else x,)
        line = None if over in ("tensor", "all") else over
        varies = Varies.BY_ELEMENT if line else Varies.BY_CALL
        # Programs pool their sums over all tensors by position, so equal ones stay apart.
        detail = (
            op if counted or op == "max" else "sum",
            over,
            len(self.reductions) * (over == "all"),
        )
        self.reductions.append(self.node("reduce", args, "float64", detail, varies, line))
        return self.reductions[-1]

    def on_matrices(self, function: Any, x: Node, *numbers: Node) -> Node:
        return self.node("on_matrices", (x, *numbers), x.dtype, function, Varies.BY_ELEMENT)

    def unify(self, a: Any, b: Any) -> tuple[Node, Node]:
        """Give Python numbers the dtype of their partner. Nothing else is promoted."""
        dtypes = {x.dtype for x in (a, b) if isinstance(x, Node)}
        if len(dtypes) > 1:
            raise TypeError(f"cannot mix {sorted(dtypes)} without a cast")
        dtype = dtypes.pop() if dtypes else "int32" if type(a) is type(b) is int else "float64"
        return self.cast(a, dtype), self.cast(b, dtype)

    def sqrt(self, x: Node) -> Node:
        return self.node("sqrt", (x,), x.dtype)

    def where(self, condition: Node, a: Any, b: Any) -> Node:
        a, b = self.unify(a, b)
        return self.node("where", (condition, a, b), a.dtype)

    def cast(self, x: Any, dtype: str) -> Node:
        if not isinstance(x, Node):
            return self.constant(x, dtype)
        return x if x.dtype == dtype else self.node("cast", (x,), dtype)

    def bitcast(self, x: Node, dtype: str) -> Node:
        return self.node("bitcast", (x,), dtype)

    def block_max(self, x: Node) -> Node:
        return self.node("block_max", (x,), x.dtype, varies=Varies.BY_BLOCK)

    def block_min(self, x: Node) -> Node:
        return self.node("block_min", (x,), x.dtype, varies=Varies.BY_BLOCK)


class PairTracer(Tracer):
    """For complex numbers, as neighbouring pairs. Only the portable engine runs its graphs."""

    def square(self, x: Node) -> Node:
        return x * x if x.line else self.node("pair_sum", (x * x,), x.dtype)

    def modulus(self, x: Node) -> Node:
        return self.sqrt(self.square(x))

    def sign(self, x: Node) -> Node:
        if x.varies == Varies.BY_CALL or x.line:
            return super().sign(x)
        return x / self.where(self.modulus(x) == 0, inf, self.modulus(x))


@dataclass(frozen=True, eq=False)
class Graph:
    """A traced computation.

    With operands it runs on each element: outputs are stored to the operands of their names, and
    `sums` are reduced by "sum", "max" or "count". Without, it runs once, and stores to cells.
    """

    uniforms: tuple[int, ...]
    operands: tuple[Operand, ...]
    outputs: Mapping[Any, Node]
    sums: tuple[tuple[str, Node | None], ...] = ()

    @cached_property
    def roots(self) -> list[Node]:
        return [*self.outputs.values(), *(node for _, node in self.sums if node is not None)]

    @cached_property
    def nodes(self) -> list[Node]:
        """The operations that the results need, each after its arguments."""
        return ancestors(self.roots)

    @cached_property
    def reads(self) -> frozenset[str]:
        return frozenset(node.detail for node in self.nodes if node.op == "load")

    @cached_property
    def used(self) -> list[tuple[int, Operand]]:
        """The operands that it reads or writes, with their indices."""
        names = self.reads | self.outputs.keys()
        return [(k, operand) for k, operand in enumerate(self.operands) if operand.name in names]

    def __str__(self) -> str:
        steps = [(n.index, n.op, [a.index for a in n.args], n.dtype, n.detail) for n in self.nodes]
        outputs = {name: node.index for name, node in self.outputs.items()}
        sums = [(op, None if node is None else node.index) for op, node in self.sums]
        return repr((self.used, steps, outputs, sums))


def ancestors(roots: Iterable[Node], stop: Callable[[Node], bool] = lambda _: False) -> list[Node]:
    """The roots and all that they need, in order, without the nodes for which `stop` holds."""
    found: dict[int, Node] = {}
    pending = list(roots)
    while pending:
        node = pending.pop()
        if node.index not in found and not stop(node):
            found[node.index] = node
            pending.extend(node.args)
    return [found[index] for index in sorted(found)]


def copied(
    roots: Iterable[Node], into: Tracer, replacement: Callable[[Node], Node | None]
) -> dict[int, Node]:
    """A copy of each node that the roots need, by index. A replaced one's arguments are left."""
    copies: dict[int, Node] = {}

    def is_replaced(node: Node) -> bool:
        if node.index not in copies and (new := replacement(node)) is not None:
            copies[node.index] = new
        return node.index in copies

    for node in ancestors(roots, is_replaced):
        args = tuple(copies[arg.index] for arg in node.args)
        copies[node.index] = into.node(
            node.op, args, node.dtype, node.detail, node.varies, node.line
        )
    return copies
