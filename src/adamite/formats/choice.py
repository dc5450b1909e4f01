"""Which format a slot is to have, and which one saved state has."""

from collections.abc import Mapping, Sequence

from adamite.formats.base import Format
from adamite.formats.blocks import Blocks
from adamite.formats.floats import Floats
from adamite.formats.nibbles import Nibbles
from adamite.ops import FLOATS, HALVES, Slot

SMALLEST_FOR_BLOCKS = 4096
"""Tensors with fewer elements gain little from 8 bits, and keep 32."""


def check_width(slots: Sequence[Slot], bits: int | None) -> None:
    if bits == 4 and sum(slot.takes_codes for slot in slots) > 1 and not Nibbles.suits(slots):
        raise ValueError(
            "state_bits=4 is too coarse for AMSGrad's maximum and for a centered variance. Use 8"
        )


def formats_for(
    slots: Sequence[Slot], weight: str, size: int, bits: int | None, flush: bool = True
) -> tuple[Format, ...]:
    """What `state_bits` means for a tensor of this dtype and size. A lone slot has a whole byte."""
    check_width(slots, bits)
    paired = bits == 4 and size >= SMALLEST_FOR_BLOCKS and Nibbles.suits(slots)
    return tuple(
        Nibbles() if paired and slot.takes_codes else _format_for(slot, weight, size, bits, flush)
        for slot in slots
    )


def _format_for(slot: Slot, weight: str, size: int, bits: int | None, flush: bool) -> Format:
    if slot.role == "exact":
        return Floats("float64" if weight == "float64" else "float32", flush)
    if bits in (8, 4) and size >= SMALLEST_FOR_BLOCKS:
        blocks = Blocks(fraction=slot.role == "maximised")
        return blocks if slot.takes_codes else Floats("bfloat16", flush)
    if bits is None and weight not in HALVES:
        return Floats(weight, flush)
    narrow = bits == 16 or (bits is None and slot.role in ("average", "maximum"))
    return Floats("bfloat16" if narrow else "float32", flush)


def holding(slot: Slot, dtype: str, flush: bool = True) -> Format | None:
    """The format whose first array, of values or of codes, has this dtype."""
    formats = (Floats(dtype, flush),) if dtype in FLOATS else (Blocks(), Blocks(fraction=True))
    return next((each for each in formats if each.operands(slot)[0].dtype == dtype), None)


def found_in(dtypes: Mapping[str, str], slot: Slot, flush: bool = True) -> Format | None:
    """The format in which arrays with these names and dtypes hold a slot. Codes come first."""
    coded = Blocks.recognise(slot, dtypes) or Nibbles.recognise(slot, dtypes)
    found = coded or Floats.recognise(slot, dtypes)
    return Floats(found.dtype, flush) if isinstance(found, Floats) else found
