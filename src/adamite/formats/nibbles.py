"""4-bit state: two moments share a byte, and have five float32 scales for each block.

docs/checkpoints.md specifies the codes.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from adamite.formats import blocks
from adamite.formats.base import Format
from adamite.formats.half import SIGN
from adamite.formats.noise import Noise
from adamite.ops import BLOCK, Array, Operand, Ops, Slot

_CODES = Operand("moment_codes", "int8", packed=True)
_TOP_CODE, _CELLS = 15, 13
_HALF_OCTAVE = 22
_KNEE = 4.0  # signed codes beyond it are twice as far apart
_REACH = 10, 12  # of the codes 7 and -8
_FRACTION = 28  # bits below a signed code, while it is rounded


@dataclass(frozen=True)
class Nibbles(Format):
    """The low half of a byte has a log scale, and the high half a signed one.

    As with 8 bits, a block's largest size has a code to itself, and a bounded slot is stored as a
    ratio. A size far below the rest of its block is raised, which can only shorten a step.
    """

    block = BLOCK
    resolution = 2.0**-2

    @staticmethod
    def suits(slots: Sequence[Slot]) -> bool:
        return [(slot.signed, slot.role) for slot in slots if slot.takes_codes] == [
            (False, "average"),
            (True, "average"),
        ]

    @classmethod
    def recognise(cls, slot: Slot, dtypes: Mapping[str, str]) -> Nibbles | None:
        return cls() if all(o.name in dtypes for o in cls().operands(slot)[:2]) else None

    def operands(self, slot: Slot) -> tuple[Operand, ...]:
        scales = ("up", "down") if slot.signed else ("top", "high", "low")
        return (_CODES, *blocks.scale_operands(slot, scales))

    def decode(self, xp: Ops, slot: Slot, stored: Mapping[str, Array], bound: Array) -> Array:
        byte, *scales = (stored[operand.name] for operand in self.operands(slot))
        if slot.signed:
            codes = xp.cast(byte >> 4, "float32")
            value = (codes + codes - xp.clip(codes, _KNEE)) * xp.where(byte < 0, *scales[::-1])
            return (
                value * blocks.reference(xp, slot.bounded_by, bound) if slot.bounded_by else value
            )
        top, high, low = (xp.bitcast(scale, "int32") for scale in scales)
        codes = byte & 15
        bits = xp.where(codes == _TOP_CODE, top, _grid(xp, high, low).bits(codes))
        return xp.bitcast(xp.where(codes == 0, 0, bits), "float32")

    def encode(
        self, xp: Ops, slot: Slot, value: Array, bound: Array, noise: Noise
    ) -> tuple[Array, ...]:
        value = xp.cast(value, "float32")
        if slot.bounded_by:
            return _signed(xp, blocks.ratio(xp, slot.bounded_by, value, bound), noise)
        if slot.signed:
            return _signed(xp, xp.where(abs(value) < blocks.LARGEST, value, 0.0), noise)
        bits = blocks.usable_bits(xp, value)
        top, high = blocks.two_largest(xp, bits)
        low = blocks.smallest(xp, bits, high)
        grid = _grid(xp, high, low)
        codes = xp.where(bits == top, _TOP_CODE, grid.codes(xp.maximum(bits, grid.floor), noise))
        scales = (xp.bitcast(scale, "float32") for scale in (top, high, low))
        return xp.where(bits == 0, 0, codes), *scales


def _grid(xp: Ops, high: Array, low: Array) -> blocks.Grid:
    pitch = xp.maximum(xp.cast(high - low, "float32") * (1 / (_CELLS - 1)), 2.0**8)
    coarse = xp.minimum(blocks.octave_above(xp, pitch), _HALF_OCTAVE)
    last = (high >> coarse) + 1
    first = xp.maximum(low >> coarse, last - _CELLS)
    knee = xp.maximum(last - (_CELLS - (last - first)), first)
    return blocks.Grid(xp, coarse, coarse - 1, first, knee)


def _signed(xp: Ops, value: Array, noise: Noise) -> tuple[Array, ...]:
    """Codes in the high half of a byte, then the units of positive values and of negative ones."""
    bits = xp.bitcast(value, "int32")
    up, down = (
        blocks.unit_for(xp, xp.maximum(xp.block_max(side), 0), reach)
        for side, reach in zip((bits, bits ^ SIGN), _REACH, strict=True)
    )
    one = 2.0 ** (_FRACTION - 1)
    half = value * xp.where(bits < 0, *(blocks.quotient(xp, one, x) for x in (down, up)))
    codes = xp.cast(half + xp.clip(half, _KNEE * one), "int32") + noise.bits(_FRACTION)
    return (codes >> (_FRACTION - 4)) & ~15, up, down
