"""Runs programs on leaves in jax.numpy. Arrays keep their shape, and so their sharding."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from adamite.engines.portable.arrays import ArrayOps
from adamite.engines.portable.evaluate import is_number
from adamite.engines.portable.frame import Frame
from adamite.engines.portable.stage import Prepared, listing_of
from adamite.engines.stages import SCALE, Cell, Reduction, stages_of
from adamite.formats.base import encode_slots
from adamite.formats.floats import Floats
from adamite.ops import Array, Operand
from adamite.program import Program, noise_at
from adamite.spec import Dims, StateSpec

Arrays = Mapping[str, Array]


class JaxOps(ArrayOps):
    def sqrt(self, x: Array) -> Array:
        return jnp.sqrt(x)

    def exp(self, x: Array) -> Array:
        return jnp.exp(x)

    def expm1(self, x: Array) -> Array:
        return jnp.expm1(x)

    def upload(self, x: Array, like: Array) -> Array:
        return self.cast(x, x.dtype.name)

    def where(self, condition: Array, a: Array, b: Array) -> Array:
        return jnp.where(condition, a, b)

    def cast(self, x: Array, dtype: str) -> Array:
        return jnp.asarray(x, jax.dtypes.canonicalize_dtype(dtype))

    def bitcast(self, x: Array, dtype: str) -> Array:
        return lax.bitcast_convert_type(x, dtype)

    def dtype(self, x: Array) -> str:
        return str(x.dtype.name)

    def block_max(self, x: Array) -> Array:
        return x.max(-1, keepdims=True)

    def block_min(self, x: Array) -> Array:
        return x.min(-1, keepdims=True)

    def maximum(self, a: Array, b: Array) -> Array:
        return jnp.maximum(a, b)

    def minimum(self, a: Array, b: Array) -> Array:
        return jnp.minimum(a, b)

    def real(self, x: Array) -> Array:
        return jnp.stack([x.real, x.imag], -1) if jnp.iscomplexobj(x) else x

    def permute(self, x: Array, order: Dims) -> Array:
        return x.transpose(order)

    def padded(self, x: Array, length: int) -> Array:
        return jnp.pad(x, (0, length - len(x)))

    def positions(self, start: int, shape: Dims, like: Array) -> Array:
        position = jnp.zeros((), "int32")
        for dim, length in enumerate(shape):
            position = position * length + lax.broadcasted_iota("int32", shape, dim)
        return position + start

    def broadcast(self, x: Array, shape: Dims) -> Array:
        return jnp.broadcast_to(x, shape)

    def reduce_dims(self, op: str, x: Array, dims: Dims) -> Array:
        x = self.cast(x, "float64")
        return (
            x.max(dims, keepdims=True, initial=-jnp.inf)
            if op == "max"
            else x.sum(dims, keepdims=True)
        )


XP = JaxOps()


def _like(x: Array, dtype: Any) -> Array:
    return (lax.complex(x[..., 0], x[..., 1]) if dtype.kind == "c" else x).astype(dtype)


def scalars_in_state(program: Program) -> dict[str, float]:
    """Those that each leaf keeps. The step count is kept once for all."""
    return dict(program.rule.scalars)


def spec_of(program: Program, x: Array) -> StateSpec:
    shape = x.shape + (2,) * (x.dtype.kind == "c")
    return StateSpec(program, shape, tuple(range(len(shape))))


def initial_state(program: Program, weight: Array, initial: Mapping[str, Any]) -> dict[str, Array]:
    """`initial` has the starting value of any slot that does not start from zero."""
    spec, weight = spec_of(program, weight), XP.real(weight)
    state = {
        name: jnp.zeros_like(weight, dtype) if shape == weight.shape else jnp.zeros(shape, dtype)
        for name, (shape, dtype) in spec.arrays().items()
    }
    if initial:
        frame, wide = (
            Frame(XP, weight.shape, program.blocked, weight),
            weight.astype(program.precision),
        )
        starts = {slot.name: initial.get(slot.name, 0) for slot in program.slots}
        values = {
            k: frame.to_lanes(wide if isinstance(x, str) else jnp.zeros_like(wide) + x)
            for k, x in starts.items()
        }
        stored = encode_slots(XP, program.slots, values, noise_at(XP, frame.position(), 0))
        state |= {
            o.name: frame.unloaded(stored[o.name], o) for o in program.state if o.name in stored
        }
    return state | {name: XP.cast(x, "float64") for name, x in scalars_in_state(program).items()}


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

    whole_step: bool  # or only the update, which leaves a residual as it is
    rounded: bool = True  # or with ordinary casts, to take derivatives of


@partial(jax.jit, static_argnums=(0, 1, 2))  # so that leaves of one shape are traced once
def _run_stage(
    program: Program, stage: int, fixed: Any, uniforms: Mapping[int, Array], arrays: Arrays
) -> tuple[dict[str, Array], dict[Reduction, Array]]:
    """The arrays that change, and the leaf's part of each reduction.

    `fixed` has the uniforms that are known to be 0 or 1, which spare an operation.
    """
    gradient, listed = arrays["gradient"], {name: [x] for name, x in arrays.items()}
    frame = Frame(XP, gradient.shape, program.blocked, gradient, paired=program.paired)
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
        self._scalars = {name: leaf.state[name] for name in scalars_in_state(program)}
        self._arrays = {o.name: leaf.state[o.name] for o in program.state}
        self._arrays["gradient"] = XP.real(leaf.gradient)
        if leaf.weight is not None:
            self._arrays["weight"] = XP.real(leaf.weight)
        self._totals: dict[int, Array] = {}

    def run(
        self, stage: int, common: Mapping[Any, Array], alike: dict[Program, Prepared]
    ) -> dict[Reduction, Array]:
        """Gives its reductions. `alike` has what other leaves have prepared for the stage."""
        program, listing = self.program, listing_of(self.program, stage)

        def read(cell: Cell) -> Array:
            if cell.table == "scalars":
                return XP.cast(
                    {**common, **self._scalars}[[*program.scalars][cell.column]], "float64"
                )
            if cell.table == "totals":
                return self._totals[cell.column]
            return common[program.numbers[cell.column] if cell.table == "numbers" else cell]

        if self._totals or self._scalars or program not in alike:
            alike[program] = listing.prepare(XP, read)
        self._prepared = prepared = alike[program]
        fixed = {k: x for k, x in prepared.uniforms.items() if is_number(x) and x in (0, 1)}
        traced = {k: x for k, x in prepared.uniforms.items() if k not in fixed}
        arrays = {k: x for k, x in self._arrays.items() if k in (*listing.reads, "gradient")}
        self._outputs, sums = _run_stage(program, stage, (*fixed.items(),), traced, arrays)
        self._totals |= {each.column: x for each, x in sums.items() if each.over == "tensor"}
        self._arrays |= {each.operand.name: x for each, x in sums.items() if each.is_line}
        return sums

    def result(self) -> Result:
        leaf, program = self._given, self.program
        new = self._outputs | self._prepared.scalars
        if self._way.whole_step:
            value = _like(new["weight"], leaf.weight.dtype)
        else:
            value = _like(new["update"], _update_dtype(program, leaf))
        state = {k: jnp.astype(new.get(k, old), old.dtype) for k, old in leaf.state.items()}
        shared = {k: XP.cast(self._prepared.reports[k], "float64") for k in program.rule.shared}
        return Result(value, state, shared)


def _update_dtype(program: Program, leaf: Leaf) -> Any:
    """As in optax, where the gradient is promoted by the moments and weights that it meets."""
    met = [program.weight] if leaf.weight is None else [leaf.weight.dtype]
    return jnp.result_type(leaf.gradient.dtype, *met * bool(program.formats or program.decay))


def _unrounded(program: Program, leaf: Leaf) -> tuple[Program, Leaf]:
    if program.blocked:
        raise ValueError("8-bit state has no derivative: use state_bits=16 or 32 under jax.grad")
    wide = program.precision

    def widened(x: Array) -> Array:
        return x if x is None or jnp.iscomplexobj(x) else x.astype(wide)

    formats = (Floats(wide, False),) * len(program.formats)
    plain = replace(program, formats=formats, weight=wide, gradient=wide, residual_bits=0)
    slots = {slot.name: widened(leaf.state[slot.name]) for slot in program.slots}
    return plain, Leaf(widened(leaf.gradient), widened(leaf.weight), slots)


def run_all(
    way: Way, programs: Sequence[Program], numbers: Arrays, count: Array, leaves: Sequence[Leaf]
) -> list[Result]:
    """Step these leaves, which are all that have a gradient."""
    common: dict[Any, Array] = {"step": count, SCALE: np.float64(1)}
    common |= {
        k: np.float64(x) if isinstance(x, int | float) else XP.cast(x, "float64")
        for k, x in numbers.items()
    }
    stages = stages_of(programs[0], True)
    steppings = [_Stepping(way, *pair) for pair in zip(programs, leaves, strict=True)]
    for stage in range(len(stages.stages)):
        alike: dict[Program, Prepared] = {}
        parts = [each.run(stage, common, alike) for each in steppings]
        for each in (x for x in stages.overall if x.stage == stage):
            values = jnp.stack([part[each] for part in parts])
            common[Cell("common", 1 + each.column)] = (
                values.max() if each.op == "max" else values.sum()
            )
    return [each.result() for each in steppings]
