"""Each library's step on given shapes. Gradients are new arrays each time, as in training."""

from functools import cache

import ml_dtypes
import torch
from scipy.sparse import coo_array

from benchmarks.timing import Contender


@cache
def _gradients(shapes, dtype=torch.float32, sparse=False):
    """A sparse one has about 1% of the elements."""
    dense = [(1e-2 * torch.randn(shape)).to(dtype) for shape in shapes]
    return [(g * (torch.rand(g.shape) < 0.01)).to_sparse() for g in dense] if sparse else dense


def forget_gradients():
    _gradients.cache_clear()


def in_torch(shapes, optimizer_type, *, dtype=torch.float32, wrap=None, sparse=False, **options):
    """`wrap(optimizer, parameters)` gives the function to time, if not just `step`."""
    parameters = [torch.nn.Parameter(torch.randn(shape, dtype=dtype)) for shape in shapes]
    optimizer = optimizer_type(parameters, **options)

    def before():
        gradients = _gradients(tuple(shapes), dtype, sparse)
        for parameter, gradient in zip(parameters, gradients, strict=True):
            parameter.grad = gradient.clone()

    step = wrap(optimizer, parameters) if wrap else optimizer.step
    return Contender(step, before, optimizer.zero_grad)


def compiled_step(optimizer, _):
    """A `wrap` for `in_torch`."""
    return torch.compile(optimizer.step)


def _as_numpy(tensor):
    if tensor.is_sparse:  # SciPy has no half precision
        values = tensor.values().to(torch.promote_types(tensor.dtype, torch.float32))
        return coo_array((values.numpy(), tuple(tensor.indices().numpy())), tuple(tensor.shape))
    if tensor.dtype == torch.bfloat16:
        return tensor.view(torch.int16).numpy().view(ml_dtypes.bfloat16)
    return tensor.numpy()


def in_numpy(shapes, make_step, dtype=torch.float32, sparse=False):
    """`make_step(parameters)` gives a function of the gradients."""
    step = make_step([_as_numpy(torch.randn(shape, dtype=dtype)).copy() for shape in shapes])
    gradients = []

    def before():
        gradients.extend(_as_numpy(g).copy() for g in _gradients(tuple(shapes), dtype, sparse))

    return Contender(lambda: step(gradients), before, gradients.clear)


def scikit_learn(shapes):
    from sklearn.neural_network._stochastic_optimizers import AdamOptimizer

    def make_step(parameters):
        optimizer = AdamOptimizer(parameters)
        return lambda gradients: optimizer.update_params(parameters, gradients)

    return in_numpy(shapes, make_step)


def deepspeed(shapes):
    from deepspeed.ops.adam import DeepSpeedCPUAdam

    return in_torch(shapes, DeepSpeedCPUAdam, weight_decay=1e-2)


def optax_step(tx):
    import optax

    def step(gradients, state, parameters):
        updates, state = tx.update(gradients, state, parameters)
        return optax.apply_updates(parameters, updates), state

    return step


def in_jax(shapes, tx, step=None, dtype=torch.float32):
    """`step(gradients, state, parameters)` under jit, with parameters and state donated."""
    import jax
    import jax.numpy as jnp

    inner = step or optax_step(tx)
    # Donated buffers pair with results in order, so any other order here costs copies.
    step = jax.jit(lambda p, s, g: inner(g, s, p), donate_argnums=(0, 1))
    parameters = [jnp.array(_as_numpy(torch.randn(shape, dtype=dtype))) for shape in shapes]
    # optax's Prodigy keeps the very arrays that it is given, which could not be donated twice.
    carried, gradients = [parameters, jax.tree.map(jnp.copy, tx.init(parameters))], []

    def before():
        gradients.extend(jnp.array(_as_numpy(g)) for g in _gradients(tuple(shapes), dtype))
        jax.block_until_ready(gradients)

    def timed():
        carried[:] = step(*carried, gradients)
        carried[0][-1].block_until_ready()

    return Contender(timed, before, gradients.clear)
