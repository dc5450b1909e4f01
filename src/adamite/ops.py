"""The vocabulary that rules and formats are written in.

They use Python's operators and the methods of `Ops`, and nothing else. Each engine supplies
its own `Ops`, so one definition serves them all.
"""

from abc import ABC, abstractmethod
from math import inf, prod
from typing import Any, Literal, NamedTuple

type Array = Any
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

type Over = Literal["row", "column", "tensor", "all"]
"""What a reduction covers. "all" is every tensor that has a gradient, on every process."""

LINE_KINDS: tuple[Over, Over] = "row", "column"

type Reducer = Literal["sum", "squares", "count", "max"]


class Slot(NamedTuple):
    """One running value that a rule keeps for each weight.

    `role` tells formats where rounding noise would not average out: in a running "maximum",
    in an average that is "maximised" by another slot, and in one that is "subtracted" from a
    nearly equal value. A "slow" one changes by too little at a step for fewer than 16 bits, and an
    "exact" one is never narrowed.

    An exact slot may be kept for only `every` so many elements. It is NaN for the others.
    """

    name: str
    signed: bool = False
    squared: bool = False  # it has the units of a squared gradient
    bounded_by: Slot | None = None  # an earlier slot whose size limits this one's
    initial: str | None = None  # what it starts from, if not from zero: an option, or "weight"
    role: Literal["average", "maximum", "maximised", "subtracted", "slow", "exact"] = "average"
    every: int = 1

    @property
    def takes_codes(self) -> bool:
        return self.role not in ("slow", "exact")


class LineSlot(NamedTuple):
    """A running value, never negative, for each row or for each column. It starts from zero."""

    name: str
    over: Over
    squeezed: bool = False  # its array lacks the dimension that it runs along, or has it as 1


class Operand(NamedTuple):
    """One array in memory. Integers and half-precision floats are computed on as int32."""

    name: str
    dtype: str
    per_block: bool = False
    packed: bool = False  # it is saved in the order of the blocks, as many tools drop strides
    over: Over | None = None  # it is a line: it has a value for each "row", or each "column"
    along: int = 0  # for a `LineSlot`: the dimension that it runs along, from the end
    squeezed: bool = False
    every: int = 1  # it is a flat array of samples, from the first element on, if this is more

    def shape(self, of_elements: tuple[int, ...]) -> tuple[int, ...]:
        if self.every > 1:
            return (-(-prod(of_elements) // self.every),)
        if self.along:
            dim = len(of_elements) + self.along
            return (*of_elements[:dim], *[1] * (not self.squeezed), *of_elements[dim + 1 :])
        return scale_shape(of_elements) if self.per_block else of_elements

    def span(self, start: int, stop: int) -> slice:
        """What it holds for these elements, as part of a flat array. Blocks are whole."""
        stride = BLOCK if self.per_block else self.every
        return slice(-(-start // stride), -(-stop // stride))


def scale_shape(shape: tuple[int, ...]) -> tuple[int, ...]:
    """The shape of one value a block: it keeps the leading dimensions that no block straddles.

    So scales can be sharded, and resharded, like their parameter.
    """
    for rows in reversed(range(len(shape))):
        if prod(shape[rows:]) % BLOCK == 0:
            return (*shape[:rows], prod(shape[rows:]) // BLOCK)
    return (-(-prod(shape) // BLOCK),)


class Ops(ABC):
    """Arguments may be Python numbers where another has a dtype."""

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

    @abstractmethod
    def dtype(self, x: Array) -> str: ...

    def reduce(self, op: Reducer, over: Over, x: Array) -> Array:
        """A float64 reduction, broadcast against the elements. `x` is None to add nothing."""
        raise NotImplementedError("only an engine that is running a program can reduce")

    def on_matrices(self, function: Any, x: Array, *numbers: Array) -> Array:
        """`function(host's ops, tensors, *numbers)`, of whole tensors along a new first dimension.

        It may multiply matrices, so only the portable engine runs it. `function` is hashable.
        """
        raise NotImplementedError("only an engine that is running a program has whole tensors")

    def sum(self, x: Array, over: Over = "tensor") -> Array:
        return self.cast(self.reduce("sum", over, x), self.dtype(x))

    def max(self, x: Array, over: Over = "tensor") -> Array:
        """The largest value. NaN counts as infinity."""
        return self.cast(self.reduce("max", over, self.where(x == x, x, inf)), self.dtype(x))

    def mean(self, x: Array, over: Over = "tensor") -> Array:
        total, count = self.reduce("sum", over, x), self.reduce("count", over, x)
        return self.cast(total / self.maximum(count, 1.0), self.dtype(x))

    def norm(self, x: Array, over: Over = "tensor") -> Array:
        squares = self.reduce("squares", over, x)
        # The root has no derivative at zero.
        root = self.sqrt(self.where(squares == 0, 1.0, squares))
        return self.cast(self.where(squares == 0, 0.0, root), self.dtype(x))

    def sign(self, x: Array) -> Array:
        """x / |x|, in the sense of `square`. Zero and NaN stay as they are."""
        return self.where(x > 0, 1.0, self.where(x < 0, -1.0, x * 0))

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
