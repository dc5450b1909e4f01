"""bfloat16 and float16, in integer arithmetic so that every engine gives the same bits.

A magnitude is handled as a *rung*: its 15 stored bits, followed by the bits of float32 that
the format lacks. Rungs rise with the value, so rounding and residuals are additions.
"""

from adamite.formats.noise import Noise
from adamite.ops import Array, Ops

MAGNITUDE = 0x7FFFFFFF
SIGN = -0x80000000
INFINITY = 0x7F800000
_NAN = 0x7FC00000


class Half:
    """bfloat16, whose rungs are the bits of a float32."""

    spare = 16  # bits of a rung below the stored ones
    infinity = INFINITY

    def _rung(self, xp: Ops, magnitude: Array) -> Array:
        # Noise must not carry a NaN's payload into the sign.
        return xp.minimum(magnitude, _NAN)

    def _magnitude(self, xp: Ops, rung: Array) -> Array:
        return rung

    def decode(self, xp: Ops, stored: Array, residual: Array = None, kept: int = 0) -> Array:
        """The float32 value of `stored`, refined by a residual of `kept` bits."""
        rung = (stored & 0x7FFF) << self.spare
        if kept:
            # The user may have set this weight to zero or infinity since the residual was made.
            refined = xp.maximum(rung + _shifted(residual, self.spare - kept), 0)
            rung = xp.where(rung < self.infinity, refined, rung)
        return xp.bitcast(self._magnitude(xp, rung) | ((stored << 16) & SIGN), "float32")

    def encode(
        self, xp: Ops, value: Array, noise: Noise, stream: str, kept: int = 0
    ) -> tuple[Array, Array]:
        """Round stochastically to 16 + `kept` bits: the nearest half, and the signed residual."""
        bits = xp.bitcast(value, "int32")
        rung = self._rung(xp, bits & MAGNITUDE)
        if kept < self.spare:
            rung = rung + noise.bits(stream, self.spare - kept)
        nearest = rung + (1 << (self.spare - 1)) if kept else rung
        stored = (nearest >> self.spare) | ((bits >> 16) & -0x8000)
        # Narrowing to `kept` bits in memory leaves the signed distance from the stored value.
        return stored, _shifted(rung, kept - self.spare)


class _Float16(Half):
    spare = 13
    infinity = 0x7C00 << 13

    _REBIAS = 112 << 23  # float32's exponent bias less float16's
    _NORMAL = 1 << 23  # the rung of the smallest normal number
    _SUBNORMAL_UNIT = 2.0**-37

    def _rung(self, xp: Ops, magnitude: Array) -> Array:
        normal = xp.minimum(magnitude - self._REBIAS, self.infinity)
        small = xp.bitcast(xp.minimum(magnitude, self._REBIAS + self._NORMAL), "float32")
        subnormal = xp.cast(small * (1 / self._SUBNORMAL_UNIT), "int32")
        return xp.where(magnitude > INFINITY, 0x7E00 << 13, xp.maximum(normal, subnormal))

    def _magnitude(self, xp: Ops, rung: Array) -> Array:
        subnormal = xp.bitcast(xp.cast(rung, "float32") * self._SUBNORMAL_UNIT, "int32")
        normal = xp.where(rung < self.infinity, rung + self._REBIAS, rung | INFINITY)
        return xp.where(rung < self._NORMAL, subnormal, normal)


def _shifted(x: Array, places: int) -> Array:
    return x << places if places >= 0 else x >> -places


HALF = {"bfloat16": Half(), "float16": _Float16()}


def widen(xp: Ops, stored: Array, dtype: str) -> Array:
    """The value of a float of any width, as float32 or wider."""
    return HALF[dtype].decode(xp, stored) if dtype in HALF else stored
