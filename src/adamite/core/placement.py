"""Turns parameters into the engines' tasks. State changes only once all input has passed."""

from collections.abc import Mapping, MutableMapping, Sequence
from dataclasses import dataclass, replace
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from adamite.core import buckets
from adamite.core.groups import Roster
from adamite.core.host import PORTABLE, Host
from adamite.core.overlap import check_distinct, sharing
from adamite.core.state import Entry, FoundState
from adamite.engines.extents import Spans
from adamite.engines.memory import Rows, Task, View
from adamite.ops import ITEMSIZE, Array
from adamite.spec import Settings

State = MutableMapping[Any, dict[str, Any]]

_NO_STATE: Entry = MappingProxyType({})


class EngineKey(NamedTuple):
    turn: int  # weights that share memory step one after another
    name: str
    device: str


@dataclass(slots=True)
class Bucket:
    """Parameters that have passed. `views` are of what the first of them already has in memory."""

    rows: Rows
    parameters: list[Array]
    entries: list[Any]
    first: FoundState
    engine: EngineKey
    views: dict[str, View]
    sizes: NDArray[np.int64]
    addresses: NDArray[np.int64]  # a row for each parameter, and a column for each view

    def spans(self) -> Spans:
        """The memory of each view."""
        views, whole = self.views.values(), self.first.view.size
        spans = self.addresses[..., None] + [view.reach for view in views]
        if len(self.rows) > 1 and (more := self.sizes - whole).any():
            widths = [ITEMSIZE[view.dtype] * (view.size == whole > 1) for view in views]
            spans[..., 1] += np.outer(more, widths)
        return spans * (self.addresses[..., None] != 0)


class Placer:
    """Checks rows, and makes their state."""

    def __init__(
        self, host: Host, roster: Roster, keys: Sequence[Any], settings: Sequence[Settings]
    ) -> None:
        self._host, self._roster, self._keys, self._settings = host, roster, keys, settings
        self._tags, self._groups = buckets.tags(roster.groups, settings), roster.group_of.tolist()

    def check(self, rows: Rows, state: State, gradients: Sequence[Array]) -> list[Bucket]:
        """The rows that have a gradient now, or have had one."""
        host, everyone = self._host, self._roster.parameters
        parameters, given = [everyone[row] for row in rows], [gradients[row] for row in rows]
        entries = (
            [state.get(self._keys[row], _NO_STATE) for row in rows]
            if state
            else [_NO_STATE] * len(rows)
        )
        tags, checked = [self._tags[self._groups[row]] for row in rows], []
        for places in buckets.find(host, tags, parameters, entries, given):
            row, entry, gradient = rows[places[0]], entries[places[0]], given[places[0]]
            if gradient is None and not entry:
                continue
            try:
                first = self._found(row, entry)
                views = {"weight": first.view} | first.check()
            except TypeError, ValueError:
                if gradient is None:
                    continue  # nothing happens to a parameter without a gradient, not even an error
                raise
            if gradient is not None:
                host.gradient(gradient, first.parameter, first.name)
            for key in first.program.scalars.keys() & entry.keys():
                if first.scalar_dtype(entry[key]) == first.program.scalar_dtype(key):
                    views[key] = host.view(entry[key], first.name)
            for key, view in views.items():
                check_distinct(_label(first.name, key), view)

            name = host.engine_for(
                first.parameter, self._settings[self._groups[row]], first.program
            )
            weights, alike = [parameters[k] for k in places], [entries[k] for k in places]
            sizes = np.array([first.view.size]) if len(places) == 1 else host.sizes(weights)
            addresses, engine = (
                self._addresses(views, weights, alike),
                EngineKey(0, name, first.view.device),
            )
            members = [rows[k] for k in places], weights, alike
            checked.append(Bucket(*members, first, engine, views, sizes, addresses))
        # A kernel that has just failed its trial changes the engine of all, and where counts are.
        if any(each.first.on_device and not self._on_device(each) for each in checked):
            return self.check(rows, state, gradients)
        return checked

    def _on_device(self, bucket: Bucket) -> bool:
        settings = self._settings[self._groups[bucket.rows[0]]]
        return self._host.keeps_scalars_on_device(bucket.first.parameter, settings)

    def _found(self, row: int, entry: Entry) -> FoundState:
        roster, group = self._roster, self._groups[row]
        given = (
            roster.parameters[row],
            roster.name(row),
            roster.groups[group],
            self._settings[group],
        )
        return FoundState.of(self._host, *given, entry)

    def _addresses(
        self, views: Mapping[str, View], parameters: Sequence[Array], entries: Sequence[Entry]
    ) -> NDArray[np.int64]:
        if len(parameters) == 1:
            return np.array([[view.address for view in views.values()]], np.int64)
        columns = (
            parameters if key == "weight" else [entry[key] for entry in entries] for key in views
        )
        return np.array([self._host.addresses(column) for column in columns], np.int64).T

    def in_turns(self, checked: list[Bucket]) -> list[Bucket]:
        """Refuse state that shares memory, and give turns to weights that do."""
        host, name = self._host, self._roster.name
        arrays = [
            (row, key, host.view(parameter if key == "weight" else entry[key], ""))
            for each in checked
            for row, parameter, entry in zip(each.rows, each.parameters, each.entries, strict=True)
            for key in each.views
        ]
        arrays.sort()
        turns: dict[int, int] = {}
        for earlier, later in sorted(sharing([view for *_, view in arrays])):
            (a, a_key, _), (b, b_key, _) = arrays[earlier], arrays[later]
            if {a_key, b_key} != {"weight"}:
                raise ValueError(
                    f"{_label(name(a), a_key)} and {_label(name(b), b_key)} overlap in memory. "
                    "Give each its own"
                )
            turns[b] = max(turns.get(b, 0), turns.get(a, 0) + 1)
        return [part for each in checked for part in self._split(each, turns)]

    def _split(self, bucket: Bucket, turns: Mapping[int, int]) -> list[Bucket]:
        parts = []
        for turn in sorted({turns.get(row, 0) for row in bucket.rows}):
            places = [k for k, row in enumerate(bucket.rows) if turns.get(row, 0) == turn]
            columns: dict[str, Any] = {
                name: [getattr(bucket, name)[k] for k in places]
                for name in ("rows", "parameters", "entries")
            }
            first = self._found(columns["rows"][0], columns["entries"][0])
            engine, sizes = bucket.engine._replace(turn=turn), bucket.sizes[places]
            parts.append(replace(bucket, **columns, first=first, engine=engine, sizes=sizes))
        return parts

    def make_tasks(self, checked: Sequence[Bucket], state: State) -> list[Task]:
        """This brings each bucket's entries, views and addresses up to date."""
        # People rely on state being in the order of the parameters, as it is in torch.optim.
        lacking = [each for each in checked if each.first.has_state and not each.entries[0]]
        rows = sorted(row for each in lacking for row in each.rows)
        made = {row: state.setdefault(self._keys[row], {}) for row in rows}
        for each in lacking:
            each.entries = [made[row] for row in each.rows]
            each.first.entry = each.entries[0]
        return [self._task(each) for each in checked]

    def _task(self, bucket: Bucket) -> Task:
        host, first, rows, entries = self._host, bucket.first, bucket.rows, bucket.entries
        program = first.program
        order = first.order if program.keeps_order else first.view.order
        converted = buckets.converted(
            first,
            bucket.parameters,
            entries,
            set(entries[0]),
            lambda k: self._found(rows[k], entries[k]),
        )
        for entry, new in zip(entries, converted, strict=True):
            if new is not entry:
                _replace_contents(entry, new)

        views = {"weight": first.view.permuted(order)}
        for operand in program.state:
            view = host.view(entries[0][operand.name], first.name)
            views[operand.name] = view if operand.packed else view.permuted(order)
        views.update((key, host.view(entries[0][key], first.name)) for key in program.scalars)
        bucket.views, bucket.addresses = views, self._addresses(views, bucket.parameters, entries)
        usable = bucket.addresses.all() and all(
            v.is_readable and v.device == first.view.device for v in views.values()
        )
        if bucket.engine.name not in PORTABLE and first.view.size and not usable:
            raise RuntimeError(f"{first.name} or its state has no memory for a kernel to use")
        for operand in program.state if (bucket.sizes != first.view.size).any() else ():
            if (host.sizes([entry[operand.name] for entry in entries]) != bucket.sizes).any():
                raise RuntimeError("the parameters or their state changed during a step")

        chosen, contiguous = (
            self._settings[self._groups[rows[0]]],
            all(v.contiguous for v in views.values()),
        )
        paired = len(first.view.shape) > first.parameter.ndim
        flags = paired, chosen.lazy, chosen.differentiable
        return Task(program, rows, views, bucket.addresses, bucket.sizes, contiguous, order, *flags)


def _label(name: str, key: str) -> str:
    return name if key == "weight" else f"{key!r} of {name}"


def _replace_contents(entry: dict[str, Any], new: Mapping[str, Any]) -> None:
    """Others may hold a parameter's dict, so it changes in place."""
    entry.update(new)
    if len(entry) > len(new):
        for stale in entry.keys() - new.keys():
            del entry[stale]
