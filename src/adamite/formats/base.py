"""What every format for a rule's state provides."""

from abc import ABC, abstractmethod
from collections.abc import Mapping

from adamite.formats.noise import NEAREST, Noise
from adamite.ops import Array, Operand, Ops, Slot


class Format(ABC):
    """A way to store slots. `bound` is the value of `slot.bounded_by`, if there is one."""

    block = 1  # how many elements share their scales
    stochastic = True
    largest = 2.0**63  # the largest power of two whose square fits

    @property
    @abstractmethod
    def resolution(self) -> float:
        """The relative error of a running average kept in this format, roughly."""

    @classmethod
    @abstractmethod
    def recognise(cls, slot: Slot, dtypes: Mapping[str, str]) -> Format | None:
        """The format of this kind in which arrays with these names and dtypes hold a slot."""

    @abstractmethod
    def operands(self, slot: Slot) -> tuple[Operand, ...]:
        """The name, dtype and shape of each array that holds a slot."""

    @abstractmethod
    def decode(self, xp: Ops, slot: Slot, stored: Mapping[str, Array], bound: Array) -> Array: ...

    @abstractmethod
    def encode(
        self, xp: Ops, slot: Slot, value: Array, bound: Array, noise: Noise
    ) -> tuple[Array, ...]:
        """The values of the slot's operands."""


def encode_slots(
    xp: Ops, formats: Mapping[Slot, Format], values: Mapping[str, Array], noise: Noise
) -> dict[str, Array]:
    """The value of each operand that holds these slots."""
    stored: dict[str, Array] = {}
    for index, (slot, format) in enumerate(formats.items()):
        bound = slot.bounded_by and values[slot.bounded_by.name]
        # A maximum would keep each rounding up, and undo each rounding down.
        rounding = NEAREST if slot.role == "maximum" else noise.stream(index + 1)
        parts = format.encode(xp, slot, values[slot.name], bound, rounding)
        for (name, *_), part in zip(format.operands(slot), parts, strict=True):
            stored[name] = stored[name] | part if name in stored else part  # each has its own bits
    return stored


def decode_slots(
    xp: Ops, formats: Mapping[Slot, Format], stored: Mapping[str, Array], dtype: str
) -> dict[str, Array]:
    """The value of each slot, as `dtype`."""
    values: dict[str, Array] = {}
    for slot, format in formats.items():
        bound = slot.bounded_by and values.get(slot.bounded_by.name)
        values[slot.name] = format.decode(xp, slot, stored, bound)
    return {name: xp.cast(value, dtype) for name, value in values.items()}
