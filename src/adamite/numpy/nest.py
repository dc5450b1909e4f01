"""Nests of lists, tuples and dicts, with arrays at the leaves."""

from collections.abc import Iterator, Mapping
from typing import Any


class Group:
    """Gives part of a nest of parameters its own options. Gradients leave the wrapper out.

    >>> import adamite, numpy as np
    >>> params = {"w": np.ones((3, 3)), "b": adamite.Group(np.ones(3), weight_decay=0)}
    >>> adamite.AdamW(params).step({"w": np.ones((3, 3)), "b": np.ones(3)})
    """

    def __init__(self, params: Any, **options: Any) -> None:
        self.params, self.options = params, options


def leaves(
    nest: Any, path: tuple[Any, ...] = (), groups: tuple[Group, ...] = (), found: Any = None
) -> Iterator[tuple[str, Any, tuple[Group, ...]]]:
    """The name, value and enclosing groups of each leaf.

    Containers in which a leaf could be replaced are appended to the list `found`.
    """
    if found is not None and isinstance(nest, Group | Mapping | list):
        found.append(vars(nest) if isinstance(nest, Group) else nest)
    if isinstance(nest, Group):
        yield from leaves(nest.params, path, (*groups, nest), found)
    elif isinstance(nest, Mapping | list | tuple):
        for key, child in nest.items() if isinstance(nest, Mapping) else enumerate(nest):
            yield from leaves(child, (*path, key), groups, found)
    else:
        yield _name(path), nest, groups


def _name(path: tuple[Any, ...]) -> str:
    return ".".join(map(str, path)) or "params"


class Branch:
    """The shape of a nest that is not a leaf. It flattens others of that shape."""

    def __init__(self, nest: Any, path: tuple[Any, ...]) -> None:
        self._path = path
        self._keys = list(nest) if isinstance(nest, Mapping) else None
        keys = range(len(nest)) if self._keys is None else self._keys
        self._children = [outline(nest[key], (*path, key)) for key in keys]
        self._flat = not any(self._children)
        self._size: int = sum(child._size if child else 1 for child in self._children)

    def flatten(self, nest: Any, out: list[Any]) -> None:
        """Append the leaves of `nest`. None stands for a branch with no gradients."""
        if nest is None:
            out += [None] * self._size
            return
        if self._keys is None:
            if not isinstance(nest, (list, tuple)) or len(nest) != len(self._children):
                raise self._mismatch(f"a list or tuple of {len(self._children)}", nest)
            values: Any = nest
        else:
            try:
                # Membership first: a defaultdict would make up what is missing.
                values = [nest[key] for key in self._keys if key in nest.keys()]  # noqa: SIM118
            except AttributeError:
                values = None
            if values is None or not len(nest) == len(values) == len(self._keys):
                raise self._mismatch(f"a dict with keys {self._keys}", nest)
        if self._flat:
            out += values
            return
        for child, value in zip(self._children, values, strict=False):
            if child:
                child.flatten(value, out)
            else:
                out.append(value)

    def _mismatch(self, wanted: str, nest: Any) -> ValueError:
        found = f"a {type(nest).__name__}"
        if isinstance(nest, Mapping):
            found += f" with keys {list(nest)}"
        elif isinstance(nest, list | tuple):
            found += f" of {len(nest)}"
        where = f" at {_name(self._path)!r}" if self._path else ""
        return ValueError(f"the parameters{where} are {wanted}, but the gradients are {found}")


def outline(nest: Any, path: tuple[Any, ...] = ()) -> Branch | None:
    """The shape of a nest, or None for a leaf."""
    while isinstance(nest, Group):
        nest = nest.params
    return Branch(nest, path) if isinstance(nest, Mapping | list | tuple) else None
