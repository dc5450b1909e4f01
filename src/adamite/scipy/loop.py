"""One compiled iteration: test the gradient, step by the rule, and project onto the bounds."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

import numba
import numpy as np

from adamite.core import options
from adamite.core.convert import convert
from adamite.core.state import FoundState
from adamite.engines.cpu import kernels, worker
from adamite.engines.cpu.native import (
    address_of,
    call,
    compiled,
    copy_bytes,
    pointer,
    record,
    struct,
)
from adamite.engines.cpu.standalone import engine_on, step_alone
from adamite.engines.cpu.tables import JOB
from adamite.numpy.host import HOST
from adamite.numpy.optimizer import Optimizer
from adamite.scipy.objective import Point
from adamite.scipy.own_rates import RATE

GOING, SMALL_GRADIENT, SMALL_STEP, BAD_GRADIENT, BAD_STEP, WRONG_SIZE = range(6)
NEVER = -1.0
"""A tolerance that nothing meets."""

_LOOP = struct(
    "index size padded bounded path rates lower upper gradient weight "
    "numbers work job shared shared_count reports",
    floats="gtol xtol",
)
_LANES = 8  # narrow, as problems are small and padding is wasted work
_PATH_ELEMENTS = 2**16


class CompiledLoop:
    """Records points in `path`. The gradient at `path[index]` is to be in `gradient`."""

    def __init__(
        self, optimizer: Optimizer, bounds: tuple[Point, Point], gtol: float, xtol: float
    ) -> None:
        group = optimizer.param_groups[0]
        size = group["params"][0].size
        settings, numbers = options.read(optimizer.rule, group)
        # Whole vectors spare the kernel its slower path for a tail, but would count in a mean.
        stages = kernels.stages(settings.program("float64", size))
        padded = size if len(stages.stages) > 1 + settings.clips else -(-size // _LANES) * _LANES
        weight, gradient = HOST.zeros((2, padded), "float64", (0, 1), None)
        weight[:size] = group["params"][0]
        found = FoundState.of(HOST, weight, "x0", group, settings, {})
        self._state = convert(found, ()) | {"weight": weight, "gradient": gradient}
        views = {name: HOST.view(x, name) for name, x in self._state.items()}
        table = np.array([[*numbers.values()]])
        self._engine = engine_on([(found.program, views)], table, _LANES)
        self._engine.select(0, 0, False)

        self.gradient = gradient[:size]
        self.path = np.empty((2 + _PATH_ELEMENTS // size, size))
        self.rates = np.full(len(self.path), numbers["lr"])
        self._arrays = {
            "path": self.path,
            "rates": self.rates,
            "lower": bounds[0],
            "upper": bounds[1],
            "gradient": gradient,
            "weight": weight,
            "numbers": table,
        }
        self._record, shared = np.zeros(1, _LOOP), len(settings.rule.shared)
        for name, array in self._arrays.items():
            self._record[name] = address_of(array)
        self._record["size"], self._record["job"] = size, self._engine.address
        self._record["padded"] = padded
        self._record["work"] = compiled(worker.work).address
        self._record["shared"], self._record["shared_count"] = len(numbers) - shared, shared
        self._record["reports"] = 1 + settings.clips
        self._record["bounded"] = np.isfinite(bounds).any()
        self._tolerances, self.testing = (gtol, xtol), True
        self._address, self._native = address_of(self._record), compiled(_iterate)
        self._words = self._record.view(np.int64).data
        self.iterate = self._native.with_argument(self._address)
        """Take a step unless a test stops it. It returns the status."""

    @property
    def index(self) -> int:
        return self._words[0]

    @property
    def testing(self) -> bool:
        """Whether a small gradient or step stops it."""
        return self._testing

    @testing.setter
    def testing(self, on: bool) -> None:
        self._testing = on
        self._record["gtol"], self._record["xtol"] = self._tolerances if on else (NEVER, NEVER)

    def restart(self, point: Point) -> None:
        self.path[0] = self._arrays["weight"][: len(point)] = point
        self._words[0] = 0

    def slow_down(self) -> None:
        """Cut the variables' own rates, and stop their momentum."""
        self._state[RATE] *= 0.25
        self._state["exp_avg"][...] = 0

    def is_flat(self, gradient: Point, gtol: float) -> bool:
        """Whether `gradient`, at the current point, passes the test that comes before a step."""
        trial, gradient = self._record.copy(), np.ascontiguousarray(gradient)
        trial["gradient"], trial["gtol"], trial["work"] = address_of(gradient), gtol, 0
        return self._native.call(address_of(trial)) == SMALL_GRADIENT

    def run_compiled(self, gradient: Any, both: bool, x: Point, args: Any, count: int) -> int:
        """Take up to `count` steps with a Numba function. `x` is scratch of the user's shape."""
        loop = _compiled_loop(gradient, both)
        return int(loop(self._native.address, self._address, x, args, count))


def _iterate(address: int) -> int:
    run = record(address, _LOOP, 0)
    size, numbers = run.size, pointer(run.numbers, np.float64)
    here = run.path + 8 * size * run.index
    x, moved = pointer(here, np.float64), pointer(here + 8 * size, np.float64)
    g, weight = pointer(run.gradient, np.float64), pointer(run.weight, np.float64)
    lower, upper = pointer(run.lower, np.float64), pointer(run.upper, np.float64)

    # Flags, unlike early exits, let these loops use vectors.
    bad = steep = False
    direction, gtol, xtol, bounded = numbers[1], run.gtol, run.xtol, run.bounded != 0
    for i in range(size):
        slope = direction * g[i]
        bad |= not abs(slope) < np.inf
        if bounded:  # the projected gradient, as in L-BFGS-B
            slope = min(max(slope, x[i] - upper[i]), x[i] - lower[i])
        steep |= abs(slope) > gtol
    if bad:
        return BAD_GRADIENT
    if not steep:
        return SMALL_GRADIENT
    if run.work == 0:
        return GOING

    numbers[0] = pointer(run.rates, np.float64)[run.index]
    step_alone(run.work, run.job, run.padded)
    for k in range(run.shared_count):
        numbers[run.shared + k] = pointer(record(run.job, JOB, 0).uniforms, np.float64)[
            run.reports + k
        ]

    far = tried = False
    for i in range(size):
        wanted = moved[i] = weight[i]
        bad |= not abs(wanted) < np.inf
        if bounded:
            moved[i] = weight[i] = min(max(wanted, lower[i]), upper[i])
        if xtol >= 0:
            tried |= wanted != x[i]
            far |= abs(moved[i] - x[i]) > xtol
    if bad:
        return BAD_STEP
    run.index += 1
    # A rule that did not try to move, as at lr 0 or in ADOPT's first step, has not converged.
    return SMALL_STEP if tried and not far else GOING


@numba.njit
def fill_rates(schedule: Any, rates: Point, first: int) -> None:
    for i in range(len(rates)):
        rates[i] = schedule(first + i)


@lru_cache(maxsize=16)
def _compiled_loop(function: Any, both: bool) -> Callable[..., int]:
    gradient_at = function
    if both:

        @numba.njit
        def gradient_at(x: Point, *args: Any) -> Any:
            return function(x, *args)[1]

    @numba.njit
    def loop(iterate: int, address: int, x: Any, args: Any, count: int) -> int:
        run = record(address, _LOOP, 0)
        g, size = pointer(run.gradient, np.float64), run.size
        for _ in range(count):
            status = call(iterate, (address,))
            if status != GOING:
                return int(status)
            copy_bytes(np.int64(x.ctypes.data), run.path + 8 * size * run.index, 8 * size)
            gradient = np.asarray(gradient_at(x, *args))
            if gradient.size != size:
                return WRONG_SIZE
            for i, value in enumerate(gradient.flat):
                g[i] = value
        return GOING

    return loop
