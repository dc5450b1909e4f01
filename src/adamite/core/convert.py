"""Re-encodes a parameter's slots in another format, a chunk at a time."""

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from adamite.core.options import initial_values
from adamite.engines.memory import Dims
from adamite.formats.base import Format, decode_slots, encode_slots
from adamite.formats.blocks import in_block_order
from adamite.ops import BLOCK, Array, Operand, Slot
from adamite.program import noise_at

if TYPE_CHECKING:
    from adamite.core.state import Keeper

_CHUNK = 256 * BLOCK  # elements, so that temporaries stay small


def convert_slots(
    keeper: "Keeper",
    entry: Mapping[str, Any],
    slots: Mapping[Slot, Format],
    order: Dims,
    step: Array,
) -> dict[str, Array]:
    """The arrays of `slots`. One that `entry` lacks gets its initial value."""
    host, parameter, program = keeper.host, keeper.parameter, keeper.program
    operands = [operand for slot, format in slots.items() for operand in format.operands(slot)]
    new = {operand.name: keeper.allocate(operand, order) for operand in operands}
    targets = {o.name: _flat(keeper, new[o.name], o, order) for o in operands}
    initial = initial_values(program.rule, keeper.options)
    for start, length, values in _decoded(keeper, entry, order):
        position = host.positions(start, length, parameter)
        for name in initial.keys() - values.keys():
            values[name] = host.cast(position < start + length, program.precision) * initial[name]
        noise = noise_at(host, position, host.beside(host.scalar(step, parameter), position))
        with np.errstate(all="ignore"):
            stored = encode_slots(host, slots, values, noise)
        for operand in operands:
            part = _part(targets[operand.name], operand, start, length)
            part[...] = host.unload(stored[operand.name], operand, len(part))
    return new


def _decoded(
    keeper: "Keeper", entry: Mapping[str, Any], order: Dims
) -> Iterator[tuple[int, int, dict[str, Array]]]:
    """The start, length and slot values of each chunk."""
    host, view, formats = keeper.host, keeper.view, keeper.formats(entry)
    plain = keeper.formats({slot.name: entry.get(slot.name) for slot in formats})
    sources = {
        operand: _flat(keeper, entry[operand.name], operand, order)
        for slot, format in (*formats.items(), *plain.items())
        for operand in format.operands(slot)
    }
    chunk = _CHUNK if view.device == "cpu" else 64 * _CHUNK
    for start in range(0, view.size, chunk):
        length = min(chunk, view.size - start)
        stored = {
            o.name: host.load(host.beside(_part(flat, o, start, length), keeper.parameter), o)
            for o, flat in sources.items()
        }
        with np.errstate(all="ignore"):
            values = decode_slots(host, formats, stored, keeper.program.precision)
            values |= decode_slots(host, plain, stored, keeper.program.precision)
        yield start, length, values


def _flat(keeper: "Keeper", x: Array, operand: Operand, order: Dims) -> Array:
    return (
        keeper.host.real(x).reshape(-1) if in_block_order(operand) else keeper.host.flat(x, order)
    )


def _part(flat: Array, operand: Operand, start: int, length: int) -> Array:
    if operand.per_block:
        return flat[start // BLOCK : -(-(start + length) // BLOCK)]
    return flat[start : start + length]
