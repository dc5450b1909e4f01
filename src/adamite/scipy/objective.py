"""The user's function and gradient, however they were given, and the batches that they take."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

Point = NDArray[np.float64]

_DIFFERENCES = ("2-point", "3-point", "cs")
_CENTRAL_STEP, _WIDEST_STEP = 2.0 ** (-52 / 3), 0.1  # as shares of a variable's size
_LEAST_SIZE, _MOST_SHRINKAGE = 1e-4, 1e-3  # of the size that a variable counts as having


class Objective:
    """`fun(x, *args)`, or `fun(x, batch, *args)` while there is a batch."""

    def __init__(
        self,
        fun: Callable[..., Any],
        jac: Any,
        args: Any,
        shape: tuple[int, ...],
        bounds: Any,
        rel_step: Any = None,
    ) -> None:
        # SciPy hides jac=True in a cache that is keyed on x alone, and so blind to a new batch.
        if type(fun).__name__ == "MemoizeJac":
            fun, jac = fun.fun, True  # type: ignore[attr-defined]
        if not (callable(jac) or jac in (None, False, True, *_DIFFERENCES)):
            raise ValueError(
                f"jac must be a function, True, None or one of {_DIFFERENCES}, not {jac!r}"
            )
        self.fun, self.jac, self.shape, self._bounds = fun, jac, shape, bounds
        self.args = self._fixed_args = args if isinstance(args, tuple) else (args,)
        self.nfev = self.njev = 0
        if rel_step is not None and (callable(jac) or jac is True):
            raise ValueError("finite_diff_rel_step is for finite differences, but there is a jac")
        self._rel_step = rel_step
        self._steps: tuple[float, Point] | None = None  # a share of |x|, and the least |x|

    def fit_to_start(self, x: Point, has_batches: bool) -> bool:
        """Suit any finite differences to the sizes in x, and to noise. True if there is noise.

        Differences become central, as no rate of the user's limits how far their error leads.
        """
        if callable(self.jac) or self.jac is True:
            return has_batches or not np.allclose(self.gradient(x), self.gradient(x), 1e-6, 0, True)
        share, least = _CENTRAL_STEP, np.where(x == 0, 1.0, np.clip(abs(x), _LEAST_SIZE, 1.0))
        is_noisy = not has_batches and abs((first := self.value(x)) - self.value(x)) > 0
        if is_noisy:
            spread = float(np.std([first, *(self.value(x) for _ in range(8))]))
            share = min(
                max((spread / max(abs(first), spread, 1e-300)) ** (1 / 3), share), _WIDEST_STEP
            )
        else:
            least *= _MOST_SHRINKAGE
        if not self.jac:
            self.jac, self._steps = "3-point", (share, least) if self._rel_step is None else None
        return has_batches or (is_noisy and share > 10 * _CENTRAL_STEP)

    def use(self, batch: Any) -> None:
        self.args = batch, *self._fixed_args

    def _call(self, x: Point) -> Any:
        self.nfev += 1
        value = self.fun(x.reshape(self.shape).copy(), *self.args)
        value = np.asarray(value[0] if self.jac is True else value)
        if value.size != 1:
            raise ValueError(f"fun must return one number, not an array of shape {value.shape}")
        return value.item()

    def value(self, x: Point) -> float:
        return float(self._call(x))

    def gradient(self, x: Point) -> Point:
        self.njev += 1
        if self.jac is True:
            self.nfev += 1
            return self.checked(self.fun(x.reshape(self.shape).copy(), *self.args)[1])
        if callable(self.jac):
            return self.checked(self.jac(x.reshape(self.shape).copy(), *self.args))
        from scipy.optimize._numdiff import approx_derivative

        lower, upper = self._bounds
        sizes = np.where(x == 0, 1.0, abs(x))
        steps = self._steps and self._steps[0] * np.maximum(sizes, self._steps[1])
        with np.errstate(invalid="ignore", divide="ignore"):
            slope = approx_derivative(
                self._call, x, self.jac or "2-point", self._rel_step, steps, bounds=self._bounds
            )
        return np.where(lower == upper, 0.0, slope)

    def checked(self, gradient: Any) -> Point:
        gradient = np.asarray(gradient)
        # Only dimensions of length one may differ: a transposed gradient would be misread.
        if gradient.squeeze().shape != tuple(length for length in self.shape if length != 1):
            raise ValueError(
                f"x has shape {self.shape}, but the gradient has shape {gradient.shape}"
            )
        if gradient.dtype.kind not in "biuf":
            raise TypeError(f"the gradient must be real, not {gradient.dtype}")
        return gradient.ravel().astype(np.float64)


def read_bounds(bounds: Any, size: int) -> tuple[Point, Point]:
    """From `scipy.optimize.Bounds`, or from (min, max) pairs in which None means no bound."""
    if bounds is None:
        sides: Any = -np.inf, np.inf
    elif hasattr(bounds, "lb"):
        sides = bounds.lb, bounds.ub
    else:
        pairs = [
            (-np.inf if low is None else low, np.inf if high is None else high)
            for low, high in bounds
        ]
        sides = np.array(pairs, np.float64).reshape(-1, 2).T
    for side in sides:
        if np.size(side) not in (1, size):
            raise ValueError(f"x0 has {size} variables, but there are {np.size(side)} bounds")
    lower, upper = (np.full(size, np.ravel(side), np.float64) for side in sides)
    if not (lower <= upper).all():
        raise ValueError(f"bounds: variable {np.argmin(lower <= upper)} has no room between them")
    return lower, upper


def shuffled_batches(data: Any, batch_size: int, seed: Any) -> tuple[Iterator[Any], int]:
    """Endless batches of an array, or a tuple or dict of arrays, and how many make an epoch."""
    if (
        isinstance(batch_size, bool)
        or not isinstance(batch_size, int | np.integer)
        or batch_size < 1
    ):
        raise ValueError(f"batch_size must be a positive integer, not {batch_size!r}")
    parts = (
        data.values() if isinstance(data, Mapping) else data if isinstance(data, tuple) else [data]
    )
    lengths = {part.shape[0] if hasattr(part, "shape") else len(part) for part in parts}
    if len(lengths) != 1 or 0 in lengths:
        raise ValueError(f"data must have one length, which is not zero, but has {sorted(lengths)}")
    (length,), rng = lengths, np.random.default_rng(seed)

    def batches() -> Iterator[Any]:
        while True:
            order = rng.permutation(length)
            for start in range(0, length, batch_size):
                yield _rows(data, order[start : start + batch_size])

    return batches(), -(-length // int(batch_size))


def _rows(data: Any, chosen: NDArray[np.int64]) -> Any:
    if isinstance(data, Mapping):
        return {name: _rows(part, chosen) for name, part in data.items()}
    if isinstance(data, tuple):
        return tuple(_rows(part, chosen) for part in data)
    if isinstance(data, list):
        return [data[index] for index in chosen]
    return getattr(data, "iloc", data)[chosen]
