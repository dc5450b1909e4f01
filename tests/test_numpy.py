"""The NumPy front end's own conventions."""

import tracemalloc
from collections import UserDict, defaultdict, namedtuple

import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
import torch
from numpy.testing import assert_allclose

import adamite

Layer = namedtuple("Layer", "weights bias")


def test_a_nest_matches_by_key_and_takes_plain_python_gradients():
    params = {"a": Layer(np.zeros((1, 2)), np.zeros(())), "b": [np.zeros(2), {"c": np.zeros(1)}]}
    opt = adamite.SGD(params, lr=1.0)
    opt.step({"b": (np.array([3, 4]), {"c": np.array([5], ">f8")}), "a": [[[1, 2]], 6.0]})
    opt.step({"a": None, "b": [None, {"c": [1.0]}]})
    expected = {"a": ([[-1, -2]], -6), "b": [[-3, -4], {"c": [-6]}]}
    np.testing.assert_equal(params, expected)


def test_a_defaultdict_does_not_hide_a_wrong_key():
    opt = adamite.SGD({"a": np.zeros(())})
    with pytest.raises(ValueError, match="keys"):
        opt.step(defaultdict(float, b=1.0))


def test_groups_have_their_own_options():
    a, b, c = np.ones((3, 1))
    inner = adamite.Group(c, maximize=True)
    opt = adamite.SGD([adamite.Group({"b": b, "c": inner}, lr=0.5), a], lr=0.25)
    opt.step([{"b": [1.0], "c": [2.0]}, [1.0]])
    assert (a, b, c) == (0.75, 0.5, 2.0)


def test_tied_weights_step_on_the_sum():
    shared = np.zeros(1)
    with pytest.warns(UserWarning, match="duplicate"):
        opt = adamite.SGD({"in": shared, "out": shared}, lr=1.0)
    opt.step({"in": [1.0], "out": [2.0]})
    assert shared == -3


def test_a_schedule_counts_from_zero_and_resumes():
    weights = np.zeros(1)

    def make():
        return adamite.SGD(weights, lr=lambda step: 10.0**step, skip_nonfinite=True)

    first, second = make(), make()
    for gradient in (1.0, np.nan, 1.0):
        first.step([gradient])
    second.load_state_dict(first.state_dict())
    second.step([1.0])
    assert (weights, second.steps) == (-111, 3)


def test_a_memory_mapped_file_is_updated(tmp_path):
    path = tmp_path / "weights.npy"
    np.save(path, np.ones((30, 40), np.float32))
    weights = np.load(path, mmap_mode="r+")
    adamite.Adam(weights, lr=0.5).step(np.ones((30, 40)))
    weights.flush()
    assert_allclose(np.load(path), 0.5, rtol=1e-6)
    with pytest.raises(ValueError, match="read-only"):
        adamite.Adam(np.load(path, mmap_mode="r"))


def test_a_real_gradient_for_complex_weights():
    weights = np.array([1 + 1j])
    adamite.SGD(weights, lr=1.0).step(np.ones(1))
    assert weights == 1j


@pytest.mark.parametrize("format", ["csr", "csc", "coo", "lil", "dok", "dia", "bsr"])
@pytest.mark.parametrize("kind", [scipy.sparse.coo_array, scipy.sparse.coo_matrix])
def test_every_scipy_format(format, kind):
    dense, weights = np.triu(np.arange(12).reshape(3, 4)), np.zeros((3, 4), np.float32)
    adamite.SGD(weights, lr=1.0).step(kind(dense).asformat(format))
    assert np.array_equal(weights, -dense)


def test_a_malformed_compressed_array_is_refused():
    gradient = scipy.sparse.csr_array(np.eye(3))
    gradient.indptr[1] = 99
    with pytest.raises(IndexError, match="malformed"):
        adamite.SGD(np.zeros((3, 3))).step(gradient)


@pytest.mark.parametrize("lazy", [False, True])
def test_no_dense_gradient_is_built(lazy):
    weights = np.zeros((2000, 2000), np.float32)
    gradient, opt = scipy.sparse.eye_array(2000, format="coo"), adamite.Adam(weights, lazy=lazy)
    opt.step(gradient)
    tracemalloc.start()
    opt.step(gradient)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < weights.nbytes / 50


@pytest.mark.parametrize("kind", [dict, UserDict])
def test_an_array_that_is_replaced_in_the_nest_is_followed(kind):
    group = adamite.Group(np.zeros(1))
    params = kind(w=np.zeros(2), inner=({"deep": [np.zeros(1)]}, group))
    opt, grads = (
        adamite.SGD(params, lr=1.0, momentum=1.0),
        {"w": np.ones(2), "inner": [{"deep": [[1.0]]}, [1.0]]},
    )
    opt.step(grads)
    old, params["w"] = params["w"], np.clip(params["w"], -0.5, 0.5)
    opt.step(grads)
    params["inner"][0]["deep"][0] = params["inner"][0]["deep"][0].copy()
    opt.step(grads)
    group.params = np.ones(1)
    opt.step(grads)
    assert (old[0], params["w"][0], params["inner"][0]["deep"][0], group.params) == (
        -1,
        -9.5,
        -10,
        -3,
    )


def test_a_replacement_that_cannot_be_trained_is_refused():
    params = {"w": np.zeros(()), "tied": (tied := np.zeros(1)), "again": tied}
    with pytest.warns(UserWarning, match="duplicate"):
        opt = adamite.SGD(params)
    grads = {"w": 1.0, "tied": [1.0], "again": [1.0]}
    opt.step(grads)
    params["w"] = np.clip(params["w"], 0, 1)
    with pytest.raises(TypeError, match="'w' is a float64"):
        opt.step(grads)
    params.update(w=np.zeros(()), again=np.zeros(1))
    with pytest.raises(ValueError, match="no longer one array"):
        opt.step(grads)


@pytest.mark.parametrize("name", ["lr", "betas", "max_grad_norm", "learning_rate"])
def test_setting_an_option_as_an_attribute_is_an_error(name):
    with pytest.raises(AttributeError, match="param_groups"):
        setattr(adamite.Adam(np.zeros(1)), name, 0)


def test_a_rate_that_the_user_sets_replaces_a_schedule():
    weights = np.zeros(1)
    opt = adamite.SGD(weights, lr=lambda step: 1.0)
    for rate in (10.0, lambda step: 100.0 * step):
        opt.step([1.0])
        opt.param_groups[0]["lr"] = rate
        opt.step([1.0])
    assert weights == -321


def test_repr_gives_each_groups_size_and_options():
    opt = adamite.SGD(
        {"w": np.zeros((40, 30)), "b": adamite.Group([np.zeros(2), np.zeros(1)], lr=0.5)}
    )
    title, first, second = repr(opt).splitlines()
    assert title == "SGD after 0 steps"
    assert first.startswith("  1 array, 1,200 weights: lr=0.001, momentum=0")
    assert second.startswith("  2 arrays, 3 weights: lr=0.5")


def test_tensors_are_sent_to_their_own_front_end():
    model = torch.nn.Linear(1, 1)
    for given in (model.parameters(), [*model.parameters()], dict(model.named_parameters())):
        with pytest.raises(TypeError, match=r"adamite\.torch"):
            adamite.Adam(given)
    with pytest.raises(TypeError, match=r"adamite\.optax"):
        adamite.Adam({"w": jnp.ones(1)})
