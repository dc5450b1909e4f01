"""One compiled iteration: test the gradient, step by the rule, and project onto the bounds."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

import numba
import numpy as np

from adamite.core import options
from adamite.core.state import Keeper
from adamite.engines.cpu import kernels
from adamite.engines.cpu.native import (
    address_of,
    call,
    compiled,
    copy_bytes,
    helper,
    offset_of,
    pointer,
    record,
    struct,
)
from adamite.numpy.host import HOST
from adamite.numpy.optimizer import Optimizer
from adamite.scipy.objective import Point

GOING, SMALL_GRADIENT, SMALL_STEP, BAD_GRADIENT, BAD_STEP, WRONG_SIZE = range(6)
NEVER = -1.0
"""A tolerance that nothing meets."""

_WALK = struct(
    "index size bounded padded path rates lower upper gradient weight "
    "advance step scalars numbers coefficients operands",
    floats="scale gtol xtol max_grad_norm",
)
_SCALE = offset_of(_WALK, "scale")
_LANES = 8  # narrow, as problems are small and padding is wasted work
_PATH_ELEMENTS = 2**16
_clip_ratio = helper(options.clip_ratio)


class Walker:
    """Records points in `path`. The gradient at `path[index]` is to be in `gradient`."""

    def __init__(
        self, optimizer: Optimizer, bounds: tuple[Point, Point], gtol: float, xtol: float
    ) -> None:
        group = optimizer.param_groups[0]
        size = group["params"][0].size
        settings, numbers = options.read(optimizer.rule, group)
        # Whole vectors spare the kernel its slower path for a tail.
        weight, gradient = HOST.zeros((2, -(-size // _LANES) * _LANES), "float64", (0, 1), None)
        keeper = Keeper.of(HOST, weight, "x0", group, settings, {})
        program, state = keeper.program, keeper.conform({}, {})
        arrays = state | {"weight": weight, "gradient": gradient}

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
            "scalars": np.array([address_of(state[name]) for name in program.scalars], np.int64),
            "numbers": np.array(list(numbers.values())),
            "coefficients": np.zeros(kernels.coefficient_count(program)),
            "operands": np.array([address_of(arrays[o.name]) for o in program.operands], np.int64),
        }
        self._state, self._record = state, np.zeros(1, _WALK)
        for name, array in self._arrays.items():
            self._record[name] = address_of(array)
        self._record["size"], self._record["padded"] = size, len(weight)
        self._record["advance"] = kernels.advance(program)
        self._record["step"] = kernels.step(program, _LANES)
        self._record["bounded"] = np.isfinite(bounds).any()
        self._tolerances, self.testing = (gtol, xtol), True
        self._record["max_grad_norm"] = options.norm_limit(group) or np.inf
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

    def is_flat(self, gradient: Point, gtol: float) -> bool:
        """Whether `gradient`, at the current point, passes the test that comes before a step."""
        trial, gradient = self._record.copy(), np.ascontiguousarray(gradient)
        trial["gradient"], trial["gtol"], trial["step"] = address_of(gradient), gtol, 0
        return self._native.call(address_of(trial)) == SMALL_GRADIENT

    def run_compiled(self, gradient: Any, both: bool, x: Point, args: Any, count: int) -> int:
        """Take up to `count` steps with a Numba function. `x` is scratch of the user's shape."""
        loop = _compiled_loop(gradient, both)
        return int(loop(self._native.address, self._address, x, args, count))


def _iterate(address: int) -> int:
    walk = record(address, _WALK, 0)
    size, numbers = walk.size, pointer(walk.numbers, np.float64)
    here = walk.path + 8 * size * walk.index
    x, moved = pointer(here, np.float64), pointer(here + 8 * size, np.float64)
    g, weight = pointer(walk.gradient, np.float64), pointer(walk.weight, np.float64)
    lower, upper = pointer(walk.lower, np.float64), pointer(walk.upper, np.float64)

    # Flags, unlike early exits, let these loops use vectors.
    bad = steep = False
    direction, gtol, xtol, bounded = numbers[1], walk.gtol, walk.xtol, walk.bounded != 0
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
    if walk.step == 0:
        return GOING

    walk.scale = 1.0
    if walk.max_grad_norm < np.inf:
        norm = 0.0
        for i in range(size):
            norm = np.hypot(norm, g[i])
        walk.scale = min(_clip_ratio(walk.max_grad_norm, norm), 1.0)
    numbers[0] = pointer(walk.rates, np.float64)[walk.index]
    call(walk.advance, (walk.scalars, address + _SCALE, walk.numbers, walk.coefficients))
    call(walk.step, (walk.operands, 0, walk.padded, walk.coefficients))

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
    walk.index += 1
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
        walk = record(address, _WALK, 0)
        g, size = pointer(walk.gradient, np.float64), walk.size
        for _ in range(count):
            status = call(iterate, (address,))
            if status != GOING:
                return int(status)
            copy_bytes(np.int64(x.ctypes.data), walk.path + 8 * size * walk.index, 8 * size)
            gradient = np.asarray(gradient_at(x, *args))
            if gradient.size != size:
                return WRONG_SIZE
            for i, value in enumerate(gradient.flat):
                g[i] = value
        return GOING

    return loop
