"""What every format for a rule's state provides."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

from adamite.formats.noise import Noise
from adamite.ops import Array, Operand, Ops, Slot


class Format(ABC):
    """A way to store slots. `bound` is the value of `slot.bounded_by`, if there is one."""

    stochastic = True
    largest = 2.0**63  # the largest power of two whose square fits

    @property
    @abstractmethod
    def resolution(self) -> float:
        """The relative error of a running average kept in this format, roughly."""

    @abstractmethod
    def operands(self, slot: Slot) -> tuple[Operand, ...]: ...

    @abstractmethod
    def decode(self, xp: Ops, slot: Slot, stored: Mapping[str, Array], bound: Array) -> Array: ...

    @abstractmethod
    def encode(
        self, xp: Ops, slot: Slot, value: Array, bound: Array, noise: Noise
    ) -> tuple[Array, ...]:
        """The values of the slot's operands."""

    def encode_slots(
        self, xp: Ops, slots: tuple[Slot, ...], values: Mapping[str, Array], noise: Noise
    ) -> dict[str, Array]:
        stored: dict[str, Array] = {}
        for index, slot in enumerate(slots):
            bound = slot.bounded_by and values[slot.bounded_by.name]
            parts = self.encode(xp, slot, values[slot.name], bound, noise.stream(index + 1))
            stored.update(zip((part.name for part in self.operands(slot)), parts, strict=True))
        return stored


def decode_slots(
    xp: Ops, formats: Mapping[Slot, Format], stored: Mapping[str, Array], dtype: str
) -> dict[str, Array]:
    """The value of each slot, as `dtype`."""
    values: dict[Any, Array] = {}
    for slot, format in formats.items():
        values[slot] = format.decode(xp, slot, stored, values.get(slot.bounded_by))
    return {slot.name: xp.cast(value, dtype) for slot, value in values.items()}
