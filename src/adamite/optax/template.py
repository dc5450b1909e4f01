"""The CPU engine's tables for one call from XLA, with no address in them.

A template is a constant of the computation, and so is freed with it. The handler copies it, and
fills in the addresses: of its own tables, of the call's buffers, and of compiled code.
"""

from collections.abc import Sequence
from functools import cache, lru_cache
from hashlib import sha256
from threading import Lock
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from adamite.engines.cpu import tables
from adamite.engines.cpu.engine import WORTH_A_SLEEPING_THREAD
from adamite.engines.cpu.native import address_of, keep_for_ever, offset_of, toolchain
from adamite.engines.cpu.standalone import engine_on
from adamite.engines.memory import View, dense_view
from adamite.engines.stages import Cell, stages_of
from adamite.ops import ITEMSIZE
from adamite.optax import handler
from adamite.optax.storage import places
from adamite.program import Program

SYMBOLS = np.zeros(handler.BUCKETS, np.int64)
"""The handler's hash table of compiled code. It has an item for each kernel, not each trace."""

_ADDING = Lock()
keep_for_ever(SYMBOLS)


class Part(NamedTuple):
    """One leaf of a call. Its state is in the call's set number `state`, from `offset` on."""

    program: Program
    size: int
    state: int
    offset: int = 0


class Template(NamedTuple):
    data: NDArray[np.uint32]
    scratch_bytes: int


@cache
def _symbol(name: object, address: int) -> int:
    """A key that is the same in each process that runs this very code."""
    key = int(np.frombuffer(sha256(repr((toolchain(), name)).encode()).digest(), np.int64)[0])
    with _ADDING:
        node = np.array([(SYMBOLS[key % handler.BUCKETS], key, address)], handler.SYMBOL)
        keep_for_ever(node)  # a queued call may run while the interpreter shuts down
        SYMBOLS[key % handler.BUCKETS] = address_of(node)
    return key


@lru_cache(maxsize=32)
def template(
    parts: Sequence[Part],
    lengths: Sequence[tuple[int, str, int]],
    fixed: Sequence[tuple[str, float]],
    traced: Sequence[str | Cell],
) -> Template:
    """`lengths` has the set, name and length of each array of state, in the call's order.

    If `traced` has the cells of reductions over all tensors, only the last stage is left to run.
    """
    names = parts[0].program.numbers
    numbers = np.array([[dict(fixed).get(name, 0.0) for name in names]], np.float64)
    engine = engine_on([(part.program, _views(part)) for part in parts], numbers)
    is_summed = any(isinstance(key, Cell) for key in traced)
    first = len(stages_of(parts[0].program, True).stages) - 1 if is_summed else 0
    arrays = {"header": np.zeros(1, handler.HEADER)} | engine.memory(first)
    image = _Image(arrays | {"counts": np.zeros(len(parts))})

    for field in tables.JOB_TABLES:
        image.point(image.word("job", 0, field), image.word(field))
    for field in tables.JOB_FUNCTIONS:
        image.name(image.word("job", 0, field), field)
    result_of = {(k, name): (i, n) for i, (k, name, n) in enumerate(lengths, len(parts))}
    buffers = []
    for row, part in enumerate(parts):
        image.point(image.word("rows", row, "numbers"), image.word("numbers"))
        image.name(image.word("rows", row, "program"), part.program)
        addresses, counted = image.word("addresses", row), len(part.program.scalars)
        if counted:
            image.point(addresses, image.word("counts", row))
        words = image.word("gradients", row), *range(addresses + counted + 1, image.size)
        buffers += [(*x, at) for x, at in zip(_buffers(row, part, result_of), words, strict=False)]

    traced_words = [
        image.word("common", key.column)
        if isinstance(key, Cell)
        else image.word("numbers") + names.index(key)
        for key in traced
    ]
    lists = {
        "pointers": np.array(image.pointers, np.int64),
        "symbols": np.array(image.symbols, np.int64),
        "buffers": np.array(buffers, handler.BUFFER),
        "traced": np.array(traced_words, np.int64),
        "counts": image.word("counts") + np.arange(len(parts)),
        "words": image.words,
    }
    whole = _Image({"record": np.zeros(1, handler.TEMPLATE)} | lists)
    record = whole.words[: handler.TEMPLATE.itemsize // 8].view(handler.TEMPLATE)
    for name, array in lists.items():
        record[name], record[f"{name}_length"] = 8 * whole.word(name), len(array)
    record["key"], record["size"] = _symbol("template", 1), whole.words.nbytes
    record["argument_count"] = handler.EXTRA_ARGUMENTS + 2 * len(parts) + len(lengths)
    record["most_threads"] = max(sum(part.size for part in parts) // WORTH_A_SLEEPING_THREAD, 1)
    return Template(whole.words.view(np.uint32), image.words.nbytes)


def _views(part: Part) -> dict[str, View]:
    views = {o.name: dense_view(o.shape((part.size,)), o.dtype) for o in part.program.operands}
    return views | {"step": dense_view((), "float64")}


def _buffers(
    row: int, part: Part, result_of: dict[tuple[int, str], tuple[int, int]]
) -> list[tuple[bool, int, int, int]]:
    """For each operand: whether it is in a result, which, its length, and an offset in bytes."""
    found = [(False, handler.EXTRA_ARGUMENTS + row, part.size, 0), (True, row, part.size, 0)]
    for operand, (name, place) in places(part.program).items():
        (used,), (index, length) = operand.shape((part.size,)), result_of[part.state, name]
        start = part.offset + used * (place or 0)
        if start + used > length:
            raise ValueError("the state is smaller than its parameters")
        found.append((True, index, length, start * ITEMSIZE[operand.dtype]))
    return found


class _Image:
    """Arrays joined into words, and the places among them that are to hold addresses."""

    def __init__(self, arrays: dict[str, NDArray[Any]]) -> None:
        parts = [array.reshape(-1).view(np.int64) for array in arrays.values()]
        starts = np.cumsum([0, *map(len, parts)]).tolist()
        self._arrays, self._starts = arrays, dict(zip(arrays, starts, strict=False))
        self.words, self.size = np.concatenate(parts), starts[-1]
        self.pointers: list[int] = []
        self.symbols: list[int] = []

    def word(self, name: str, row: int = 0, field: str | None = None) -> int:
        array = self._arrays[name]
        offset = row * array.strides[0] + (offset_of(array.dtype, field) if field else 0)
        return int(self._starts[name] + offset // 8)

    def point(self, place: int, target: int) -> None:
        self.words[place] = 8 * target
        self.pointers.append(place)

    def name(self, place: int, name: object) -> None:
        """Replace an address of this process, unless it is zero."""
        if address := int(self.words[place]):
            self.words[place] = _symbol(name, address)
            self.symbols.append(place)
