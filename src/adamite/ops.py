"""The vocabulary that rules and formats are written in.

They use Python's operators and the methods of `Ops`, and nothing else. Each engine supplies
its own `Ops`, so one definition serves them all.
"""

from abc import ABC, abstractmethod
from typing import Any, Literal, NamedTuple, TypeAlias

Array: TypeAlias = Any
"""Whatever an engine computes with: an array, a tensor or a traced value."""

BLOCK = 256
"""How many consecutive elements `block_max` and `block_min` reduce."""

ITEMSIZE = {
    "float64": 8,
    "float32": 4,
    "bfloat16": 2,
    "float16": 2,
    "int64": 8,
    "int32": 4,
    "int16": 2,
    "int8": 1,
    "uint8": 1,
}
HALVES = ("bfloat16", "float16")
FLOATS = ("float64", "float32", *HALVES)


class Slot(NamedTuple):
    """One running value that a rule keeps for each weight.

    `role` tells formats where rounding noise would not average out: in a running "maximum",
    in an average that is "maximised" by another slot, and in one that is "subtracted" from a
    nearly equal value.
    """

    name: str
    signed: bool = False
    squared: bool = False  # it has the units of a squared gradient
    bounded_by: "Slot | None" = None  # an earlier slot whose size limits this one's
    initial: str | None = None  # the option that it starts from, if not from zero
    role: Literal["average", "maximum", "maximised", "subtracted"] = "average"


class Operand(NamedTuple):
    """One array in memory. Integers and half-precision floats are computed on as int32."""

    name: str
    dtype: str
    per_block: bool = False


class Ops(ABC):
    """Elementwise functions. Arguments may be Python numbers where another has a dtype."""

    has_float16 = True
    """Whether `bitcast` and `cast` can take int16 to float16, and that to float32."""

    @abstractmethod
    def sqrt(self, x: Array) -> Array: ...

    @abstractmethod
    def where(self, condition: Array, a: Array, b: Array) -> Array: ...

    @abstractmethod
    def cast(self, x: Array, dtype: str) -> Array:
        """Convert a value. Floats become integers by truncation."""

    @abstractmethod
    def bitcast(self, x: Array, dtype: str) -> Array:
        """Read float32 as int32, or the reverse."""

    @abstractmethod
    def block_max(self, x: Array) -> Array:
        """The largest int32 of each block."""

    @abstractmethod
    def block_min(self, x: Array) -> Array:
        """The smallest int32 of each block."""

    def square(self, x: Array) -> Array:
        """|x|². optax takes it over both parts of a complex number, and PyTorch over each."""
        return x * x

    def modulus(self, x: Array) -> Array:
        """|x|, in the sense of `square`."""
        return abs(x)

    def maximum(self, a: Array, b: Array) -> Array:
        """The larger value. A NaN in `a` comes through."""
        return self.where(a < b, b, a)

    def minimum(self, a: Array, b: Array) -> Array:
        """The smaller value. A NaN in `a` comes through."""
        return self.where(a > b, b, a)

    def clip(self, x: Array, limit: Array) -> Array:
        return self.minimum(self.maximum(x, -limit), limit)
