"""A bfloat16 slot and a half-precision weight's residual, together in one float32 array.

The slot has the upper 16 bits, so the array still reads as the slot, to bfloat16's precision. Then
comes the low byte of the weight that the residual was made for, and then the residual. A weight
that has been changed since is taken as it is.
"""

from collections.abc import Mapping

from adamite.ops import Array, Ops

RESIDUAL_BITS = 8


def unpacked(xp: Ops, name: str, stored: Mapping[str, Array]) -> dict[str, Array]:
    """`stored`, with the slot `name` as bfloat16 and the residual by itself."""
    bits = xp.bitcast(stored[name], "int32")
    is_current = ((bits >> 8) ^ stored["weight"]) & 255 == 0
    return {**stored, name: bits >> 16, "residual": xp.where(is_current, (bits << 24) >> 24, 0)}


def packed(xp: Ops, name: str, stored: Mapping[str, Array]) -> dict[str, Array]:
    """The reverse of `unpacked`."""
    rest = dict(stored)
    bits = (stored[name] << 16) | ((stored["weight"] & 255) << 8) | (rest.pop("residual") & 255)
    return rest | {name: xp.bitcast(bits, "float32")}
