"""Loads a state dict: all of it is checked before any of it is taken."""

from collections.abc import Iterator, Mapping, Sequence
from copy import deepcopy
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from adamite.core import options, twins
from adamite.core.groups import Group, members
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

    host, listed = optimizer._stepper.host, list(members(groups))
    ids, parameters = _saved_ids(groups, saved_groups), [parameter for _, parameter, _ in listed]
    entries = [saved_state.get(ids[id(parameter)], {}) for parameter in parameters]
    incoming = []
    for indices in twins.find(host, groups, settings, listed, entries):
        alike = [entries[k] for k in indices]
        if any(value is None or _is_sparse(value) for value in alike[0].values()):
            alike = [_cleaned(entry) for entry in alike]
        if alike[0]:
            index, parameter, name = listed[indices[0]]
            keeper = Keeper.of(host, parameter, name, groups[index], settings[index])
            keeper.check(alike[0], complete=True)
            keeper.check_counts(alike, [listed[k][2] for k in indices])
            incoming.append((keeper, indices, alike))

    optimizer._stepper.plan = None
    # Containers change in place, as wrappers such as Lightning's forward only reads.
    state, old = optimizer.state, dict(optimizer.state)
    state.clear()
    optimizer.param_groups[:] = groups
    taken: dict[int, Any] = {}
    for keeper, indices, alike in incoming:
        # Old state goes before new state comes, so the two are never both whole.
        owned = _shared_keys(alike, [old.pop(parameters[k], {}) for k in indices])
        taken.update(zip(indices, _taken(keeper, alike, owned), strict=True))
    state.update((parameters[k], taken[k]) for k in sorted(taken))
    known = {key for group in saved_groups for key in group["params"]}
    state.update({key: value for key, value in saved_state.items() if key not in known})
    optimizer.__setstate__({"state": state, "param_groups": optimizer.param_groups})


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
    foreign = entries[0].keys() - ours - {"format_version"}
    for entry, new in zip(entries, twins.conformed(keeper, entries, owned), strict=True):
        if foreign or new is entry:
            new = {key: deepcopy(value) if key in foreign else value for key, value in new.items()}
        yield new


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
    kept = (*options.STORAGE, "params")
    group.update(deepcopy({key: value for key, value in saved.items() if key not in kept}))
    group.update({name: own[name] for name in ("params", "param_names") if name in own})
    group.update(dict.fromkeys(optimizer.fixed, True))
    return group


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
