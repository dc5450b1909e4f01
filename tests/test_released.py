"""Checkpoints of every format version open, and their runs go on."""

import pickle

import flax.serialization
import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest
import torch
import torch.distributed.checkpoint as dcp
from released import (
    DISTRIBUTED,
    RUNS,
    SAVED,
    SINCE_VERSION_2,
    as_module,
    optax_chain,
    optax_run,
    optax_stream,
    start,
    stream,
)
from table import NumpyRun, Oracle, TorchRun, relative_error
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

from adamite.optax import apply_gradients, convert_state

VERSIONS = pytest.mark.parametrize("version", [1, 2])


def check_goes_on(resumed, kind):
    name, _, options, _ = RUNS[kind]
    whole = start(type(resumed), kind)
    exact = Oracle(name, [torch.ones(65, 64).double()], lr=0.01, **options).run(stream())
    whole.run(stream())
    assert {k: x.dtype for k, x in resumed.state().items()} == {
        k: x.dtype for k, x in whole.state().items()
    }
    with torch.no_grad():
        assert relative_error(resumed.run(stream()[4:]) - 1, exact - 1) < (
            0.15 if kind == "4" else 0.04
        )
    # These two had narrower state in version 1, and so other rounding.
    limit = 0.03 if kind in ("amsgrad", "centered") else 0.005
    assert relative_error(resumed.params[0].detach() - 1, whole.params[0].double() - 1) < limit


@pytest.mark.parametrize(
    ("kind", "version"), [(k, v) for k in RUNS for v in (1, 2) if v > 1 or k not in SINCE_VERSION_2]
)
def test_files_open(fused, kind, version):
    resumed = start(fused, kind)
    resumed.params[0].copy_(start(fused, kind).run(stream()[:4]))
    if fused is NumpyRun:
        resumed.opt.load_state_dict(np.load(SAVED / f"v{version}-{kind}.npz"))
    else:
        resumed.opt.load_state_dict(torch.load(SAVED / f"v{version}-{kind}.pt", weights_only=True))
    check_goes_on(resumed, kind)


@VERSIONS
@pytest.mark.parametrize("kind", DISTRIBUTED)
@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_distributed_checkpoints_open(kind, version):
    resumed = start(TorchRun, kind)
    module = as_module(resumed)
    state = dict(zip("mo", get_state_dict(module, resumed.opt), strict=True))
    dcp.load(state, checkpoint_id=SAVED / f"v{version}-{kind}")
    set_state_dict(module, resumed.opt, model_state_dict=state["m"], optim_state_dict=state["o"])
    from_file = start(TorchRun, kind)
    from_file.opt.load_state_dict(torch.load(SAVED / f"v{version}-{kind}.pt"))
    torch.testing.assert_close(
        *(run.opt.state_dict(portable=True)["state"] for run in (resumed, from_file)),
        rtol=0.02,
        atol=0.003,
    )
    check_goes_on(resumed, kind)


@VERSIONS
def test_pickled_optimizers_open(version):
    ours, arrays = pickle.loads((SAVED / f"v{version}-whole.pickle").read_bytes())
    (weights,), (array,) = (opt.param_groups[0]["params"] for opt in (ours, arrays))
    for gradient in stream()[4:]:
        weights.grad_dtype, weights.grad = None, gradient
        ours.step()
        arrays.step([gradient.numpy()])
    expected = start(TorchRun, "8").run(stream()).double() - 1
    for result in (weights.detach(), torch.from_numpy(array.astype(float))):
        assert relative_error(result - 1, expected) < 0.005


@VERSIONS
@pytest.mark.parametrize("kind", ["8", "amsgrad"])
def test_optax_state_opens(kind, version):
    tx, params = optax_run(kind)
    fresh = params, tx.init(params)
    plain = flax.serialization.msgpack_restore((SAVED / f"v{version}-{kind}.msgpack").read_bytes())
    saved = plain["0"], convert_state(plain["1"], tx, plain["0"])
    results = []
    for (params, state), first in ((saved, 4), (fresh, 0)):
        for gradient in stream()[first:]:
            params, state = tx.step(gradient.numpy(), state, params)
        results.append(torch.from_numpy(np.asarray(params, float)) - 1)
    assert relative_error(*results) < 0.03


@VERSIONS
@pytest.mark.usefixtures("_quick_xla")
def test_orbax_checkpoints_open(version):
    tx, first = optax_chain()
    with ocp.StandardCheckpointer() as checkpointer:
        plain = checkpointer.restore(SAVED / f"v{version}-orbax")
    saved = plain["params"], convert_state(plain["state"], tx, plain["params"])
    results = []
    for (params, state), done in ((saved, 4), ((first, tx.init(first)), 0)):
        for gradients in optax_stream(first)[done:]:
            params, state = apply_gradients(tx, params, state, gradients)
        moved = jax.tree.map(lambda a, b: np.asarray(a - b, complex), params, first)
        results.append(jax.tree.leaves(moved))
    for resumed, whole in zip(*results, strict=True):
        assert np.linalg.norm(resumed - whole) < 0.01 * np.linalg.norm(whole)
