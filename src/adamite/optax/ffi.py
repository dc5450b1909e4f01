"""Runs the CPU engine inside an XLA computation, in place, many leaves to a call."""

import ctypes
import re
import warnings
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from hashlib import sha256
from pathlib import Path
from threading import Lock
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import llvmlite.binding as llvm
import numpy as np
from numpy.typing import NDArray

from adamite import rules
from adamite.engines.cpu import worker
from adamite.engines.cpu.engine import WORTH_A_SLEEPING_THREAD
from adamite.engines.cpu.native import address_of, compiled, keep_for_ever
from adamite.engines.cpu.standalone import engine_on
from adamite.engines.memory import View
from adamite.ops import ITEMSIZE, Array
from adamite.optax import handler
from adamite.optax.leaf import Leaf, Result
from adamite.optax.pieces import Pieces, cut_like, joined
from adamite.program import Program
from adamite.spec import Settings

_TARGET = "adamite_step"
_MOST_LEAVES = 32  # XLA's time to compile a call grows with the square of its in-place arrays
_BAD_API = ctypes.create_string_buffer(b"adamite does not know this version of XLA's FFI")
_BAD_CALL = ctypes.create_string_buffer(b"this adamite step was not traced in this process")
_GLOBALS = np.zeros(1, handler.GLOBALS)
_REGISTERING = Lock()


def usable() -> bool:
    """With several devices, XLA would gather sharded arrays around a call that it cannot split."""
    return jax.default_backend() == "cpu" and jax.device_count() == 1 and _register()


@cache
def _register() -> bool:
    try:
        _introduce()
        # Another thread is outside whatever the caller is tracing.
        with ThreadPoolExecutor(1) as thread:
            thread.submit(_self_test).result()
    except Exception as error:
        warnings.warn(
            f"adamite cannot use the FFI of JAX {jax.__version__} ({error}). `step` uses jax.numpy "
            "instead, which gives the same results more slowly",
            stacklevel=2,
        )
        return False
    return True


def _self_test() -> None:
    program, weight = Settings(rules.SGD()).program("float32", 3), jnp.arange(3, dtype="float32")
    leaf = Leaf(jnp.ones_like(weight), weight, {})
    (result,) = step([program], {"lr": 0.5, "direction": 1.0}, {}, jnp.zeros((), "int32"), [leaf])
    if result.value.tolist() != [-0.5, 0.5, 1.5]:
        raise RuntimeError("a trial step went wrong")


def _introduce() -> None:
    header = Path(jax.ffi.include_dir(), "xla", "ffi", "api", "c_api.h").read_text()
    major, minor = map(int, re.findall(r"#define XLA_FFI_API_M\w+OR (\d+)", header))
    if major != handler.MAJOR or minor < handler.MINOR:
        raise RuntimeError(f"its version is {major}.{minor}")
    llvm.add_symbol(handler.REGISTRY, address_of(_GLOBALS))
    _GLOBALS["work"] = compiled(worker.work).address
    _GLOBALS["help"] = compiled(handler.help_out).address
    _GLOBALS["bad_api"], _GLOBALS["bad_call"] = map(ctypes.addressof, (_BAD_API, _BAD_CALL))
    keep_for_ever(_GLOBALS, _BAD_API, _BAD_CALL)
    capsule = jax.ffi.pycapsule(compiled(handler.handle).call)
    jax.ffi.register_ffi_target(_TARGET, capsule, platform="cpu")


def step(
    programs: Sequence[Program],
    fixed: Mapping[str, float],
    traced: Mapping[str, Array],
    count: Array,
    leaves: Sequence[Leaf],
) -> list[Result]:
    """The new weight and state of each leaf, from its gradient, weight and state."""
    call = partial(_call, fixed, traced, count)
    results: dict[int, Any] = {}
    whole = [index for index, leaf in enumerate(leaves) if not isinstance(leaf[0], Pieces)]
    for start in range(0, len(whole), _MOST_LEAVES):
        some = whole[start : start + _MOST_LEAVES]
        stepped = _step_whole(call, [programs[k] for k in some], [leaves[k] for k in some])
        results.update(zip(some, stepped, strict=True))
    for index, leaf in enumerate(leaves):
        if index not in results:
            results[index] = _step_pieces(call, programs[index], leaf)
    return [results[index] for index in range(len(leaves))]


class _Part(NamedTuple):
    """One leaf of a call. Its state is in the call's set number `state`, from `offset` on."""

    program: Program
    size: int
    state: int
    offset: int = 0


def _step_whole(call: Any, programs: Sequence[Program], leaves: Sequence[Any]) -> list[Any]:
    gradients, weights, states = zip(*leaves, strict=True)
    parts = [_Part(program, weights[k].size, k) for k, program in enumerate(programs)]
    stepped = zip(*call(parts, gradients, weights, states), strict=True)
    return [Result(weight, state, {}) for weight, state in stepped]


def _step_pieces(call: Any, program: Program, leaf: Leaf) -> Result:
    if program.blocked:  # its blocks straddle the pieces
        return cut_like(_step_whole(call, [program], [joined(leaf)])[0], leaf)
    gradient, weight, state = leaf
    places = zip(weight.arrays, weight.offsets, strict=False)
    parts, stepped = [_Part(program, x.size, 0, offset) for x, offset in places], []
    for start in range(0, len(parts), _MOST_LEAVES):
        some = slice(start, start + _MOST_LEAVES)
        weights, (state,) = call(parts[some], gradient.arrays[some], weight.arrays[some], [state])
        stepped += weights
    return Result(Pieces(stepped), dict(state), {})


def _call(
    fixed: Mapping[str, float],
    traced: Mapping[str, Array],
    count: Array,
    parts: Sequence[_Part],
    gradients: Sequence[Array],
    weights: Sequence[Array],
    states: Sequence[Mapping[str, Array]],
) -> tuple[list[Array], list[dict[str, Array]]]:
    lengths = tuple(
        (k, name, x.size) for k, state in enumerate(states) for name, x in state.items()
    )
    with _REGISTERING:
        template = _template(tuple(parts), lengths, tuple(fixed.items()), tuple(traced))
    written = [*weights, *(array for state in states for array in state.values())]
    shapes = [jax.ShapeDtypeStruct(array.shape, array.dtype) for array in written]
    first = handler.EXTRA_ARGUMENTS + len(parts)
    function = jax.ffi.ffi_call(
        _TARGET,
        [*shapes, jax.ShapeDtypeStruct((template.scratch_bytes,), np.uint8)],
        vmap_method="sequential",
        input_output_aliases={first + index: index for index in range(len(written))},
    )
    numbers = jnp.array([x.reshape(()) for x in traced.values()], dtype=float)
    results = iter(function(count.astype("int32"), numbers, *gradients, *written, key=template.key))
    return [next(results) for _ in weights], [{k: next(results) for k in state} for state in states]


class _CallTemplate:
    """The CPU engine's tables for one call, as a template that the handler copies and completes.

    XLA finds it by a digest, so a computation never holds an address of this process.
    """

    def __init__(
        self,
        parts: Sequence[_Part],
        lengths: Sequence[tuple[int, str, int]],
        fixed: Sequence[tuple[str, float]],
        traced: Sequence[str],
    ) -> None:
        """`lengths` has the set, name and length of each array of state, in the call's order."""
        digest = sha256(repr((parts, lengths, fixed, traced)).encode()).digest()
        self.key = np.frombuffer(digest, np.int64)[0]
        names = parts[0].program.numbers
        numbers = np.array([[dict(fixed).get(name, 0.0) for name in names]], np.float64)
        cells, self._buffers = np.zeros(len(parts)), []  # type: ignore[var-annotated]
        result_of = {(k, name): (i, n) for i, (k, name, n) in enumerate(lengths, len(parts))}

        tensors = []
        for index, (program, size, state, offset) in enumerate(parts):
            argument = handler.EXTRA_ARGUMENTS + index
            views = {
                "gradient": self._stand_in(False, argument, size, 0, size, program.gradient),
                "weight": self._stand_in(True, index, size, 0, size, program.weight),
                "step": View(address_of(cells) + 8 * index, (), (), "float64", "cpu"),
            }
            for operand in program.state:
                (used,), place = operand.shape((size,)), result_of[state, operand.name]
                views[operand.name] = self._stand_in(True, *place, offset, used, operand.dtype)
            tensors.append((program, views))
        self._engine = engine_on(tensors, numbers)

        template, relocations, word_of = _relocatable(
            [np.zeros(1, handler.HEADER), *self._engine.memory(), cells]
        )
        buffers = np.array(self._buffers, handler.BUFFER)
        marked = np.flatnonzero((template < 0) & (template >= -len(buffers)))
        buffers["word"][-1 - template[marked]] = marked
        lists = {
            "relocations": relocations,
            "buffers": buffers,
            "traced": np.array([word_of(numbers) + names.index(name) for name in traced], np.int64),
            "cells": word_of(cells) + np.arange(len(cells)),
            "words": template,
        }
        self.scratch_bytes, self._lists = template.nbytes, lists
        self._record = record = np.zeros(1, handler.TEMPLATE)
        for name, array in lists.items():
            record[name] = address_of(array)
        record["relocation_count"], record["buffer_count"] = len(relocations), len(buffers)
        record["traced_count"], record["cell_count"] = len(traced), len(cells)
        record["argument_count"] = handler.EXTRA_ARGUMENTS + 2 * len(parts) + len(lengths)
        record["length"] = len(template)
        record["most_threads"] = max(sum(p.size for p in parts) // WORTH_A_SLEEPING_THREAD, 1)
        record["key"], record["next"] = self.key, _GLOBALS["templates"]
        _GLOBALS["templates"] = address_of(record)
        keep_for_ever(self)  # a queued call may run while the interpreter shuts down

    def _stand_in(
        self, is_result: bool, index: int, length: int, offset: int, used: int, dtype: str
    ) -> View:
        """A view of part of a buffer. Its negative address marks the word for the real one."""
        if offset + used > length:
            raise ValueError("the state is smaller than its parameters")
        self._buffers.append((is_result, index, length, offset * ITEMSIZE[dtype], 0))
        return View(-len(self._buffers), (used,), (ITEMSIZE[dtype],), dtype, "cpu")


_template = cache(_CallTemplate)


def _relocatable(arrays: Sequence[NDArray[Any]]) -> tuple[Any, Any, Any]:
    """Join arrays into words, with each pointer among them turned into an offset.

    Also returns the places of those pointers, and a function that finds an array's first word.
    """
    parts = [array.reshape(-1).view(np.int64) for array in arrays]
    words, starts = np.concatenate(parts), np.cumsum([0, *map(len, parts)])
    original, moved = words.copy(), []
    for array, start in zip(arrays, starts, strict=False):
        offsets = original - address_of(array)
        moved.append(np.flatnonzero((offsets >= 0) & (offsets < array.nbytes)))
        words[moved[-1]] = offsets[moved[-1]] + 8 * start
    first_word = {id(array): int(start) for array, start in zip(arrays, starts, strict=False)}
    return words, np.concatenate(moved), lambda array: first_word[id(array)]
