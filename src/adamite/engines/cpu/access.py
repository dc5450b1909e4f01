"""Vector loads and stores. Narrow values are computed on as int32.

Moving one by whole bytes within its lane is a shuffle, which joins the narrowing. LLVM does not
find that by itself.
"""

from collections.abc import Sequence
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


def lane_order(operands: Sequence[Operand], lanes: int) -> list[int]:
    """Which element each lane holds.

    If all are narrow, the even elements come first. A pair of 16-bit ones then comes apart with a
    shift and a mask, where shuffles would have to cross the whole register.
    """
    if all(_is_narrow(operand) for operand in operands if not operand.per_block):
        return [*range(0, lanes, 2), *range(1, lanes, 2)]
    return [*range(lanes)]


def load(builder: Any, operand: Operand, address: Any, order: Sequence[int]) -> Any:
    lanes = len(order)
    value = builder.load(_pointer(builder, operand, address, lanes), align=1)
    if not _is_narrow(operand):
        return value
    extend = builder.zext if operand.dtype == "uint8" else builder.sext
    if order[1] == 1:
        return extend(value, vector_of(TYPES["int32"], lanes))
    if ITEMSIZE[operand.dtype] == 1:
        value = extend(value, vector_of(TYPES["int16"], lanes))
    pairs = builder.bitcast(value, vector_of(TYPES["int32"], lanes // 2))
    half = ir.Constant(pairs.type, 16)
    lower = builder.lshr if operand.dtype == "uint8" else builder.ashr
    even, odd = lower(builder.shl(pairs, half), half), lower(pairs, half)
    return shuffle(builder, even, odd, range(lanes))


def store(
    builder: Any, operand: Operand, address: Any, value: Any, order: Sequence[int], part: int = 0
) -> None:
    """For a narrow operand, it stores one `part` of each lane, counting from the low end."""
    bits, lanes = 8 * ITEMSIZE[operand.dtype], len(order)
    pointer = _pointer(builder, operand, address, lanes)
    if _is_narrow(operand):
        parts = _LANE_BITS // bits
        pieces = builder.bitcast(value, vector_of(ir.IntType(bits), lanes * parts))
        value = shuffle(
            builder, pieces, pieces, (order.index(k) * parts + part for k in range(lanes))
        )
    builder.store(value, pointer, align=1)


def shifted_part(node: Node, operand: Operand) -> int | None:
    """If `node` is a right shift by some whole number of the operand's elements, that number."""
    if node.op != "shr" or node.args[1].op != "constant" or not _is_narrow(operand):
        return None
    part, rest = divmod(node.args[1].detail, 8 * ITEMSIZE[operand.dtype])
    return None if rest else int(part)


def load_first(builder: Any, operand: Operand, address: Any, count: Any, lanes: int) -> Any:
    """`count` float32 values, then zeros. Memory past them is not touched."""
    pointer = _pointer(builder, operand, address, lanes)
    zeros = ir.Constant(pointer.type.pointee, None)
    args = [pointer, TYPES["int32"](1), first_lanes(builder, count, range(lanes)), zeros]
    return call_llvm(builder, f"masked.load.v{lanes}f32.p0", zeros.type, args)


def store_first(builder: Any, address: Any, value: Any, count: Any) -> None:
    """The first `count` of a vector of float32."""
    pointer, lanes = builder.inttoptr(address, value.type.as_pointer()), value.type.count
    args = [value, pointer, TYPES["int32"](1), first_lanes(builder, count, range(lanes))]
    call_llvm(builder, f"masked.store.v{lanes}f32.p0", ir.VoidType(), args)


def first_lanes(builder: Any, count: Any, order: Sequence[int]) -> Any:
    """Which lanes hold the first `count` elements."""
    count = splat(builder, builder.trunc(count, TYPES["int32"]), len(order))
    return builder.icmp_signed("<", ir.Constant(count.type, list(order)), count)
