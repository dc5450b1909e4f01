"""8-bit state: one byte an element, and a few float32 scales for each block.

docs/checkpoints.md specifies the codes.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from adamite.formats.base import Format
from adamite.formats.half import INFINITY, SIGN
from adamite.formats.noise import Noise
from adamite.ops import BLOCK, Array, Operand, Ops, Slot

_CODES = "_codes"
_OCTAVE = 23  # float32's bits of mantissa
_SMALLEST_NORMAL = 1 << _OCTAVE
LARGEST = 2.0**126  # so that 254 codes span any range, and none is infinite
_LARGEST_BITS = 253 << _OCTAVE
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
    def recognise(cls, slot: Slot, dtypes: Mapping[str, str]) -> Blocks | None:
        if slot.name + _CODES not in dtypes:
            return None
        return cls(fraction=not slot.signed and dtypes[slot.name + _CODES] == "int16")

    def operands(self, slot: Slot) -> tuple[Operand, ...]:
        scales = ["top", "unit"] if slot.signed else ["top", "high", "low"]
        scales = scales[1:] if slot.bounded_by else scales
        dtype = "int8" if slot.signed else "int16" if self.fraction else "uint8"
        return (Operand(slot.name + _CODES, dtype, packed=True), *scale_operands(slot, scales))

    def decode(self, xp: Ops, slot: Slot, stored: Mapping[str, Array], bound: Array) -> Array:
        codes, *scales = (stored[operand.name] for operand in self.operands(slot))
        if slot.bounded_by:
            return xp.cast(codes, "float32") * scales[0] * reference(xp, slot.bounded_by, bound)
        if slot.signed:
            top, unit = scales
            outlier = xp.bitcast(xp.bitcast(top, "int32") | (codes & SIGN), "float32")
            return xp.where(
                abs(codes) == _TOP_SIGNED_CODE, outlier, xp.cast(codes, "float32") * unit
            )
        top, high, low = (xp.bitcast(scale, "int32") for scale in scales)
        bits = xp.where(codes == _TOP_CODE, top, _grid(xp, high, low, self.fraction).bits(codes))
        return xp.bitcast(xp.where(codes == 0, 0, bits), "float32")

    def encode(
        self, xp: Ops, slot: Slot, value: Array, bound: Array, noise: Noise
    ) -> tuple[Array, ...]:
        # A NaN has already reached its own weight. Here it becomes zero, to spare its block.
        value = xp.cast(value, "float32")
        if slot.bounded_by:
            value = ratio(xp, slot.bounded_by, value, bound)
            largest = xp.block_max(xp.bitcast(abs(value), "int32"))
            codes, unit = _linear(xp, value, largest, _TOP_SIGNED_CODE, noise)
            return codes >> _FRACTION, unit
        bits = usable_bits(xp, abs(value) if slot.signed else value)
        top, high = two_largest(xp, bits)
        if slot.signed:
            sign = xp.bitcast(value, "int32") & SIGN
            codes, unit = _linear(
                xp, xp.bitcast(bits | sign, "float32"), high, _TOP_SIGNED_CODE - 1, noise
            )
            # In the top byte, 127 and -127 differ in their first seven bits.
            outlier = (sign >> 6) ^ (_TOP_SIGNED_CODE << _FRACTION)
            codes = xp.where(bits == top, outlier, codes)
            return codes >> _FRACTION, xp.bitcast(top, "float32"), unit
        low = smallest(xp, bits, high)
        codes = _grid(xp, high, low, self.fraction).codes(bits, noise)
        codes = xp.where(bits == top, _TOP_CODE, codes)
        scales = (xp.bitcast(scale, "float32") for scale in (top, high, low))
        return xp.where(bits == 0, 0, codes), *scales


def scale_operands(slot: Slot, names: Sequence[str]) -> list[Operand]:
    return [Operand(f"{slot.name}_{name}", "float32", True, True) for name in names]


def usable_bits(xp: Ops, size: Array) -> Array:
    """A float's bits, or zero unless it is normal and positive."""
    bits = xp.bitcast(size, "int32")
    usable = (bits >= _SMALLEST_NORMAL) & (bits < INFINITY)
    return xp.where(usable, xp.minimum(bits, _LARGEST_BITS), 0)


def two_largest(xp: Ops, bits: Array) -> tuple[Array, Array]:
    """A block's largest value, and the largest that is less."""
    top = xp.block_max(bits)
    # Only `top` itself fails to wrap round to a large number.
    below = xp.block_max(bits - (top + SIGN))
    return top, xp.where(below < 0, 0, below + (top + SIGN))


def smallest(xp: Ops, bits: Array, high: Array) -> Array:
    """A block's smallest value but zero, and at most `high`."""
    # Here zero wraps round, to be the largest.
    low = xp.block_min(bits + ~SIGN)
    return xp.where(low < 0, xp.minimum(low - ~SIGN, high), 0)


def ratio(xp: Ops, bounded_by: Slot, value: Array, bound: Array) -> Array:
    value = value / reference(xp, bounded_by, bound)
    return xp.where(abs(value) < _LARGEST_RATIO, value, 0.0)


def reference(xp: Ops, slot: Slot, value: Array) -> Array:
    """A positive number about as large as the gradients that `slot` has seen.

    It is linear in `value` within an octave, so rounding `value` does not bias it.
    """
    bits = xp.bitcast(xp.cast(value, "float32"), "int32")
    # Halving a float's bits gives its root to 6%.
    bits = (bits >> 1) + 0x1FC00000 if slot.squared else xp.maximum(bits, _SMALLEST_NORMAL)
    return xp.bitcast(bits, "float32")


def unit_for(xp: Ops, largest: Array, reach: int) -> Array:
    """A little over a float's 1/`reach`, whichever way the arithmetic rounds. It takes its bits."""
    return xp.bitcast(largest, "float32") * ((1 + 2.0**-20) / reach)


def quotient(xp: Ops, one: float, unit: Array) -> Array:
    """one / unit. A block that has all but died away becomes zero, clear of subnormals."""
    least = one * 2.0**-124
    return xp.where(unit > least, one / xp.maximum(unit, least), 0.0)


def octave_above(xp: Ops, x: Array) -> Array:
    return (xp.bitcast(x, "int32") >> _OCTAVE) - 126


def _linear(xp: Ops, value: Array, largest: Array, reach: int, noise: Noise) -> tuple[Array, Array]:
    """Codes from -reach to reach in the top byte, and their unit. `largest` is a float's bits."""
    unit = unit_for(xp, largest, reach)
    scaled = value * quotient(xp, 2.0**_FRACTION, unit)
    return xp.cast(scaled, "int32") + noise.bits(_FRACTION), unit


def _grid(xp: Ops, high: Array, low: Array, fraction: bool) -> Grid:
    """Codes 1 to 254, for a block from `low` to `high`."""
    pitch = xp.cast(high - low, "float32") * (1 / (_TOP_CODE - 4))
    # Past about 16 octaves, a third of the codes or more go to the top of the range.
    wide = pitch >= 2.0**19
    pitch = xp.maximum(xp.where(wide, 1.5 * pitch, pitch), 2.0**8)
    coarse = xp.minimum(octave_above(xp, pitch), _OCTAVE)
    fine = coarse - xp.cast(xp.where(wide, 3, 1), "int32")
    first, last = low >> coarse, (high >> coarse) + 1
    spare = xp.maximum(_TOP_CODE - 2 - (last - first), 0)
    # Each cell that is split takes 1 more code, or 7: 73/512 is just under 1/7.
    knee = last - xp.where(wide, (spare * 73) >> 9, spare)
    return Grid(xp, coarse, fine, first, xp.maximum(knee, first), fraction)


class Grid:
    """The floats, as bits, that the codes from 1 stand for. `first` and `knee` count coarse cells.

    They are floats with a short mantissa, which makes stochastic rounding between them exactly
    unbiased. Codes that the range leaves over lengthen the mantissa above the knee, so weights
    whose gradients died long ago cost the live ones little precision.

    A `fraction` is kept in the byte above the code, so a cast from 8 bits keeps the value.
    """

    def __init__(
        self, xp: Ops, coarse: Array, fine: Array, first: Array, knee: Array, fraction: bool = False
    ) -> None:
        self._xp, self._coarse, self._fine, self._fraction = xp, coarse, fine, fraction
        self._first, self._knee, self._knee_code = first, knee << coarse, knee - first + 1

    @property
    def floor(self) -> Array:
        return self._first << self._coarse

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
