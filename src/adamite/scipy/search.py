"""The loop of `minimize`. It looks at the function's value only between runs of steps."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from math import isfinite
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np
from numba.extending import is_jitted

from adamite.core import options
from adamite.scipy import loop as compiled
from adamite.scipy.confirm import Confirmation
from adamite.scipy.objective import Objective, Point

_PYTHON_STEPS = 256
_COMPILED_SECONDS = 0.02  # between chances to be interrupted
_MOST_RETREATS = 20  # in a row, from where the function is not finite
_FLOAT64 = np.dtype(np.float64)


class Ending(NamedTuple):
    status: int
    message: str


SMALL_GRADIENT = Ending(0, "Converged: no component of the projected gradient exceeds gtol.")
SMALL_STEP = Ending(0, "Converged: no variable moved by more than xtol.")
SMALL_CHANGE = Ending(0, "Converged: the function's relative change is within ftol.")
AT_REST = Ending(0, "Converged: the steps have died away, and no point nearby is lower.")
OUT_OF_STEPS = Ending(1, "Stopped: maxiter steps were taken.")
OUT_OF_BATCHES = Ending(2, "Stopped: the stream of batches ended.")
BAD_VALUE = Ending(3, "Stopped: the function's value is not finite.")
BAD_GRADIENT = Ending(3, "Stopped: the gradient is not finite.")
BAD_STEP = Ending(3, "Stopped: a step is not finite.")
INTERRUPTED = Ending(4, "Stopped: interrupted.")
CALLED_OFF = Ending(99, "Stopped: `callback` raised `StopIteration`.")

_ENDINGS = {
    compiled.SMALL_GRADIENT: SMALL_GRADIENT,
    compiled.SMALL_STEP: SMALL_STEP,
    compiled.BAD_GRADIENT: BAD_GRADIENT,
    compiled.BAD_STEP: BAD_STEP,
}


class Minibatches(NamedTuple):
    stream: Iterator[Any]
    data: Any = None  # the whole data set, if there is one
    epoch: int = 0


@dataclass
class Search:
    """`x`, `value` and `nit` are always of the last point that is known to be good."""

    objective: Objective
    loop: compiled.CompiledLoop
    x: Point
    maxiter: int
    confirmation: Confirmation
    schedule: Any
    batches: Minibatches | None
    callback: Callable[[Search], None] | None
    progress: Callable[[Search], None] | None
    history: list[tuple[Point, float]] | None
    own_rates: bool = False
    value: float = np.nan
    earlier_value: float = np.nan  # from before the last fifth of `maxiter`
    nit: int = 0
    gradient: Point = field(init=False)
    _stride: int = 1
    _moved: bool = False
    _tests_from: int = 0  # after a false alarm, the tests rest until this step
    _rest: int = 1
    _retreats: int = 0

    def run(self) -> Ending:
        self.gradient = np.full_like(self.x, np.nan)
        self.loop.restart(self.x)
        try:
            ending = self._begin()
            while ending is None:
                ending = self._run_some()
        except KeyboardInterrupt:
            self._accept_last_good(refresh=True)
            ending = INTERRUPTED
        if self.batches and self.batches.epoch:
            self.objective.use(self.batches.data)
            self.value, self.gradient = (
                self.objective.value(self.x),
                self.objective.gradient(self.x),
            )
        if ending.status == 0 and not isfinite(self.value):
            return BAD_VALUE
        return ending

    def _begin(self) -> Ending | None:
        if self.batches and not self._next_batch():
            raise ValueError("batches is empty")
        self.value, self.gradient = self.objective.value(self.x), self.objective.gradient(self.x)
        self.loop.gradient[:] = self.gradient
        if self.history is not None:
            self.history.append((self.x, self.value))
        if not isfinite(self.value):
            return BAD_VALUE
        return None if np.isfinite(self.gradient).all() else BAD_GRADIENT

    def _run_some(self) -> Ending | None:
        batches, objective = self.batches, self.objective
        if self.nit >= self.maxiter:
            flat = not batches and self._is_flat(self.gradient)
            return (flat and self._confirmed(SMALL_GRADIENT)) or OUT_OF_STEPS
        function = objective.fun if objective.jac is True else objective.jac
        watched = (
            self.callback
            or self.confirmation.ftol is not None
            or (batches and self.history is not None)
        )
        jitted = is_jitted(function) and not batches and not watched
        count = 1 if watched else self.maxiter if jitted else _PYTHON_STEPS
        count = min(count, self.maxiter - self.nit, len(self.loop.path) - 1)
        self.loop.testing = self.nit >= self._tests_from
        if not self.loop.testing:
            count = min(count, self._tests_from - self.nit)
        if batches and batches.epoch:
            count = min(count, batches.epoch - self.nit % batches.epoch)
        if self.own_rates:
            count = min(count, _PYTHON_STEPS + self.nit // 8)  # its ending needs the value
        if self.nit <= 0.8 * self.maxiter:
            self.earlier_value = self.value
        if self.schedule:
            self._fill_rates(count)

        status = self._run_compiled(function, count) if jitted else self._run_in_python(count)
        ending, before = status if isinstance(status, Ending) else _ENDINGS.get(status), self.value
        moved = self.loop.index > 0
        # These two endings come before the gradient at the new point has been taken.
        failure = self._accept_last_good(refresh=ending in (SMALL_STEP, OUT_OF_BATCHES))
        self._retreats = self._retreats + 1 if failure else 0
        if failure and self.own_rates and self._retreats <= _MOST_RETREATS:
            self.loop.slow_down()
            self.loop.gradient[:] = self.gradient
            return None
        if failure:
            return failure
        if self.progress:
            self.progress(self)
        if self.callback and moved:
            try:
                self.callback(self)
            except StopIteration:
                return CALLED_OFF
        if ending in (SMALL_GRADIENT, SMALL_STEP):
            return self._confirmed(ending)
        return ending or self._converged(before)

    def _converged(self, before: float) -> Ending | None:
        ftol = self.confirmation.ftol
        if ftol is not None and self._moved and self.loop.testing:
            size = max(abs(before), abs(self.value), 1.0)
            if abs(before - self.value) <= ftol * size:
                return self._confirmed(SMALL_CHANGE)
        is_still = abs(before - self.value) <= 1e-13 * abs(self.value) and not self.batches
        if is_still and self.confirmation.is_strict and self.loop.testing:
            return self._confirmed(AT_REST)
        if self.batches and self.batches.epoch and self.nit % self.batches.epoch == 0:
            batch = self.objective.args[0]
            self.objective.use(self.batches.data)
            flat = self.loop.testing and self._is_flat(self.objective.gradient(self.x))
            ending = self._confirmed(SMALL_GRADIENT) if flat else None
            self.objective.use(batch)
            return ending
        return None

    def _confirmed(self, ending: Ending) -> Ending | None:
        """A test that is met may still be far from a solution. If so, the run goes on."""
        check = self.confirmation
        if not isfinite(self.value):
            return BAD_VALUE
        if ending is SMALL_GRADIENT:
            holds = check.small_gradient(self.x, self._is_flat)
        else:
            holds = (
                check.small_change(self.x) if ending is SMALL_CHANGE else check.small_step(self.x)
            )
        if not holds:
            self._tests_from, self._rest = self.nit + self._rest, self._rest + 1 + self._rest // 4
        return ending if holds else None

    def _is_flat(self, gradient: Point) -> bool:
        return self.loop.is_flat(gradient, self.confirmation.gtol)

    def _fill_rates(self, count: int) -> None:
        rates = self.loop.rates[:count]
        if is_jitted(self.schedule):
            compiled.fill_rates(self.schedule, rates, self.nit)
        else:
            rates[:] = [self.schedule(step) for step in range(self.nit, self.nit + count)]
        # A schedule that ends at zero may round to just below it.
        options.number("lr", float(rates.min()) + 1e-9 * abs(float(rates.max())) + 1e-15)
        options.number("lr", abs(float(rates.max())))

    def _next_batch(self) -> bool:
        for batch in self.batches.stream if self.batches else ():
            self.objective.use(batch)
            return True
        return False

    def _run_in_python(self, count: int) -> int | Ending:
        objective, iterate, gradient = self.objective, self.loop.iterate, self.loop.gradient
        points = self.loop.path[1 : count + 1]
        if self.batches or not callable(objective.jac) or len(objective.shape) != 1:
            for point in points:
                if status := iterate():
                    return status
                if self.batches and not self._next_batch():
                    return OUT_OF_BATCHES
                gradient[:] = objective.gradient(point)
            return compiled.GOING
        # The usual case, with nothing in the loop that it can do without.
        jac, args, shape = objective.jac, objective.args, objective.shape
        for point in points:
            if status := iterate():
                return status
            objective.njev += 1
            g = jac(point.copy(), *args)
            usual = type(g) is np.ndarray and g.shape == shape and g.dtype is _FLOAT64
            gradient[...] = g if usual else objective.checked(g)
        return compiled.GOING

    def _run_compiled(self, function: Any, count: int) -> int:
        objective, loop, status = self.objective, self.loop, compiled.GOING
        x, both = np.empty(objective.shape), objective.jac is True
        while loop.index < count and status == compiled.GOING:
            start, first = perf_counter(), loop.index
            steps = min(self._stride, count - first)
            status = loop.run_compiled(function, both, x, objective.args, steps)
            objective.njev += loop.index - first
            objective.nfev += (loop.index - first) * both
            if steps == self._stride and perf_counter() - start < _COMPILED_SECONDS / 4:
                self._stride *= 4
        if status == compiled.WRONG_SIZE:
            raise ValueError(f"x has shape {objective.shape}, but the gradient changed its size")
        return status

    def _accept_last_good(self, refresh: bool) -> Ending | None:
        """Move on to the run's last point with a finite value and gradient.

        Returns what was wrong with the very last, if anything.
        """
        objective, loop, failure = self.objective, self.loop, None
        for index in range(loop.index, 0, -1):
            point = loop.path[index].copy()
            value = objective.value(point)
            if not isfinite(value):
                failure = failure or BAD_VALUE
                continue
            gradient = objective.gradient(point) if refresh or failure else loop.gradient.copy()
            if not np.isfinite(gradient).all():
                failure = failure or BAD_GRADIENT
                continue
            if self.history is not None:
                passed = [(x.copy(), objective.value(x)) for x in loop.path[1:index]]
                self.history += [*passed, (point, value)]
            self._moved = not np.array_equal(point, self.x)
            self.x, self.value, self.gradient, self.nit = point, value, gradient, self.nit + index
            break
        loop.restart(self.x)
        return failure
