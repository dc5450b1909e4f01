"""Sharded JAX scenarios. `on_a_mesh.py FOLDER NAME...` runs them, and prints each that passes."""

import sys
from functools import partial

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
from flax import nnx
from flax.training.train_state import TrainState
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import adamite.optax as ours

ROWS, COLUMNS = PartitionSpec("x"), PartitionSpec(None, "x")


def mesh_of(kind):
    return jax.make_mesh((jax.device_count(),), "x", axis_types=(kind,))


def _both_ways(tx, params):
    def step(carried, _):
        params, state = carried
        updates, state = tx.update(jnp.sin(params), state, params)
        params = optax.apply_updates(params, updates)
        return ours.apply_gradients(tx, params, state, jnp.cos(params)), None

    return jax.lax.scan(step, (params, tx.init(params)), length=2)[0]


def explicit():
    """The second shape's blocks straddle its shards."""
    mesh, compact = mesh_of(AxisType.Explicit), ours.adamw(0.05, state_bits=8)
    for tx, shape, spec in ((ours.adamw(0.05), (32, 512), ROWS), (compact, (100, 172), COLUMNS)):
        whole = jax.random.normal(jax.random.key(0), shape, "bfloat16")
        expected = np.asarray(_both_ways(optax.adamw(0.05), whole.astype(float))[0])
        params = jax.device_put(whole, NamedSharding(mesh, spec))
        with jax.set_mesh(mesh):
            result, state = jax.jit(partial(_both_ways, tx))(params)
            converted = jax.jit(lambda s, p: ours.convert_state(s, compact, p))(state, result)
            for x in (state[0].mu, converted[0].nu):
                assert x.sharding.is_equivalent_to(params.sharding, 2)
            by_shard = jax.shard_map(
                lambda p, tx=tx: _both_ways(tx, p)[0], in_specs=spec, out_specs=spec
            )
            for actual in (result, jax.jit(by_shard)(params)):
                assert abs(np.asarray(actual, float) - expected).mean() < 0.003


def _sharded(tree):
    mesh = mesh_of(AxisType.Auto)
    return jax.tree.map(
        lambda x: jax.device_put(x, NamedSharding(mesh, ROWS if jnp.ndim(x) else PartitionSpec())),
        tree,
    )


def _follows_optax_and_resumes(name, start):
    """`start(tx)` gives a tree that has the weights and the state, and a step of that tree."""
    x, results = jax.random.normal(jax.random.key(1), (8, 64)), []
    for module, options in ((optax, {}), (ours, {"state_bits": 8})):
        tx = module.chain(module.clip_by_global_norm(1.0), module.adamw(0.003, **options))
        first, step = start(tx)
        halfway, _ = step(step(first, x)[0], x)
        with ocp.StandardCheckpointer() as checkpointer:
            checkpointer.save(folder := f"{sys.argv[1]}/{name}-{module.__name__}", halfway)
            checkpointer.wait_until_finished()
            restored = checkpointer.restore(folder, halfway)
        (last, loss), (resumed, _) = step(halfway, x), step(restored, x)
        assert all(jax.tree.leaves(jax.tree.map(np.array_equal, last, resumed)))
        results.append(loss)
    codes = [each for each in jax.tree.leaves(last) if each.dtype == "int8"]
    assert [each.addressable_shards[0].data.shape for each in codes] == [(16, 64)]
    np.testing.assert_allclose(*results, rtol=0.003)


def train_state():
    layer = nn.Dense(64)

    @jax.jit
    def step(state, x):
        loss, grads = jax.value_and_grad(lambda p: jnp.mean(layer.apply(p, x) ** 2))(state.params)
        return state.apply_gradients(grads=grads), loss

    params = _sharded(layer.init(jax.random.key(0), jnp.ones(64)))
    _follows_optax_and_resumes(
        "flax", lambda tx: (TrainState.create(apply_fn=None, params=params, tx=tx), step)
    )


def in_nnx():
    def start(tx):
        model = nnx.Linear(64, 64, rngs=nnx.Rngs(0))
        nnx.update(model, _sharded(nnx.state(model)))
        graph, first = nnx.split((model, nnx.Optimizer(model, tx, wrt=nnx.Param)))

        @jax.jit
        def step(state, x):
            model, optimizer = nnx.merge(graph, state, copy=True)
            loss, grads = nnx.value_and_grad(lambda m: jnp.mean(m(x) ** 2))(model)
            optimizer.update(model, grads)
            return nnx.state((model, optimizer)), loss

        return first, step

    _follows_optax_and_resumes("nnx", start)


def in_equinox():
    model = _sharded(eqx.nn.Linear(64, 64, key=jax.random.key(0)))

    def start(tx):
        @jax.jit
        def step(carried, x):
            loss, grads = jax.value_and_grad(lambda m: jnp.mean(jax.vmap(m)(x) ** 2))(carried[0])
            return ours.apply_gradients(tx, *carried, grads), loss

        return (model, tx.init(model)), step

    _follows_optax_and_resumes("equinox", start)


if __name__ == "__main__":
    for scenario in sys.argv[2:]:
        globals()[scenario]()
        print(scenario)
