"""Warns when step after step is skipped, without ever waiting for a device."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

from adamite.core.groups import Roster
from adamite.core.host import Host
from adamite.ops import Array

SKIPS_IN_A_ROW = 25
"""More than GradScaler takes to find its first scale."""


class SkipAlarm:
    """Looks at the count of skipped steps once in `SKIPS_IN_A_ROW`, and warns once for a streak."""

    def __init__(self, host: Host) -> None:
        self._host, self._steps, self._warned = host, 0, False
        self._last: tuple[int, int] | None = None  # steps and skips, at the last look
        self._count: tuple[int, Callable[[], Any]] | None = None
        self._search: tuple[list[str], Callable[[], Any]] | None = None

    def note(self, skipped: Array, roster: Roster, gradients: Sequence[Array]) -> None:
        """Call after each step that could have been skipped."""
        self._steps += 1
        due = self._steps % SKIPS_IN_A_ROW == 1
        if not (due or self._count or self._search) or not self._host.can_fetch(skipped):
            return
        if due and not self._count:
            self._count = self._steps, self._host.fetch(skipped)
        if self._count and (count := self._count[1]()) is not None:
            now, last = (self._count[0], count), self._last
            self._last, self._count = now, None
            streak = last is not None and now[0] - last[0] == now[1] - last[1]
            if streak and not self._warned:
                pairs = [(roster.name(k), g) for k, g in enumerate(gradients) if g is not None]
                found = self._host.non_finite([gradient for _, gradient in pairs])
                self._search = [name for name, _ in pairs], self._host.fetch(found)
            self._warned = streak
        if self._search and (flags := self._search[1]()) is not None:
            names = [name for name, bad in zip(self._search[0], flags, strict=True) if bad]
            self._search = None
            warnings.warn(_message(names), RuntimeWarning, stacklevel=2)


def _message(names: Sequence[str]) -> str:
    if not names:
        cause = "the gradients' norm was not finite, though this process's latest gradients are"
    else:
        cause = f"the gradient of {names[0]} is not finite"
        cause += f", nor are {len(names) - 1} more" * (len(names) > 1)
    return f"the optimizer has skipped {SKIPS_IN_A_ROW} or more steps in a row: {cause}"
