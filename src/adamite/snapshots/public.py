"""The snapshot that reads arrays through their public attributes, and so works on any version."""

from collections.abc import Callable, Sequence
from itertools import compress
from operator import call, is_
from typing import Any, NamedTuple

import numpy as np

from adamite.engines.extents import Extents
from adamite.engines.memory import Rows, Tables
from adamite.ops import Array
from adamite.snapshots.base import CHANGED, CLEAN, FINDINGS, Snapshot, contents

_NO_STATE: dict[Any, Any] = {}


class Attributes(NamedTuple):
    """A host's ways to read an array. They may raise if it is not one."""

    of_written: Callable[[Array], tuple[Any, ...]]  # all that says where its elements are
    of_scalar: Callable[[Array], tuple[Any, ...]]  # the same, for one element
    of_gradient: Callable[[Array], tuple[Any, int, int]]  # its layout, address, and room past that


class PublicSnapshot(Snapshot):
    def __init__(
        self,
        attributes: Attributes,
        tables: Tables,
        keys: list[Any],
        containers: Sequence[Any],
        extents: Extents,
    ) -> None:
        super().__init__(tables, keys, containers, extents)
        self._attributes, self._addresses = attributes, tables.gradients.data
        self._states: list[Any] = [None] * len(keys)
        self._gradients: list[Any] = [None] * len(keys)
        self._stale: Rows = []
        self._odd: Rows = []

    def check(self, held: list[Any]) -> int:
        state, gradients, *containers = held
        for now, before in zip(map(contents, containers), self._contents, strict=True):
            if len(now) != len(before) or not all(map(is_, now, before)):
                return CHANGED
        self._stale = []
        rows = zip(gradients, self._tables.parameters, self._keys, self._states, strict=True)
        for row, (gradient, parameter, key, known) in enumerate(rows):
            if gradient is None:
                continue
            try:
                kind, names, watched, readers, looks = known
                entry = state.get(key, _NO_STATE)
                held += (arrays := [parameter, *compress(entry.values(), watched)])
                if (
                    (type(entry) is kind or not entry)
                    and [*entry] == names
                    and [*map(call, readers, arrays)] == looks
                ):
                    continue
            except AttributeError, RuntimeError, TypeError:
                pass
            self._stale.append(row)
        self._bind(gradients)
        return FINDINGS if self._stale or self._odd else CLEAN

    def bind(self, gradients: list[Array]) -> None:
        self._stale, self._tables.gradients[:] = [], 0
        self._bind(gradients)

    def _bind(self, gradients: list[Array]) -> None:
        look, touches, addresses = (
            self._attributes.of_gradient,
            self._extents.touches,
            self._addresses,
        )
        odd, absent = [], 0
        for row, (gradient, known) in enumerate(zip(gradients, self._gradients, strict=True)):
            if gradient is None:
                addresses[row], absent = 0, absent + 1
                continue
            try:
                wanted, low, high = known
                layout, address, room = look(gradient)
                # A gradient that lies in memory which the step writes has to be copied first.
                if (
                    layout == wanted
                    and address
                    and high <= room
                    and (address == addresses[row] or not touches(address + low, address + high))
                ):
                    addresses[row] = address
                    continue
            except AttributeError, RuntimeError, TypeError:
                pass
            addresses[row] = 0
            odd.append(row)
        self._odd, self._tables.absent[0] = sorted({*odd} - {*self._stale}) if odd else odd, absent

    def findings(self) -> tuple[Rows, Rows]:
        return self._stale, self._odd

    def remember(self, rows: Rows, entries: list[dict[Any, Any]], watched: Sequence[bool]) -> None:
        of_written, of_scalar, _ = self._attributes
        for row, entry in zip(rows, entries, strict=True):
            arrays = self._tables.parameters[row], *compress(entry.values(), watched)
            readers = [of_written if x.ndim or not arrays[0].ndim else of_scalar for x in arrays]
            self._states[row] = (
                type(entry),
                [*entry],
                watched,
                readers,
                [*map(call, readers, arrays)],
            )

    def expect(self, rows: Rows, gradients: list[Array], low: int, highs: Any) -> None:
        for row, high in zip(rows, np.broadcast_to(highs, len(rows)).tolist(), strict=True):
            self._gradients[row] = self._attributes.of_gradient(gradients[row])[0], low, high

    def forget(self, rows: Rows, state_too: bool) -> None:
        for row in rows:
            self._gradients[row] = None
            if state_too:
                self._states[row] = None
