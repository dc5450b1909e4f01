"""A torch device that is as awkward as MPS, and computes on the CPU. It lasts for the process.

It has no float64, and `data_ptr` starts from a small handle. It counts what would make the host
wait. It finishes its queue only at `synchronize`, and until then needs what it was sent.
"""

import weakref
from itertools import count
from types import SimpleNamespace

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.backend_registration import (
    _DummyBackendModule,
    _setup_privateuseone_for_python_backend,
)

aten = torch.ops.aten
DEVICE = "standin"
_ON_CPU = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_VIEWS = ("as_strided", "view", "_reshape_alias", "view_as_real", "view_as_complex", "unfold")
_HANDLES = count(4096, 16)

waits = []
_queued_sources, _events = [], []


def _is_there(x):
    return isinstance(x, torch.Tensor) and x.device.type == DEVICE


def _allocated(like):
    """A tensor on the device that owns the memory of a CPU tensor."""
    if like.dtype in (torch.float64, torch.complex128):
        raise TypeError("this device has no float64")
    memory = like.untyped_storage()
    x = torch._C._acc.create_empty_tensor((0,), like.dtype)
    storage = torch._C._construct_storage_from_data_pointer(
        next(_HANDLES), x.device, memory.nbytes()
    )
    storage.memory = memory
    geometry = like.storage_offset(), like.shape, like.stride()
    return aten.set_.source_Storage_storage_offset.redispatch(_ON_CPU, x, storage, *geometry)


def _here(x):
    if isinstance(x, torch.device) and x.type == DEVICE:
        return torch.device("cpu")
    if not _is_there(x):
        return x
    geometry = x.storage_offset(), x.shape, x.stride()
    memory = getattr(x.untyped_storage(), "memory", None) or torch.UntypedStorage(0, device="cpu")
    return torch.empty(0, dtype=x.dtype, device="cpu").set_(memory, *geometry)


def _copy(source, target, non_blocking=False):
    if torch.float64 in (source.dtype, target.dtype):
        raise TypeError("this device has no float64")
    if _is_there(source) != _is_there(target):
        if not non_blocking:
            waits.append("a blocking copy")
        elif _is_there(target):
            _queued_sources.append(weakref.ref(source.untyped_storage()))
    _here(target).copy_(_here(source))
    return target


def _to_copy(x, *, non_blocking=False, **options):
    """torch's own would ask this device for pinned memory."""
    return torch.empty_like(x, **options).copy_(x, non_blocking)


def _run(op, *args, **kwargs):
    name = op.overloadpacket.__name__
    if name in _VIEWS:
        return op.redispatch(_ON_CPU, *args, **kwargs)
    if name == "_copy_from":
        return _copy(*args, **kwargs)
    if name in ("_local_scalar_dense", "nonzero", "equal"):
        waits.append(name)
    tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
    if any(not _is_there(x) and x.ndim for x in tensors):
        if "index" not in name:
            raise RuntimeError(f"{op} got tensors on two devices")
        waits.append("an index from the host")
    # torch hands a number back to Python even where the operation is declared for a tensor.
    args = [
        torch.tensor(x, dtype=torch.result_type(tensors[0], x), device="cpu")
        if isinstance(x, int | float) and str(declared.type) == "Tensor"
        else x
        for x, declared in zip(args, op._schema.arguments, strict=False)
    ]
    originals = {}

    def moved(x):
        here = _here(x)
        originals[id(here)] = here, x
        return here

    def back(x):
        if not isinstance(x, torch.Tensor):
            return x
        if id(x) not in originals:
            return _allocated(x)
        there = originals[id(x)][1]
        if there.shape != x.shape:  # it was resized
            new, geometry = _allocated(x), (0, x.shape, x.stride())
            aten.set_.source_Storage_storage_offset.redispatch(
                _ON_CPU, there, new.untyped_storage(), *geometry
            )
        return there

    return tree_map(back, op(*tree_map(moved, args), **tree_map(moved, kwargs)))


class _Event:
    def __init__(self, device):
        self._done = False

    def record(self, stream):
        _events.append(self)

    def query(self):
        return self._done


def synchronize(device=None):
    assert all(source() is not None for source in _queued_sources), "a queued copy lost its source"
    for event in _events:
        event._done = True
    _queued_sources.clear()
    _events.clear()


class Operations(TorchDispatchMode):
    """The names of the operations that are called, on any device."""

    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.names.append(op.overloadpacket.__name__)
        return op(*args, **kwargs or {})


def install():
    _setup_privateuseone_for_python_backend(DEVICE, _DummyBackendModule())
    install.libraries = every, own = [torch.library.Library(name, "IMPL") for name in ("_", "aten")]
    every.fallback(_run, "PrivateUse1")
    own.impl("_to_copy", _to_copy, "PrivateUse1")
    torch.Event, torch.accelerator.synchronize = _Event, synchronize
    torch.accelerator.current_stream = lambda device=None: SimpleNamespace(is_capturing=bool)
