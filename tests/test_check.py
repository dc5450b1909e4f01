"""`python -m adamite check`."""

from unittest import mock

import pytest
from table import python

from adamite.__main__ import main
from adamite.check import report, torch_devices
from adamite.check.cases import Case
from adamite.engines.cpu.engine import CpuEngine


@pytest.fixture
def _one_case():
    with mock.patch.object(report, "cases", return_value=[Case("AdamW", {})]):
        yield


@pytest.mark.parametrize("options", [["cpu"], ["numpy", "--engine", "portable"]])
def test_every_case_is_right(options, capsys):
    assert main(["check", "--no-timings", *options]) == 0
    text = capsys.readouterr().out
    assert all(part in text for part in ("numba 0.", "Engine: ", "All results are right"))


@pytest.mark.usefixtures("_one_case")
def test_timings_are_given_beside_torch(capsys):
    with mock.patch.object(torch_devices, "_MODELS", {"tiny": [(3,)]}):
        assert main(["check", "cpu"]) == 0
    assert capsys.readouterr().out.count("x torch's fused") == 2


@pytest.mark.usefixtures("_one_case")
@pytest.mark.parametrize(
    ("effect", "said"),
    [
        (None, "WRONG: AdamW, float32: an error of 1"),
        (OSError("no"), "FAILED: AdamW, float32: OSError: no"),
    ],
)
def test_a_wrong_result_fails_it(effect, said, capsys):
    with mock.patch.object(CpuEngine, "finish", side_effect=effect):
        assert main(["check"]) == 1
    assert capsys.readouterr().out.count(said) == 2


def test_an_unknown_device_is_refused(capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["check", "abacus"])
    assert "there is no device 'abacus', only numpy, cpu" in capsys.readouterr().err


def test_it_runs_without_torch():
    code = """
        import runpy, sys
        sys.modules["torch"] = None
        from adamite.check import cases, report
        report.cases = lambda: [cases.Case("AdamW", {})]
        sys.argv[1:] = ["check"]
        runpy.run_module("adamite", run_name="__main__")
    """
    assert python(code).endswith("All results are right.")
