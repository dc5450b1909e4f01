"""optax's own tests of its optimizers, imported from its package and run on ours."""

import io
import unittest
from unittest import mock

import pytest
from optax._src import alias, alias_test

import adamite.optax

pytestmark = pytest.mark.usefixtures("_quick_xla")

OURS = {name: getattr(adamite.optax, name) for name in adamite.optax.__all__ if name in vars(alias)}


def _is_for_us(test):
    """A complex dtype for the moments is refused."""
    title = str(test)
    return any(f"opt_name='{name}'" in title for name in (*OURS, "sgd_mom")) and (
        "state_dtype='complex64'" not in title
    )


@pytest.mark.parametrize(
    "prefix",
    sorted({n.rstrip("0123456789") for n in dir(alias_test.AliasTest) if n[:5] == "test_"}),
)
def test_optaxs_alias_tests(prefix):
    every = unittest.defaultTestLoader.loadTestsFromTestCase(alias_test.AliasTest)
    chosen = [test for test in every if prefix in test.id() and _is_for_us(test)]
    with mock.patch.multiple(alias, **OURS):
        result = unittest.TextTestRunner(log := io.StringIO()).run(unittest.TestSuite(chosen))
    assert result.wasSuccessful(), log.getvalue()
    assert result.testsRun >= len(OURS)
