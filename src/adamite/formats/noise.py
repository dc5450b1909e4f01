"""The noise behind stochastic rounding."""

from zlib import crc32

from adamite.ops import Array, Ops


def _int32(value: int) -> int:
    return (value + 2**31) % 2**32 - 2**31


# 2^32 over the golden ratio, whose multiples cover the circle most evenly.
_GOLDEN = _int32(0x9E3779B9)
_MIXERS = (_int32(0x85EBCA6B), _int32(0xC2B2AE35))


class Noise:
    """Uniform noise that depends only on an element's position, the step and a stream's name.

    So runs repeat, resumes are exact, and replicas agree. Each step turns one even pattern
    by a hashed offset: an element sees independent draws, for the price of one addition.
    """

    def __init__(self, xp: Ops, position: Array, step: Array) -> None:
        self._xp = xp
        self._pattern = position * _GOLDEN
        self._step = step

    def bits(self, stream: str, count: int) -> Array:
        """Integers below 2^count."""
        offset = self._step * _GOLDEN + _int32(crc32(stream.encode()))
        for mixer in _MIXERS:
            offset = (offset ^ ((offset >> 15) & 0x1FFFF)) * mixer
        return ((self._pattern + offset) >> (32 - count)) & (2**count - 1)

    def fraction(self, stream: str) -> Array:
        """float32 values between 0 and 1, at the midpoints of 2^16 cells."""
        return self._xp.cast(self.bits(stream, 16), "float32") * 2.0**-16 + 2.0**-17
