"""Compiles each kind of kernel for a real GPU, without one. Prints what the AdamW kernels use."""

import json
import re
import subprocess
import sys
from tempfile import NamedTemporaryFile

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from adamite import rules
from adamite.engines.stages import stages_of
from adamite.engines.triton import kernels, source
from adamite.ops import FLOATS, ITEMSIZE
from adamite.spec import Settings

TYPES = {"table": "*i64", "gradients": "*i64", "target": "*i64", "row_of_tile": "*i32"}
TYPES |= dict.fromkeys(("width", "rows", "part_count", "total_count", "pooled"), "i32")
TYPES |= dict.fromkeys(
    ("scale", "overall", "numbers", "uniforms", "sums", "parts", "totals"), "*fp64"
)
A_THREAD = source.TILE // (32 * source.WARPS)  # elements


def program(rule, weight="float32", bits=None, residual_bits=8, **settings):
    chosen = Settings(rule, state_bits=bits, residual_bits=residual_bits, **settings)
    return chosen.program(weight, 10**6)


ADAMW = {
    f"{weight}{label}": program(rules.Adam(), weight, bits, decay="decoupled")
    for weight in ("float32", "bfloat16")
    for bits, label in ((None, ""), (8, ", 8-bit"))
}
OTHERS = [
    program(rules.Adam(amsgrad=True), "float64", averaged=True),
    program(rules.NAdam(), "bfloat16"),
    program(rules.RAdam(), "float16", 8, residual_bits=16),
    program(rules.Adamax(), "bfloat16", 8, residual_bits=0),
    program(rules.Adopt(), bits=16),
    program(rules.Adagrad()),
    program(rules.Adam(), "bfloat16", 4),
    program(rules.Adafactor()),
    program(rules.Lamb(cautious=True), decay="own", clips=True),
    program(rules.Prodigy(momentum=True, slice_p=11), bits=8),
    program(rules.Lion(), "bfloat16", 8),
    program(rules.RMSprop(centered=True, momentum=True), bits=8, decay="coupled"),
    program(rules.SGD(momentum=True, nesterov=True)),
]


def built(kernel, target, options=kernels.SMALL):
    signature = {name: TYPES.get(name, "i64") for name in kernel.arg_names}
    return triton.compile(ASTSource(kernel, signature), target=target, options=dict(options)).asm


def usage(asm):
    """A thread's registers, and the bytes that it spills."""
    with NamedTemporaryFile() as file:
        file.write(asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name]
        text = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    found = {name: int(number) for name, number in re.findall(r"(\w+):(\d+)", text)}
    return {"registers": found["REG"], "spilled": found["STACK"] + found["LOCAL"]}


def wide_bytes(ptx, kind):
    """What a thread moves in accesses of 8 bytes or more."""
    accesses = re.findall(rf"{kind}\.global\S*\.v(\d)\.b(\d+)", ptx)
    return sum(n for count, bits in accesses if (n := int(count) * int(bits) // 8) >= 8)


def check(each, target):
    """Gives the last stage's elementwise kernel."""
    *earlier, last = range(len(stages_of(each, True).stages))
    for stage in earlier:
        built(kernels.elementwise(each, stage), target, kernels.ELEMENTWISE)
        built(kernels.join_tiles(each, stage), target)
    built(kernels.prepare(each, last), target)
    asm = built(kernels.elementwise(each, last), target, kernels.ELEMENTWISE)
    if target.backend == "hip":
        assert re.search("(global|buffer)_load_dwordx", asm["amdgcn"]), each
        return asm
    sizes = [ITEMSIZE[o.dtype] for o in each.operands if not o.per_block and o.every == 1]
    assert wide_bytes(asm["ptx"], "ld") >= A_THREAD * sum(sizes), each
    assert wide_bytes(asm["ptx"], "st") >= A_THREAD * sum(sizes[1:]), each
    assert not re.search(r"(sqrt|div)\.(approx|full)\S*\.f32", asm["ptx"]), each
    assert usage(asm)["spilled"] <= 16, each  # AdamW may spill none: see test_triton.py
    return asm


def check_norm(dtype, target):
    norm = kernels.elementwise(program(rules.SGD(), dtype, clips=True), 0)
    ptx = built(norm, target, kernels.ELEMENTWISE)["ptx"]
    assert wide_bytes(ptx, "ld") >= A_THREAD * ITEMSIZE[dtype]
    # That is a few for each of the two branches, and none for each element.
    assert dtype == "float64" or len(re.findall(r"(add|mul|fma|cvt)\S*\.f64", ptx)) <= 12


if __name__ == "__main__":
    name, *wanted = sys.argv[1:]
    is_amd = name.startswith("gfx")
    target = GPUTarget("hip", name, 64) if is_amd else GPUTarget("cuda", int(name[3:]), 32)
    compiled = {title: check(each, target) for title, each in ADAMW.items()}
    check(program(rules.Adam(), clips=True), target)
    built(kernels.write_words(), target)
    for each in OTHERS if wanted else ():
        check(each, target)
    for dtype in () if is_amd else FLOATS:
        check_norm(dtype, target)
    print(json.dumps({title: is_amd or usage(asm) for title, asm in compiled.items()}))
