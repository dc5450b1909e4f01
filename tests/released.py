"""The runs behind the files in checkpoints/. Their gradients depend on no random generator.

With a release on the path, `released.py VERSION` writes that release's files into the current
folder.
"""

import pickle
import sys
import warnings
from functools import partial
from pathlib import Path

import numpy as np
import torch
import torch.distributed.checkpoint as dcp
from table import NumpyRun, TorchRun
from torch.distributed.checkpoint.state_dict import get_state_dict

SAVED = Path(__file__).with_name("checkpoints")
RUNS = {
    "plain": ("AdamW", torch.float32, {}, {}),
    "16": ("AdamW", torch.float32, {}, {"state_bits": 16, "ema_decay": 0.9}),
    "8": ("AdamW", torch.bfloat16, {}, {"state_bits": 8}),
    "float16": ("AdamW", torch.float16, {}, {"residual_bits": 16}),
    "amsgrad": ("AdamW", torch.bfloat16, {"amsgrad": True}, {"state_bits": 8}),
    "centered": ("RMSprop", torch.bfloat16, {"centered": True}, {}),
}
SINCE_VERSION_2 = {
    "4": ("AdamW", torch.float32, {}, {"state_bits": 4}),
    "factored": ("Adafactor", torch.bfloat16, {}, {}),
}
RUNS |= SINCE_VERSION_2
DISTRIBUTED = ("amsgrad", "centered")


def stream():
    place = torch.arange(4160.0).double().view(65, 64)
    return [(torch.sin(place * step) + 0.5).float() for step in range(1, 9)]


def start(make, kind):
    name, dtype, options, storage = RUNS[kind]
    weights = torch.nn.Parameter(torch.ones(64, 65, dtype=dtype).t(), requires_grad=False)
    return make(name, [weights], lr=0.01, **options, **storage)


def as_module(run):
    module = torch.nn.Module()
    module.weight = run.params[0].requires_grad_()
    return module


def optax_run(kind):
    import jax.numpy as jnp

    import adamite.optax

    make = {"8": adamite.optax.adamw, "amsgrad": adamite.optax.amsgrad}[kind]
    return make(0.01, state_bits=8), jnp.ones((65, 64), jnp.bfloat16)


def optax_chain():
    """A chain around two optimizers, on leaves of several kinds."""
    import jax.numpy as jnp

    import adamite.optax as optax

    rate = optax.linear_schedule(0.01, 0.0, 10)
    parts = {
        "adam": optax.adamw(rate, state_bits=8),
        "rms": optax.rmsprop(0.001, momentum=0.9),
    }
    labels = {"wide": "adam", "small": "adam", "rest": "rms"}
    params = {
        "wide": jnp.ones((65, 64)),
        "small": [jnp.zeros(5, jnp.bfloat16), jnp.ones(3, jnp.complex64)],
        "rest": jnp.ones(7),
    }
    return optax.chain(optax.clip_by_global_norm(10.0), optax.partition(parts, labels)), params


def optax_stream(params):
    import jax

    def cut(values, x):
        return jax.numpy.asarray(values.numpy().ravel()[: x.size].reshape(x.shape), x.dtype)

    return [jax.tree.map(partial(cut, values), params) for values in stream()]


def _write(version):
    import flax.serialization

    for kind in RUNS:
        ours, arrays = start(TorchRun, kind), start(NumpyRun, kind)
        for run in (ours, arrays):
            run.run(stream()[:4])
        if not Path(f"v{version}-{kind}.pt").exists():
            torch.save(ours.opt.state_dict(), f"v{version}-{kind}.pt")
            np.savez_compressed(f"v{version}-{kind}.npz", **arrays.opt.state_dict())
        if kind in DISTRIBUTED:
            ours.opt.zero_grad()
            state = dict(zip("mo", get_state_dict(as_module(ours), ours.opt), strict=True))
            dcp.save(state, checkpoint_id=f"v{version}-{kind}")
        if kind == "8":
            ours.opt.zero_grad()
            Path(f"v{version}-whole.pickle").write_bytes(pickle.dumps((ours.opt, arrays.opt)))
    for kind in ("8", "amsgrad"):
        tx, params = optax_run(kind)
        state = tx.init(params)
        for gradient in stream()[:4]:
            params, state = tx.step(gradient.numpy(), state, params)
        Path(f"v{version}-{kind}.msgpack").write_bytes(flax.serialization.to_bytes((params, state)))
    _write_with_orbax(Path(f"v{version}-orbax").absolute())


def _write_with_orbax(folder):
    import optax
    import orbax.checkpoint as ocp

    tx, params = optax_chain()
    state = tx.init(params)
    for gradients in optax_stream(params)[:4]:
        updates, state = tx.update(gradients, state, params)
        params = optax.apply_updates(params, updates)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(folder, {"params": params, "state": state})


if __name__ == "__main__":
    with warnings.catch_warnings(action="ignore"):
        _write(sys.argv[1])
