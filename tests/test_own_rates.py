"""`minimize` with no options."""

import numba
import numpy as np
import pytest
import scipy.optimize
from numpy.testing import assert_allclose
from scipy.optimize import rosen, rosen_der

from adamite import minimize

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

SAMPLE = np.random.default_rng(0).normal(170, 8, 500)


def normal_likelihood(p, sample=SAMPLE):
    return len(sample) * np.log(p[1]) + ((sample - p[0]) ** 2).sum() / (2 * p[1] ** 2)


@pytest.mark.parametrize(
    ("fun", "x0", "optimum"),
    [
        (lambda x: (x[0] - 30) ** 2, [0], [30]),
        (normal_likelihood, [150, 5], [SAMPLE.mean(), SAMPLE.std()]),
        (
            lambda p: normal_likelihood(p, SAMPLE / 1e5),
            [1, 1],
            [SAMPLE.mean() / 1e5, SAMPLE.std() / 1e5],
        ),
        (rosen, [-1.2, 1], [1, 1]),
        (lambda x: (x[0] - 1e6) ** 2 + (1e6 * x[1] - 3) ** 2, [0, 0], [1e6, 3e-6]),
        (lambda x: abs(x - [1, 2]).sum(), [0, 0], [1, 2]),
    ],
    ids=["far", "likelihood", "tiny likelihood", "rosenbrock", "badly scaled", "kinks"],
)
def test_it_needs_no_rate(fun, x0, optimum):
    result = minimize(fun, x0)
    assert (result.success, result.nit < 3000) == (True, True)
    assert_allclose(result.x, optimum, rtol=1e-3)


def _saturation(b, x):
    return b[0] * (1 - np.exp(-b[1] * x))


# From NIST's Statistical Reference Datasets: the model, x, y, the far start and the certified fit.
NIST = {
    "Misra1a": (
        _saturation,
        "77.6 114.9 141.1 190.8 239.9 289 332.8 378.4 434.8 477.3 536.8 593.1 689.1 760",
        "10.07 14.73 17.94 23.93 29.61 35.18 40.02 44.82 50.76 55.05 61.01 66.4 75.47 81.78",
        [500, 1e-4],
        [238.94212918, 5.5015643181e-4],
    ),
    "BoxBOD": (
        _saturation,
        "1 2 3 5 7 10",
        "109 149 149 191 213 224",
        [1, 1],
        [213.80940889, 0.54723748542],
    ),
    "Rat42": (
        lambda b, x: b[0] / (1 + np.exp(b[1] - b[2] * x)),
        "9 14 21 28 42 57 63 70 79",
        "8.93 10.8 18.59 22.33 39.35 56.11 61.73 64.62 67.08",
        [100, 1, 0.1],
        [72.462237576, 2.6180768402, 0.067359200066],
    ),
}


@pytest.mark.parametrize("name", NIST)
def test_nists_regressions_from_their_far_starts(name):
    model, *data, start, certified = NIST[name]
    x, y = (np.array(text.split(), float) for text in data)
    result = minimize(lambda b: ((model(b, x) - y) ** 2).sum(), start)
    assert result.success
    assert_allclose(result.x, certified, rtol=1e-5)


def test_noisy_values():
    rng = np.random.default_rng(0)
    result = minimize(
        lambda x: ((x - [1, 2]) ** 2).sum() + 0.01 * rng.normal(), [0, 0], maxiter=3000
    )
    assert_allclose(result.x, [1, 2], atol=0.01)
    assert not result.success
    assert "amid noise" in result.message


def test_minibatches_of_badly_scaled_features():
    rng = np.random.default_rng(1)
    features = rng.normal(size=(5000, 6)) * np.logspace(-3, 3, 6)
    targets = features @ (1 / features.std(0)) + rng.normal(size=5000)

    def both(w, batch):
        error = batch[0] @ w - batch[1]
        return error @ error / len(error), 2 * batch[0].T @ error / len(error)

    result = minimize(both, np.zeros(6), jac=True, data=(features, targets), batch_size=32)
    assert result.fun < 1.002 * both(np.linalg.lstsq(features, targets)[0], (features, targets))[0]


def test_bounds_a_compiled_gradient_and_maximize():
    slope = numba.njit(lambda x: -2 * (x - np.array([500.0, -3.0])))
    result = minimize(
        lambda x: -((x - [500, -3]) ** 2).sum(),
        [0, 5],
        jac=slope,
        bounds=[(0, None)] * 2,
        maximize=True,
    )
    assert result.success
    assert_allclose(result.x, [500, 0], atol=1e-4)


def test_it_backs_away_from_where_the_function_is_not_finite():
    result = minimize(lambda x: x[0] - 1e-3 * np.log(x[0]), [5.0])
    assert (result.success, result.x) == (True, pytest.approx(1e-3, rel=1e-3))
    result = minimize(lambda x: np.sqrt(x[0]), [5.0], jac=lambda x: 0.5 / np.sqrt(x), maxiter=5000)
    assert (result.success, 0 <= result.x[0] < 1e-3) == (False, True)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"maxiter": 50}, "try a larger maxiter"),
        ({"maxiter": 50, "lr": 1e-3}, "give no lr"),
        ({"maxiter": 900, "jac": lambda x: -rosen_der(x)}, "check that jac is right"),
        ({"jac": lambda x: x * np.nan}, "Try an x0"),
    ],
)
def test_a_run_that_fails_says_what_to_try(options, words):
    result = minimize(rosen, [-1.2, 1], **options)
    assert not result.success
    assert words in result.message


def test_scipys_other_conventions():
    assert minimize(rosen, [0, 0], options={"maxiter": 7, "betas": (0.5, 0.5)}).nit == 7
    given = {"maxiter": None, "workers": None, "finite_diff_rel_step": None}
    assert scipy.optimize.minimize(rosen, [0, 0], method=minimize, options=given).success
    wide = minimize(lambda x: x[0] ** 3, [2], jac="3-point", finite_diff_rel_step=0.25, maxiter=0)
    assert wide.jac == 3 * 2**2 + 0.5**2
    with pytest.raises(ValueError, match="there is a jac"):
        minimize(rosen, [0, 0], jac=rosen_der, finite_diff_rel_step=0.1)


@pytest.mark.parametrize("rule", ["Prodigy", "ScheduleFreeAdamW", "AdEMAMix"])
def test_the_newer_rules_fit_too(rule):
    rate = {} if rule == "Prodigy" else {"lr": 0.02}
    result = minimize(
        lambda x: ((x - 3) ** 2).sum(), [0, 1], jac=lambda x: 2 * (x - 3), rule=rule, **rate
    )
    assert_allclose(result.x, 3, atol=0.01)
