"""DTensors, as FSDP2 and tensor parallelism make them. Each rank steps its own shard."""

import sys
from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from adamite.formats.blocks import scale_shape
from adamite.ops import Array


def dtensor_type() -> Any:
    """None until something has imported it, which is slow."""
    return getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", None)


def is_distributed(x: object) -> bool:
    return type(x) is not Tensor and isinstance(x, dtensor_type() or ())


def several_ranks() -> bool:
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1


def local(x: Any) -> Any:
    return x._local_tensor if is_distributed(x) else x


def _cuts(x: Any) -> dict[int, int]:
    """The dimension of the tensor that each dimension of the mesh cuts, where it cuts one."""
    placements = enumerate(x.placements)
    return {along: placement.dim for along, placement in placements if hasattr(placement, "dim")}


def spread(shard: Tensor, parameter: Any) -> Tensor:
    """A rank's piece of state as a DTensor, or a checkpoint would keep one rank's for all."""
    cut = _cuts(parameter).values()
    shape = [parameter.shape[d] if d in cut else length for d, length in enumerate(shard.shape)]
    whole = torch.empty(shape, device="meta")
    spec = parameter._spec
    meta = spec.tensor_meta._replace(shape=whole.shape, stride=whole.stride(), dtype=shard.dtype)
    # DTensor.from_local would move offloaded state back to the mesh's device.
    return dtensor_type()(shard, replace(spec, tensor_meta=meta), requires_grad=False)


def keeps_blocks_whole(parameter: Any) -> bool:
    """Whether no shard could split a block, on any number of ranks."""
    rows = len(scale_shape(tuple(parameter.shape) + (2,) * parameter.is_complex())) - 1
    return bool(parameter.is_contiguous()) and all(dim < rows for dim in _cuts(parameter).values())


def check_placement(x: Any, parameter: Any, name: str) -> None:
    if is_distributed(x) != is_distributed(parameter):
        raise ValueError(f"{name} must be a DTensor if, and only if, its parameter is one")
    if is_distributed(x) and x.placements != parameter.placements:
        raise ValueError(f"{name} is placed as {x.placements}, not as {parameter.placements}")


def settled(gradient: Any, parameter: Any, name: str) -> Any:
    """A DTensor's gradient, placed like the parameter and with its communication done."""
    if is_distributed(gradient) and gradient.placements != parameter.placements:
        # Storing it makes this collective run once a step, however often a rank checks it.
        gradient = gradient.detach().redistribute(placements=parameter.placements)
        parameter.grad = gradient
    check_placement(gradient, parameter, f"the gradient of {name}")
    if hasattr(gradient._local_tensor, "trigger_wait"):
        gradient._local_tensor = gradient._local_tensor.trigger_wait()
    return gradient


def scope(parameter: Any) -> frozenset[str]:
    """The names of the process groups over which a parameter is sharded."""
    if not is_distributed(parameter):
        return frozenset()
    return frozenset(
        parameter.device_mesh.get_group(along).group_name for along in _cuts(parameter)
    )


class GlobalNorm:
    """Joins the ranks' norms, with one small all-reduce for each dimension of the mesh."""

    def __init__(self, xp: Any, parameters: Sequence[Any]) -> None:
        # All parameters count, as ranks must agree on the collectives whatever has a gradient.
        self._xp, self._scopes = xp, list(dict.fromkeys(map(scope, parameters)))
        meshes = dict.fromkeys(p.device_mesh for p in parameters if is_distributed(p))
        groups = (group for mesh in meshes for group in mesh.get_all_groups())
        self._groups = {group.group_name: group for group in groups}
        self._like = torch.empty(0, device=next(iter(meshes)).device_type)

    def __call__(self, norms: Sequence[tuple[Hashable, Array]]) -> Array:
        xp = self._xp
        parts = ([norm for key, norm in norms if key == wanted] for wanted in self._scopes)
        squares = torch.stack([xp.number(xp.hypot(part), self._like) for part in parts]).square()
        for name, group in self._groups.items():
            # Replicas are averaged, so they count once, and every rank gets the same bits.
            for index, sharded_over in enumerate(self._scopes):
                if name not in sharded_over:
                    squares[index] /= group.size()
            dist.all_reduce(squares, group=group)
        return xp.hypot([squares.sum().sqrt()])
