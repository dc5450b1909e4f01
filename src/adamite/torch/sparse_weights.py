"""Parameters that are themselves sparse. Only SGD can step them, and torch's own code does."""

from collections.abc import Sequence
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor
from torch.optim.sgd import sgd

from adamite.core import options
from adamite.core.groups import Group, Member, Roster


def is_sparse(parameter: Tensor) -> bool:
    return parameter.layout != torch.strided


def find(roster: Roster) -> list[Member]:
    if {torch.strided}.issuperset(map(attrgetter("layout"), roster.parameters)):
        return []
    return [member for member in roster if is_sparse(member[1])]


def check(found: Sequence[Member], groups: Sequence[Group]) -> None:
    for index, _, name in found:
        for option in (*options.OWN, "update_rule"):
            if groups[index].get(option):
                raise ValueError(f"{name} is a sparse tensor, for which {option} does not work")


@torch.no_grad()
def step(found: Sequence[Member], groups: Sequence[Group], state: Any) -> None:
    names = "weight_decay", "momentum", "lr", "dampening", "nesterov", "maximize"
    for index, parameter, _ in found:
        if parameter.grad is not None:
            chosen = {name: groups[index][name] for name in names}
            buffers = [state.get(parameter, {}).get("momentum_buffer")]
            sgd([parameter], [parameter.grad], buffers, True, False, **chosen)
            if buffers[0] is not None:
                state[parameter]["momentum_buffer"] = buffers[0]
