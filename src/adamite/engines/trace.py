"""Runs a program on symbolic values, to get the graph that the compiling engines lower."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from enum import IntEnum
from functools import cache
from typing import Any

from adamite.formats.half import widen
from adamite.ops import Operand, Ops
from adamite.program import Program

COMPARISONS = ("lt", "le", "gt", "ge", "eq", "ne")
REDUCTIONS = ("block_max", "block_min")


class Varies(IntEnum):
    """How often a value changes."""

    BY_CALL = 0
    BY_BLOCK = 1
    BY_ELEMENT = 2


def _operator(op: str, reflected: bool = False) -> Callable[["Node", Any], Any]:
    def method(self: "Node", other: Any) -> "Node":
        a, b = self.tracer.unify(other, self) if reflected else self.tracer.unify(self, other)
        return self.tracer.node(op, (a, b), "bool" if op in COMPARISONS else a.dtype)

    return method


@dataclass(frozen=True, eq=False)
class Node:
    """One operation. `detail` is a constant's value, or the name of an input."""

    tracer: "Tracer"
    index: int
    op: str
    args: tuple["Node", ...]
    dtype: str
    detail: Any
    varies: Varies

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

    def __neg__(self) -> "Node":
        return self.tracer.node("neg", (self,), self.dtype)

    def __abs__(self) -> "Node":
        return self.tracer.node("abs", (self,), self.dtype)

    def __bool__(self) -> bool:
        raise TypeError("a traced value cannot steer an `if`: use xp.where, or a flag of the rule")


class Tracer(Ops):
    """Records operations, each distinct one once."""

    def __init__(self, has_float16: bool = True) -> None:
        self.has_float16 = has_float16
        self._nodes: dict[tuple[Any, ...], Node] = {}

    def node(
        self,
        op: str,
        args: tuple[Node, ...],
        dtype: str,
        detail: Any = None,
        varies: Varies | None = None,
    ) -> Node:
        key = (op, tuple(arg.index for arg in args), dtype, repr(detail))
        if key not in self._nodes:
            if varies is None:
                varies = max((arg.varies for arg in args), default=Varies.BY_CALL)
            self._nodes[key] = Node(self, len(self._nodes), op, args, dtype, detail, varies)
        return self._nodes[key]

    def constant(self, value: float, dtype: str) -> Node:
        return self.node("constant", (), dtype, (float if "float" in dtype else int)(value))

    def uniform(self, name: str, dtype: str = "float64") -> Node:
        """An input that holds for a whole call, as float64."""
        return self.cast(self.node("uniform", (), dtype, name), "float64")

    def load(self, operand: Operand) -> Node:
        dtype = operand.dtype if operand.dtype in ("float32", "float64") else "int32"
        varies = Varies.BY_BLOCK if operand.per_block else Varies.BY_ELEMENT
        return self.node("load", (), dtype, operand.name, varies)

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


@dataclass(frozen=True, eq=False)
class Graph:
    """A traced computation.

    An output named after an operand is stored to it. The output "total" is summed over all
    elements. A graph without operands computes float64 scalars.
    """

    uniforms: tuple[str, ...]
    operands: tuple[Operand, ...]
    outputs: Mapping[str, Node]

    @property
    def nodes(self) -> list[Node]:
        """The operations that the outputs need, each after its arguments."""
        return ancestors(self.outputs.values())

    def __str__(self) -> str:
        steps = [(n.index, n.op, [a.index for a in n.args], n.dtype, n.detail) for n in self.nodes]
        outputs = {name: node.index for name, node in self.outputs.items()}
        return repr((self.uniforms, self.operands, steps, outputs))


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


@cache
def trace_advance(program: Program) -> Graph:
    """Reads the scalars, the scale and the numbers. Gives the new scalars, then coefficients."""
    xp = Tracer()
    scalars = {name: xp.uniform(name, program.scalar_dtype(name)) for name in program.scalars}
    numbers = {name: xp.uniform(name) for name in program.numbers}
    coefficients, new = program.advance(xp, numbers, scalars, xp.uniform("scale"))
    new = {name: xp.cast(value, program.scalar_dtype(name)) for name, value in new.items()}
    outputs = new | {f"c.{name}": xp.cast(value, "float64") for name, value in coefficients.items()}
    return Graph((*scalars, "scale", *numbers), (), outputs)


@cache
def trace_step(program: Program, has_float16: bool = True) -> Graph:
    """Reads the coefficients that `trace_advance` gives, in its order."""
    xp, given = Tracer(has_float16), trace_advance(program).outputs.items()
    coefficients = {
        name[2:]: xp.constant(x.detail, "float64") if x.op == "constant" else xp.uniform(name[2:])
        for name, x in given
        if name.startswith("c.")
    }
    stored = {operand.name: xp.load(operand) for operand in program.operands}
    position = xp.node("position", (), "int32", varies=Varies.BY_ELEMENT)
    outputs = program.apply(xp, coefficients, stored, position)
    return Graph(tuple(coefficients), program.operands, outputs)


SHRINK = 2.0**-600
"""A scale under which the squares of float64 gradients cannot overflow."""


@cache
def trace_squares(dtype: str, has_float16: bool = True) -> Graph:
    """The sum of (scale·gradient)², in float64."""
    xp, operand = Tracer(has_float16), Operand("gradient", dtype)
    value = xp.cast(widen(xp, xp.load(operand), dtype), "float64")
    if dtype == "float64":
        value = value * xp.uniform("scale")
    return Graph(("scale",), (operand,), {"total": value * value})
