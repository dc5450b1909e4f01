"""How a leaf's state is stored: which program a new leaf gets, and which one a state implies.

A leaf has one array for each slot, of its values or of its codes, under the slot's name. Two that
share their codes have one, under the second's. Any scales of blocks are stacked in one more, as a
jitted call costs microseconds for each array.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from adamite.core import options
from adamite.engines.portable.frame import Frame
from adamite.formats import carrier
from adamite.formats.base import Format, decode_slots, encode_slots
from adamite.formats.choice import holding
from adamite.formats.floats import Floats
from adamite.formats.nibbles import Nibbles
from adamite.ops import FLOATS, HALVES, Array, Operand, Slot
from adamite.optax import sharding
from adamite.optax.arrays import XP
from adamite.optax.links import array_names
from adamite.program import Program, noise_at
from adamite.rules import Rule
from adamite.spec import Dims, Settings

Arrays = Mapping[str, Array]


@dataclass(frozen=True, eq=False)
class Storage:
    """The two widths may be traced. `signed_dtype` is optax's `mu_dtype`."""

    rule: Rule
    state_bits: Any = None
    residual_bits: Any = None
    signed_dtype: str | None = None

    @property
    def is_default(self) -> bool:
        return self.state_bits is None and self.residual_bits is None

    @cached_property
    def _carrier(self) -> Slot | None:
        """The slot that can share its array with the residual. A momentum has optax's dtype."""
        free = [
            slot
            for slot in self.rule.slots
            if slot.role in ("average", "maximum")
            and not (slot.signed and (self.signed_dtype or slot.name == "momentum_buffer"))
        ]
        chosen = min(free, key=lambda slot: slot.signed, default=None)
        return chosen if self.residual_bits is None else None

    @cached_property
    def _settings(self) -> Settings:
        given = {"state_bits": self.state_bits, "residual_bits": self.residual_bits}
        widths = options.storage({name: int(x) for name, x in given.items() if x is not None})
        return Settings(
            self.rule, None, *widths, differentiable=True, signed_dtype=self.signed_dtype
        )

    def chosen(self, weight: Array, path: Any) -> Program:
        program = self._settings.for_shape(weight.shape).program(
            real_dtype(weight, path), weight.size
        )
        if program.blocked or self._settings.state_bits == 32:
            return program
        return self._with_carrier(program)

    def _with_carrier(self, program: Program) -> Program:
        if not self._carrier or program.weight not in HALVES:
            return program
        formats = program.slots | {self._carrier: Floats("bfloat16", False)}
        return replace(
            program,
            formats=tuple(formats.values()),
            residual_bits=carrier.RESIDUAL_BITS,
            carrier=self._carrier.name,
        )

    def complex_slots(self, program: Program, weight: Array) -> list[str]:
        """Any other slot of a complex weight has a last dimension of 2."""
        wide = (Floats("float32", False), Floats("float64", False))
        return [
            slot.name
            for slot, format in program.slots.items()
            if weight.dtype.kind == "c"
            and format in wide
            and not (slot.signed and self.signed_dtype)
        ]

    def used(self, shape: Dims, state: Arrays) -> dict[str, Array]:
        """Without the stand-ins that optax has for what only leaves of other shapes keep."""
        unused = {*array_names(*self.rule.forms)} - {*array_names(self.rule.for_shape(shape))}
        return {name: x for name, x in state.items() if name not in unused}

    def found(self, gradient: Array, weight: Array, state: Arrays, path: Any) -> Program:
        """The formats are read from the state, which `inject_hyperparams` cannot make abstract."""
        rule = self.rule.for_shape(gradient.shape)
        formats = _formats(rule.slots, state)
        dtype = real_dtype(gradient if weight is None else weight, path)
        if weight is None:
            dtype = jnp.result_type(dtype, *self._likely_weights(formats)).name
        kept = 8 * state["residual"].dtype.itemsize if "residual" in state else 0
        program = Program(rule, formats, dtype, real_dtype(gradient, path), None, kept)
        is_wide = self._carrier and program.slots[self._carrier] == Floats("float32", False)
        if is_wide and weight is not None and not kept:
            program = self._with_carrier(program)
        _check(program, gradient, weight, state, path)
        return program

    def _likely_weights(self, formats: Sequence[Format]) -> list[str]:
        """Without the parameters, only the state can tell that they are wider than the gradient."""
        if self.state_bits is not None:
            return ["float32"] * bool(formats)
        told = [
            format.dtype
            for slot, format in zip(self.rule.slots, formats, strict=True)
            if isinstance(format, Floats)
            and slot.role not in ("maximised", "slow")
            and not (slot.signed and self.signed_dtype)
        ]
        return [] if set(told) & set(HALVES) else told


def real_dtype(x: Array, path: Any) -> str:
    if not jnp.issubdtype(x.dtype, jnp.inexact) or jnp.finfo(x.dtype).dtype.name not in FLOATS:
        raise TypeError(
            f"parameter {jax.tree_util.keystr(path)} is {x.dtype}, which cannot be trained. "
            "Leave it out with optax.masked"
        )
    return str(jnp.finfo(x.dtype).dtype.name)


def is_codes(x: Array) -> bool:
    return bool(jnp.issubdtype(x.dtype, jnp.integer))


def _formats(slots: Sequence[Slot], state: Arrays) -> tuple[Format, ...]:
    dtypes = [_described(state[slot.name])[1] if slot.name in state else None for slot in slots]
    paired = dtypes[:2] == [None, "int8"] and Nibbles.suits(slots)
    found = (
        Nibbles() if paired and slot.takes_codes else dtype and holding(slot, dtype, False)
        for slot, dtype in zip(slots, dtypes, strict=True)
    )
    return tuple(format or Floats("float32", False) for format in found)


def _described(x: Array) -> tuple[Dims, str]:
    """As a real array."""
    if x.dtype.kind == "c":
        return (*x.shape, 2), jnp.finfo(x.dtype).dtype.name
    return x.shape, x.dtype.name


def places(program: Program) -> dict[Operand, tuple[str, int | None]]:
    """For each operand of the state: the name of its array, and any index in that."""
    slots = {format.operands(slot)[0].name: slot.name for slot, format in program.slots.items()}
    scales = [operand for operand in program.state if operand.per_block]
    return {
        o: ("scales", scales.index(o)) if o.per_block else (slots.get(o.name, o.name), None)
        for o in program.state
        if not o.over
    }


def _wanted(program: Program, shape: Dims) -> dict[str, tuple[Dims, str]]:
    return {
        name: ((*([] if index is None else [index + 1]), *operand.shape(shape)), operand.dtype)
        for operand, (name, index) in places(program).items()
    }


def _check(program: Program, gradient: Array, weight: Array, state: Arrays, path: Any) -> None:
    wanted: dict[str, Any] = _wanted(program, _described(gradient)[0])
    found: dict[str, Any] = {name: _described(x) for name, x in state.items()}
    wanted |= {k: ((), found.get(k, ((), "float32"))[1]) for k in program.rule.scalars}
    wanted |= {line.name: line.shape(gradient.shape) for line in program.lines}
    found |= {line.name: state[line.name].shape for line in program.lines if line.name in state}
    if weight is not None:
        wanted["parameter"] = gradient.shape, gradient.dtype.kind == "c" and "complex"
        found["parameter"] = weight.shape, weight.dtype.kind == "c" and "complex"
    if found != wanted:
        raise ValueError(
            f"parameter {jax.tree_util.keystr(path)}: its gradient, of shape {gradient.shape}, "
            f"needs {wanted}, but comes with {found}"
        )


def by_operand(program: Program, state: Arrays) -> dict[str, Array]:
    """A leaf's arrays, as the program takes them."""
    real = dict(state)
    for slot in (slot for slot in program.slots if slot.name in state):
        # optax keeps one |g|² for a complex number, and a program one for each part.
        x = state[slot.name]
        real[slot.name] = XP.real(x if slot.signed or x.dtype.kind != "c" else x.real * (1 + 1j))
    return {
        operand.name: real[name] if index is None else real[name][index]
        for operand, (name, index) in places(program).items()
    } | {line.name: state[line.name].real for line in program.lines}


def by_slot(program: Program, arrays: Arrays, is_complex: Sequence[str]) -> dict[str, Array]:
    """The reverse of `by_operand`. `is_complex` names the slots that are to be complex."""
    state = {name: arrays[o.name] for o, (name, index) in places(program).items() if index is None}
    state |= {line.name: arrays[line.name] for line in program.lines}
    if program.blocked:
        state["scales"] = jnp.stack([arrays[o.name] for o in program.state if o.per_block])
    for slot in (slot for slot in program.slots if slot.name in is_complex):
        x = state[slot.name]
        state[slot.name] = lax.complex(x[..., 0], x[..., 1] if slot.signed else 0 * x[..., 0])
    return state


def zeros(program: Program, weight: Array, is_complex: Sequence[str]) -> dict[str, Array]:
    """Zero bytes mean zero in every format."""
    real = XP.real(weight)
    state = {
        name: sharding.zeros_beside(real, shape, dtype, stacked=name == "scales")
        for name, (shape, dtype) in _wanted(program, real.shape).items()
    }
    for name in is_complex:
        state[name] = jnp.zeros_like(weight, jnp.result_type(state[name].dtype, 1j))
    nothing = jnp.zeros_like(weight, program.precision) if program.lines else None
    return state | {line.name: jnp.sum(nothing, line.along) for line in program.lines}


def encoded(
    program: Program,
    weight: Array,
    is_complex: Sequence[str],
    values: Arrays,
    residual: Array = None,
) -> dict[str, Array]:
    """The state that holds these values of the slots, in the shape of the real weight."""

    def encode(real: Array, values: Arrays, residual: Array, empty: Arrays) -> dict[str, Array]:
        frame = Frame(XP, real.shape, program.blocked, real)
        lanes = {
            name: frame.to_lanes(jnp.zeros_like(real, program.precision) + x)
            for name, x in values.items()
        }
        stored = encode_slots(XP, program.slots, lanes, noise_at(XP, frame.position(), 0))
        stored["weight"] = stored["residual"] = frame.to_lanes(jnp.zeros_like(real, "int32"))
        if residual is not None:
            stored["weight"] = frame.loaded(real, program.operands[1])
            stored["residual"] = frame.to_lanes(residual)
        stored = carrier.packed(XP, program.carrier, stored) if program.carrier else stored
        arrays = {o.name: frame.unloaded(stored[o.name], o) for o in places(program)}
        return by_slot(program, {**empty, **arrays}, is_complex)

    empty = zeros(program, weight, is_complex)
    placed = sharding.freely(encode, empty, program.blocked)
    return dict(placed(XP.real(weight), values, residual, empty))


def decoded(program: Program, weight: Array, state: Arrays) -> tuple[dict[str, Array], Array]:
    """The value of each slot, and any residual."""

    def decode(real: Array, state: Arrays) -> tuple[dict[str, Array], Array]:
        frame = Frame(XP, real.shape, program.blocked, real)
        arrays = by_operand(program, state) | {"weight": real}
        stored = {
            o.name: frame.loaded(arrays[o.name], o) for o in program.operands[1:] if not o.over
        }
        stored = carrier.unpacked(XP, program.carrier, stored) if program.carrier else stored
        values = decode_slots(XP, program.slots, stored, program.precision)
        residual = frame.from_lanes(stored["residual"]) if program.residual_bits else None
        return {name: frame.from_lanes(x) for name, x in values.items()}, residual

    real = XP.real(weight)
    like = {slot.name: real for slot in program.slots}, real if program.residual_bits else None
    values, residual = sharding.freely(decode, like, program.blocked)(real, state)
    return values, residual
