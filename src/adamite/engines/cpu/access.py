"""Vector loads and stores. Narrow values are computed on as int32.

Moving one by whole bytes within its lane is a shuffle, which joins the widening or narrowing.
LLVM does not find that by itself.
"""

from typing import Any

from llvmlite import ir

from adamite.engines.cpu.instructions import TYPES, call_llvm, shuffle, splat, vector_of
from adamite.engines.cpu.native import WORD
from adamite.engines.trace import Node
from adamite.ops import BLOCK, ITEMSIZE, Operand

_LANE_BITS = 32


def word_at(builder: Any, address: Any, index: int, kind: Any = WORD) -> Any:
    """A pointer to the 8-byte value at `index`."""
    return builder.inttoptr(builder.add(address, WORD(8 * index)), kind.as_pointer())


def element(builder: Any, base: Any, operand: Operand, position: Any) -> Any:
    """The address of what an operand holds for the element at `position`."""
    index = builder.udiv(position, WORD(BLOCK)) if operand.per_block else position
    return builder.add(base, builder.mul(index, WORD(ITEMSIZE[operand.dtype])))


def _is_narrow(operand: Operand) -> bool:
    return 8 * ITEMSIZE[operand.dtype] < _LANE_BITS


def _pointer(builder: Any, operand: Operand, address: Any, lanes: int) -> Any:
    narrow = ir.IntType(8 * ITEMSIZE[operand.dtype])
    kind = narrow if _is_narrow(operand) else TYPES[operand.dtype]
    return builder.inttoptr(address, vector_of(kind, lanes).as_pointer())


def load(builder: Any, operand: Operand, address: Any, lanes: int) -> Any:
    value = builder.load(_pointer(builder, operand, address, lanes), align=1)
    if not _is_narrow(operand):
        return value
    extend = builder.zext if operand.dtype == "uint8" else builder.sext
    return extend(value, vector_of(TYPES["int32"], lanes))


def store(builder: Any, operand: Operand, address: Any, value: Any, lanes: int) -> None:
    pointer = _pointer(builder, operand, address, lanes)
    if _is_narrow(operand):
        value = builder.trunc(value, pointer.type.pointee)
    builder.store(value, pointer, align=1)


def shifted_part(node: Node, op: str, operand: Operand) -> int | None:
    """If `node` is the shift `op` by some whole number of the operand's elements, that number."""
    if node.op != op or node.args[1].op != "constant" or not _is_narrow(operand):
        return None
    part, rest = divmod(node.args[1].detail, 8 * ITEMSIZE[operand.dtype])
    return None if rest else int(part)


def raised(builder: Any, value: Any, operand: Operand) -> Any:
    """A loaded vector, with each element moved to the top of its lane."""
    bits, lanes = 8 * ITEMSIZE[operand.dtype], value.type.count
    narrow, parts = builder.trunc(value, vector_of(ir.IntType(bits), lanes)), _LANE_BITS // bits
    picks = [k for lane in range(lanes) for k in (*[lanes] * (parts - 1), lane)]
    return builder.bitcast(
        shuffle(builder, narrow, ir.Constant(narrow.type, None), picks), value.type
    )


def store_part(builder: Any, operand: Operand, address: Any, value: Any, part: int) -> None:
    """Store one part of each lane, counting from its low end."""
    bits, lanes = 8 * ITEMSIZE[operand.dtype], value.type.count
    parts = _LANE_BITS // bits
    pieces = builder.bitcast(value, vector_of(ir.IntType(bits), lanes * parts))
    picked = shuffle(builder, pieces, pieces, range(part, lanes * parts, parts))
    builder.store(picked, _pointer(builder, operand, address, lanes), align=1)


def load_first(builder: Any, operand: Operand, address: Any, count: Any, lanes: int) -> Any:
    """`count` float32 values, then zeros. Memory past them is not touched."""
    pointer = _pointer(builder, operand, address, lanes)
    zeros = ir.Constant(pointer.type.pointee, None)
    args = [pointer, TYPES["int32"](1), first_lanes(builder, count, lanes), zeros]
    return call_llvm(builder, f"masked.load.v{lanes}f32.p0", zeros.type, args)


def store_first(builder: Any, address: Any, value: Any, count: Any) -> None:
    """The first `count` of a vector of float32."""
    pointer, lanes = builder.inttoptr(address, value.type.as_pointer()), value.type.count
    args = [value, pointer, TYPES["int32"](1), first_lanes(builder, count, lanes)]
    call_llvm(builder, f"masked.store.v{lanes}f32.p0", ir.VoidType(), args)


def first_lanes(builder: Any, count: Any, lanes: int) -> Any:
    count = splat(builder, builder.trunc(count, TYPES["int32"]), lanes)
    return builder.icmp_signed("<", ir.Constant(count.type, list(range(lanes))), count)
