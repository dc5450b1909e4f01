"""Interrupts, forks, exits and damaged files lose nothing, and crash nothing."""

import math
import os
import warnings
from unittest import mock

import numpy as np
import pytest
import torch
from table import NumpyRun, TorchRun, assert_same, interrupted_at, noise, python, snapshot

from adamite.torch.host import TorchHost


@pytest.mark.parametrize("bits", [32, 8])
def test_an_interrupted_load_leaves_the_old_state_or_the_new(fused, bits):
    def trained(steps, **options):
        run = fused("Adam", [torch.zeros(4096), torch.zeros(3), torch.zeros(3)], **options)
        for gradient in noise(4096, steps):
            run.step(gradient, gradient[:3], gradient[3:6])
        return run

    def everything(run):
        rate = run.opt.steps if fused is NumpyRun else run.opt.param_groups[0]["lr"]
        return [torch.tensor(rate), *snapshot(run)]

    saved, run = trained(2, lr=0.5).save(), trained(1, state_bits=bits)
    own, old = run.save(), everything(run)
    run.opt.load_state_dict(saved)
    new, outcomes, line = everything(run), set(), 0
    while True:
        run.opt.load_state_dict(own)
        if not interrupted_at(line, lambda: run.opt.load_state_dict(saved)):
            break
        outcomes.add(taken := bool(everything(run)[0] == new[0]))
        assert_same(everything(run), new if taken else old)
        line += 1 + line % 7
    assert line > 200
    assert False in outcomes


def test_a_load_that_fails_late_changes_nothing():
    run = TorchRun("Adam", [torch.zeros(3), torch.zeros(4)])
    run.step(torch.ones(3), torch.ones(4))
    saved, before = run.save(), snapshot(run)
    saved["param_groups"][0]["lr"] = 0.5
    failing = mock.patch.object(TorchHost, "new_like", side_effect=MemoryError)
    with failing, pytest.raises(MemoryError):
        run.opt.load_state_dict(saved)
    assert_same(snapshot(run), before)
    assert run.opt.param_groups[0]["lr"] == 1e-3


@pytest.mark.parametrize(
    "step", [np.int64(7), np.float32(7), np.array([7.0]), 7, torch.tensor([7])], ids=repr
)
def test_a_count_of_any_kind_loads(step):
    run = TorchRun("Adam", [torch.zeros(3), torch.zeros(3)])
    run.step(torch.ones(3), torch.ones(3))
    saved = run.save()
    for entry in saved["state"].values():
        entry["step"] = step
    run.opt.load_state_dict(saved)
    run.step(torch.ones(3), torch.ones(3))
    assert run.state(0)["step"] == run.state(1)["step"] == 8


@pytest.mark.parametrize("bad", [math.nan, -1.0])
@pytest.mark.parametrize(
    ("name", "bits", "key"),
    [
        ("Adam", 32, "exp_avg_sq"),
        ("Adam", 16, "exp_avg_sq"),
        ("Adam", 8, "exp_avg_sq_high"),
        ("Adamax", 32, "exp_inf"),
        ("Adagrad", 32, "sum"),
    ],
)
def test_a_second_moment_that_is_nan_or_negative_is_refused(fused, name, bits, key, bad):
    source, run = (
        fused(name, [torch.zeros(5000) for _ in range(3)], state_bits=bits) for _ in "ab"
    )
    source.step(*noise(5000, 3))
    source.state(1)[key][7] = bad
    with pytest.raises(ValueError, match=rf"parameter '?1.*'{key}' has negative values or NaN"):
        run.opt.load_state_dict(source.save())


def test_a_damaged_kernel_cache_is_compiled_again(tmp_path):
    code = """
        import numpy as np, adamite
        w = np.ones(100, "f4")
        adamite.Adam(w, lr=0.25).step(np.ones_like(w))
        print(w.mean())
    """
    damages = [
        lambda data: b"",
        lambda data: data[: len(data) // 2],
        lambda data: data[: len(data) // 8] + bytes(len(data) // 8) + data[2 * (len(data) // 8) :],
    ]
    environment = {"NUMBA_CACHE_DIR": str(tmp_path), "NUMBA_DEBUG_CACHE": "1"}
    python(code, **environment)
    for suffix in ("nbc", "nbi", "sha256"):
        paths = sorted(tmp_path.rglob(f"*.{suffix}"))
        assert len(paths) >= len(damages)
        for index, path in enumerate(paths):
            path.write_bytes(damages[index % len(damages)](path.read_bytes()))
        assert python(code, **environment).endswith("0.75")
    assert "data saved" not in python(code, **environment)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.parametrize("front_end", ["numpy", "torch"])
def test_a_fork_while_another_thread_steps(front_end):
    code = f"""
        import os, signal, threading, numpy as np, torch, adamite, adamite.torch
        torch.set_num_threads(2)
        weights, ones = np.zeros(2**21, "f4"), np.ones(2**21, "f4")
        tensor = torch.from_numpy(weights)
        tensor.grad = torch.from_numpy(ones)
        a, b = adamite.SGD(weights, lr=1), adamite.torch.SGD([tensor], lr=1)
        step = b.step if "{front_end}" == "torch" else lambda: a.step(ones)
        def for_ever():
            while True:
                step()
        threading.Thread(target=for_ever, daemon=True).start()
        codes = []
        for _ in range(8):
            if os.fork() == 0:
                signal.alarm(60)
                first = weights[0]
                step()
                os._exit(int((weights != first - 1).any()))
            codes.append(os.wait()[1])
        print(codes, flush=True)
        os._exit(0)
    """
    assert python(code) == str([0] * 8)


def test_an_exit_while_a_daemon_thread_steps():
    code = """
        import threading, time, numpy as np, adamite
        weights, ones = np.zeros(2**23, "f4"), np.ones(2**23, "f4")
        opt = adamite.Adam(weights)
        opt.step(ones)
        def for_ever():
            while True:
                opt.step(ones)
        threading.Thread(target=for_ever, daemon=True).start()
        time.sleep(0.1)
        print("ended")
    """
    assert python(code) == "ended"


@pytest.mark.parametrize("leaves", ["[jnp.ones(2**22)]", "[jnp.ones(2**16) for _ in range(70)]"])
def test_an_exit_while_jitted_steps_are_pending(leaves):
    code = f"""
        import jax, jax.numpy as jnp, adamite.optax
        tx, params = adamite.optax.adam(0.1), {leaves}
        grads, state = jax.tree.map(jnp.ones_like, params), tx.init(params)
        step = jax.jit(lambda p, s, g: tx.step(g, s, p), donate_argnums=(0, 1))
        for _ in range(100):
            params, state = step(params, state, grads)
        print("ended")
    """
    assert python(code) == "ended"


@pytest.mark.parametrize("guard", [{"max_grad_norm": 1.0}, {"skip_nonfinite": True}], ids=str)
def test_skipping_step_after_step_warns_once_and_names_a_parameter(make, guard):
    run = make("SGD", [torch.zeros(2), torch.zeros(3)], **guard)
    with warnings.catch_warnings(action="error"):
        for step in range(60):
            run.step(torch.ones(2), torch.full((3,), math.nan if step % 20 else 1.0))
    with pytest.warns(RuntimeWarning, match="gradient of parameter '?1") as caught:  # noqa: PT031
        for _ in range(100):
            run.step(torch.ones(2), torch.full((3,), math.inf))
    assert len(caught) == 1


def test_the_warning_does_not_wait_for_a_device():
    arrived = False

    def fetch(_, x):
        value = torch.as_tensor(x).tolist()
        return lambda: value if arrived else None

    run, bad = TorchRun("SGD", [torch.zeros(2)], skip_nonfinite=True), torch.full((2,), math.nan)
    with mock.patch.object(TorchHost, "fetch", fetch):
        with warnings.catch_warnings(action="error"):
            run.run([bad] * 60)
        arrived = True
        with pytest.warns(RuntimeWarning, match="parameter 0"):
            run.run([bad] * 30)
