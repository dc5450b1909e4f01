"""Threads, processes, caches and interrupts."""

import os
import signal
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest
import torch
from table import TorchRun, assert_same, noise, python, snapshot

import adamite
from adamite.engines.cpu import engine, threads


def _three_steps(make, **options):
    shapes = [(700_001,), (33, 9000), (5,)]
    run = make("AdamW", [noise(shape, 1)[0] for shape in shapes], max_grad_norm=1.0, **options)
    for grads in zip(*(noise(shape, 3, seed=1) for shape in shapes), strict=True):
        run.step(*grads)
    return snapshot(run)


@pytest.mark.parametrize("bits", [32, 8])
@pytest.mark.parametrize("openmp", [True, False])
def test_any_number_of_threads_gives_the_same_bits(fused, bits, openmp):
    alone = _three_steps(fused, state_bits=bits)
    runtime = threads.torch_openmp() if openmp else None
    for count in (2, 3, 7):
        torch.set_num_threads(count)
        with mock.patch.object(threads, "torch_openmp", return_value=runtime):
            assert_same(_three_steps(fused, state_bits=bits), alone)
        assert torch.get_num_threads() == count


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux shares torch's threads")
def test_torchs_own_threads_are_found():
    assert threads.torch_openmp()


def test_several_python_threads(fused):
    torch.set_num_threads(2)
    expected = _three_steps(fused)
    with ThreadPoolExecutor(4) as pool:
        for result in pool.map(_three_steps, [fused] * 4):
            assert_same(result, expected)


@pytest.mark.parametrize("helpers", [1, 3])
def test_the_pool_finishes_each_step_before_the_next(helpers):
    """Steps this short often end before a helper wakes, or just as it does."""
    torch.set_num_threads(1 + helpers)
    weights, ones = np.zeros(70_000, np.float32), np.ones(70_000, np.float32)
    opt = adamite.SGD(weights, lr=1.0)
    with mock.patch.object(engine, "WORTH_A_SLEEPING_THREAD", 1):
        for step in range(1, 5001):
            opt.step(ones)
            assert weights[0] == weights[35_000] == weights[-1] == -step


def test_one_optimizer_from_several_threads():
    weights = np.zeros(600_000, np.float32)
    opt = adamite.SGD(weights, lr=1.0)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(opt.step, [np.ones_like(weights)] * 40))
    assert (weights == -40).all()


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_steps():
    assert (
        python("""
        import multiprocessing, os, numpy as np, torch, adamite, adamite.torch
        torch.set_num_threads(2)
        tensor, array = torch.zeros(2**20), np.zeros(2**20)
        tensor.grad = torch.ones(2**20)
        a, b = adamite.torch.SGD([tensor], lr=1), adamite.SGD(array, lr=1)
        def both():
            a.step(), b.step(np.ones(2**20))
        both()
        assert multiprocessing.get_start_method(allow_none=True) is None
        if os.fork() == 0:
            both()
            print(tensor.numpy().mean(), array.mean(), flush=True)
            os._exit(0)
        os.wait()
    """)
        == "-2.0 -2.0"
    )


@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="needs an interval timer")
def test_an_interrupt_leaves_weights_and_counts_agreeing():
    assert (
        python("""
        import signal, numpy as np, torch, adamite
        torch.set_num_threads(2)
        weights = [np.zeros(2**22, np.float32) for _ in range(4)]
        ones = [np.ones_like(w) for w in weights]
        opt = adamite.Adam(weights, lr=1.0, betas=(0, 0), eps=0)
        opt.step(ones)
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        for delay in np.linspace(0.002, 0.03, 12):
            try:
                signal.setitimer(signal.ITIMER_REAL, delay)
                while True:
                    opt.step(ones)
            except KeyboardInterrupt:
                for w, entry in zip(weights, opt.state.values()):
                    assert (w == -entry["step"]).all()
        print("agree")
    """)
        == "agree"
    )


_EVERY_FORMAT = """
    import sys, numpy as np, adamite
    for dtype, bits in [("f4", 32), ("f4", 8), ("f2", 16)]:
        w = np.ones((50, 101), dtype)[:, ::-1]
        adamite.Adam(w, lr=0.25, state_bits=bits).step(np.ones_like(w))
        assert np.allclose(w, 0.75)
    print(sorted({"torch", "jax"} & sys.modules.keys()))
"""


def test_a_generic_cpu_and_no_frameworks(tmp_path):
    assert python(_EVERY_FORMAT, NUMBA_CPU_NAME="generic", NUMBA_CACHE_DIR=str(tmp_path)) == "[]"


def test_numbas_switch_for_debugging_does_not_stop_us(tmp_path):
    assert python(_EVERY_FORMAT, NUMBA_DISABLE_JIT="1", NUMBA_CACHE_DIR=str(tmp_path)) == "[]"


def test_no_writable_cache(tmp_path):
    (tmp_path / "file").touch()
    environment = {
        "NUMBA_CACHE_LOCATOR_CLASSES": "UserProvidedCacheLocator",
        "NUMBA_CACHE_DIR": str(tmp_path / "file" / "cache"),
    }
    assert python(_EVERY_FORMAT, **environment) == "[]"


def test_a_second_process_compiles_nothing(tmp_path):
    environment = {"NUMBA_CACHE_DIR": str(tmp_path), "NUMBA_DEBUG_CACHE": "1"}
    assert "data saved" in python(_EVERY_FORMAT, **environment)
    assert "data saved" not in python(_EVERY_FORMAT, **environment)


@pytest.mark.parametrize("order", ["C", "F"])
def test_memory_is_the_two_moments_and_under_one_percent(order):
    weights, gradient = np.zeros((2000, 2000), np.float32), np.ones((2000, 2000), np.float32, order)
    adamite.Adam(weights[:9, :9].copy()).step(gradient[:9, :9])
    tracemalloc.start()
    opt = adamite.Adam(weights)
    for _ in range(3):
        opt.step(gradient)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert 2 * weights.nbytes < peak < 2.02 * weights.nbytes


def test_a_step_keeps_no_references():
    run = TorchRun("Adam", [torch.zeros(3)])
    gradient = torch.ones(3)
    run.step(gradient)
    run.opt.zero_grad()
    watched = [gradient, run.params[0], run.state()["exp_avg"]]
    counts = [sys.getrefcount(item) for item in watched]
    for _ in range(5):
        run.step(gradient)
    run.opt.zero_grad()
    assert [sys.getrefcount(item) for item in watched] == counts
