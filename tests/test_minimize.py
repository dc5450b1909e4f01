"""`minimize`, alone and as a SciPy method."""

import math
import signal

import numba
import numpy as np
import pytest
import scipy.optimize
import torch
from numpy.testing import assert_allclose, assert_array_equal
from scipy.optimize import Bounds, OptimizeResult, rosen, rosen_der
from table import CONFIGS, Oracle, each

import adamite
from adamite import minimize

TARGET = np.array([1.0, -2.0, 3.0])


def bowl(x, target=TARGET):
    return ((x - target) ** 2).sum()


def slope(x, target=TARGET):
    return 2 * (x - target)


def both(x, target=TARGET):
    return ((x - target) ** 2).sum(), 2 * (x - target)


compiled_slope, compiled_both = numba.njit(slope), numba.njit(both)


def through_scipy(fun, x0, args=(), jac=None, bounds=None, callback=None, tol=None, **options):
    return scipy.optimize.minimize(
        fun, x0, args, minimize, jac, bounds=bounds, callback=callback, tol=tol, options=options
    )


CALLERS = pytest.mark.parametrize("call", [minimize, through_scipy])
GRADIENTS = pytest.mark.parametrize("jac", [slope, compiled_slope], ids=["python", "numba"])


@each(CONFIGS)
@GRADIENTS
def test_the_path_is_torchs(name, options, jac):
    exact = Oracle(name, [torch.zeros(3).double()], **options)
    for _ in range(40):
        exact.step(torch.from_numpy(slope(exact.params[0].numpy())))
    options = options | ({"lr": 1e-3} if name == "Adam" else {})  # the others have their default
    result = minimize(bowl, np.zeros(3), jac=jac, rule=name, maxiter=40, **options)
    assert_allclose(result.x, exact.params[0], rtol=1e-7 if name == "NAdam" else 1e-12)
    assert (result.success, result.status, result.nit) == (False, 1, 40)


@CALLERS
@pytest.mark.parametrize(
    ("fun", "jac"),
    [
        (bowl, slope),
        (bowl, compiled_slope),
        (both, True),
        (compiled_both, True),
        (bowl, None),
        (bowl, "3-point"),
    ],
)
def test_every_kind_of_gradient(call, fun, jac):
    x0, target = np.zeros(3), TARGET + 1
    result = call(fun, x0, (target,), jac=jac, lr=0.1, tol=1e-6)
    assert isinstance(result, OptimizeResult)
    assert (result.success, result.fun) == (True, bowl(result.x, target))
    assert abs(result.jac).max() <= 1e-6
    assert_allclose(result.jac, slope(result.x, target), atol=1e-6)
    assert result.njev == result.nit + 1 + 5  # five more confirm that the gradient repeats
    assert not x0.any()


@CALLERS
@pytest.mark.parametrize("jac", [slope, compiled_slope, None])
@pytest.mark.parametrize(
    "bounds", [[(None, 0.5), (-1, None), (2, 2)], Bounds([-np.inf, -1, 2], [0.5, np.inf, 2])]
)
def test_bounds(call, jac, bounds):
    def inside(x):
        assert (x[0] <= 0.5, x[1] >= -1, x[2]) == (True, True, 2)
        return bowl(x)

    result = call(inside, [9, 0, 0], jac=jac, bounds=bounds, lr=0.1)
    assert (result.success, result.x.tolist()) == (True, [0.5, -1, 2])


@CALLERS
def test_both_callback_conventions(call):
    points, values = [], []

    def stop_early(intermediate_result):
        values.append(intermediate_result.fun)
        if len(values) == 5:
            raise StopIteration

    kept = call(bowl, np.zeros(3), jac=slope, callback=points.append, maxiter=5, history=True)
    stopped = call(bowl, np.zeros(3), jac=slope, callback=stop_early)
    assert_array_equal(points, kept.history.x[1:])
    assert values == [bowl(point) for point in points]
    assert (stopped.status, stopped.success, stopped.nit, stopped.fun) == (99, False, 5, kept.fun)


@GRADIENTS
@pytest.mark.parametrize("schedule", [lambda t: 0.1 / (1 + t), numba.njit(lambda t: 0.1 / (1 + t))])
def test_a_schedule_history_and_progress(jac, schedule, capsys):
    x = np.zeros(3)
    opt = adamite.Adam(x, lr=schedule, max_grad_norm=1.0)
    path = [x.copy()] + [opt.step(slope(x)) or x.copy() for _ in range(600)]
    options = {"lr": schedule, "maxiter": 600, "max_grad_norm": 1.0}
    result = minimize(bowl, np.zeros(3), jac=jac, history=True, progress=True, **options)
    assert_allclose(result.history.x, path, rtol=1e-12)
    assert_allclose(result.history.fun, [bowl(point) for point in path], rtol=1e-12)
    assert "600/600" in capsys.readouterr().err


@GRADIENTS
@pytest.mark.parametrize("test", ["xtol", "ftol"])
def test_other_tolerances_are_not_fooled_by_standing_still(jac, test):
    options = {"rule": "Adopt", "lr": lambda t: 0.05 * (t > 3), "gtol": 0, test: 1e-9}
    result = minimize(bowl, np.zeros(3), jac=jac, **options)
    assert result.success
    assert test in result.message
    assert_allclose(result.x, TARGET, atol=1e-2)


def _nan_past_a_half(x):
    return np.where(x > 0.5, np.nan, -1.0)


@pytest.mark.parametrize(
    ("fun", "jac", "reason"),
    [
        (lambda x: -x[0], _nan_past_a_half, "gradient"),
        (lambda x: -x[0], numba.njit(_nan_past_a_half), "gradient"),
        (lambda x: np.inf if x[0] > 0.5 else -x[0], lambda x: [-1], "value"),
        (lambda x: np.nan if x[0] > 0.5 else -x[0], numba.njit(lambda x: -1.0), "value"),
    ],
)
def test_a_non_finite_value_ends_at_the_last_good_point(fun, jac, reason):
    result = minimize(fun, [0.0], jac=jac, rule="SGD", lr=0.125)
    assert (result.success, result.status, result.nit) == (False, 3, 4)
    assert (result.x, result.fun, result.jac) == (0.5, -0.5, -1)
    assert reason in result.message


def test_a_flat_gradient_at_a_nan_is_no_success():
    assert not minimize(lambda x: np.nan, [0.0], jac=np.zeros_like).success
    result = minimize(lambda x: x[0], [0.0], jac=lambda x: [1e308], rule="SGD", lr=1e10)
    assert (result.x, result.status) == (0, 3)


@GRADIENTS
@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="needs an interval timer")
def test_an_interrupt_ends_with_the_last_point(jac):
    options = {"jac": jac, "rule": "SGD", "lr": 1e-12}
    minimize(bowl, np.zeros(3), maxiter=1, **options)
    previous = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        signal.setitimer(signal.ITIMER_REAL, 0.2)
        result = minimize(bowl, np.zeros(3), maxiter=10**12, **options)
    finally:
        signal.signal(signal.SIGALRM, previous)
    assert (result.success, result.status, result.fun) == (False, 4, bowl(result.x))
    assert_array_equal(result.x, minimize(bowl, np.zeros(3), maxiter=result.nit, **options).x)


def _regression(x, batch, scale):
    features, targets = batch
    error = features @ x - targets
    return scale * (error**2).mean(), scale * 2 * features.T @ error / len(error)


@CALLERS
def test_minibatches_from_a_data_set_or_a_stream(call):
    features = np.random.default_rng(0).normal(size=(100, 3))
    data, options = (features, features @ TARGET), {"args": (2.0,), "jac": True, "lr": 0.05}
    result = call(_regression, np.zeros(3), data=data, batch_size=32, **options)
    assert (result.success, result.nit % 4, result.fun) == (
        True,
        0,
        _regression(result.x, data, 2)[0],
    )
    assert_allclose(result.x, TARGET, atol=1e-4)

    stream = (tuple(part[k % 5 :: 5] for part in data) for k in range(700))
    result = call(_regression, np.zeros(3), batches=stream, **options)
    assert (result.success, result.status, result.nit) == (False, 2, 700)
    assert_allclose(result.x, TARGET, atol=1e-4)


def test_one_flat_batch_is_no_success():
    def both(x, batch):
        return batch.mean() * x[0], [batch.mean()]

    assert not minimize(both, [0], jac=True, data=np.arange(2), batch_size=1, maxiter=20).success


def test_any_shape_and_a_function_that_writes_to_x():
    def careless(x):
        x -= 1
        return 2 * x

    result = minimize(lambda x: ((x - 1) ** 2).sum(), np.zeros((2, 3), int), jac=careless, lr=0.1)
    assert_allclose(result.x, np.ones((2, 3)), atol=1e-5, strict=True)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"jac": lambda x: 1.0}, "gradient has shape"),
        ({"jac": "4-point"}, "jac must be"),
        ({"bounds": [(0, 1)] * 2}, "2 bounds"),
        ({"bounds": [(1, 0)] * 3}, "no room"),
        ({"constraints": {"type": "eq"}}, "constraints"),
        ({"rule": "Newton"}, "rule must be"),
        ({"learning_rate": 1}, "unexpected keyword argument 'learning_rate'"),
        ({"state_bits": 8}, "no option 'state_bits'"),
        ({"lr": lambda t: -1.0}, "learning rate"),
        ({"maxiter": -1}, "maxiter"),
        ({"batch_size": 2}, "both data and batch_size"),
        ({"batches": [1], "gtol": 1e-3}, "one batch"),
        ({"data": (np.ones(2), np.ones(3)), "batch_size": 1}, "one length"),
    ],
)
def test_bad_input(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        minimize(bowl, np.zeros(3), **{"jac": slope} | options)


def _beale(x):
    return sum((c - x[0] + x[0] * x[1] ** k) ** 2 for k, c in enumerate((1.5, 2.25, 2.625), 1))


def _himmelblau(x):
    return (x[0] ** 2 + x[1] - 11) ** 2 + (x[0] + x[1] ** 2 - 7) ** 2


@pytest.mark.parametrize(
    ("fun", "jac", "x0", "optimum"),
    [
        (rosen, rosen_der, [-1.2, 1.0], [1, 1]),
        (rosen, rosen_der, [1.3, 0.7, 0.8, 1.9, 1.2], [1] * 5),
        (_beale, "cs", [1, 1], [3, 0.5]),
        (_himmelblau, "cs", [0, 0], [3, 2]),
    ],
)
def test_published_optima(fun, jac, x0, optimum):
    result = minimize(fun, x0, jac=jac, lr=0.02, amsgrad=True, maxiter=200_000, gtol=1e-7)
    assert result.success
    assert_allclose(result.x, optimum, rtol=1e-5)


@pytest.mark.parametrize("penalty", [0, 1e-7])
@pytest.mark.parametrize("seed", range(3))
def test_one_flat_sample_of_the_gradient_is_no_success(seed, penalty):
    rng = np.random.default_rng(seed)
    features = rng.normal(size=(500, 2))
    rows = features * np.sign(features @ [1, 2] + 0.3 * rng.normal(size=500))[:, None]

    def sampled(w):
        some = rows[rng.integers(500, size=8)]
        return -(some * (some @ w < 1)[:, None]).mean(0) + penalty * w

    def hinge(w):
        return np.maximum(1 - rows @ w, 0).mean()

    result = minimize(hinge, [0, 0], jac=sampled, lr=0.01)
    best = scipy.optimize.minimize(hinge, result.x, method="Nelder-Mead").fun
    assert not result.success
    assert result.fun < best + 0.01


def test_a_sampled_gradient_that_is_always_flat_is_a_success():
    rng, rows = np.random.default_rng(0), np.linspace(0.5, 2, 50)
    result = minimize(
        lambda w: np.maximum(1 - rows * w, 0).mean(),
        [0],
        jac=lambda w: -(row := rng.choice(rows)) * (row * w < 1),
        lr=0.05,
    )
    assert (result.success, result.fun) == (True, 0)


@pytest.mark.parametrize("tolerance", [{"xtol": 1e-12}, {"xtol": 1e-3}, {"ftol": 1e-9}], ids=str)
@pytest.mark.parametrize(("target", "jac"), [(0.9, None), (0.9, slope), (0.95, compiled_slope)])
def test_momentum_that_presses_on_a_bound_is_no_success(target, jac, tolerance):
    result = minimize(bowl, [0], (target,), jac=jac, bounds=[(0, 1)], lr=0.1, **tolerance)
    assert result.success
    assert result.x == pytest.approx(target, abs=max(10 * tolerance.get("xtol", 0), 2e-4))


@pytest.mark.parametrize("tolerance", [{"xtol": 1e-6}, {"ftol": 1e-8}], ids=str)
@pytest.mark.parametrize("lr", [1e-9, lambda t: 0.02 * 0.99**t])
def test_a_rate_that_has_died_away_is_no_success(lr, tolerance):
    assert not minimize(rosen, [-1.2, 1], jac=rosen_der, lr=lr, maxiter=3000, **tolerance).success


@pytest.mark.parametrize(
    ("fun", "jac", "x0"),
    [
        (lambda x: np.cos(x[0]), lambda x: -np.sin(x), [0.0]),
        (lambda x: x[0] ** 2 - x[1] ** 2, lambda x: 2 * x * [1, -1], [1.0, 0.0]),
        (lambda x: np.float32((x[0] - 3) ** 2), None, [0.0]),
        (lambda x: 1e-12 * (x[0] - 3000) ** 2, lambda x: 2e-12 * (x - 3000), [0.0]),
    ],
    ids=["peak", "saddle", "float32", "tiny"],
)
def test_a_flat_gradient_away_from_a_minimum_is_no_success(fun, jac, x0):
    assert not minimize(fun, x0, jac=jac, lr=0.1, maxiter=1000).success


@pytest.mark.parametrize(
    ("fun", "jac", "x0", "options"),
    [
        (bowl, slope, TARGET, {}),
        (bowl, None, TARGET + 1e-7, {}),
        (rosen, rosen_der, [1, 1], {"gtol": 1e-8}),
        (lambda x: -bowl(x), lambda x: -slope(x), TARGET, {"maximize": True}),
        (lambda x: x[0] ** 4, lambda x: [4 * x[0] ** 3, 0], [1, 5], {}),
        (lambda x: max(abs(x[0]) - 1, 0), lambda x: np.sign(x) * (abs(x) > 1), [3], {}),
        (lambda x: 1e-7 * bowl(x), lambda x: 1e-7 * slope(x), np.zeros(3), {}),
        (lambda x: x[0] - math.log(x[0]) / 100, lambda x: 1 - 0.01 / x, [0.01], {}),
    ],
)
def test_a_solution_is_still_a_success(fun, jac, x0, options):
    result = minimize(fun, x0, jac=jac, lr=0.1, **options)
    assert result.success
    assert np.size(x0) != 3 or abs(result.x - TARGET).max() < 0.01
