"""Checks and copies a checkpoint's state, for any front end. It changes nothing."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from adamite.core import buckets, options
from adamite.core.groups import Roster
from adamite.core.host import Host
from adamite.core.state import Entry, FoundState
from adamite.rules import Rule


class Loader:
    """`roster` has the groups as they are to be after the load."""

    def __init__(
        self, host: Host, rule: type[Rule], roster: Roster, live: Mapping[Any, Entry]
    ) -> None:
        self._host, self._roster, self._live = host, roster, live
        self._settings = [options.read(rule, group)[0] for group in roster.groups]
        options.check_agreement(roster.groups)
        self._keys, self._tags = host.keys(roster), buckets.tags(roster.groups, self._settings)
        self._groups = roster.group_of.tolist()
        self._taken: dict[int, Any] = {}

    def take(
        self, rows: Sequence[int], entries: Sequence[Entry], copy_foreign: Callable[[Any, Any], Any]
    ) -> None:
        """`copy_foreign` copies a value that the user keeps, for a parameter."""
        host, roster, groups = self._host, self._roster, self._groups
        parameters = [roster.parameters[row] for row in rows]

        def found_at(places: Sequence[int], k: int) -> FoundState:
            place = places[k]
            group = groups[rows[place]]
            given = (
                parameters[place],
                roster.name(rows[place]),
                roster.groups[group],
                self._settings[group],
            )
            return FoundState.of(host, *given, entries[place], loading=True)

        checked = []
        for places in buckets.find(
            host, [self._tags[groups[row]] for row in rows], parameters, entries
        ):
            first, alike = found_at(places, 0), [entries[place] for place in places]
            first.check()
            if impossible := first.first_impossible(alike):
                raise ValueError(f"{roster.name(rows[places[impossible[0]]])}: {impossible[1]}")
            checked.append((first, places, alike))

        for first, places, alike in checked:
            owned = self._held_already([rows[place] for place in places], alike)
            ours = {"dim_order", *first.program.scalars, *(o.name for o in first.program.state)}
            foreign, weights = (
                alike[0].keys() - ours - owned,
                [parameters[place] for place in places],
            )
            made = buckets.converted(first, weights, alike, owned, partial(found_at, places))
            for place, weight, entry, new in zip(places, weights, alike, made, strict=True):
                if foreign or new is entry:
                    new = {
                        k: copy_foreign(v, weight) if k in foreign else v for k, v in new.items()
                    }
                self._taken[rows[place]] = new

    def take_as_it_is(self, row: int, entry: Entry) -> None:
        self._taken[row] = entry

    def _held_already(self, rows: Sequence[int], entries: Sequence[Entry]) -> set[str]:
        """The keys whose values the optimizer holds already, and so need not copy."""
        return {
            key
            for key in entries[0]
            if all(
                e[key] is self._live.get(self._keys[row], {}).get(key)
                for row, e in zip(rows, entries, strict=True)
            )
        }

    def state(self) -> dict[Any, Any]:
        """All that has been taken, in the order of the parameters."""
        return {self._keys[row]: self._taken[row] for row in sorted(self._taken)}
