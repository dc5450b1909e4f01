"""bfloat16 and float16, in integer arithmetic so that every engine gives the same bits.

A value is handled as a *rung*: its 16 stored bits, followed by the bits of float32 that the
format lacks. Rungs rise with the magnitude, so rounding and residuals are additions.
"""

from abc import ABC, abstractmethod

from adamite.formats.noise import Noise
from adamite.ops import Array, Ops

INFINITY = 0x7F800000


class Half(ABC):
    spare: int  # bits of a rung below the stored ones

    @abstractmethod
    def _rung(self, xp: Ops, value: Array) -> Array: ...

    @abstractmethod
    def _value(self, xp: Ops, stored: Array, refinement: Array) -> Array:
        """The user may have set a weight to zero or infinity since its refinement was made."""

    def decode(self, xp: Ops, stored: Array, residual: Array = None, kept: int = 0) -> Array:
        """The float32 value of `stored`, refined by a residual of `kept` bits."""
        return self._value(xp, stored, _shifted(residual, self.spare - kept) if kept else None)

    def encode(self, xp: Ops, value: Array, noise: Noise, kept: int = 0) -> tuple[Array, Array]:
        """Round stochastically to 16 + `kept` bits: the nearest half, and the signed residual."""
        rung = self._rung(xp, value)
        if kept < self.spare:
            rung = rung + noise.bits(self.spare - kept)
        nearest = rung + (1 << (self.spare - 1)) if kept else rung
        # Narrowing to `kept` bits in memory leaves the signed distance from the stored value.
        return nearest >> self.spare, _shifted(rung, kept - self.spare)


class _BFloat16(Half):
    spare = 16

    def _rung(self, xp: Ops, value: Array) -> Array:
        # Noise must not carry a NaN's payload into the sign.
        return xp.where(value == value, xp.bitcast(value, "int32"), 0x7FC00000)

    def _value(self, xp: Ops, stored: Array, refinement: Array) -> Array:
        value = xp.bitcast(stored << 16, "float32")
        if refinement is None:
            return value
        refined = xp.bitcast((stored << 16) + refinement, "float32")
        return xp.where((value != 0) & (abs(value) < float("inf")), refined, value)


class _Float16(Half):
    spare = 13

    _INFINITY, _NAN = 0x7C00 << 13, 0x7E00 << 13
    _NORMAL = 0x0400 << 13  # the smallest normal number
    _REBIAS = 112 << 23  # float32's exponent bias less float16's
    _SUBNORMAL_UNIT = 2.0**-37

    def _rung(self, xp: Ops, value: Array) -> Array:
        magnitude = xp.bitcast(abs(value), "int32")
        normal = xp.minimum(magnitude - self._REBIAS, self._INFINITY)
        small = xp.bitcast(xp.minimum(magnitude, self._REBIAS + self._NORMAL), "float32")
        subnormal = xp.cast(small * (1 / self._SUBNORMAL_UNIT), "int32")
        rung = xp.where(magnitude > INFINITY, self._NAN, xp.maximum(normal, subnormal))
        return rung | ((xp.bitcast(value, "int32") >> 3) & (0x8000 << 13))

    def _value(self, xp: Ops, stored: Array, refinement: Array) -> Array:
        rung = plain = (stored & 0x7FFF) << 13
        if refinement is not None:
            rung = xp.maximum(plain + refinement, 0)
        subnormal = xp.bitcast(xp.cast(rung, "float32") * self._SUBNORMAL_UNIT, "int32")
        finite = xp.where(rung < self._NORMAL, subnormal, rung + self._REBIAS)
        magnitude = xp.where(plain < self._INFINITY, finite, plain | INFINITY)
        return xp.bitcast(magnitude | (stored & -0x80000000), "float32")


def _shifted(x: Array, places: int) -> Array:
    return x << places if places >= 0 else x >> -places


HALF: dict[str, Half] = {"bfloat16": _BFloat16(), "float16": _Float16()}


def widen(xp: Ops, stored: Array, dtype: str) -> Array:
    """The value of a float of any width, as float32 or wider."""
    return HALF[dtype].decode(xp, stored) if dtype in HALF else stored
