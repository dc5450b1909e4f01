"""Decides whether a point that has met a tolerance is a solution.

A step is also small where momentum turns or the rate has died away. A gradient is also small by
the luck of a sample, on a peak, or when the whole function is tiny.
"""

from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from adamite.scipy.objective import Objective, Point

_GTOL = 1e-5
_SAMPLES = 1000  # a gradient that varies between calls must be flat in all of these
_REPEATS = 3
_PROGRESS = 1e-3  # by this much the gradient is to have shrunk, and the excess value by its square
_NEAR, _REACH = 1e-3, 0.1  # as shares of each variable's size, which counts as at least 1
_SEARCH_STEPS = 30
_ROUNDING = 2.0**-48


class _Found(NamedTuple):
    value: float  # at the point in question
    gain: float  # how much lower the function gets nearby
    distance: Point  # to there


class Confirmation:
    """`sign` is -1 to maximize."""

    def __init__(
        self,
        objective: Objective,
        bounds: tuple[Point, Point],
        start: Point,
        sign: float,
        own_rates: bool,
        gtol: float | None = None,
        xtol: float = 0.0,
        ftol: float | None = None,
    ) -> None:
        self._objective, self._bounds, self._start, self._sign = objective, bounds, start, sign
        self._own_gtol, self.gtol = gtol is None, _GTOL if gtol is None else gtol
        self.xtol, self.ftol = xtol, ftol
        self.is_strict = own_rates and gtol is None and not xtol and ftol is None
        """With no tolerance given, rates that can grow go on across a plateau."""
        self._first: tuple[float, bool] | None = None

    def small_gradient(self, x: Point, is_flat: Callable[[Point], bool]) -> bool:
        objective, (lower, upper) = self._objective, self._bounds
        first_size, varies = self._first or self._sample_start()
        if not is_flat(gradient := objective.gradient(x)):
            return False
        if varies:
            return all(is_flat(objective.gradient(x)) for _ in range(_SAMPLES))
        free = gradient[(lower < x) & (x < upper)]
        shrunk = abs(free).max(initial=0) <= _PROGRESS * first_size
        # An exact zero comes of symmetry, or of differences too fine for the function's values.
        if free.all() and ((shrunk and not self.is_strict) or not self._own_gtol):
            return True
        found = self._search(x)
        gained = self._value(self._start) - found.value
        allowed = _PROGRESS**2 * gained if self._own_gtol else 2 * self.gtol * found.distance.sum()
        is_near = bool((found.distance <= _NEAR / 2 * _sizes(x)).all())
        if self.is_strict:
            # In a narrow valley a search does not get far. So nearness counts only if the value is
            # on its way to zero, where no gain is ever a small share of it.
            is_near &= found.gain >= abs(found.value) / 2
            allowed = min(allowed, _PROGRESS**3 * abs(found.value))
        return found.gain <= max(allowed, 0) or is_near

    def small_step(self, x: Point) -> bool:
        found = self._search(x)
        return not found.gain or bool((found.distance <= 10 * self.xtol + 1e-6 * _sizes(x)).all())

    def small_change(self, x: Point) -> bool:
        found = self._search(x)
        return found.gain <= 10 * (self.ftol or 0.0) * max(abs(found.value), 1.0)

    def _sample_start(self) -> tuple[float, bool]:
        """The gradient's size at the start, and whether it varies from call to call."""
        first = self._objective.gradient(self._start)
        size = float(abs(first).max())
        # Samples that are flat are likely to be equal, so it takes more to tell.
        repeats = _SAMPLES if not first.any() and callable(self._objective.jac) else _REPEATS
        others = (self._objective.gradient(self._start) for _ in range(repeats))
        self._first = size, any(abs(other - first).max() > 1e-4 * size for other in others)
        return self._first

    def _value(self, x: Point) -> float:
        return self._sign * self._objective.value(x)

    def _search(self, x: Point) -> _Found:
        """Look for a lower point nearby, with a method that needs no rate."""
        from scipy.optimize import Bounds, minimize

        value, reach = self._value(x), _REACH * _sizes(x) + 100 * self.xtol
        box = np.maximum(self._bounds[0], x - reach), np.minimum(self._bounds[1], x + reach)
        best, lowest = x, value

        def tried(point: Point) -> float:
            nonlocal best, lowest
            found = np.nan
            with suppress(ValueError, ArithmeticError):  # it may lie outside the domain
                found = self._value(point)
            if found < lowest:
                best, lowest = point.copy(), found
            return found

        def scaled(point: Point) -> tuple[float, Point]:
            if not np.isfinite(found := tried(point)):
                return 1e6, np.zeros_like(point)  # the line search then backs off
            return (found - value) / unit, self._sign * self._objective.gradient(point) / unit

        nudge = _NEAR * _sizes(x) * np.random.default_rng(0).choice([-1, 1], len(x))
        with np.errstate(all="ignore"):
            nudged = [np.clip(x + side * nudge, *box) for side in (1, -1)]
            rises = np.array([tried(point) for point in nudged]) - value
            unit = float(abs(rises[np.isfinite(rises)]).max(initial=0)) or 1.0
            begin = best if lowest < value or self._objective.gradient(x).all() else nudged[0]
            options = {"maxiter": _SEARCH_STEPS, "ftol": 0 if self.is_strict else 1e-12, "gtol": 0}
            minimize(scaled, begin, jac=True, bounds=Bounds(*box), options=options)
        gain = value - lowest if value - lowest > _ROUNDING * abs(value) else 0.0
        return _Found(value, gain, abs(best - x))


def _sizes(x: Point) -> Point:
    return np.maximum(abs(x), 1.0)
