"""The LLVM instruction for each traced operation, on scalars or on vectors."""

from collections.abc import Sequence
from typing import Any

from llvmlite import ir
from numba.core import cgutils

from adamite.engines.trace import Node

TYPES = {
    "float64": ir.DoubleType(),
    "float32": ir.FloatType(),
    "int64": ir.IntType(64),
    "int32": ir.IntType(32),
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


def builtin(builder: Any, name: str, dtype: str, args: Sequence[Any], result: Any = None) -> Any:
    """Call the LLVM intrinsic `name`, which is overloaded on its first argument."""
    kind = args[0].type
    lanes = f"v{kind.count}" if isinstance(kind, ir.VectorType) else ""
    signature = ir.FunctionType(result or kind, [arg.type for arg in args])
    name = f"llvm.{name}.{lanes}{_SUFFIX[dtype]}"
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), args)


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
    wider = target.endswith("64")
    if "float" in source:
        return ("fpext" if wider else "fptrunc") if "float" in target else "fptosi"
    return "sitofp" if "float" in target else "sext" if wider else "trunc"
