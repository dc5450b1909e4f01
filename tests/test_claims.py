"""The cheap experiments of docs/claims.md."""

import pytest
from matplotlib.figure import Figure

from claims import small


def test_uncorrected_moments_are_too_small_and_their_steps_too_large():
    m, v, corrected, uncorrected = small.bias_correction(Figure())
    assert (m[0], v[0]) == pytest.approx((0.1, 0.001), rel=0.05)
    assert (uncorrected / corrected).max() == pytest.approx(6.6, abs=0.1)


def test_the_gain_is_one_when_steady_and_falls_when_not():
    assert small.local_gain(Figure()) == pytest.approx([1, -1, -1 / 19, -1 / 19], abs=1e-3)


def test_adam_can_stay_in_a_shallow_minimum():
    shares = small.two_minima(Figure())["Adam"]
    assert (shares[0], max(shares) > 0.9) == (0, True)


def test_adam_goes_the_wrong_way_on_reddis_problem():
    ends = small.reddi(Figure(), steps=50_000)
    assert ends["Adam"] > 0 > max(ends["AMSGrad"], ends["ADOPT"])
