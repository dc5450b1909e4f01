"""8-bit state: one byte an element, and a few float32 scales for each block.

docs/checkpoints.md specifies the codes.
"""

from collections.abc import Mapping
from dataclasses import dataclass

from adamite.formats.base import Format
from adamite.formats.half import INFINITY, MAGNITUDE, SIGN
from adamite.formats.noise import Noise
from adamite.ops import Array, Operand, Ops, Slot

_SMALLEST_NORMAL = 0x00800000
_LARGEST_RATIO = 32.0  # Adam's own stays under 8 with the default betas
_BEND = 32.0  # the logarithmic levels are about evenly spaced for this many, then spread out


@dataclass(frozen=True)
class Blocks(Format):
    """A slot that another bounds is stored as a ratio to it, and any other on a log scale."""

    resolution = 2.0**-5

    def operands(self, slot: Slot) -> tuple[Operand, ...]:
        scales = ("unit",) if slot.bounded_by else ("top", "high", "low")
        return (
            Operand(f"{slot.name}_codes", "int8" if slot.signed else "uint8"),
            *(Operand(f"{slot.name}_{scale}", "float32", per_block=True) for scale in scales),
        )

    def decode(self, xp: Ops, slot: Slot, stored: Mapping[str, Array], bound: Array) -> Array:
        codes, *scales = (stored[operand.name] for operand in self.operands(slot))
        if slot.bounded_by:
            return xp.cast(codes, "float32") * scales[0] * _yardstick(xp, slot.bounded_by, bound)
        top, high, low = (xp.bitcast(scale, "int32") for scale in scales)
        levels = _Levels(xp, slot, high, low)
        size = abs(codes) if slot.signed else codes
        bits = levels.bits(levels.last + 1 - xp.cast(size, "float32"))
        bits = xp.where(size == levels.top_code, top, xp.where(size == 0, 0, bits))
        return xp.bitcast(bits | (codes & SIGN) if slot.signed else bits, "float32")

    def encode(
        self, xp: Ops, slot: Slot, value: Array, bound: Array, noise: Noise
    ) -> tuple[tuple[Array, ...], Array]:
        value, chance = xp.cast(value, "float32"), noise.fraction(slot.name)
        if slot.bounded_by:
            return _encode_ratio(xp, value / _yardstick(xp, slot.bounded_by, bound), chance), None
        return _encode_logarithm(xp, slot, value, chance)


def _yardstick(xp: Ops, slot: Slot, value: Array) -> Array:
    """A positive number about as large as the gradients that `slot` has seen."""
    bits = xp.bitcast(xp.cast(value, "float32"), "int32")
    # Halving a float's bits gives its root to 6%. It need only be the same when decoding.
    bits = (bits >> 1) + 0x1FC00000 if slot.squared else xp.maximum(bits, _SMALLEST_NORMAL)
    return xp.bitcast(bits, "float32")


def _encode_ratio(xp: Ops, ratio: Array, chance: Array) -> tuple[Array, ...]:
    ratio = xp.where(abs(ratio) < float("inf"), xp.clip(ratio, _LARGEST_RATIO), 0.0)
    largest = xp.bitcast(xp.block_max(xp.bitcast(abs(ratio), "int32")), "float32")
    # A block that has all but died away becomes zero, and so stays clear of subnormals.
    alive = largest > 2.0**-60
    per_unit = xp.where(alive, 127 / xp.maximum(largest, 2.0**-60), 0.0)
    # The offset makes truncation a floor.
    codes = xp.cast(ratio * per_unit + chance + 128.0, "int32") - 128
    return xp.clip(codes, 127), xp.where(alive, largest * (1 / 127), 0.0)


class _Levels:
    """The magnitudes that a block can hold, from `high` (depth 0) down to `low` (depth `last`).

    A float's bits serve as its logarithm. Levels are densest near `high`, so that weights
    whose gradients died long ago cost the live ones little precision.
    """

    def __init__(self, xp: Ops, slot: Slot, high: Array, low: Array) -> None:
        self.top_code = 127 if slot.signed else 255
        self.last = self.top_code - 2.0
        self._xp, self._high = xp, high
        self._pitch = xp.cast(high - low, "float32") * (1 / (self.last * (self.last + 2 * _BEND)))

    def bits(self, depth: Array) -> Array:
        return self._high - self._xp.cast(depth * (depth + 2 * _BEND) * self._pitch, "int32")

    def depth(self, bits: Array) -> Array:
        """The depth of the nearest level at or above `bits`, short of the last."""
        xp = self._xp
        drop = xp.cast(xp.maximum(self._high - bits, 0), "float32")
        exact = xp.sqrt(drop * (1 / xp.maximum(self._pitch, 2.0**-20)) + _BEND**2) - _BEND
        return xp.cast(xp.cast(xp.minimum(exact, self.last - 1), "int32"), "float32")


def _encode_logarithm(
    xp: Ops, slot: Slot, value: Array, chance: Array
) -> tuple[tuple[Array, ...], Array]:
    signed_bits = xp.bitcast(value, "int32")
    bits = signed_bits & MAGNITUDE
    # NaN has already reached its own weight. Here it counts as zero, to spare the block.
    usable = (bits >= _SMALLEST_NORMAL) & (bits < INFINITY)
    bits = xp.where(usable, bits, 0)
    # The largest has a code to itself, so one outlier does not stretch the others' scale.
    top = xp.block_max(bits)
    high = xp.block_max(xp.where(bits < top, bits, 0))
    low = xp.minimum(xp.block_min(xp.where(usable, bits, INFINITY)), high)

    levels = _Levels(xp, slot, high, low)
    depth = levels.depth(bits)
    above, below = (xp.bitcast(levels.bits(d), "float32") for d in (depth, depth + 1))
    size = xp.bitcast(bits, "float32")
    # Choosing by value, not by logarithm, is what makes the rounding unbiased.
    down = chance * (above - below) < above - size
    codes = xp.cast(levels.last + 1 - xp.where(down, depth + 1, depth), "int32")
    codes = xp.where(bits == 0, 0, xp.where(bits == top, levels.top_code, codes))
    rounded = xp.where((bits == 0) | (bits == top), size, xp.where(down, below, above))
    if slot.signed:
        codes = xp.where(signed_bits < 0, -codes, codes)
    return (codes, *(xp.bitcast(scale, "float32") for scale in (top, high, low))), rounded
