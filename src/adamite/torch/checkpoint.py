"""Loads a state dict: all of it is checked and copied before any of it is taken."""

import sys
from collections.abc import Iterator, Mapping, Sequence
from copy import deepcopy
from functools import cache, partial
from inspect import signature
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from adamite.core import options, twins
from adamite.core.atomic import replace_state
from adamite.core.groups import Group, members
from adamite.core.state import Keeper
from adamite.torch import partitions, sharded, sparse_weights

if TYPE_CHECKING:
    from adamite.torch.base import RuleOptimizer


def is_distributed() -> bool:
    """Whether a state dict may be meant for torch.distributed.checkpoint."""
    if sharded.several_ranks():
        return True
    package = "torch.distributed.checkpoint"
    return package in sys.modules and any(name.startswith(package) for name in partitions.callers())


@torch.no_grad()
def load(optimizer: "RuleOptimizer", state_dict: Mapping[str, Any]) -> None:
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

    host, listed = optimizer._stepper.host, list(members(groups))
    ids, parameters = _saved_ids(groups, saved_groups), [parameter for _, parameter, _ in listed]
    entries = [saved_state.get(ids[id(parameter)], {}) for parameter in parameters]
    incoming, taken = [], dict[int, Any]()
    for indices in twins.find(host, groups, settings, listed, entries):
        alike = [entries[k] for k in indices]
        if alike[0] and sparse_weights.is_sparse(parameters[indices[0]]):
            taken.update((k, _copied(entries[k], parameters[k].device)) for k in indices)
            continue
        if any(value is None or _is_sparse(value) for value in alike[0].values()):
            alike = [_cleaned(entry) for entry in alike]
        if alike[0]:
            index, parameter, name = listed[indices[0]]
            keeper = Keeper.of(
                host, parameter, name, groups[index], settings[index], alike[0], True
            )
            keeper.check(alike[0])
            keeper.check_values(alike, [listed[k][2] for k in indices])
            incoming.append((keeper, indices, alike))

    for keeper, indices, alike in incoming:
        owned = _shared_keys(alike, [optimizer.state.get(parameters[k], {}) for k in indices])
        taken.update(zip(indices, _taken(keeper, alike, owned), strict=True))
    state = {parameters[k]: taken[k] for k in sorted(taken)}
    known = {key for group in saved_groups for key in group["params"]}
    state.update({key: value for key, value in saved_state.items() if key not in known})

    optimizer._stepper.plan = None
    replace_state(
        optimizer.state, state, partial(optimizer.param_groups.__setitem__, slice(None), groups)
    )
    optimizer.__setstate__({"state": optimizer.state, "param_groups": optimizer.param_groups})


def _is_sparse(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_sparse


def _cleaned(entry: twins.Entry) -> twins.Entry:
    """torch's SGD keeps None for no momentum, and a sparse one for a sparse gradient."""
    return {k: v.to_dense() if _is_sparse(v) else v for k, v in entry.items() if v is not None}


def _shared_keys(entries: Sequence[twins.Entry], own: Sequence[twins.Entry]) -> set[str]:
    """The keys whose values the optimizer holds already, and so need not copy."""
    return {
        key
        for key in entries[0]
        if all(entry[key] is held.get(key) for entry, held in zip(entries, own, strict=True))
    }


def _taken(keeper: Keeper, entries: Sequence[twins.Entry], owned: set[str]) -> Iterator[Any]:
    ours = {*keeper.program.scalars, *(operand.name for operand in keeper.program.state)}
    foreign = entries[0].keys() - ours - owned - {"dim_order"}
    device = keeper.parameter.device
    for entry, new in zip(entries, twins.conformed(keeper, entries, owned), strict=True):
        if foreign or new is entry:
            new = {k: _copied(v, device) if k in foreign else v for k, v in new.items()}
        yield new


def _copied(value: Any, device: torch.device) -> Any:
    """What the user keeps beside a parameter's state, on that parameter's device."""
    if isinstance(value, Tensor):
        return value.detach().to(device, copy=True)
    if type(value) is dict:
        return {key: _copied(item, device) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_copied(item, device) for item in value)
    return deepcopy(value)


def _merged(optimizer: "RuleOptimizer", index: int, own: Group, saved: Group) -> Group:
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
    _check_rule(optimizer, index, saved)
    group = {name: own[name] for name in (*optimizer.defaults, *options.OWN) if name in own}
    kept = (*options.STORAGE, "params")
    group.update(deepcopy({key: value for key, value in saved.items() if key not in kept}))
    group.update({name: own[name] for name in ("params", "param_names") if name in own})
    group.update(dict.fromkeys(optimizer.fixed, True))
    return group


def _check_rule(optimizer: "RuleOptimizer", index: int, saved: Group) -> None:
    """Refuse state whose keys mean something else. Only the names of the options can tell."""
    if optimizer.defaults.keys() ^ saved.keys() <= {
        "params",
        "param_names",
        "initial_lr",
        *options.OWN,
    }:
        return
    kinds: dict[Any, frozenset[str]] = {
        type(optimizer): frozenset(optimizer.defaults.keys() - options.OWN)
    }
    base: Any = next(cls for cls in type(optimizer).__mro__ if cls.__name__ == "RuleOptimizer")
    kinds |= {
        cls: _option_names(cls)
        for cls in base.__subclasses__()
        if cls not in kinds and hasattr(cls, "rule")
    }
    likeliest = min(kinds, key=lambda cls: len(kinds[cls] ^ saved.keys()))
    theirs = {slot.name: slot for slot in likeliest.rule().slots}
    if any(theirs.get(slot.name, slot) != slot for slot in optimizer.rule().slots):
        raise ValueError(
            f"group {index} of the checkpoint has the options of {likeliest.__name__}, whose "
            f"state means something else to {type(optimizer).__name__}"
        )


@cache
def _option_names(cls: type) -> frozenset[str]:
    return frozenset(signature(cls).parameters.keys() - {"params", "options", *options.OWN})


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
