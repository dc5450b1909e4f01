"""Runs a program on one leaf in jax.numpy. Arrays keep their shape, and so their sharding."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from math import prod

import jax
import jax.numpy as jnp
from jax import lax

from adamite.formats.base import encode_slots
from adamite.formats.blocks import scale_shape
from adamite.formats.floats import Floats
from adamite.ops import BLOCK, HALVES, Array, Operand, Ops
from adamite.program import Program, noise_at

Arrays = Mapping[str, Array]


class JaxOps(Ops):
    def sqrt(self, x: Array) -> Array:
        return jnp.sqrt(x)

    def where(self, condition: Array, a: Array, b: Array) -> Array:
        return jnp.where(condition, a, b)

    def cast(self, x: Array, dtype: str) -> Array:
        return jnp.asarray(x, jax.dtypes.canonicalize_dtype(dtype))

    def bitcast(self, x: Array, dtype: str) -> Array:
        return lax.bitcast_convert_type(x, dtype)

    def block_max(self, x: Array) -> Array:
        return x.max(-1, keepdims=True)

    def block_min(self, x: Array) -> Array:
        return x.min(-1, keepdims=True)

    def maximum(self, a: Array, b: Array) -> Array:
        return jnp.maximum(a, b)

    def minimum(self, a: Array, b: Array) -> Array:
        return jnp.minimum(a, b)


class _PairOps(JaxOps):
    """For complex numbers, as neighbouring pairs."""

    def square(self, x: Array) -> Array:
        pairs = (x * x).reshape(*x.shape[:-1], x.shape[-1] // 2, 2)
        return jnp.broadcast_to(pairs.sum(-1, keepdims=True), pairs.shape).reshape(x.shape)

    def modulus(self, x: Array) -> Array:
        return jnp.sqrt(self.square(x))


XP = JaxOps()


def real(x: Array) -> Array:
    return jnp.stack([x.real, x.imag], -1) if jnp.iscomplexobj(x) else x


def _like(x: Array, model: Array) -> Array:
    x = lax.complex(x[..., 0], x[..., 1]) if model.dtype.kind == "c" else x
    return x.astype(model.dtype)


class _Frame:
    """Moves arrays between their own shape and the one that a program computes in."""

    def __init__(self, program: Program, shape: tuple[int, ...]) -> None:
        self._shape, self._size = shape, prod(shape)
        self._lanes = (*scale_shape(shape), BLOCK) if program.blocked else shape

    def position(self) -> Array:
        position = jnp.zeros((), "int32")
        for dim, length in enumerate(self._lanes):
            position = position * length + lax.broadcasted_iota("int32", self._lanes, dim)
        return position

    def lanes(self, x: Array) -> Array:
        if padding := prod(self._lanes) - self._size:
            x = jnp.pad(x.ravel(), (0, padding))
        return x.reshape(self._lanes)

    def unlanes(self, x: Array) -> Array:
        return (x.ravel()[: self._size] if x.size > self._size else x).reshape(self._shape)

    def load(self, x: Array, operand: Operand) -> Array:
        x = x[..., None] if operand.per_block else self.lanes(x)
        if operand.dtype in HALVES:
            x = XP.bitcast(x, "int16")
        return x if jnp.issubdtype(x.dtype, jnp.floating) else x.astype("int32")

    def unload(self, x: Array, operand: Operand) -> Array:
        x = x[..., 0] if operand.per_block else self.unlanes(x)
        if operand.dtype in HALVES:
            return XP.bitcast(x.astype("int16"), operand.dtype)
        return x.astype(operand.dtype)


def initial_state(program: Program, weight: Array, initial: Arrays) -> dict[str, Array]:
    """`initial` has the starting value of any slot that does not start from zero."""
    weight, slots = real(weight), program.rule.slots
    state = {
        operand.name: jnp.zeros(scale_shape(weight.shape), operand.dtype)
        if operand.per_block
        else jnp.zeros_like(weight, operand.dtype)
        for operand in program.state
    }
    if initial:
        frame, zeros = _Frame(program, weight.shape), jnp.zeros_like(weight, program.precision)
        values = {slot.name: frame.lanes(zeros + initial.get(slot.name, 0)) for slot in slots}
        stored = encode_slots(XP, program.slots, values, noise_at(XP, frame.position(), 0))
        state |= {
            o.name: frame.unload(stored[o.name], o) for o in program.state if o.name in stored
        }
    return state


# These two are jitted so that leaves of one shape are traced once.


@partial(jax.jit, static_argnums=0)
def step(
    program: Program, coefficients: Arrays, gradient: Array, weight: Array, state: Arrays
) -> tuple[Array, dict[str, Array]]:
    """The new weight and state."""
    xp = _PairOps() if jnp.iscomplexobj(weight) else XP
    arrays = {**state, "gradient": real(gradient), "weight": real(weight)}
    frame = _Frame(program, arrays["weight"].shape)
    stored = {
        operand.name: frame.load(arrays[operand.name], operand) for operand in program.operands
    }
    new = program.apply(xp, coefficients, stored, frame.position())
    new = {o.name: frame.unload(new[o.name], o) for o in program.operands[1:]}
    return _like(new.pop("weight"), weight), new


@partial(jax.jit, static_argnums=0)
def update(
    program: Program, coefficients: Arrays, gradient: Array, weight: Array, state: Arrays
) -> tuple[Array, dict[str, Array]]:
    """What to add to the weight, and the new state. A residual is left as it is."""
    xp = _PairOps() if jnp.iscomplexobj(gradient) else XP
    frame = _Frame(program, real(gradient).shape)
    old = program.decode_slots(xp, {o.name: frame.load(state[o.name], o) for o in program.state})
    g, w = (
        x if x is None else frame.lanes(real(x).astype(program.precision))
        for x in (gradient, weight)
    )
    descent, slots = program.descend(xp, coefficients, w, g, old)
    noise = noise_at(xp, frame.position(), coefficients["step"], program.restarts)
    new = encode_slots(xp, program.slots, slots, noise)
    stored = {o.name: frame.unload(new[o.name], o) for o in program.state if o.name in new}
    model = jax.ShapeDtypeStruct((), _update_dtype(program, gradient))
    return _like(frame.unlanes(-descent), model), {**state, **stored}


def _update_dtype(program: Program, gradient: Array) -> Array:
    """As in optax, where the gradient is promoted by the moments and weights that it meets."""
    met = [program.weight] if program.formats or program.decay else []
    return jnp.result_type(gradient.dtype, *met)


def unrounded(
    run: Array,
    program: Program,
    coefficients: Arrays,
    gradient: Array,
    weight: Array,
    state: Arrays,
) -> tuple[Array, dict[str, Array]]:
    """`step` or `update` with ordinary casts for stochastic rounding, to take derivatives of."""
    if program.blocked:
        raise ValueError("8-bit state has no derivative: use state_bits=16 or 32 under jax.grad")
    wide = program.precision

    def widened(x: Array) -> Array:
        return x if x is None or jnp.iscomplexobj(x) else x.astype(wide)

    formats = (Floats(wide, False),) * len(program.formats)
    plain = replace(program, formats=formats, weight=wide, gradient=wide, residual_bits=0)
    slots = {slot.name: widened(state[slot.name]) for slot in program.rule.slots}
    first, new = run(plain, coefficients, widened(gradient), widened(weight), slots)
    narrowed = {name: x.astype(state[name].dtype) for name, x in new.items()}
    dtype = weight.dtype if run is step else _update_dtype(program, gradient)
    return first.astype(dtype), {**state, **narrowed}
