"""8-bit state: one byte an element, and a few float32 scales for each block.

docs/checkpoints.md specifies the codes.
"""

from collections.abc import Mapping
from dataclasses import dataclass

from adamite.formats.base import Format
from adamite.formats.half import INFINITY, SIGN
from adamite.formats.noise import Noise
from adamite.ops import BLOCK, Array, Operand, Ops, Slot

_CODES = "_codes"
_OCTAVE = 23  # float32's bits of mantissa
_SMALLEST_NORMAL = 1 << _OCTAVE
_LARGEST = 253 << _OCTAVE  # 2^126, so that 254 codes span any range, and none is infinite
_LARGEST_RATIO = 512.0  # Adam's own stays under 8 with the default betas, and 73 at β2 = 0.99999
_TOP_CODE, _TOP_SIGNED_CODE = 255, 127
_FRACTION = 24  # bits below a signed code, while it is rounded


@dataclass(frozen=True)
class Blocks(Format):
    """Slots that are never negative get a log scale, and signed ones a linear scale.

    A signed slot that another bounds is stored as a ratio to it, so no rounding can make a
    step explode. In the rest, the block's largest value (`top`) has a code to itself, so that
    one outlier does not stretch the scale of the others.
    """

    fraction: bool = False  # a second byte divides each step of the log scale into 256

    block = BLOCK
    resolution = 2.0**-5

    @classmethod
    def recognise(cls, slot: Slot, dtypes: Mapping[str, str]) -> "Blocks | None":
        if slot.name + _CODES not in dtypes:
            return None
        return cls(fraction=not slot.signed and dtypes[slot.name + _CODES] == "int16")

    def operands(self, slot: Slot) -> tuple[Operand, ...]:
        scales = ["top", "unit"] if slot.signed else ["top", "high", "low"]
        scales = scales[1:] if slot.bounded_by else scales
        dtype = "int8" if slot.signed else "int16" if self.fraction else "uint8"
        return (
            Operand(slot.name + _CODES, dtype, packed=True),
            *(Operand(f"{slot.name}_{scale}", "float32", True, True) for scale in scales),
        )

    def decode(self, xp: Ops, slot: Slot, stored: Mapping[str, Array], bound: Array) -> Array:
        codes, *scales = (stored[operand.name] for operand in self.operands(slot))
        if slot.bounded_by:
            return (
                xp.cast(codes, "float32") * scales[0] * _reference_scale(xp, slot.bounded_by, bound)
            )
        if slot.signed:
            top, unit = scales
            outlier = xp.bitcast(xp.bitcast(top, "int32") | (codes & SIGN), "float32")
            return xp.where(
                abs(codes) == _TOP_SIGNED_CODE, outlier, xp.cast(codes, "float32") * unit
            )
        top, high, low = (xp.bitcast(scale, "int32") for scale in scales)
        bits = xp.where(codes == _TOP_CODE, top, _Grid(xp, high, low, self.fraction).bits(codes))
        return xp.bitcast(xp.where(codes == 0, 0, bits), "float32")

    def encode(
        self, xp: Ops, slot: Slot, value: Array, bound: Array, noise: Noise
    ) -> tuple[Array, ...]:
        # A NaN has already reached its own weight. Here it becomes zero, to spare its block.
        value = xp.cast(value, "float32")
        if slot.bounded_by:
            ratio = value / _reference_scale(xp, slot.bounded_by, bound)
            ratio = xp.where(abs(ratio) < _LARGEST_RATIO, ratio, 0.0)
            largest = xp.block_max(xp.bitcast(abs(ratio), "int32"))
            codes, unit = _linear(xp, ratio, largest, _TOP_SIGNED_CODE, noise)
            return codes >> _FRACTION, unit
        bits = xp.bitcast(abs(value) if slot.signed else value, "int32")
        usable = (bits >= _SMALLEST_NORMAL) & (bits < INFINITY)
        bits = xp.where(usable, xp.minimum(bits, _LARGEST), 0)
        top = xp.block_max(bits)
        # Only `top` itself fails to wrap round to a large number.
        below = xp.block_max(bits - (top + SIGN))
        high = xp.where(below < 0, 0, below + (top + SIGN))
        if slot.signed:
            sign = xp.bitcast(value, "int32") & SIGN
            codes, unit = _linear(
                xp, xp.bitcast(bits | sign, "float32"), high, _TOP_SIGNED_CODE - 1, noise
            )
            # In the top byte, 127 and -127 differ in their first seven bits.
            outlier = (sign >> 6) ^ (_TOP_SIGNED_CODE << _FRACTION)
            codes = xp.where(bits == top, outlier, codes)
            return codes >> _FRACTION, xp.bitcast(top, "float32"), unit
        # Here zero wraps round, to be the largest.
        low = xp.block_min(bits + ~SIGN)
        low = xp.where(low < 0, xp.minimum(low - ~SIGN, high), 0)
        codes = _Grid(xp, high, low, self.fraction).codes(bits, noise)
        codes = xp.where(bits == top, _TOP_CODE, codes)
        scales = (xp.bitcast(scale, "float32") for scale in (top, high, low))
        return xp.where(bits == 0, 0, codes), *scales


def _reference_scale(xp: Ops, slot: Slot, value: Array) -> Array:
    """A positive number about as large as the gradients that `slot` has seen.

    It is linear in `value` within an octave, so rounding `value` does not bias it.
    """
    bits = xp.bitcast(xp.cast(value, "float32"), "int32")
    # Halving a float's bits gives its root to 6%.
    bits = (bits >> 1) + 0x1FC00000 if slot.squared else xp.maximum(bits, _SMALLEST_NORMAL)
    return xp.bitcast(bits, "float32")


def _linear(xp: Ops, value: Array, largest: Array, reach: int, noise: Noise) -> tuple[Array, Array]:
    """Codes from -reach to reach in the top byte, and their unit. `largest` is a float's bits."""
    largest = xp.bitcast(largest, "float32")
    # The margin keeps the largest within reach, whichever way the arithmetic rounds.
    unit = largest * ((1 + 2.0**-20) / reach)
    # A block that has all but died away becomes zero, and so stays clear of subnormals.
    scale = xp.where(unit > 2.0**-100, 2.0**_FRACTION / xp.maximum(unit, 2.0**-100), 0.0)
    return xp.cast(value * scale, "int32") + noise.bits(_FRACTION), unit


class _Grid:
    """The floats, as bits, that codes 1 to 254 stand for in a block from `low` to `high`.

    They are floats with a short mantissa, which makes stochastic rounding between them exactly
    unbiased. Codes that the range leaves over lengthen the mantissa near `high`, so weights
    whose gradients died long ago cost the live ones little precision.

    A `fraction` is kept in the byte above the code, so a cast from 8 bits keeps the value.
    """

    def __init__(self, xp: Ops, high: Array, low: Array, fraction: bool) -> None:
        self._xp, self._fraction = xp, fraction
        pitch = xp.cast(high - low, "float32") * (1 / (_TOP_CODE - 4))
        # Past about 16 octaves, a third of the codes or more go to the top of the range.
        wide = pitch >= 2.0**19
        pitch = xp.maximum(xp.where(wide, 1.5 * pitch, pitch), 2.0**8)
        self._coarse = xp.minimum((xp.bitcast(pitch, "int32") >> _OCTAVE) - 126, _OCTAVE)
        self._fine = self._coarse - xp.cast(xp.where(wide, 3, 1), "int32")
        first, last = low >> self._coarse, (high >> self._coarse) + 1
        spare = xp.maximum(_TOP_CODE - 2 - (last - first), 0)
        # Each cell that is split takes 1 more code, or 7: 73/512 is just under 1/7.
        knee = last - xp.where(wide, (spare * 73) >> 9, spare)
        knee = xp.maximum(knee, first)
        self._knee = knee << self._coarse
        self._knee_code = knee - first + 1

    def bits(self, codes: Array) -> Array:
        steps = (codes & 255 if self._fraction else codes) - self._knee_code
        shift = self._xp.where(steps < 0, self._coarse, self._fine)
        bits = self._knee + (steps << shift)
        return bits + ((((codes >> 8) & 255) << shift) >> 8) if self._fraction else bits

    def codes(self, bits: Array, noise: Noise) -> Array:
        rise = bits - self._knee
        rise = self._xp.where(rise > 0, rise << (self._coarse - self._fine), rise)
        shift = self._coarse - 8 if self._fraction else self._coarse
        steps = (rise + (noise.bits(_OCTAVE) >> (_OCTAVE - shift))) >> shift
        if self._fraction:
            return (self._knee_code + (steps >> 8)) | (steps << 8)
        return self._knee_code + steps
