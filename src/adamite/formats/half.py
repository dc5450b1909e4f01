"""bfloat16 and float16, with arithmetic that gives the same bits on every engine.

A value is handled as its *extended bits*: the 16 stored ones, followed by those of float32 that the
format lacks. They rise with the magnitude, so rounding and residuals are additions.
"""

from abc import ABC, abstractmethod

from adamite.formats.noise import Noise
from adamite.ops import Array, Ops

INFINITY = 0x7F800000
SIGN = -0x80000000


class Half(ABC):
    spare: int  # extended bits below the stored ones

    @abstractmethod
    def _value(self, xp: Ops, stored: Array, refinement: Array) -> Array:
        """The user may have set a weight to zero or infinity since its refinement was made."""

    @abstractmethod
    def _extend(self, xp: Ops, value: Array, noise: Array, lift: int, rounds: Array) -> Array:
        """The extended bits plus noise; and those plus `lift`, with the stored ones on top."""

    def decode(self, xp: Ops, stored: Array, residual: Array = None, kept: int = 0) -> Array:
        """The float32 value of `stored`, refined by a residual of `kept` bits."""
        return self._value(xp, stored, _shifted(residual, self.spare - kept) if kept else None)

    def encode(
        self, xp: Ops, value: Array, noise: Noise, kept: int = 0, rounds: Array = None
    ) -> tuple[Array, Array]:
        """Round stochastically to 16 + `kept` bits: the nearest half, and the signed residual.

        Where `rounds` is false, as it must be for NaN, a value may be cut toward zero instead.
        """
        draw = noise.bits(self.spare - kept) if kept < self.spare else 0
        lift = 1 << (self.spare - 1) if kept else 0
        extended, upper = self._extend(
            xp, value, draw, lift, value == value if rounds is None else rounds
        )
        # Narrowing to `kept` bits in memory leaves the signed distance from the stored value.
        return upper >> 16, _shifted(extended, kept - self.spare)


class _BFloat16(Half):
    spare = 16

    def _value(self, xp: Ops, stored: Array, refinement: Array) -> Array:
        value = xp.bitcast(stored << 16, "float32")
        if refinement is None:
            return value
        # Only zero and infinity are their own doubles.
        refined = xp.bitcast((stored << 16) + refinement, "float32")
        return xp.where(value + value != value, refined, value)

    def _extend(self, xp: Ops, value: Array, noise: Array, lift: int, rounds: Array) -> Array:
        # An addition could carry a NaN's payload into the sign.
        bits = xp.bitcast(value, "int32")
        return bits + noise, xp.where(rounds, bits + noise + lift, bits)


class _Float16(Half):
    """Subnormals are evenly spaced, like one more octave below the normal numbers.

    So a magnitude is *folded*: one under 2^-14 moves to between 2^-15 and 2^-14. The bits of
    that float32 then differ from the extended bits by a constant.
    """

    spare = 13

    _NORMAL, _OVERFLOW = 2.0**-14, 2.0**16
    _REBIAS = 112 << 23  # float32's exponent bias less float16's
    _INFINITY, _NAN = 0x7C00 << 13, 0x7E00 << 13

    def _value(self, xp: Ops, stored: Array, refinement: Array) -> Array:
        if refinement is None and xp.has_float16:
            return xp.cast(xp.bitcast(xp.cast(stored, "int16"), "float16"), "float32")
        plain = (stored << 13) & (0x7FFF << 13)
        extended = plain if refinement is None else plain + refinement
        folded = xp.bitcast(extended + self._REBIAS, "float32")
        finite = xp.bitcast(xp.minimum(folded, 2 * folded - self._NORMAL), "int32")
        magnitude = xp.where(plain < self._INFINITY, finite, plain | INFINITY)
        return xp.bitcast((magnitude & ~SIGN) | (stored & SIGN), "float32")

    def _extend(self, xp: Ops, value: Array, noise: Array, lift: int, rounds: Array) -> Array:
        folded = xp.maximum(abs(value), 0.5 * abs(value) + 0.5 * self._NORMAL)
        bits = xp.bitcast(xp.minimum(folded, self._OVERFLOW), "int32")
        extended = xp.minimum(bits, self._NAN + self._REBIAS) + noise
        # The bias lies above any residual, so it is taken off the stored bits alone.
        return extended, ((extended + (lift - self._REBIAS)) << 3) | (
            xp.bitcast(value, "int32") & SIGN
        )


def _shifted(x: Array, places: int) -> Array:
    return x << places if places >= 0 else x >> -places


def resized(residual: Array, kept: int, wanted: int) -> Array:
    """A residual of `kept` bits, in an integer wide enough for both, as one of `wanted` bits."""
    return _shifted(residual, wanted - kept)


HALF: dict[str, Half] = {"bfloat16": _BFloat16(), "float16": _Float16()}


def widen(xp: Ops, stored: Array, dtype: str) -> Array:
    """The value of a float of any width, as float32 or wider."""
    return HALF[dtype].decode(xp, stored) if dtype in HALF else stored
