"""Creates a parameter's state, or brings checked state to the form that a program needs."""

from collections.abc import Container, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from adamite.core.options import initial_values
from adamite.core.state import FoundState
from adamite.engines.portable.frame import Frame
from adamite.formats.base import Format, decode_slots, encode_slots
from adamite.formats.floats import Floats
from adamite.formats.half import resized
from adamite.formats.noise import NEAREST
from adamite.ops import BLOCK, ITEMSIZE, Array, Operand, Slot
from adamite.program import Program, noise_at
from adamite.spec import Dims, StateSpec

_CHUNK = 256 * BLOCK  # elements, so that temporaries stay small


def convert(
    found: FoundState, owned: Container[str], program: Program | None = None
) -> dict[str, Any]:
    """A new entry for `program`. It has copies of all our arrays but the `owned` keys'."""
    program, host, entry, order = program or found.program, found.host, found.entry, found.order
    new = dict(entry) | _scalars(found, owned, program)
    if slots := slots_to_encode(found, program):
        for slot in slots:
            new.pop(slot.name, None)
            for operand in found.formats[slot].operands(slot) if slot in found.formats else ():
                new.pop(operand.name, None)
        new.update(_encoded(found, slots, new.get("step", 0.0)))
    if found.own_residual and not program.residual_bits:
        del new["residual"]
    if not program.averaged and "ema_weight" in entry:
        del new["ema"], new["ema_weight"]

    layout = order if program.keeps_order else found.view.order
    for operand in program.state:
        current = new.get(operand.name)
        if current is not entry.get(operand.name):
            usable = layout == order
        else:
            usable = operand.name in owned and _serves(found, current, operand)
        if current is None or not usable:
            new[operand.name] = _copied(found, operand, current, layout)

    new.pop("format_version", None)
    if order == tuple(sorted(order)) or not program.blocked:
        new.pop("dim_order", None)
    elif slots or "dim_order" not in owned or not isinstance(new.get("dim_order"), host.array_type):
        new["dim_order"] = host.integers(order)
    return new


def portable(found: FoundState) -> dict[str, Any]:
    """The state as torch.optim keeps it, with moments of 32 bits or more and counts on the CPU."""
    found = replace(found, on_device=False)
    rule, weight, wide = found.program.rule, found.program.weight, Floats(found.program.precision)
    return convert(found, found.entry, Program(rule, (wide,) * len(rule.slots), weight, weight))


def slots_to_encode(found: FoundState, program: Program) -> dict[Slot, Format]:
    """Those whose values have to be computed, rather than copied or started at zero."""
    if not found.formats:
        # Zero bytes mean zero in every format, so most new state needs no encoding.
        initial = initial_values(program.rule, found.options)
        slots = {slot: format for slot, format in program.slots.items() if initial[slot.name]}
        return program.slots if any(format.block > 1 for format in slots.values()) else slots
    slots = {
        slot: format
        for slot, format in program.slots.items()
        if found.formats.get(slot)
        != (Floats(format.dtype) if isinstance(format, Floats) else format)
        or (format.block > 1 and slot.name in found.entry)
    }
    # Codes may be ratios to each other, so they are all made again if any are.
    return program.slots if slots and program.blocked else slots


def _scalars(found: FoundState, owned: Container[str], program: Program) -> dict[str, Array]:
    host, given, rule = found.host, dict(found.entry), program.rule
    if rule.may_lack_count and rule.counts_steps:
        # torch's SGD keeps no count: a step is its first if there is no momentum yet.
        given["step"] = given.get("step", 1.0) if found.formats else 0.0
    if "ema" in given:
        given.setdefault("ema_weight", 1.0)  # an average that the user began is whole
    scalars = {}
    for key, initial in program.scalars.items():
        value = given.get(key, initial)
        usable = key in owned and found.scalar_dtype(value) == program.scalar_dtype(key)
        scalars[key] = value if usable else host.scalar(value, found.parameter, found.on_device)
    return scalars


def _serves(found: FoundState, x: Array, operand: Operand) -> bool:
    if x is None or not found.host.is_writable(x):
        return False
    view = found.host.view(x, found.name)
    placed = view.contiguous or not (operand.per_block or operand.over or operand.every > 1)
    return placed and (view.dtype, view.device) == (operand.dtype, found.view.device)


def _allocated(found: FoundState, operand: Operand, order: Dims, zeroed: bool) -> Array:
    host, parameter = found.host, found.parameter
    shape = StateSpec(found.program, found.view.shape, order).shape_of(operand)
    make = host.zeros if zeroed else host.empty
    if operand.packed:
        x = make(shape, operand.dtype, tuple(range(len(shape))), parameter)
        return host.shard_like(x, parameter, operand if operand.over else None)
    return host.as_parameter(make(shape, operand.dtype, order, parameter), parameter)


def _copied(found: FoundState, operand: Operand, source: Array, order: Dims) -> Array:
    host, target = found.host, _allocated(found, operand, order, zeroed=source is None)
    if source is not None:
        source = host.to_device(host.real(source), found.parameter)
        if operand.name == "residual" and host.dtype(source) != operand.dtype:
            bits = (8 * ITEMSIZE[dtype] for dtype in (host.dtype(source), operand.dtype))
            source = resized(host.cast(source, "int16"), *bits)
        host.real(target)[...] = source
    return target


def _encoded(found: FoundState, slots: Mapping[Slot, Format], step: Array) -> dict[str, Array]:
    """The arrays of `slots`, made a chunk at a time. One that was not found starts afresh."""
    host, parameter = found.host, found.parameter
    operands = [operand for slot, format in slots.items() for operand in format.operands(slot)]
    new = {o.name: _allocated(found, o, found.order, zeroed=True) for o in operands}
    targets = {o.name: _flat(found, new[o.name], o) for o in operands}
    for start, length, frame, values in _decoded(found):
        noise = NEAREST
        if any(format.stochastic for format in slots.values()):
            noise = noise_at(host, frame.position(), host.scalar(step, parameter, on_device=True))
        with np.errstate(all="ignore"):
            stored = encode_slots(host, slots, values, noise)
        for operand in operands:
            part = targets[operand.name][operand.span(start, start + length)]
            part[...] = frame.unloaded(stored[operand.name], operand).reshape(-1)
    return new


def _decoded(found: FoundState) -> Iterator[tuple[int, int, Frame, dict[str, Array]]]:
    """The start, length, frame and slot values of each chunk."""
    host, view, program = found.host, found.view, replace(found.program, residual_bits=0)
    dtypes, weight = found.dtypes(), program.operands[1]
    plain = {slot: Floats(dtypes[slot.name]) for slot in found.formats if slot.name in dtypes}
    initial = initial_values(program.rule, found.options)
    initial = {slot.name: initial[slot.name] for slot in program.slots if slot not in found.formats}
    sources = {
        operand: _flat(found, found.entry[operand.name], operand)
        for slot, format in (*found.formats.items(), *plain.items())
        for operand in format.operands(slot)
    }
    if "weight" in initial.values():
        sources[weight] = _flat(found, host.detached(found.parameter), weight)
    chunk = _CHUNK if view.device == "cpu" else 64 * _CHUNK
    for start in range(0, view.size, chunk):
        stop = start + (length := min(chunk, view.size - start))
        frame = Frame(host, (length,), True, found.parameter, start=start)
        stored = {
            o.name: frame.loaded(host.to_device(flat[o.span(start, stop)], found.parameter), o)
            for o, flat in sources.items()
        }
        with np.errstate(all="ignore"):
            values = decode_slots(host, found.formats, stored, program.precision)
            values |= decode_slots(host, plain, stored, program.precision)
        for name, value in initial.items():
            if isinstance(value, str):
                values[name] = program.decode_weight(host, stored)
            else:
                ones = host.table((length,), found.parameter, program.precision) + 1
                values[name] = frame.to_lanes(ones * value)
        yield start, length, frame, values


def _flat(found: FoundState, x: Array, operand: Operand) -> Array:
    return found.host.real(x).reshape(-1) if operand.packed else found.host.flat(x, found.order)
