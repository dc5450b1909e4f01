"""What a snapshot does, however it reads the arrays."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

from adamite.engines.extents import Extents
from adamite.engines.memory import Rows, Tables
from adamite.ops import Array

CLEAN, FINDINGS, CHANGED = range(3)


class Snapshot(ABC):
    """Remembers each row's arrays, and the layout of its gradient.

    Nothing announces that a tensor has moved, or that an entry of the state was replaced. So each
    step reads again every row that has a gradient. A snapshot keeps none of the state alive.
    """

    def __init__(
        self, tables: Tables, keys: list[Any], containers: Sequence[Any], extents: Extents
    ) -> None:
        """`keys` find each row's state. `containers` are lists and dicts that hold parameters."""
        self._tables, self._keys, self._extents = tables, keys, extents
        self._contents = [contents(container) for container in containers]

    @abstractmethod
    def check(self, held: list[Any]) -> int:
        """Compare `[state, gradients, *containers]`, and put the gradients' addresses in the table.

        It gives `CHANGED` if a container has, and otherwise whether there are `findings`. The
        arrays that it finds are appended to `held`, which so keeps them alive during the step.
        """

    @abstractmethod
    def bind(self, gradients: list[Array]) -> None:
        """As `check`, for the gradients alone."""

    @abstractmethod
    def findings(self) -> tuple[Rows, Rows]:
        """Rows whose weight or state is new or has changed; and others with an unusual gradient."""

    @abstractmethod
    def remember(self, rows: Rows, entries: list[dict[Any, Any]], watched: Sequence[bool]) -> None:
        """The entries have the same keys, and `watched` says for each whether kernels use it."""

    @abstractmethod
    def expect(self, rows: Rows, gradients: list[Array], low: int, highs: Any) -> None:
        """From now on, accept gradients that differ from these only in their address.

        They reach from `low` to `highs` bytes past it.
        """

    @abstractmethod
    def forget(self, rows: Rows, state_too: bool) -> None:
        """Forget these rows' gradients."""


def contents(container: Any) -> list[Any]:
    if isinstance(container, dict):
        return [x for pair in dict.items(container) for x in pair]
    return list(container)


def is_readable(container: Any) -> bool:
    """Whether a container holds just what a snapshot finds in it."""
    kind = type(container)
    if isinstance(container, dict):
        return kind.__getitem__ is dict.__getitem__ and kind.get is dict.get
    return kind is list


def readable(container: Any) -> Any:
    """The container, or a copy that a snapshot can read."""
    if is_readable(container):
        return container
    return dict(container.items()) if isinstance(container, Mapping) else list(container)
