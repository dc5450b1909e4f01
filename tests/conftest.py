import gc
import os
from contextlib import suppress

import pytest
import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # before anything imports Triton

from sampling import sample
from table import ON_DEVICE, RUNS

from adamite.numpy.host import NumpyHost
from adamite.torch.host import TorchHost

with suppress(ImportError):  # the GPU tests do without it
    from hypothesis import settings

    seeded = settings(derandomize=True, deadline=None, database=None)
    settings.register_profile("long", seeded, max_examples=3000)
    settings.register_profile("quick", seeded, max_examples=60)
    settings.register_profile("sample", seeded, max_examples=25)
    settings.load_profile("quick")

# Programs that tests start in processes of their own.
collect_ignore = [
    "on_a_mesh.py",
    "on_stand_in.py",
    "ranks.py",
    "released.py",
    "torch_table.py",
    "triton_compile.py",
]


@pytest.fixture(
    params=[
        "torch",
        "numpy",
        "portable",
        "portable-numpy",
        "whole",
        pytest.param("triton", marks=ON_DEVICE),
    ]
)
def make(request):
    """Each front end on each engine."""
    return RUNS[request.param]


_ON_A_GPU = [pytest.param("triton", marks=pytest.mark.gpu)] * torch.cuda.is_available()


@pytest.fixture(params=["torch", "numpy", *_ON_A_GPU])
def fast(request):
    """Each compiled engine, for runs that are too long for an interpreter."""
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


@pytest.fixture(scope="module")
def _quick_xla():
    """For tests that compile much and compute little."""
    import jax

    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", False)


def pytest_collection_finish():
    # Otherwise each full collection walks all of torch, JAX and transformers.
    gc.freeze()
    gc.set_threshold(20_000)


def pytest_unconfigure():
    gc.unfreeze()  # or Triton reports leaks


def pytest_addoption(parser):
    parser.addoption("--public", action="store_true", help="read arrays through public attributes")
    parser.addoption("--sample", action="store_true", help="run a sample of each grid of cases")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    if config.getoption("--sample"):
        items[:] = sample(items)


@pytest.fixture(autouse=True, scope="session")
def _structs_or_public_attributes(request):
    with pytest.MonkeyPatch.context() as patch:
        for host in (TorchHost, NumpyHost) if request.config.getoption("--public") else ():
            patch.setattr(host, "struct_layout", lambda _: None)
        yield
