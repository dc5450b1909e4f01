"""Runs programs on leaves in jax.numpy. Arrays keep their shape, and so their sharding."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from adamite.engines.frame import ArrayOps, Frame
from adamite.engines.replay import replay
from adamite.engines.stages import Reduction, stages_of
from adamite.formats.base import decode_slots, encode_slots
from adamite.formats.floats import Floats
from adamite.ops import Array, Ops, Reducer
from adamite.program import Outcome, Program, noise_at
from adamite.rules.base import quotient
from adamite.spec import Dims, StateSpec

Arrays = Mapping[str, Array]


class JaxOps(ArrayOps):
    def sqrt(self, x: Array) -> Array:
        return jnp.sqrt(x)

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

    def reduce_dims(self, op: Reducer, x: Array, dims: Dims) -> Array:
        x = self.cast(x, "float64")
        if op == "max":
            return x.max(dims, keepdims=True, initial=-jnp.inf)
        return (x * x if op == "squares" else x).sum(dims, keepdims=True)


class _PairOps(JaxOps):
    """For complex numbers, as neighbouring pairs."""

    def square(self, x: Array) -> Array:
        pairs = (x * x).reshape(*x.shape[:-1], x.shape[-1] // 2, 2)
        return jnp.broadcast_to(pairs.sum(-1, keepdims=True), pairs.shape).reshape(x.shape)

    def modulus(self, x: Array) -> Array:
        return jnp.sqrt(self.square(x))

    def sign(self, x: Array) -> Array:
        return quotient(self, x, self.modulus(x)) if x.ndim else super().sign(x)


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
        frame, wide = Frame(XP, weight.shape, program.blocked), weight.astype(program.precision)
        starts = {slot.name: initial.get(slot.name, 0) for slot in program.slots}
        values = {
            k: frame.to_lanes(wide if isinstance(x, str) else jnp.zeros_like(wide) + x)
            for k, x in starts.items()
        }
        stored = encode_slots(XP, program.slots, values, noise_at(XP, frame.position(weight), 0))
        state |= {
            o.name: frame.unload(stored[o.name], o) for o in program.state if o.name in stored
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
def run(
    way: Way,
    program: Program,
    stop: int,
    coefficients: Arrays,
    overall: Sequence[Array],
    leaf: Leaf,
) -> Result | dict[int, Array]:
    """Run the stages up to `stop`, given the earlier ones' reductions over all leaves.

    Unless that stage is the last, it gives this leaf's part of its own, by column.
    """
    xp, kinds = _PairOps() if jnp.iscomplexobj(leaf.gradient) else XP, leaf
    if not way.rounded:
        program, leaf = _unrounded(program, leaf)
    arrays = {
        **leaf.state,
        "gradient": XP.real(leaf.gradient),
        "weight": leaf.weight if leaf.weight is None else XP.real(leaf.weight),
    }
    frame = Frame(xp, arrays["gradient"].shape, program.blocked, paired=xp is not XP)
    apply = Frame.apply if way.whole_step else _update
    found: dict[Reduction, Array] = {}

    def known(each: Reduction) -> Array:
        return overall[each.column] if each.over == "all" else found[each]

    for stage in range(stop + 1):
        gathered, outcome = replay(
            xp,
            frame,
            program,
            stage,
            known,
            None,
            lambda ops: apply(frame, ops, program, coefficients, arrays),
        )
        found |= gathered
    if outcome is None:
        return {each.column: x for each, x in gathered.items() if each.over == "all"}
    new = outcome.arrays | {name: outcome.scalars[name] for name in scalars_in_state(program)}
    dtype = kinds.weight.dtype if way.whole_step else _update_dtype(program, kinds)
    value, shared = (
        _like(new.pop("weight"), dtype),
        {k: outcome.reports[k] for k in program.rule.shared},
    )
    return Result(
        value, {k: jnp.astype(new.get(k, old), old.dtype) for k, old in kinds.state.items()}, shared
    )


def _update(
    frame: Frame, xp: Ops, program: Program, coefficients: Arrays, arrays: Arrays
) -> Outcome:
    stored = {o.name: frame.load(arrays[o.name], o) for o in program.state}
    old = decode_slots(xp, program.slots, stored, program.precision)
    g, w = (
        x if x is None else frame.to_lanes(x.astype(program.precision))
        for x in (arrays["gradient"], arrays["weight"])
    )
    descent, outcome = program.descend(xp, coefficients, w, g, old)
    noise = program.noise(xp, frame.position(g), coefficients["step"])
    new = encode_slots(xp, program.slots, outcome.arrays, noise)
    kept = {o.name: frame.unload(new[o.name], o) for o in program.state if o.name in new}
    return outcome._replace(arrays=kept | {"weight": frame.from_lanes(-descent)})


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
    way: Way, programs: Sequence[Program], coefficients: Sequence[Arrays], leaves: Sequence[Leaf]
) -> list[Result]:
    """Step these leaves, which are all that have a gradient."""
    stages, given = (
        stages_of(programs[0], True),
        list(zip(programs, coefficients, leaves, strict=True)),
    )
    overall: list[Array] = []
    for each in stages.overall:
        if each.column == 0 or each.stage != stages.overall[each.column - 1].stage:
            parts = [
                run(way, p, each.stage, c, overall[: each.column], leaf) for p, c, leaf in given
            ]
        values = jnp.stack([part[each.column] for part in parts])
        overall.append(values.max() if each.op == "max" else values.sum())
    return [run(way, p, len(stages.stages) - 1, c, overall, leaf) for p, c, leaf in given]
