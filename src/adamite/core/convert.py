"""Re-encodes a parameter's slots in another format, a chunk at a time."""

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from adamite.core.options import initial_values
from adamite.engines.memory import Dims
from adamite.formats.base import decode_slots
from adamite.formats.blocks import in_block_order
from adamite.ops import BLOCK, Array, Operand
from adamite.program import Program, noise_at

if TYPE_CHECKING:
    from adamite.core.state import Keeper

_CHUNK = 256 * BLOCK  # elements, so that temporaries stay small


def convert_slots(
    keeper: "Keeper", entry: Mapping[str, Any], program: Program, order: Dims, step: Array
) -> dict[str, Array]:
    """The arrays of `program`'s slots. A slot that `entry` lacks gets its initial value."""
    host, parameter, slots = keeper.host, keeper.parameter, program.rule.slots
    operands = [operand for slot in slots for operand in program.format.operands(slot)]
    new = {operand.name: keeper.allocate(operand, order) for operand in operands}
    targets = {o.name: _flat(keeper, new[o.name], o, order) for o in operands}
    initial = initial_values(program.rule, keeper.options)
    for start, length, values in _decoded(keeper, entry, order):
        position = host.positions(start, length, parameter)
        for name in initial.keys() - values.keys():
            values[name] = host.cast(position < start + length, program.precision) * initial[name]
        noise = noise_at(host, position, host.beside(host.scalar(step, parameter), position))
        with np.errstate(all="ignore"):
            stored = program.format.encode_slots(host, slots, values, noise)
        for operand in operands:
            part = _part(targets[operand.name], operand, start, length)
            part[...] = host.unload(stored[operand.name], operand, len(part))
    return new


def _decoded(
    keeper: "Keeper", entry: Mapping[str, Any], order: Dims
) -> Iterator[tuple[int, int, dict[str, Array]]]:
    """The start, length and slot values of each chunk."""
    host, view, formats = keeper.host, keeper.view, keeper.formats(entry)
    sources = {
        operand: _flat(keeper, entry[operand.name], operand, order)
        for slot, format in formats.items()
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
        yield start, length, values


def _flat(keeper: "Keeper", x: Array, operand: Operand, order: Dims) -> Array:
    return (
        keeper.host.real(x).reshape(-1) if in_block_order(operand) else keeper.host.flat(x, order)
    )


def _part(flat: Array, operand: Operand, start: int, length: int) -> Array:
    if operand.per_block:
        return flat[start // BLOCK : -(-(start + length) // BLOCK)]
    return flat[start : start + length]
