"""What the tests of the optax front end share."""

from functools import partial
from unittest import mock

import jax
import jax.numpy as jnp
import optax
import pytest
import torch
from numpy.testing import assert_allclose

from adamite.optax import ffi

CASES = [
    ("adam", {"eps_root": 1e-9}),
    ("adamw", {}),
    (
        "adamw",
        {"weight_decay": lambda t: 0.5**t, "mask": {"a": True, "b": False}, "nesterov": True},
    ),
    ("amsgrad", {}),
    ("amsgrad", {"bias_correction_mu": False, "bias_correction_nu": False}),
    ("adamax", {}),
    ("adamaxw", {"weight_decay": 0.1, "mask": {"a": False, "b": True}}),
    ("nadam", {}),
    ("nadamw", {}),
    ("radam", {}),
    ("radam", {"nesterov": True, "threshold": 7.0, "eps_root": 1e-9}),
    ("adopt", {"clip_value_fn": lambda t: 1 + t / 8}),
    ("adopt", {"nesterov": True, "use_clipping": False}),
    ("lamb", {"weight_decay": 0.1, "mask": {"a": True, "b": False}}),
    ("lion", {}),
    ("rmsprop", {}),
    ("rmsprop", {"centered": True, "momentum": 0.9, "nesterov": True, "initial_scale": 0.5}),
    ("rmsprop", {"bias_correction": True, "eps_in_sqrt": False, "momentum": 0.5}),
    ("adagrad", {}),
    ("sgd", {}),
    ("sgd", {"momentum": 0.9, "nesterov": True}),
]
NAMES = list(dict(CASES))


def theirs(name):
    return getattr(optax.contrib if name == "adopt" else optax, name)


def by_update(tx, grads, state, params):
    updates, state = tx.update(grads, state, params)
    return optax.apply_updates(params, updates), state


def by_step(tx, grads, state, params):
    return tx.step(grads, state, params)


def by_step_without_ffi(tx, grads, state, params):
    with mock.patch.object(ffi, "usable", return_value=False):
        return tx.step(grads, state, params)


WAYS = pytest.mark.parametrize("way", [by_update, by_step, by_step_without_ffi])


def run(tx, params, stream, way=by_update):
    """The parameters and state after a scan over `stream`, whose leaves are stacks of gradients."""
    return jax.lax.scan(
        lambda c, g: (way(tx, g, c[1], c[0]), None), (params, tx.init(params)), stream
    )[0]


def stack(tensors):
    return jnp.array(torch.stack(list(tensors)).numpy())


def assert_trees_close(a, b, **tolerances):
    jax.tree.map(partial(assert_allclose, strict=True, **tolerances), a, b)
