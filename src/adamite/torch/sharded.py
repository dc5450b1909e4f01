"""DTensors, as FSDP2 and tensor parallelism make them. Each rank steps its own shard."""

import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from math import prod
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from adamite.engines.memory import Line
from adamite.engines.stages import reduced_dims
from adamite.ops import Operand, scale_shape

PLAIN = (Tensor, torch.nn.Parameter)


def dtensor_type() -> Any:
    """None until something has imported it, which is slow."""
    return getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", None)


def is_distributed(x: object) -> bool:
    return type(x) not in PLAIN and isinstance(x, dtensor_type() or ())


def several_ranks() -> bool:
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1


def local(x: Any) -> Any:
    return x._local_tensor if is_distributed(x) else x


def _cuts(x: Any) -> dict[int, int]:
    """The dimension of the tensor that each dimension of the mesh cuts, where it cuts one."""
    placements = enumerate(x.placements)
    return {along: placement.dim for along, placement in placements if hasattr(placement, "dim")}


def _placements(parameter: Any, line: Operand | None) -> tuple[Any, ...]:
    """Each rank has the whole of a line that runs across the shards."""
    if line is None:
        return tuple(parameter.placements)
    from torch.distributed.tensor import Replicate

    placements, along = list(parameter.placements), parameter.ndim + line.along
    for k, dim in _cuts(parameter).items():
        if dim == along:
            placements[k] = Replicate()
        elif dim > along and line.squeezed:
            placements[k] = type(placements[k])(dim - 1)
    return tuple(placements)


def to_dtensor(shard: Tensor, parameter: Any, line: Operand | None = None) -> Tensor:
    """A rank's piece of state as a DTensor, or a checkpoint would keep one rank's for all."""
    cut = _cuts(parameter).values()
    shape = [parameter.shape[d] if d in cut else length for d, length in enumerate(shard.shape)]
    whole = torch.empty(line.shape(tuple(parameter.shape)) if line else shape, device="meta")
    spec = parameter._spec
    meta = spec.tensor_meta._replace(shape=whole.shape, stride=whole.stride(), dtype=shard.dtype)
    if line:
        spec = type(spec)(spec.mesh, _placements(parameter, line))
    # DTensor.from_local would move offloaded state back to the mesh's device.
    return dtensor_type()(shard, replace(spec, tensor_meta=meta), requires_grad=False)


def on_whole(function: Callable[[Tensor], Tensor], shard: Tensor, parameter: Any) -> Tensor:
    """Each rank gathers the whole, and keeps its own part of the result."""
    from torch.distributed.tensor import distribute_tensor

    mesh = parameter.device_mesh
    whole: Any = to_dtensor(shard.to(mesh.device_type).contiguous(), parameter)
    result = function(whole.full_tensor())
    placed = distribute_tensor(result, mesh, parameter.placements, src_data_rank=None)
    return placed.to_local().to(shard.device)


def keeps_blocks_whole(parameter: Any) -> bool:
    """Whether no shard could split a block, on any number of ranks."""
    rows = len(scale_shape(tuple(parameter.shape) + (2,) * parameter.is_complex())) - 1
    return bool(parameter.is_contiguous()) and all(dim < rows for dim in _cuts(parameter).values())


def check_placement(x: Any, parameter: Any, name: str, line: Operand | None = None) -> None:
    if is_distributed(x) != is_distributed(parameter):
        raise ValueError(f"{name} must be a DTensor if, and only if, its parameter is one")
    if is_distributed(x) and x.placements != (wanted := _placements(parameter, line)):
        raise ValueError(f"{name} is placed as {x.placements}, not as {wanted}")


def redistributed(gradient: Any, parameter: Any, name: str) -> Any:
    """A DTensor's gradient, placed like the parameter and with its communication done."""
    if is_distributed(gradient) and gradient.placements != parameter.placements:
        # Storing it makes this collective run once a step, however often a rank checks it.
        gradient = gradient.detach().redistribute(placements=parameter.placements)
        parameter.grad = gradient
    check_placement(gradient, parameter, f"the gradient of {name}")
    if hasattr(gradient._local_tensor, "trigger_wait"):
        gradient._local_tensor = gradient._local_tensor.trigger_wait()
    return gradient


def _cutting_groups(parameter: Any) -> dict[str, int]:
    """The name of each process group over which a parameter is sharded, and along what."""
    if not is_distributed(parameter):
        return {}
    mesh = parameter.device_mesh
    return {mesh.get_group(along).group_name: dim for along, dim in _cuts(parameter).items()}


class Ranks:
    """Pools a stage's sums, with one all-reduce for each dimension of the mesh."""

    def __init__(self, parameters: Sequence[Any]) -> None:
        # All parameters count, as ranks must agree on the collectives whatever has a gradient.
        meshes = dict.fromkeys(p.device_mesh for p in parameters if is_distributed(p))
        self._groups = {g.group_name: g for mesh in meshes for g in mesh.get_all_groups()}
        self._parameters, self._cuts = parameters, [_cutting_groups(p) for p in parameters]
        self.rows = [row for row, cuts in enumerate(self._cuts) if cuts]
        self.like = torch.empty(0, device=next(iter(meshes)).device_type)
        # Replicas are averaged, so they count once, and every rank gets the same bits.
        copies = [
            prod(g.size() for name, g in self._groups.items() if name not in cuts)
            for cuts in self._cuts
        ]
        self.weights = 1 / torch.tensor(copies, dtype=torch.float64, device=self.like.device)

    def all_reduce(
        self, is_max: bool, vectors: Sequence[Tensor], lines: Sequence[Line]
    ) -> list[Tensor]:
        pooled = list(vectors)
        for name, group in self._groups.items():
            cut = [line for line in lines if self._is_cut(line, name)]
            parts = pooled + [store[reduction].to(self.like.device) for _, reduction, store in cut]
            flat = torch.cat([part.flatten() for part in parts])
            if len(flat):
                dist.all_reduce(flat, dist.ReduceOp.MAX if is_max else dist.ReduceOp.SUM, group)
            pieces = flat.split([part.numel() for part in parts])
            pooled = list(pieces[: len(pooled)])
            for (_, reduction, store), piece in zip(cut, pieces[len(pooled) :], strict=True):
                store[reduction] = piece.view_as(store[reduction]).to(store[reduction].device)
        return pooled

    def _is_cut(self, line: Line, group: str) -> bool:
        along = reduced_dims(line.reduction.over, self._parameters[line.row].dim(), False)
        return self._cuts[line.row].get(group) in along


class World:
    """Pools a stage's sums over all ranks, whose plain tensors are parts of one model."""

    def __init__(self, parameters: Sequence[Any]) -> None:
        self.rows: list[int] = []
        on_gpu = "nccl" in dist.get_backend() and torch.cuda.is_available()
        self.like = torch.empty(0, device="cuda" if on_gpu else "cpu")
        self.weights = self.like.new_ones(len(parameters), dtype=torch.float64)

    def all_reduce(
        self, is_max: bool, vectors: Sequence[Tensor], lines: Sequence[Line]
    ) -> list[Tensor]:
        dist.all_reduce(vectors[0], dist.ReduceOp.MAX if is_max else dist.ReduceOp.SUM)
        return list(vectors)
