"""Loads a state dict: all of it is checked before any of it is taken."""

from collections.abc import Mapping, Sequence
from copy import deepcopy
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from adamite.core import options
from adamite.core.plan import Group, members
from adamite.core.state import Keeper

if TYPE_CHECKING:
    from adamite.torch.optimizer import Optimizer


@torch.no_grad()
def load(optimizer: "Optimizer", state_dict: Mapping[str, Any]) -> None:
    for key in ("state", "param_groups"):
        if key not in state_dict:
            raise ValueError(
                f"the checkpoint has no {key!r}, so it is not an optimizer's state dict"
            )
    saved_groups, saved_state = state_dict["param_groups"], state_dict["state"]
    if len(saved_groups) != len(optimizer.param_groups):
        raise ValueError(
            "loaded state dict has a different number of parameter groups: "
            f"{len(saved_groups)}, not {len(optimizer.param_groups)}"
        )
    pairs = zip(optimizer.param_groups, saved_groups, strict=True)
    groups = [_merged(optimizer, index, *pair) for index, pair in enumerate(pairs)]
    settings = [options.read(optimizer.rule, group)[0] for group in groups]
    options.check_agreement(groups)

    ids, host, incoming = _saved_ids(groups, saved_groups), optimizer._stepper.host, []
    for index, parameter, name in members(groups):
        entry = {
            k: _dense(v) for k, v in saved_state.get(ids[parameter], {}).items() if v is not None
        }
        if entry:
            keeper = Keeper.of(host, parameter, name, groups[index], settings[index])
            keeper.check(entry, complete=True)
            incoming.append((keeper, entry))

    # Each parameter's old state goes as its new state comes, so the two are never both whole.
    optimizer._stepper.plan = None
    # Containers change in place, as wrappers such as Lightning's forward only reads.
    state, old = optimizer.state, dict(optimizer.state)
    state.clear()
    optimizer.param_groups[:] = groups
    for keeper, entry in incoming:
        new = keeper.conform(entry, old.pop(keeper.parameter, {}))
        known = {*keeper.program.scalars, *(operand.name for operand in keeper.program.state)}
        state[keeper.parameter] = {k: v if k in known else deepcopy(v) for k, v in new.items()}
    listed = {key for group in saved_groups for key in group["params"]}
    state.update({key: value for key, value in saved_state.items() if key not in listed})
    optimizer.__setstate__({"state": state, "param_groups": optimizer.param_groups})


def _dense(value: Any) -> Any:
    """torch's SGD keeps a sparse momentum for a sparse gradient."""
    return value.to_dense() if isinstance(value, Tensor) and value.is_sparse else value


def _merged(optimizer: "Optimizer", index: int, own: Group, saved: Group) -> Group:
    """The saved options, but with the receiver's parameters and storage."""
    if len(saved.get("params", ())) != len(own["params"]):
        raise ValueError(
            "loaded state dict contains a parameter group that doesn't match the size of "
            f"optimizer's group: group {index} has {len(saved.get('params', ()))} parameters, "
            f"not {len(own['params'])}"
        )
    for name in optimizer.defaults.keys() & {"lr", "betas", *optimizer.rule.numbers}:
        if name not in saved and name not in options.OWN:
            raise ValueError(
                f"group {index} of the checkpoint has no {name!r}: it is incomplete, or not "
                f"of {type(optimizer).__name__}"
            )
    group = {name: own[name] for name in (*optimizer.defaults, *options.OWN) if name in own}
    group.update(deepcopy({k: v for k, v in saved.items() if k not in options.STORAGE}))
    group.update({name: own[name] for name in ("params", "param_names") if name in own})
    group.update(dict.fromkeys(optimizer.fixed, True))
    return group


def _saved_ids(groups: Sequence[Group], saved_groups: Sequence[Group]) -> dict[Tensor, Any]:
    """Each parameter's key in the saved state: by name where names match, else by position."""
    parameters = [parameter for group in groups for parameter in group["params"]]
    ids = [key for group in saved_groups for key in group["params"]]
    names, saved_names = (
        [name for group in side for name in group.get("param_names", ())]
        for side in (groups, saved_groups)
    )
    if len(set(names)) == len(names) == len(saved_names) == len(ids):
        by_name = dict(zip(saved_names, ids, strict=True))
        if by_name.keys() == set(names):
            ids = [by_name[name] for name in names]
        elif any(by_name.get(name, key) != key for name, key in zip(names, ids, strict=True)):
            raise ValueError(
                "the checkpoint's parameters match neither by name nor by position: "
                f"{sorted(by_name.keys() ^ set(names))} are on one side only"
            )
    return dict(zip(parameters, ids, strict=True))
