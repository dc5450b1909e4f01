"""Compiles each kind of kernel for real GPUs, without one. Prints how many it checked."""

import re
import sys

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from adamite import rules
from adamite.engines.stages import stages_of
from adamite.engines.triton import kernels
from adamite.formats.choice import format_for
from adamite.ops import FLOATS, ITEMSIZE
from adamite.program import Program

TYPES = {"table": "*i64", "gradients": "*i64", "target": "*i64", "row_of_tile": "*i32"}
TYPES |= {"width": "i32", "rows": "i32", "part_count": "i32", "total_count": "i32"} | dict.fromkeys(
    ("common", "numbers", "uniforms", "sums", "parts", "totals"), "*fp64"
)


def program(rule, weight="float32", bits=None, **options):
    formats = tuple(format_for(slot, weight, 10**6, bits) for slot in rule.slots)
    return Program(rule, formats, weight, weight, **options)


PROGRAMS = [
    program(rules.Adam(), decay="decoupled"),
    program(rules.Adam(amsgrad=True), "float64", averaged=True),
    program(rules.Adam(), bits=8, decay="coupled"),
    program(rules.NAdam(), "bfloat16", residual_bits=8),
    program(rules.RAdam(), "float16", 8, residual_bits=16),
    program(rules.Adamax(), "bfloat16", 8),
    program(rules.Adopt(), bits=16),
    program(rules.Adagrad()),
    program(rules.Lamb(cautious=True), decay="own", clips=True),
    program(rules.Lion(), "bfloat16", 8),
    program(rules.RMSprop(centered=True, momentum=True), bits=8),
    program(rules.SGD(momentum=True, nesterov=True)),
]


def ptx(kernel, capability):
    signature = {name: TYPES.get(name, "i64") for name in kernel.arg_names}
    target = GPUTarget("cuda", capability, 32)
    compiled = triton.compile(ASTSource(kernel, signature), target=target, options=kernels.OPTIONS)
    return compiled.asm["ptx"]


def wide_accesses(text, kind):
    return len(re.findall(rf"{kind}\.global\S*\.(v4\.b32|v2\.b64)", text))


if __name__ == "__main__":
    capability = int(sys.argv[1])
    for each in PROGRAMS:
        *earlier, last = range(len(stages_of(each, True).stages))
        for stage in earlier:
            assert wide_accesses(ptx(kernels.elementwise(each, stage), capability), "ld") >= 4, each
            assert "st.global" in ptx(kernels.join_tiles(each, stage), capability)
        text = ptx(kernels.elementwise(each, last), capability)
        # A thread has 16 elements, so each byte of an element takes one 16-byte access.
        sizes = [ITEMSIZE[operand.dtype] for operand in each.operands if not operand.per_block]
        assert wide_accesses(text, "ld") >= sum(sizes), each
        assert wide_accesses(text, "st") >= sum(sizes[1:]), each
        assert not re.search(r"(sqrt|div)\.(approx|full)\S*\.f32", text), each
        assert "st.global" in ptx(kernels.prepare(each, last), capability)
    for dtype in FLOATS:
        norm = kernels.elementwise(program(rules.SGD(), dtype, clips=True), 0)
        assert wide_accesses(ptx(norm, capability), "ld") >= ITEMSIZE[dtype]
    assert "st.global" in ptx(kernels.write_words(), capability)
    print(len(PROGRAMS))
