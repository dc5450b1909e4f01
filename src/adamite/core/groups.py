"""Groups of parameters, as PyTorch has them: dicts of options that users change between steps."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate, chain
from math import inf
from typing import Any

import numpy as np

from adamite.core import options
from adamite.ops import Array
from adamite.rules import Rule
from adamite.spec import Settings

Group = dict[str, Any]

Member = tuple[int, Array, str]
"""A parameter's group index, array and name."""


class Roster:
    """The groups' parameters, each once even if it is listed twice. A row is a place among them."""

    def __init__(self, groups: Sequence[Group], lists: Sequence[list[Array]] | None = None) -> None:
        """`lists` stand in for the groups' own containers."""
        self.groups = list(groups)
        lists = [list(group["params"]) for group in groups] if lists is None else lists
        self.parameters: list[Array] = list(chain.from_iterable(lists))
        self._starts = [0, *accumulate(map(len, lists))]
        self.group_of = np.arange(len(lists)).repeat([*map(len, lists)])
        self._places: Sequence[int] = range(len(self.parameters))
        if len(set(map(id, self.parameters))) < len(self.parameters):
            first = {id(self.parameters[place]): place for place in reversed(self._places)}
            self._places = places = sorted(first.values())
            self.parameters, self.group_of = (
                [self.parameters[k] for k in places],
                self.group_of[places],
            )

    def name(self, row: int) -> str:
        index = self.group_of.item(row)
        return self.name_in(self.groups, index, self._places[row] - self._starts[index])

    @staticmethod
    def name_in(groups: Sequence[Group], index: int, position: int) -> str:
        if position < len(names := groups[index].get("param_names", ())):
            return f"parameter {names[position]!r}"
        return f"parameter {position} of group {index}"

    def __iter__(self) -> Iterator[Member]:
        rows = range(len(self.parameters))
        return zip(self.group_of.tolist(), self.parameters, map(self.name, rows), strict=True)


def complete(groups: Sequence[Group], defaults: Mapping[str, Any]) -> None:
    """Give the defaults to groups that were put in the list by hand."""
    for group in groups:
        if any(name not in group and name not in options.OWN for name in defaults):
            group.update({**defaults, **group})
        if isinstance(group["params"], Iterator):
            group["params"] = list(group["params"])


class GroupWatch:
    """Keeps a group's row of hyperparameters current, at little cost when only lr changes."""

    def __init__(self, rule: type[Rule], group: Group, row: Any) -> None:
        self._rule, self._row, self.params = rule, row, group["params"]
        self._cells, self._group, self._on_host = row.data, group, False
        self._keys = set(group)
        self.values: dict[str, Array] = {}
        self.settings = self._read(group)

    def adopt_list(self, params: list[Array]) -> None:
        self.params = params
        if self._seen:
            self._seen["params"] = params

    def keep_on_host(self) -> None:
        """From now on, read even tensors on a device, as an engine in host memory needs them."""
        if not self._on_host:
            self._on_host = True
            if np.isnan(self._row).any():
                self._read(self._group)

    def _read(self, group: Group) -> Settings:
        settings, values = options.read(self._rule, group)
        self.values.update(values)
        # Tensors on a device reach their engine through `values`.
        self._row[: len(values)] = [
            x if type(x) is float else x.item() if x.is_cpu or self._on_host else np.nan
            for x in values.values()
        ]
        # Tensors, arrays and lists can change in place, so they are read at every step.
        given = (*map(group.get, (*values, *options.FLAGS)), *group.get("betas", ()))
        pairs = type(group.get("betas", ())) is tuple and type(group.get("eps")) is not list
        steady = pairs and not any(map(_mutable, given)) and not settings.rule.shared
        steady = steady and not any(hasattr(x, "numel") for x in group.values())
        heeds_lr = "lr" not in settings.rule.spelled(group)
        self._seen = dict(group) if steady and heeds_lr else {}
        return settings

    def is_steady(self, group: Group) -> bool:
        """Whether nothing has changed but lr, which is then taken up."""
        lr = self._seen["lr"] = group.get("lr")
        try:
            if (
                isinstance(lr, float)
                and -inf < lr < inf
                and group.get("params") is self.params
                and group == self._seen
            ):
                self._cells[0] = self.values["lr"] = lr
                return True
        except RuntimeError, ValueError:  # a value of the user's does not compare
            pass
        return False

    def refresh(self, group: Group) -> bool:
        """False if the group needs another plan."""
        whole = self._keys <= group.keys() and group["params"] is self.params
        whole = whole and options.rule_of(group, self._rule) is type(self.settings.rule)
        if whole and self._read(group) == self.settings:
            return True
        self._seen = {}
        return False


def _mutable(value: Any) -> bool:
    return not (value is None or isinstance(value, int | float | np.generic))
