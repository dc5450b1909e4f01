"""The one table of optimizers, and helpers that drive every front end and engine alike."""

import os
import subprocess
import sys
import textwrap
from contextlib import contextmanager
from copy import deepcopy
from unittest import mock

import numpy as np
import pytest
import torch

import adamite
import adamite.torch
from adamite.torch.delegates import TorchDelegates
from adamite.torch.host import TorchHost

LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0"}

CONFIGS = [
    ("Adam", {}),
    ("Adam", {"weight_decay": 0.1, "amsgrad": True, "maximize": True}),
    ("AdamW", {"betas": (0.8, 0.95), "eps": 1e-6}),
    ("Adamax", {"weight_decay": 0.1}),
    ("NAdam", {}),
    ("NAdam", {"weight_decay": 0.1, "decoupled_weight_decay": True, "momentum_decay": 0.01}),
    ("RAdam", {"weight_decay": 0.1}),
    ("Adagrad", {"lr_decay": 0.01, "initial_accumulator_value": 0.1}),
    ("RMSprop", {}),
    ("RMSprop", {"centered": True, "momentum": 0.9, "weight_decay": 0.1, "lr": 1e-3}),
    ("SGD", {}),
    ("SGD", {"momentum": 0.9, "dampening": 0.3}),
    ("SGD", {"momentum": 0.9, "nesterov": True, "weight_decay": 0.1}),
]
"""What torch.optim also has, for dense gradients."""

ALL_CONFIGS = [
    *CONFIGS,
    ("Adopt", {"weight_decay": 0.1}),
    ("SparseAdam", {"lazy": False}),
    ("Lamb", {"weight_decay": 0.1}),
    ("Lion", {"weight_decay": 0.1, "cautious": True, "cautious_decay": True}),
]
ONE_OF_EACH = list(dict(ALL_CONFIGS).items())
ELEMENTWISE = [config for config in ONE_OF_EACH if config[0] not in ("Lamb", "Lion")]
"""Those in which no weight's step depends on another's."""


def each(configs):
    ids = ["-".join([name, *options]) for name, options in configs]
    return pytest.mark.parametrize(("name", "options"), configs, ids=ids)


def gradients(shape, steps, seed=0, dtype=torch.float32):
    """Each element has its own scale, from 1e-9 to 1e4, and its own share of drift."""
    generator = torch.Generator().manual_seed(seed)
    scale = 10 ** (13 * torch.rand(shape, generator=generator) - 9)
    drift = torch.randn(shape, generator=generator)
    for _ in range(steps):
        yield (scale * (drift + torch.randn(shape, generator=generator))).to(dtype)


def noise(shape, steps, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randn(shape, generator=generator) for _ in range(steps)]


def to_numpy(tensor):
    """The same memory and strides."""
    if tensor is None:
        return None
    if tensor.is_sparse:
        import scipy.sparse  # late, as the GPU tests need only torch and pytest

        return scipy.sparse.coo_array(
            (to_numpy(tensor._values()), tuple(tensor._indices().numpy())), tuple(tensor.shape)
        )
    if tensor.dtype == torch.bfloat16:
        import ml_dtypes

        return tensor.view(torch.int16).numpy().view(ml_dtypes.bfloat16)
    return tensor.detach().resolve_conj().resolve_neg().numpy()


class TorchRun:
    """An optimizer over `params`, which are CPU tensors that it updates in place."""

    module = adamite.torch
    engine = None

    def __init__(self, name, params, **options):
        self.params = params
        self.opt = getattr(self.module, name)(params, **options)

    @contextmanager
    def _on_engine(self):
        if self.engine is None:
            yield
            return
        with mock.patch.object(TorchHost, "engine_for", return_value=self.engine):
            yield

    def step(self, *grads):
        for parameter, gradient in zip(self.params, grads, strict=True):
            parameter.grad_dtype = None
            parameter.grad = gradient
        with self._on_engine():
            self.opt.step()

    def run(self, stream):
        for gradient in stream:
            self.step(gradient)
        return self.params[0]

    def state(self, index=0):
        return self.opt.state.get(self.params[index], {})

    def gain(self, index=0):
        return self.opt.local_gain(self.params[index])

    def save(self):
        return deepcopy(self.opt.state_dict())


class Oracle(TorchRun):
    """torch's plain loop."""

    module = torch.optim

    def step(self, *grads):
        pairs = zip(self.params, grads, strict=True)
        super().step(*(None if g is None else g.to(p.dtype, copy=True) for p, g in pairs))


def unrounded_products():
    """torch's Muon would round its products to bfloat16, even for float64 weights."""
    to = torch.Tensor.to

    def unless_bfloat16(x, *given, **options):
        return x.clone() if options.get("dtype") == torch.bfloat16 else to(x, *given, **options)

    return mock.patch.object(torch.Tensor, "to", unless_bfloat16)


class PortableRun(TorchRun):
    """On the portable engine's own operations, without torch's fused and foreach ones."""

    def __init__(self, name, params, **options):
        super().__init__(name, params, **options | {"engine": "portable"})

    @staticmethod
    def _on_engine():
        return mock.patch.object(TorchDelegates, "has", return_value=False)


class WholeRun(TorchRun):
    """As under a tracer."""

    engine = "whole"


class NumpyRun(TorchRun):
    def __init__(self, name, params, **options):
        self.params, self.arrays = params, [to_numpy(parameter) for parameter in params]
        self.opt = getattr(adamite, name)(self.arrays, **options)

    def step(self, *grads):
        self.opt.step([to_numpy(gradient) for gradient in grads])

    def state(self, index=0):
        def tensor(array):
            value = torch.from_numpy(array)
            return value.view(torch.bfloat16) if array.dtype == np.uint16 else value

        saved = self.opt.state_dict(copy=False).items()
        prefix = f"{index}/"
        entry = {k.removeprefix(prefix): tensor(v) for k, v in saved if k.startswith(prefix)}
        del entry["shape"]
        return entry

    def gain(self, index=0):
        return torch.from_numpy(self.opt.local_gain(self.arrays[index]))


class PortableNumpyRun(NumpyRun):
    def __init__(self, name, params, **options):
        super().__init__(name, params, **options | {"engine": "portable"})


DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
ON_DEVICE = pytest.mark.gpu if DEVICE == "cuda" else pytest.mark.triton


@contextmanager
def triton_engine():
    """Without a GPU, treat CPU tensors as a device's, for Triton's interpreter."""
    if DEVICE == "cuda":
        yield
        return
    with (
        mock.patch.object(TorchHost, "engine_for", return_value="triton"),
        mock.patch.object(TorchHost, "must_stay", return_value=True),
        np.errstate(all="ignore"),
    ):
        yield


class TritonRun(TorchRun):
    """Steps mirrors of the CPU tensors, with the same strides and the same sharing."""

    _on_engine = staticmethod(triton_engine)

    def __init__(self, name, params, **options):
        self._params, self._storages = params, {}
        self.mirrors = [self._mirror(parameter, self._storages) for parameter in params]
        self.opt = getattr(self.module, name)(self.mirrors, **options)

    @staticmethod
    def _mirror(x, storages):
        if x is None or x.is_sparse or x.is_conj() or x.is_neg():
            return x if x is None else x.to(DEVICE)
        here = x.untyped_storage()
        there = torch.UntypedStorage(here.nbytes(), device=DEVICE).copy_(here)
        _, there = storages.setdefault(here.data_ptr(), (here, there))
        return x.new_empty(0, device=DEVICE).set_(there, x.storage_offset(), x.shape, x.stride())

    @property
    def params(self):
        self._download()
        return self._params

    def _download(self):
        for here, there in self._storages.values():
            here.copy_(there)

    def step(self, *grads):
        for here, there in self._storages.values():
            there.copy_(here)
        for mirror, gradient in zip(self.mirrors, grads, strict=True):
            mirror.grad_dtype = None
            mirror.grad = self._mirror(gradient, {})
        with self._on_engine():
            self.opt.step()
        self._download()

    def state(self, index=0):
        entry = self.opt.state.get(self.mirrors[index], {})
        return {k: v.cpu() if isinstance(v, torch.Tensor) else v for k, v in entry.items()}


RUNS = {
    "torch": TorchRun,
    "numpy": NumpyRun,
    "portable": PortableRun,
    "portable-numpy": PortableNumpyRun,
    "whole": WholeRun,
    "triton": TritonRun,
}


def same_bits(a, b):
    def bits(x):
        return x.detach().cpu().contiguous().reshape(-1).view(torch.uint8)

    return a.dtype == b.dtype and a.shape == b.shape and torch.equal(bits(a), bits(b))


def snapshot(run):
    """Copies of all weights and state."""
    states = [run.state(index) for index in range(len(run.params))]
    tensors = [v for s in states for _, v in sorted(s.items()) if isinstance(v, torch.Tensor)]
    return [tensor.detach().clone() for tensor in (*run.params, *tensors)]


def assert_same(first, second):
    assert len(first) == len(second)
    assert all(map(same_bits, first, second))


def relative_error(ours, exact):
    return float((ours.double() - exact).norm() / exact.norm())


def sparse(shape, entries, leading=None, dtype=torch.float64):
    """Uncoalesced, and with repeats."""
    leading = len(shape) if leading is None else leading
    indices = torch.stack([torch.randint(length, (entries,)) for length in shape[:leading]])
    indices = torch.cat([indices, indices[:, ::3]], 1)
    values = torch.randn(indices.shape[1], *shape[leading:], dtype=dtype)
    return torch.sparse_coo_tensor(indices, values, shape, check_invariants=True)


def present(gradient):
    ones = torch.ones(gradient._values().shape)
    marks = torch.sparse_coo_tensor(
        gradient._indices(), ones, gradient.shape, check_invariants=True
    )
    return marks.to_dense() > 0


def python(code, **environment):
    """What a program prints, in a process of its own."""
    command = [sys.executable, "-c", textwrap.dedent(code)]
    done = subprocess.run(
        command, env=os.environ | environment, capture_output=True, text=True, timeout=120
    )
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


def interrupted_at(line, action):
    """Interrupt `action` before the given line of ours. False if it has fewer."""
    remaining = line

    def trace(frame, event, _):
        nonlocal remaining
        if not frame.f_globals.get("__name__", "").startswith("adamite"):
            return None
        remaining -= event == "line"
        if remaining < 0:
            raise KeyboardInterrupt
        return trace

    sys.settrace(trace)
    try:
        action()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(None)
    return False
