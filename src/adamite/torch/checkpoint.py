"""Loads a state dict: all of it is checked and copied before any of it is taken."""

from collections.abc import Callable, Mapping, Sequence, Set
from copy import deepcopy
from functools import cache, partial
from inspect import signature
from typing import Any

import torch
from torch import Tensor

from adamite.core import options
from adamite.core.atomic import replace_state
from adamite.core.groups import Group, Roster
from adamite.core.loading import Loader
from adamite.core.mixin import OptimizerMixin
from adamite.core.state import Entry
from adamite.formats.choice import found_in
from adamite.torch import partitions, sharded, sparse_weights
from adamite.torch.host import HOST


def is_distributed() -> bool:
    """Whether a state dict may be meant for torch.distributed.checkpoint."""
    return sharded.several_ranks() or partitions.is_called_from("torch.distributed.checkpoint")


def drop_storage_options(group: Group) -> None:
    """For state that has been put in torch.optim's form."""
    for name in {*options.RECEIVERS_OWN, *options.OWN_STORAGE}:
        group.pop(name, None)


@torch.no_grad()
def load(
    optimizer: OptimizerMixin,
    state_dict: Mapping[str, Any],
    as_ours: Callable[[Entry, Tensor, Group], Entry],
) -> None:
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
    for index, group in enumerate(saved_groups):
        entry: Entry = next(filter(None, map(saved_state.get, group["params"])), {})
        _check_rule(optimizer, index, group, entry.keys())
    roster, ids = Roster(groups), _saved_ids(groups, saved_groups)
    loader = Loader(HOST, optimizer.rule, roster, optimizer.state)

    saved = {row: saved_state.get(ids[id(p)]) for row, p in enumerate(roster.parameters)}
    if isinstance(optimizer, torch.optim.SGD):
        for row, parameter in enumerate(roster.parameters):
            if saved[row] and sparse_weights.is_sparse(parameter):
                loader.take_as_it_is(row, _copied(saved.pop(row), parameter))
            elif saved[row]:
                saved[row] = _cleaned(saved[row])
    rows = [row for row, entry in saved.items() if entry]
    owners = [groups[index] for index in roster.group_of.tolist()]
    entries = [as_ours(saved[row], roster.parameters[row], owners[row]) for row in rows]
    loader.take(rows, entries, _copied)
    state, known = loader.state(), set(ids.values()).union(*(g["params"] for g in saved_groups))
    state.update({key: value for key, value in saved_state.items() if key not in known})

    optimizer._stepper.forget_plans()
    replace_state(
        optimizer.state, state, partial(optimizer.param_groups.__setitem__, slice(None), groups)
    )


def _cleaned(entry: Entry) -> Entry:
    """torch's SGD keeps None for no momentum, and a sparse one for a sparse gradient."""
    if (momentum := entry.get("momentum_buffer")) is None:
        return {key: value for key, value in entry.items() if key != "momentum_buffer"}
    is_sparse = isinstance(momentum, Tensor) and momentum.is_sparse
    return {**entry, "momentum_buffer": momentum.to_dense()} if is_sparse else entry


def _copied(value: Any, parameter: Tensor) -> Any:
    """What the user keeps beside a parameter's state, on that parameter's device."""
    if isinstance(value, Tensor):
        return value.detach().to(parameter.device, copy=True)
    if type(value) is dict:
        return {key: _copied(item, parameter) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_copied(item, parameter) for item in value)
    return deepcopy(value)


def _merged(optimizer: OptimizerMixin, index: int, own: Group, saved: Group) -> Group:
    """The saved options, but with the receiver's parameters and storage."""
    if len(saved.get("params", ())) != len(own["params"]):
        raise ValueError(
            "loaded state dict contains a parameter group that doesn't match the size of "
            f"optimizer's group: group {index} has {len(saved.get('params', ()))} parameters, "
            f"not {len(own['params'])}"
        )
    for name in optimizer.defaults.keys() & {"lr", "betas", *optimizer.rule.numbers}:
        if name not in saved and name not in (*options.OWN, "first_lr"):
            raise ValueError(
                f"group {index} of the checkpoint has no {name!r}: it is incomplete, or not "
                f"of {type(optimizer).__name__}"
            )
    group = {name: own[name] for name in (*optimizer.defaults, *options.OWN) if name in own}
    kept = (*options.RECEIVERS_OWN, "params")
    group.update(deepcopy({key: value for key, value in saved.items() if key not in kept}))
    group.update({name: own[name] for name in ("params", "param_names") if name in own})
    if "update_rule" not in group:
        group.update(dict.fromkeys(optimizer.fixed, True))
    return group


def _check_rule(optimizer: OptimizerMixin, index: int, saved: Group, keys: Set[str]) -> None:
    """Refuse state whose `keys` mean something else. Only the names of the options can tell."""
    own = optimizer.defaults.keys() - options.OWN
    if "update_rule" in saved or own ^ saved.keys() <= {"params", "initial_lr", *options.OWN}:
        return
    classes: Any = (
        cls for cls in optimizer.family.values() if cls.__module__.startswith("adamite.")
    )
    family = {cls: option_names(cls) for cls in classes}
    given = saved.keys() & frozenset().union(*family.values())
    foreign = given - own - {*options.EXECUTION, "maximize", "decoupled_weight_decay"}
    ours = {
        slot.name: slot for slot in optimizer.rule.from_options(optimizer.defaults).plainest().slots
    }
    for cls, names in family.items() if given != own else ():
        slots = cls.rule().slots
        likely = (given == names or (foreign and given <= names)) and all(
            found_in(dict.fromkeys(keys, ""), slot) for slot in slots
        )
        if likely and any(ours.get(slot.name, slot) != slot for slot in slots):
            raise ValueError(
                f"group {index} of the checkpoint has the options of {cls.__name__}, whose state "
                f"means something else to {type(optimizer).__name__}"
            )


@cache
def option_names(cls: type) -> frozenset[str]:
    return frozenset(
        signature(cls).parameters.keys() - {"params", "options", "use_triton", *options.OWN}
    )


def _saved_ids(groups: Sequence[Group], saved_groups: Sequence[Group]) -> dict[int, Any]:
    """The saved key for each parameter's id: by name where names match, else by position."""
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
    return dict(zip(map(id, parameters), ids, strict=True))
