"""Steps leaves by the fastest means, and takes any derivative through jax.numpy."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from adamite.engines.stages import stages_of
from adamite.ops import HALVES, Array
from adamite.optax import ffi
from adamite.optax.leaf import Leaf, Result, Way, before_last_stage, run_all
from adamite.optax.pieces import cut_like, joined
from adamite.program import Program


def run(
    way: Way,
    portable: bool,
    programs: Sequence[Program],
    numbers: Mapping[str, Any],
    count: Array,
    leaves: Sequence[Leaf],
) -> list[Result]:
    fixed = {name: value for name, value in numbers.items() if isinstance(value, int | float)}
    traced = {name: jnp.asarray(value) for name, value in numbers.items() if name not in fixed}

    def in_numpy(way: Way, traced: Any, count: Array, leaves: Sequence[Leaf]) -> list[Result]:
        results = run_all(way, programs, fixed | traced, count, [*map(joined, leaves)])
        return [*map(cut_like, results, leaves)]

    def in_kernels(traced: Any, count: Array, leaves: Sequence[Leaf]) -> list[Result]:
        """A call has only a few leaves, so what concerns all of them is left to jax.numpy."""
        if not (programs[0].rule.shared or stages_of(programs[0], True).overall):
            return ffi.step(programs, fixed, traced, count, leaves)
        sums, shared = before_last_stage(programs, fixed | traced, count, [*map(joined, leaves)])
        results = ffi.step(programs, fixed, traced | sums, count, leaves)
        return [result._replace(shared=shared) for result in results]

    fastest: Any = partial(in_numpy, way)
    if (
        way.whole_step
        and not portable
        # With no formats to encode, XLA gains more by sharing work between the stages.
        and any(each.stochastic or not stages_of(each, True).overall for each in programs)
        and all(map(_suits_the_bridge, programs, leaves))
        and ffi.usable()
    ):
        fastest = in_kernels
    elif not any(
        p.gradient in HALVES or p.weight in HALVES or any(f.stochastic for f in p.formats)
        for p in programs
    ):
        return list(fastest(traced, count, leaves))

    def tangents(primals: Any, directions: Any) -> Any:
        smooth = partial(in_numpy, way._replace(rounded=False))
        return function(*primals), jax.jvp(smooth, primals, directions)[1]

    function = jax.custom_jvp(lambda *primals: fastest(*primals))
    function.defjvp(tangents)
    return function(traced, count, leaves)


def _suits_the_bridge(program: Program, leaf: Leaf) -> bool:
    """It steps real leaves, and passes none of their scalars but the count."""
    stages, rule = stages_of(program, True), program.rule
    if stages.needs_shape or rule.scalars or (stages.totals and (stages.overall or rule.shared)):
        return False
    return bool(leaf.gradient.dtype.kind != "c")
