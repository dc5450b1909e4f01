"""Looks at a whole state one leaf at a time."""

from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any

import jax
import jax.numpy as jnp

from adamite.ops import Array
from adamite.optax.links import Contents, Tree
from adamite.optax.storage import Arrays, is_codes
from adamite.rules import Rule


class Table:
    """A row is a leaf of `tree`. One that has no gradient may stand for a branch of the state."""

    def __init__(self, rule: Rule, tree: Any, contents: Contents) -> None:
        self._tree, self.contents = tree, contents
        self.shared = {name: contents.arrays[name] for name in rule.shared}
        self._columns = {
            name: tree.flatten_up_to(x)
            for name, x in contents.arrays.items()
            if name not in self.shared
        }
        nothing = [None] * tree.num_leaves
        coded = [slot.name for slot in rule.slots if slot.takes_codes]
        self._scale_at = _starts(self._columns[coded[-1]] if coded else nothing, is_codes)
        self._checksum_at = _starts(self._columns.get("residual", nothing), lambda _: True)
        self._scales, self._checksums = [*contents.scales], dict[int, Array]()
        sums = 0 if contents.checksums is None else len(contents.checksums)
        if (self._scale_at[-1], self._checksum_at[-1]) != (len(self._scales), sums):
            raise ValueError(
                f"the state has {self._scale_at[-1]} arrays of codes and {self._checksum_at[-1]} "
                f"residuals, but {len(self._scales)} of scales and {sums} checksums"
            )

    def state(self, row: int, with_residual: bool = True) -> dict[str, Array]:
        found = {name: x[row] for name, x in self._columns.items() if x[row] is not None}
        if self._scale_at[row] < self._scale_at[row + 1]:
            found["scales"] = self._scales[self._scale_at[row]]
        return {name: x for name, x in found.items() if with_residual or name != "residual"}

    def checksum(self, row: int) -> Array:
        return jnp.asarray(self.contents.checksums)[self._checksum_at[row]]

    def replace(self, row: int, state: Arrays) -> None:
        for name, x in state.items():
            if name == "scales":
                self._scales[self._scale_at[row]] = x
            elif name == "checksum":
                self._checksums[self._checksum_at[row]] = x
            else:
                self._columns[name][row] = x

    def gathered(self) -> Contents:
        arrays = {name: self._tree.unflatten(x) for name, x in self._columns.items()} | self.shared
        checksums, new = self.contents.checksums, self._checksums
        if new:
            old = jnp.asarray(checksums)
            checksums = jnp.stack([new[k] if k in new else old[k] for k in range(len(old))])
        return self.contents._replace(arrays=arrays, scales=self._scales, checksums=checksums)


def _starts(column: Sequence[Tree], counts: Callable[[Array], bool]) -> list[int]:
    """How many of the arrays that count come before each row, and then how many there are."""
    return [0, *accumulate(sum(map(counts, jax.tree.leaves(part))) for part in column)]
