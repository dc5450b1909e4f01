import pytest
import torch
from hypothesis import settings
from table import RUNS

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("quick")


@pytest.fixture(params=RUNS)
def make(request):
    """Each front end on each engine."""
    return RUNS[request.param]


@pytest.fixture(params=["torch", "numpy"])
def fused(request):
    """Each front end on the CPU engine."""
    return RUNS[request.param]


@pytest.fixture(autouse=True)
def _seeded_and_single_threaded():
    # Test processes run side by side, where OpenMP's spinning threads would starve each other.
    torch.set_num_threads(1)
    torch.manual_seed(0)
