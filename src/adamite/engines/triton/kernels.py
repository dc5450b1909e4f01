"""The Triton kernels for a program. Triton compiles each on its first launch."""

import linecache
import re
from functools import cache
from hashlib import sha256
from typing import Any

import triton
import triton.language as tl

from adamite.engines.stages import stages_of
from adamite.engines.triton import source
from adamite.program import Program

# The noise wraps round on purpose, which TRITON_DEBUG would take for a fault.
SMALL = {"num_warps": 2, "enable_fp_fusion": True, "sanitize_overflow": False}
ELEMENTWISE = SMALL | {"num_warps": source.WARPS}


@cache
def _define(text: str) -> Any:
    name, arguments = re.findall(r"def (\w+)\((.*)\):", text)[0]
    # Triton reads a kernel's source through linecache.
    path = f"<adamite {sha256(text.encode()).hexdigest()[:16]}>"
    linecache.cache[path] = len(text), None, text.splitlines(keepends=True), path
    scope: dict[str, Any] = {"tl": tl, "__name__": __name__}
    exec(compile(text, path, "exec"), scope)
    # No argument's value or alignment is worth another compilation.
    names = [argument.split(":")[0] for argument in arguments.split(", ")]
    return triton.jit(scope[name], do_not_specialize=names)


@cache
def prepare(program: Program, stage: int) -> Any:
    return _define(source.prepare(stages_of(program, True), stage))


@cache
def elementwise(program: Program, stage: int) -> Any:
    return _define(source.elementwise(stages_of(program, True), stage))


@cache
def join_tiles(program: Program, stage: int) -> Any:
    return _define(source.join_tiles(stages_of(program, True), stage))


@cache
def write_words() -> Any:
    return _define(source.write_words())
