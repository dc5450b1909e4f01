"""The LLVM instruction for each traced operation, on scalars or on vectors."""

from collections.abc import Iterable, Sequence
from typing import Any

from llvmlite import ir
from numba.core import cgutils

from adamite.engines.trace import Node

TYPES = {
    "float64": ir.DoubleType(),
    "float32": ir.FloatType(),
    "float16": ir.HalfType(),
    "int64": ir.IntType(64),
    "int32": ir.IntType(32),
    "int16": ir.IntType(16),
    "bool": ir.IntType(1),
}
_SUFFIX = {"float64": "f64", "float32": "f32", "int32": "i32"}
_SYMBOLS = {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!="}
_ON_FLOATS = {"add": "fadd", "sub": "fsub", "mul": "fmul", "div": "fdiv"}
_ON_INTEGERS = {"and": "and_", "or": "or_", "shr": "ashr"}


def vector_of(element: Any, lanes: int) -> Any:
    return ir.VectorType(element, lanes) if lanes > 1 else element


def splat(builder: Any, value: Any, lanes: int) -> Any:
    """`value` in every lane, unless it is a vector already."""
    if lanes == 1 or isinstance(value.type, ir.VectorType):
        return value
    empty = ir.Constant(ir.VectorType(value.type, lanes), ir.Undefined)
    first = builder.insert_element(empty, value, TYPES["int32"](0))
    return builder.shuffle_vector(first, empty, ir.Constant(vector_of(TYPES["int32"], lanes), None))


def scratch(builder: Any, kind: Any, count: int) -> Any:
    """Room on the stack, for as long as the function runs."""
    space = cgutils.alloca_once(builder, kind, size=count)
    space.align = 64
    return space


def builtin(builder: Any, name: str, dtype: str, args: Sequence[Any]) -> Any:
    """Call the LLVM intrinsic `name`, which is overloaded on its first argument."""
    kind = args[0].type
    lanes = f"v{kind.count}" if isinstance(kind, ir.VectorType) else ""
    return call_llvm(builder, f"{name}.{lanes}{_SUFFIX[dtype]}", kind, args)


def call_llvm(builder: Any, name: str, result: Any, args: Sequence[Any]) -> Any:
    signature = ir.FunctionType(result, [arg.type for arg in args])
    function = cgutils.get_or_insert_function(builder.module, signature, f"llvm.{name}")
    return builder.call(function, args)


def emit(builder: Any, node: Node, args: Sequence[Any], lanes: int) -> Any:
    """The value of an arithmetic node, given the values of its arguments."""
    op, result = node.op, vector_of(TYPES[node.dtype], lanes)
    if op == "constant":
        return ir.Constant(result, node.detail)
    args = [splat(builder, arg, lanes) for arg in args]
    source = node.args[-1].dtype
    floating = "float" in source
    if op == "where":
        return builder.select(*args)
    if op == "bitcast":
        return builder.bitcast(args[0], result)
    if op == "cast":
        return getattr(builder, _conversion(source, node.dtype))(args[0], result)
    if op in _SYMBOLS:
        on_floats = builder.fcmp_unordered if op == "ne" else builder.fcmp_ordered
        return (on_floats if floating else builder.icmp_signed)(_SYMBOLS[op], *args)
    if op == "neg":
        return (builder.fneg if floating else builder.neg)(args[0])
    if op == "abs" and not floating:
        return builtin(builder, "abs", source, [args[0], TYPES["bool"](0)])
    if op in ("abs", "sqrt", "pow"):
        return builtin(builder, "fabs" if op == "abs" else op, source, args)
    if floating:
        # Fused multiply-add is the only liberty taken: NaN and infinity keep their meaning.
        return getattr(builder, _ON_FLOATS[op])(*args, flags=("contract",))
    return getattr(builder, _ON_INTEGERS.get(op, op))(*args)


def _conversion(source: str, target: str) -> str:
    wider = int(target[-2:]) > int(source[-2:])
    if "float" in source:
        return ("fpext" if wider else "fptrunc") if "float" in target else "fptosi"
    return "sitofp" if "float" in target else "sext" if wider else "trunc"


def shuffle(builder: Any, a: Any, b: Any, picks: Iterable[int]) -> Any:
    """The chosen lanes of `a` followed by `b`."""
    picks = list(picks)
    return builder.shuffle_vector(
        a, b, ir.Constant(ir.VectorType(TYPES["int32"], len(picks)), picks)
    )


def narrowed(builder: Any, name: str, vector: Any, lanes: int) -> Any:
    """Join the halves of a vector by the intrinsic `name`, until `lanes` are left."""
    while vector.type.count > lanes:
        vector = builtin(builder, name, "int32", halves(builder, vector))
    return vector


def halves(builder: Any, vector: Any) -> list[Any]:
    half = vector.type.count // 2
    return [shuffle(builder, vector, vector, range(k, k + half)) for k in (0, half)]


def reduce_each(builder: Any, name: str, vectors: Sequence[Any]) -> Any:
    """A vector of each one's reduction. Together they take far fewer shuffles than apart."""
    count = len(vectors)
    while len(vectors) > 1 or vectors[0].type.count > count:
        lanes = vectors[0].type.count * min(len(vectors), 2)
        pairs = zip(vectors[::2], vectors[1::2] or vectors, strict=True)
        vectors = [
            builtin(
                builder,
                name,
                "int32",
                [shuffle(builder, *pair, range(k, lanes, 2)) for k in (0, 1)],
            )
            for pair in pairs
        ]
    return vectors[0]
