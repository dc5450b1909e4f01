"""Runs the CPU engine inside an XLA computation, in place, many leaves to a call."""

import ctypes
import re
import warnings
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import llvmlite.binding as llvm
import numpy as np

from adamite import rules
from adamite.engines.cpu import worker
from adamite.engines.cpu.native import address_of, compiled, keep_for_ever
from adamite.ops import Array
from adamite.optax import handler, sharding
from adamite.optax.leaf import Leaf, Result
from adamite.optax.pieces import Pieces, cut_like, joined
from adamite.optax.template import SYMBOLS, Part, template
from adamite.program import Program
from adamite.spec import Settings

_TARGET = "adamite_step"
_MOST_LEAVES = 32  # XLA's time to compile a call grows with the square of its in-place arrays
_BAD_API = ctypes.create_string_buffer(b"adamite does not know this version of XLA's FFI")
_BAD_CALL = ctypes.create_string_buffer(b"this adamite step was not traced in this process")
_GLOBALS = np.zeros(1, handler.GLOBALS)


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
    _GLOBALS["symbols"] = address_of(SYMBOLS)
    _GLOBALS["work"] = compiled(worker.work).address
    _GLOBALS["help"] = compiled(handler.help_out).address
    _GLOBALS["bad_api"], _GLOBALS["bad_call"] = map(ctypes.addressof, (_BAD_API, _BAD_CALL))
    keep_for_ever(_GLOBALS, _BAD_API, _BAD_CALL)
    capsule = jax.ffi.pycapsule(compiled(handler.handle).call)
    jax.ffi.register_ffi_target(_TARGET, capsule, platform="cpu")


def step(
    programs: Sequence[Program],
    fixed: Mapping[str, float],
    traced: Mapping[Any, Array],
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


def _step_whole(call: Any, programs: Sequence[Program], leaves: Sequence[Any]) -> list[Any]:
    gradients, weights, states = zip(*leaves, strict=True)
    parts = [Part(program, weights[k].size, k) for k, program in enumerate(programs)]
    stepped = zip(*call(parts, gradients, weights, states), strict=True)
    return [Result(weight, state, {}) for weight, state in stepped]


def _step_pieces(call: Any, program: Program, leaf: Leaf) -> Result:
    if program.blocked:  # its blocks straddle the pieces
        return cut_like(_step_whole(call, [program], [joined(leaf)])[0], leaf)
    gradient, weight, state = leaf
    places = zip(weight.arrays, weight.offsets, strict=False)
    parts, stepped = [Part(program, x.size, 0, offset) for x, offset in places], []
    for start in range(0, len(parts), _MOST_LEAVES):
        some = slice(start, start + _MOST_LEAVES)
        weights, (state,) = call(parts[some], gradient.arrays[some], weight.arrays[some], [state])
        stepped += weights
    return Result(Pieces(stepped), dict(state), {})


def _call(
    fixed: Mapping[str, float],
    traced: Mapping[Any, Array],
    count: Array,
    parts: Sequence[Part],
    gradients: Sequence[Array],
    weights: Sequence[Array],
    states: Sequence[Mapping[str, Array]],
) -> tuple[list[Array], list[dict[str, Array]]]:
    lengths = tuple(
        (k, name, x.size) for k, state in enumerate(states) for name, x in state.items()
    )
    data, scratch_bytes = template(tuple(parts), lengths, tuple(fixed.items()), tuple(traced))
    written = [*weights, *(array for state in states for array in state.values())]
    shapes = [jax.ShapeDtypeStruct(array.shape, array.dtype) for array in written]
    first = handler.EXTRA_ARGUMENTS + len(parts)
    function = jax.ffi.ffi_call(
        _TARGET,
        [*shapes, jax.ShapeDtypeStruct((scratch_bytes,), np.uint8)],
        vmap_method="sequential",
        input_output_aliases={first + index: index for index in range(len(written))},
    )
    numbers = jnp.array([x.reshape(()) for x in traced.values()], dtype=float)
    stepped = function(count.astype("int32"), numbers, data, *gradients, *written)
    results = map(sharding.typed_like, stepped, written)
    return [next(results) for _ in weights], [{k: next(results) for k in state} for state in states]
