"""Sorts parameters into buckets, so that one of each is checked and the rest follow in bulk.

A bucket's parameters have the same settings. Their gradients and state have the same keys, dtypes
and layouts. If all those arrays are contiguous, the parameters may differ in shape.
"""

from collections import defaultdict
from collections.abc import Callable, Container, Hashable, Iterator, Mapping, Sequence
from itertools import repeat
from typing import Any

from adamite.core.convert import convert, slots_to_encode
from adamite.core.host import Host
from adamite.core.options import initial_values
from adamite.core.state import RESIDUALS, Entry, FoundState
from adamite.engines.stages import stages_of
from adamite.ops import Array
from adamite.spec import Settings

Tag = tuple[int, bool]
"""A number for a group's settings, and whether they call for parameters of one shape."""

_TELLING = frozenset(("dim_order", "format_version", "residual"))


def tags(groups: Sequence[Mapping[str, Any]], settings: Sequence[Settings]) -> list[Tag]:
    seen: dict[Hashable, Tag] = {}
    found = []
    for group, each in zip(groups, settings, strict=True):
        if (key := (each, *initial_values(each.rule, group).values())) not in seen:
            shaped = any(stages_of(program, True).needs_shape for program in each.outlines())
            seen[key] = len(seen), shaped or each.program("float32", 2**30).keeps_order
        found.append(seen[key])
    return found


def find(
    host: Host,
    tags: Sequence[Tag],
    parameters: Sequence[Array],
    entries: Sequence[Entry],
    gradients: Sequence[Array] | None = None,
) -> list[list[int]]:
    """The places of each bucket's members, in these sequences. Without gradients, it is a load."""
    if len(parameters) == 1:
        return [[0]]
    kind, buckets = host.kind, defaultdict[Hashable, list[int]](list)
    kind_of_state = host.kind_to_copy if gradients is None else kind
    rows = zip(tags, parameters, entries, gradients or repeat(None), strict=False)
    for place, (tag, parameter, entry, gradient) in enumerate(rows):
        if (own := kind(parameter, None)) is None:
            buckets[place].append(place)
            continue
        shape = parameter.shape
        key: Any = [tag, own, shape if tag[1] else len(shape)]
        if gradient is not None:
            key.append(kind(gradient, shape) or place)
        for name, value in entry.items():
            # What is not a plain array has to be the same object.
            key += name, kind_of_state(value, shape) or id(value)
        if not _TELLING.isdisjoint(entry) and _values_matter(host, entry):
            key = [place]
        buckets[tuple(key)].append(place)
    return list(buckets.values())


def _values_matter(host: Host, entry: Entry) -> bool:
    if "dim_order" in entry or "format_version" in entry:
        return any(
            isinstance(entry.get(key), host.array_type) for key in ("dim_order", "format_version")
        )
    residual = entry.get("residual")
    return isinstance(residual, host.array_type) and host.dtype(residual) not in RESIDUALS


def converted(
    first: FoundState,
    parameters: Sequence[Array],
    entries: Sequence[Entry],
    owned: Container[str],
    found_at: Callable[[int], FoundState],
) -> Iterator[Entry]:
    """`convert` for each of a bucket. An entry that needs no change comes back itself."""
    host, given, rest = first.host, entries[0], entries[1:]
    new = convert(first, owned)
    made = [key for key, value in new.items() if key not in given or value is not given[key]]
    if not made and len(new) == len(given):
        yield from entries
        return
    copied = [key for key in made if key in given]
    in_bulk = rest and first.entry is given and not slots_to_encode(first, first.program)
    in_bulk = in_bulk and all(
        key not in owned and host.can_copy(given[key], new[key]) for key in copied
    )
    yield new
    if not in_bulk:
        # One at a time, the caller can drop old state as it goes. That matters when it is its own.
        yield from (convert(found_at(place), owned) for place in range(1, len(entries)))
        return

    columns, program = {}, first.program
    like_weights = {operand.name for operand in program.state if not operand.packed}
    for key, value in new.items():
        if key not in made:
            columns[key] = [entry[key] for entry in rest]
            continue
        shaped = (
            key in like_weights and first.view.contiguous and value.shape == first.parameter.shape
        )
        models = parameters[1:] if shaped else [value] * len(rest)
        if key in copied:
            columns[key] = host.new_like(models, value.dtype, [entry[key] for entry in rest])
        else:
            sources = None if key in (operand.name for operand in program.state) else models
            columns[key] = host.new_like(models, value.dtype, sources)
    rows = zip(*columns.values(), strict=True) if columns else [()] * len(rest)
    yield from map(dict, map(zip, repeat(tuple(columns)), rows))
