"""Runs the CPU engine inside an XLA computation, in place, many leaves to a call."""

import ctypes
import re
from collections.abc import Mapping, Sequence
from functools import cache
from hashlib import sha256
from math import prod
from pathlib import Path
from threading import Lock
from typing import Any

import jax
import jax.numpy as jnp
import llvmlite.binding as llvm
import numpy as np
from numpy.typing import NDArray

from adamite.engines.cpu import worker
from adamite.engines.cpu.batch import WORTH_A_SLEEPING_THREAD, CpuBatch
from adamite.engines.cpu.native import address_of, compiled
from adamite.engines.memory import Tables, Task, View
from adamite.ops import BLOCK, ITEMSIZE, Array
from adamite.optax import handler
from adamite.program import Program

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
    header = Path(jax.ffi.include_dir(), "xla", "ffi", "api", "c_api.h").read_text()
    major, minor = map(int, re.findall(r"#define XLA_FFI_API_M\w+OR (\d+)", header))
    if major != handler.MAJOR or minor < handler.MINOR:
        return False
    llvm.add_symbol(handler.REGISTRY, address_of(_GLOBALS))
    _GLOBALS["work"] = compiled(worker.work).address
    _GLOBALS["help"] = compiled(handler.help_out).address
    _GLOBALS["bad_api"], _GLOBALS["bad_call"] = map(ctypes.addressof, (_BAD_API, _BAD_CALL))
    capsule = jax.ffi.pycapsule(compiled(handler.handle).call)
    jax.ffi.register_ffi_target(_TARGET, capsule, platform="cpu")
    return True


def step(
    programs: Sequence[Program],
    fixed: Mapping[str, float],
    traced: Mapping[str, Array],
    count: Array,
    leaves: Sequence[tuple[Array, Array, Mapping[str, Array]]],
) -> list[tuple[Array, dict[str, Array]]]:
    """The new weight and state of each leaf, from its gradient, weight and state."""
    if len(leaves) > _MOST_LEAVES:
        parts = (
            slice(start, start + _MOST_LEAVES) for start in range(0, len(leaves), _MOST_LEAVES)
        )
        return [
            x for part in parts for x in step(programs[part], fixed, traced, count, leaves[part])
        ]
    sizes = tuple(prod(gradient.shape) for gradient, *_ in leaves)
    with _REGISTERING:
        recipe = _recipe(tuple(programs), sizes, tuple(fixed.items()), tuple(traced))
    written = [
        array
        for program, (_, weight, state) in zip(programs, leaves, strict=True)
        for array in (weight, *(state[operand.name] for operand in program.state))
    ]
    shapes = [jax.ShapeDtypeStruct(array.shape, array.dtype) for array in written]
    first = handler.EXTRA_ARGUMENTS + len(leaves)
    function = jax.ffi.ffi_call(
        _TARGET,
        [*shapes, jax.ShapeDtypeStruct((recipe.scratch_bytes,), np.uint8)],
        vmap_method="sequential",
        input_output_aliases={first + index: index for index in range(len(written))},
    )
    numbers = jnp.array([x.reshape(()) for x in traced.values()], dtype=float)
    gradients = (gradient for gradient, *_ in leaves)
    results = iter(function(count.astype("int32"), numbers, *gradients, *written, key=recipe.key))
    return [(next(results), {o.name: next(results) for o in p.state}) for p in programs]


class _Recipe:
    """The CPU engine's tables for one call, as a template that the handler copies and completes.

    XLA finds it by a digest, so a computation never holds an address of this process.
    """

    def __init__(
        self,
        programs: Sequence[Program],
        sizes: Sequence[int],
        fixed: Sequence[tuple[str, float]],
        traced: Sequence[str],
    ) -> None:
        digest = sha256(repr((programs, sizes, fixed, traced)).encode()).digest()
        self.key = np.frombuffer(digest, np.int64)[0]
        names = programs[0].numbers
        numbers = np.array([[dict(fixed).get(name, 0.0) for name in names]], np.float64)
        cells, self._buffers = np.zeros(len(programs)), []  # type: ignore[var-annotated]
        tables = Tables(np.zeros(len(programs), np.int64), numbers, ())

        tasks, self._result_count = [], 0
        for index, (program, size) in enumerate(zip(programs, sizes, strict=True)):
            views = {}
            for operand in program.operands[1:]:
                length = -(-size // BLOCK) if operand.per_block else size
                views[operand.name] = self._stand_in(
                    True, self._result_count, length, operand.dtype
                )
                self._result_count += 1
            if program.scalars:
                views["step"] = View(address_of(cells) + 8 * index, (), (), "float64", "cpu")
            addresses = np.array([[view.address for view in views.values()]], np.int64)
            tasks.append(Task(program, views, addresses, [index], [0]))
        self._batch = CpuBatch(tasks, tables, beside_torch=False)
        for index, (task, size) in enumerate(zip(tasks, sizes, strict=True)):
            view = self._stand_in(
                False, handler.EXTRA_ARGUMENTS + index, size, task.program.gradient
            )
            tables.gradients[index] = view.address
            self._batch.bind(task, slice(0, 1), None, view)
        self._batch.memory[0]["scale"] = 1.0

        template, relocations, word_of = _relocatable(
            [np.zeros(1, handler.HEADER), *self._batch.memory, cells]
        )
        buffers = np.array(self._buffers, handler.BUFFER)
        marked = np.flatnonzero((template < 0) & (template >= -len(buffers)))
        buffers["word"][-1 - template[marked]] = marked
        lists = {
            "relocations": relocations,
            "buffers": buffers,
            "traced": np.array([word_of(numbers) + names.index(name) for name in traced], np.int64),
            "cells": word_of(cells) + np.arange(len(cells)),
            "template": template,
        }
        self.scratch_bytes, self._lists = template.nbytes, lists
        self._record = record = np.zeros(1, handler.RECIPE)
        for name, array in lists.items():
            record[name] = address_of(array)
        record["relocation_count"], record["buffer_count"] = len(relocations), len(buffers)
        record["traced_count"], record["cell_count"] = len(traced), len(cells)
        record["argument_count"] = handler.EXTRA_ARGUMENTS + len(buffers)
        record["length"], record["most_threads"] = (
            len(template),
            max(sum(sizes) // WORTH_A_SLEEPING_THREAD, 1),
        )
        record["key"], record["next"] = self.key, _GLOBALS["recipes"]
        _GLOBALS["recipes"] = address_of(record)

    def _stand_in(self, is_result: bool, index: int, length: int, dtype: str) -> View:
        """A view whose negative address marks the word that will hold a buffer's."""
        self._buffers.append((is_result, index, length, 0))
        return View(-len(self._buffers), (length,), (ITEMSIZE[dtype],), dtype, "cpu")


_recipe = cache(_Recipe)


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
