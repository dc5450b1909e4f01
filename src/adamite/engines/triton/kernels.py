"""The Triton kernels for a program. Triton compiles each on its first launch."""

import linecache
import re
from functools import cache
from hashlib import sha256
from typing import Any

import triton
import triton.language as tl

from adamite.engines.trace import trace_advance, trace_squares, trace_step
from adamite.engines.triton import source
from adamite.program import Program

OPTIONS = {"num_warps": 4, "enable_fp_fusion": True}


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
def step(program: Program) -> Any:
    return _define(source.span(trace_step(program)))


@cache
def advance(program: Program) -> Any:
    return _define(source.advance(trace_advance(program), len(program.operands)))


@cache
def squares(dtype: str) -> Any:
    return _define(source.span(trace_squares(dtype)))


@cache
def write_words() -> Any:
    return _define(source.write_words())
