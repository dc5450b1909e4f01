"""A gradient that is zero but for some rows, as an embedding's is."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike


@dataclass(slots=True)
class RowGradient:
    """The gradient of `parameter[indices]` is `rows`. Those of a repeated index add up.

    >>> import adamite
    >>> table = np.zeros((3, 2))
    >>> adamite.SGD(table, lr=1.0).step(RowGradient([2, 2], [[1.0, 2.0], [0.0, 3.0]]))
    >>> table[2].tolist()
    [-1.0, -5.0]
    """

    indices: ArrayLike
    rows: ArrayLike

    def as_entries(self, shape: tuple[int, ...], name: str) -> RowEntries:
        """For a parameter of this shape. The indices' range is not checked."""
        indices, rows = np.asarray(self.indices), np.asarray(self.rows)
        if indices.dtype.kind not in "iu" and indices.size:
            raise TypeError(f"{name}: its gradient's indices are {indices.dtype}, not integers")
        if not shape or rows.shape != (*indices.shape, *shape[1:]):
            raise ValueError(
                f"{name} has shape {shape}, but its gradient has indices of shape "
                f"{indices.shape} and rows of shape {rows.shape}"
            )
        flat = indices.reshape(-1).astype(np.int64)
        if indices.dtype.kind == "i":  # as in indexing, negative ones count from the end
            flat[(flat < 0) & (flat >= -shape[0])] += shape[0]
        return RowEntries((flat,), rows.reshape(len(flat), *shape[1:]), shape)


@dataclass(slots=True)
class RowEntries:
    """The same, with the attributes of SciPy's `coo_array`. `coords` covers one dimension."""

    coords: tuple[Any]
    data: Any
    shape: tuple[int, ...]

    format = "rows"

    @property
    def dtype(self) -> Any:
        return self.data.dtype

    def astype(self, dtype: Any) -> RowEntries:
        return RowEntries(self.coords, self.data.astype(dtype), self.shape)

    def copy(self) -> RowEntries:
        return self.astype(self.dtype)


def summed(gradients: list[Any]) -> Any:
    """The sum of one array's checked gradients. It is by rows if all of them are."""
    by_rows = [x for x in gradients if isinstance(x, RowEntries)]
    if not by_rows:
        return sum(gradients[1:], gradients[0])
    indices = np.concatenate([x.coords[0] for x in by_rows])
    rows = np.concatenate([x.data for x in by_rows])
    if len(by_rows) == len(gradients):
        return RowEntries((indices,), rows, by_rows[0].shape)
    np.add.at(dense := np.zeros(by_rows[0].shape, rows.dtype), indices, rows)
    return sum((x for x in gradients if not isinstance(x, RowEntries)), dense)
