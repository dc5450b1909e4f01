"""Runs programs on leaves in jax.numpy. Arrays keep their shape, and so their sharding."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from adamite.engines.portable.evaluate import is_number
from adamite.engines.portable.frame import Frame
from adamite.engines.portable.stage import Prepared, listing_of
from adamite.engines.stages import SCALE, Cell, Reduction, stages_of
from adamite.formats.floats import Floats
from adamite.ops import Array, Operand
from adamite.optax import landing, sharding
from adamite.optax.arrays import XP
from adamite.optax.storage import Arrays, by_operand, by_slot
from adamite.program import Program


class Leaf(NamedTuple):
    gradient: Array
    weight: Array  # may be None for an update
    state: Arrays


class Result(NamedTuple):
    value: Array  # the new weight, or what to add to the old
    state: dict[str, Array]
    shared: dict[str, Array]


class Way(NamedTuple):
    """How a leaf is run."""

    whole_step: bool  # or only the update
    rounded: bool = True  # or with ordinary casts, to take derivatives of


@partial(jax.jit, static_argnums=(0, 1, 2))  # so that leaves of one shape are traced once
def _run_stage(
    program: Program, stage: int, fixed: Any, uniforms: Mapping[int, Array], arrays: Arrays
) -> tuple[dict[str, Array], dict[Reduction, Array]]:
    """The arrays that change, and the leaf's part of each reduction.

    `fixed` has the uniforms that are known to be 0 or 1, which spare an operation.
    """
    gradient, listed = arrays["gradient"], {name: [x] for name, x in arrays.items()}
    frame = Frame(
        XP,
        gradient.shape,
        program.blocked,
        gradient,
        paired=program.paired,
        line_dims=program.rule.line_dims,
    )
    outputs, sums = listing_of(program, stage).run(XP, frame, listed, {**dict(fixed), **uniforms})
    operands = {o.name: o for o in (*program.operands, Operand("update", program.precision))}
    return {name: frame.unloaded(x, operands[name]) for name, x in outputs.items()}, sums


class _Stepping:
    """One leaf on its way through the stages."""

    def __init__(self, way: Way, program: Program, leaf: Leaf) -> None:
        self._way, self._given = way, leaf
        if not way.rounded:
            program, leaf = _unrounded(program, leaf)
        paired, updates = bool(jnp.iscomplexobj(leaf.gradient)), not way.whole_step
        self.program = replace(program, gradient=program.precision, paired=paired, updates=updates)
        self._scalars = {name: leaf.state[name] for name in program.rule.scalars}
        self._arrays = by_operand(program, leaf.state) | {"gradient": XP.real(leaf.gradient)}
        if leaf.weight is not None:
            self._arrays["weight"] = XP.real(leaf.weight)
        if "checksum" in leaf.state:
            residual, checksum = leaf.state["residual"], leaf.state["checksum"]
            self._arrays["residual"] = landing.if_expected(residual, leaf.weight, checksum)
        self._totals: dict[int, Array] = {}

    def read(self, common: Mapping[Any, Array], cell: Cell) -> Array:
        if cell.table == "scalars":
            name = [*self.program.scalars][cell.column]
            return XP.cast(self._scalars.get(name, common.get(name)), "float64")
        if cell.table == "totals":
            return self._totals[cell.column]
        return common[self.program.numbers[cell.column] if cell.table == "numbers" else cell]

    def run(
        self, stage: int, common: Mapping[Any, Array], alike: dict[Program, Prepared]
    ) -> dict[Reduction, Array]:
        """Gives its reductions. `alike` has what other leaves have prepared for the stage."""
        program, listing = self.program, listing_of(self.program, stage)
        if self._totals or self._scalars or program not in alike:
            alike[program] = listing.prepare(XP, partial(self.read, common))
        self._prepared = prepared = alike[program]
        fixed = {k: x for k, x in prepared.uniforms.items() if is_number(x) and x in (0, 1)}
        traced = {k: x for k, x in prepared.uniforms.items() if k not in fixed}
        arrays = {k: x for k, x in self._arrays.items() if k in (*listing.reads, "gradient")}
        self._outputs, sums = _run_stage(program, stage, (*fixed.items(),), traced, arrays)
        self._totals |= {each.column: x for each, x in sums.items() if each.over == "tensor"}
        self._arrays |= {each.operand.name: x for each, x in sums.items() if each.is_line}
        return sums

    def result(self) -> Result:
        (_, weight, old), program, outputs = self._given, self.program, self._outputs
        is_complex = [name for name, x in old.items() if x.dtype.kind == "c"]
        new = by_slot(program, self._arrays | outputs, is_complex) | self._prepared.scalars
        dtype = weight.dtype if self._way.whole_step else _update_dtype(program, self._given)
        if self._way.whole_step:
            value = _like(outputs["weight"], dtype)
        elif program.residual_bits:
            value = landing.update_towards(outputs["weight"], weight, outputs["update"], dtype)
            if "checksum" in old:
                new["checksum"] = landing.checksum(landing.applied(weight, value), old["checksum"])
        else:
            value = _like(outputs["update"], dtype)
        state = {name: jnp.astype(new.get(name, x), x.dtype) for name, x in old.items()}
        shared = {k: XP.cast(self._prepared.reports[k], "float64") for k in program.rule.shared}
        return Result(value, state, shared)


def _like(x: Array, dtype: Any) -> Array:
    return (lax.complex(x[..., 0], x[..., 1]) if dtype.kind == "c" else x).astype(dtype)


def _update_dtype(program: Program, leaf: Leaf) -> Any:
    """As in optax, where the gradient is promoted by the moments and weights that it meets."""
    met = [program.weight] if leaf.weight is None else [leaf.weight.dtype]
    return jnp.result_type(leaf.gradient.dtype, *met * bool(program.formats or program.decay))


def _unrounded(program: Program, leaf: Leaf) -> tuple[Program, Leaf]:
    if program.blocked:
        raise ValueError(
            "8- or 4-bit state has no derivative: use state_bits=16 or 32 under jax.grad"
        )
    wide = program.precision

    def widened(x: Array) -> Array:
        return x if x is None or jnp.iscomplexobj(x) else x.astype(wide)

    formats = (Floats(wide, False),) * len(program.formats)
    plain = replace(
        program, formats=formats, weight=wide, gradient=wide, residual_bits=0, carrier=None
    )
    state = {k: leaf.state[k] for k in (*program.rule.scalars, *(o.name for o in program.lines))}
    state |= {slot.name: widened(leaf.state[slot.name]) for slot in program.slots}
    return plain, Leaf(widened(leaf.gradient), widened(leaf.weight), state)


def run_all(
    way: Way, programs: Sequence[Program], numbers: Arrays, count: Array, leaves: Sequence[Leaf]
) -> list[Result]:
    """Step these leaves, which are all that have a gradient."""
    fixed, traced = _split(numbers, count)

    def run(traced: Arrays, leaves: Sequence[Leaf]) -> list[Result]:
        steppings = [_Stepping(way, *pair) for pair in zip(programs, leaves, strict=True)]
        count = max(len(stages_of(program, True).stages) for program in programs)
        _through_stages(steppings, {**fixed, **traced}, count)
        return [each.result() for each in steppings]

    shared = dict.fromkeys(programs[0].rule.shared, count)
    like = [Result(leaf.gradient, dict(leaf.state), shared) for leaf in leaves]
    placed = sharding.freely(run, like, any(program.blocked for program in programs))
    return list(placed(traced, leaves))


def before_last_stage(
    programs: Sequence[Program], numbers: Arrays, count: Array, leaves: Sequence[Leaf]
) -> tuple[dict[Cell, Array], dict[str, Array]]:
    """The reductions over all leaves, and the new shared scalars. There may be no others."""
    fixed, traced = _split(numbers, count)
    common, stages = fixed | traced, stages_of(programs[0], True)
    steppings = [_Stepping(Way(True), *pair) for pair in zip(programs, leaves, strict=True)]
    _through_stages(steppings, common, last := len(stages.stages) - 1)
    listing = listing_of(programs[0], last)
    reports = listing.prepare(XP, partial(steppings[0].read, common), whole=False).reports
    cells = (Cell("common", 1 + each.column) for each in stages.overall)
    shared = {name: XP.cast(reports[name], "float64") for name in programs[0].rule.shared}
    return {cell: common[cell] for cell in cells}, shared


def _split(numbers: Arrays, count: Array) -> tuple[dict[Any, Array], dict[str, Array]]:
    """What is known on the host, and what is traced."""
    fixed = {k: np.float64(x) for k, x in numbers.items() if isinstance(x, int | float)}
    traced = {k: XP.cast(x, "float64") for k, x in numbers.items() if k not in fixed}
    return {**fixed, SCALE: np.float64(1)}, traced | {"step": count}


def _through_stages(steppings: Sequence[_Stepping], common: dict[Any, Array], count: int) -> None:
    """Run the first `count`, and add their reductions over all leaves to `common`."""
    stages = [stages_of(each.program, True) for each in steppings]
    for stage in range(count):
        alike: dict[Program, Prepared] = {}
        due = (each for each, own in zip(steppings, stages, strict=True) if stage < len(own.stages))
        parts = [each.run(stage, common, alike) for each in due]
        for each in (x for x in stages[0].overall if x.stage == stage):
            values = jnp.stack([part[each] for part in parts])
            common[Cell("common", 1 + each.column)] = (
                values.max() if each.op == "max" else values.sum()
            )
