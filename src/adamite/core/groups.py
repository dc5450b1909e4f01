"""Groups of parameters, as PyTorch has them: dicts of options that users change between steps."""

from collections.abc import Iterator, Sequence
from math import inf
from typing import Any

import numpy as np

from adamite.core import options
from adamite.ops import Array
from adamite.rules import Rule

Group = dict[str, Any]

Member = tuple[int, Array, str]
"""A parameter's group index, array and name."""


def members(groups: Sequence[Group]) -> Iterator[Member]:
    """Each parameter, once even if it is listed twice."""
    seen = set()
    for index, group in enumerate(groups):
        names = group.get("param_names", ())
        for position, parameter in enumerate(group["params"]):
            if id(parameter) not in seen:
                seen.add(id(parameter))
                if position < len(names):
                    yield index, parameter, f"parameter {names[position]!r}"
                else:
                    yield index, parameter, f"parameter {position} of group {index}"


class GroupWatch:
    """Keeps a group's row of hyperparameters current, at little cost when only lr changes."""

    def __init__(self, rule: type[Rule], group: Group, row: Any) -> None:
        self._rule, self._row, self.params = rule, row, group["params"]
        self._cells = row.data
        self.values: dict[str, Array] = {}
        self.settings = self._read(group)

    def _read(self, group: Group) -> options.Settings:
        settings, values = options.read(self._rule, group)
        self.values.update(values)
        # Tensors on a device reach their engine through `values`.
        self._row[:] = [
            x if type(x) is float else x.item() if x.is_cpu else np.nan for x in values.values()
        ]
        # Tensors, arrays and lists can change in place, so they are read at every step.
        given = (*(group.get(name) for name in values), *group.get("betas", ()))
        steady = type(group.get("betas", ())) is tuple and not any(map(_mutable, given))
        self._seen = dict(group) if steady else {}
        return settings

    def refresh(self, group: Group) -> bool:
        """False if the group needs another plan."""
        if group["params"] is not self.params:
            return False
        lr = self._seen["lr"] = group["lr"]
        try:
            if isinstance(lr, float) and 0.0 <= lr < inf and group == self._seen:
                self._cells[0] = self.values["lr"] = lr
                return True
        except (RuntimeError, ValueError):  # a value of the user's does not compare
            pass
        if self._read(group) == self.settings:
            return True
        self._seen = {}
        return False


def _mutable(value: Any) -> bool:
    return not (value is None or isinstance(value, int | float | np.generic))
