"""Twins are parameters that differ only in their addresses, as do their gradients and state.

Models repeat a few shapes many times. So checks and decisions are made once, for the first of
a set of twins, and the rest follow it in bulk.
"""

from collections import defaultdict
from collections.abc import Container, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from adamite.core.groups import Group, Member
from adamite.core.guard import describe
from adamite.core.host import Host
from adamite.core.options import Settings, initial_values
from adamite.core.state import Keeper
from adamite.engines.memory import View
from adamite.ops import FLOATS, Array

Entry = Mapping[str, Any]

_MOST_DIMENSIONS = 6  # an array with more has no twins
_LABELS = ("dim_order", "format_version")  # their values matter, even if they come as arrays


def find(
    host: Host,
    groups: Sequence[Group],
    settings: Sequence[Settings],
    members: Sequence[Member],
    entries: Sequence[Entry],
    *more: Sequence[Any],
) -> list[list[int]]:
    """Sets of members whose groups ask for the same state, and whose entries and `more` are alike.

    Plain arrays are alike if they differ only in address. All else must be the same object.
    """
    group_tags = _tags(groups, settings)
    tags = [group_tags[group] for group, _, _ in members]
    columns = [parameter for _, parameter, _ in members], *more
    objects = [x for column in columns for x in column]
    for entry in entries:
        objects += entry.values()
    plain = host.reader.plain_types
    readable = [x if type(x) in plain else None for x in objects]
    rows = describe(host.reader, readable, _MOST_DIMENSIONS)
    looks = np.ascontiguousarray(rows[:, 1:]).view(f"V{rows[:, 1:].shape[1] * 8}").ravel().tolist()
    for index in np.flatnonzero(rows[:, 0] == 0).tolist():
        looks[index] = id(objects[index])

    count, sets = len(tags), defaultdict(list)
    start = count * len(columns)
    heads = zip(
        tags, *(looks[k * count : (k + 1) * count] for k in range(len(columns))), strict=True
    )
    for index, (head, entry) in enumerate(zip(heads, entries, strict=True)):
        if entry:
            head += (*entry, *looks[start : start + len(entry)])
            start += len(entry)
        sets[head].append(index)

    def reads_an_array(entry: Entry) -> bool:
        residual = entry.get("residual")
        if type(residual) in plain and host.dtype(residual) in FLOATS:
            return True  # its values tell whose it is
        return any(type(entry.get(key)) in plain for key in _LABELS)

    return [
        some
        for indices in sets.values()
        for some in ([[k] for k in indices] if reads_an_array(entries[indices[0]]) else [indices])
    ]


def _tags(groups: Sequence[Group], settings: Sequence[Settings]) -> list[int]:
    """A number for each group, which is quicker to hash than what it stands for."""
    seen: dict[Any, int] = {}
    return [
        seen.setdefault((each, *initial_values(each.rule, group).values()), len(seen))
        for group, each in zip(groups, settings, strict=True)
    ]


def addresses(
    host: Host, views: Mapping[str, View], weights: Sequence[Array], entries: Sequence[Entry]
) -> NDArray[np.int64]:
    """A row for each twin, and a column for each of the first's `views`, led by the weight's."""
    if len(weights) == 1:
        return np.array([[view.address for view in views.values()]], np.int64)
    arrays = [*weights, *(entry[key] for key in list(views)[1:] for entry in entries)]
    rows = describe(host.reader, arrays, _MOST_DIMENSIONS + 1).reshape(len(views), len(weights), -1)
    # Kernels will read them all as they read the first.
    if not rows[..., 0].all() or (rows[..., 1:] != rows[:, :1, 1:]).any():
        raise RuntimeError("the parameters or their state changed during a step")
    return rows[..., 0].T


def conformed(keeper: Keeper, entries: Sequence[Entry], owned: Container[str]) -> Iterator[Entry]:
    """`keeper.conform` for each. An entry that needs no change comes back itself."""
    host, first, rest = keeper.host, entries[0], entries[1:]
    new = keeper.conform(first, owned)
    made = [key for key, value in new.items() if key not in first or value is not first[key]]
    if not made and len(new) == len(first):
        yield from entries
        return

    arrays = [key for key in made if isinstance(new[key], host.reader.array_type)]
    sources = [key for key in arrays if key in first]
    # One at a time, the caller can drop old state as it goes. That matters when it is its own.
    if (
        not rest
        or keeper.converts(first)
        or any(key in owned or not _fits(host, first[key], new[key]) for key in sources)
    ):
        yield new
        yield from (keeper.conform(entry, owned) for entry in rest)
        return

    columns = {}
    for key, value in new.items():
        if key in sources:
            columns[key] = host.filled_like(value, [entry[key] for entry in rest])
        elif key in arrays and (key in keeper.program.scalars or key in _LABELS):
            columns[key] = host.filled_like(value, [value] * len(rest))
        elif key in arrays:
            columns[key] = host.zeros_like(value, len(rest))
        else:
            columns[key] = [value] * len(rest) if key in made else [entry[key] for entry in rest]
    yield new
    rows = zip(*columns.values(), strict=True) if columns else [()] * len(rest)
    yield from [dict(zip(columns, row, strict=True)) for row in rows]


def _fits(host: Host, source: Any, target: Array) -> bool:
    return type(source) in host.reader.plain_types and source.shape == target.shape
