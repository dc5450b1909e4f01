"""Converts the optimizer state in a checkpoint file, with no model at hand."""

import pickle
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from adamite.core import options
from adamite.core.convert import convert, portable
from adamite.core.groups import Group
from adamite.core.state import Entry, FoundState
from adamite.formats.choice import found_in
from adamite.ops import ITEMSIZE, Slot
from adamite.rules import Rule
from adamite.torch import RuleOptimizer, checkpoint
from adamite.torch.host import HOST


def convert_file(source: Path, target: Path, bits: int | None, optimizer: str | None) -> int:
    """With no `bits`, to torch.optim's form. Returns how many optimizers it has found."""
    if target.exists():
        raise FileExistsError(f"{target} exists already. Name a new file")
    try:
        saved = torch.load(source, "cpu", weights_only=True)
    except (pickle.UnpicklingError, RuntimeError, EOFError, LookupError) as error:
        raise ValueError(
            f"{source} is not a file of torch.save that holds only tensors and plain values"
        ) from error
    if not (found := list(_state_dicts(saved, set()))):
        raise ValueError(f'{source} holds no optimizer: no dict has "state" and "param_groups"')
    for each in found:
        for group in each["param_groups"]:
            _convert_group(group, each["state"], bits, optimizer)
    with target.open("xb") as file:
        try:
            torch.save(saved, file)
        except BaseException:
            target.unlink()
            raise
    return len(found)


def _state_dicts(x: Any, seen: set[int]) -> Iterator[Any]:
    if not isinstance(x, Mapping | list | tuple) or id(x) in seen:
        return
    seen.add(id(x))
    if isinstance(x, Mapping) and x.keys() >= {"state", "param_groups"}:
        yield x
        return
    for child in x.values() if isinstance(x, Mapping) else x:
        yield from _state_dicts(child, seen)


def _convert_group(
    group: Group, state: dict[Any, Any], bits: int | None, optimizer: str | None
) -> None:
    keys = [key for key in group["params"] if state.get(key)]
    if bits is None:
        checkpoint.drop_storage_options(group)
    else:
        group["state_bits"] = bits
    rule = _rule_of(group, state[keys[0]], optimizer) if keys else Rule
    for key in keys:
        entry, own = state[key], dict(group)
        if "residual" in entry and isinstance(entry["residual"], Tensor):
            own["residual_bits"] = min(8 * entry["residual"].itemsize, 16)
        settings, _ = options.read(rule, own)
        slots = [slot for form in settings.rule.forms for slot in form.slots]
        if (weight := _stand_in(entry, slots)) is not None:
            found = FoundState.of(HOST, weight, f"parameter {key!r}", own, settings, entry, True)
            found.check()
            state[key] = portable(found) if bits is None else convert(found, entry)


def _rule_of(group: Group, entry: Entry, optimizer: str | None) -> type[Rule]:
    """A checkpoint does not name its class, but the names of its options and state tell."""
    family = RuleOptimizer.family
    if optimizer is not None and optimizer not in family:
        raise ValueError(f"the optimizer must be one of {', '.join(sorted(family))}")
    if optimizer is not None or "update_rule" in group:
        return options.rule_of(group, family[optimizer or "Adam"].rule)
    fitting: dict[type[Rule], int] = {}
    classes: Any = family.values()
    for cls in classes:
        names = checkpoint.option_names(cls)
        if cls.__module__.startswith("adamite.") and _holds(cls.rule, group, entry):
            fitting[cls.rule] = min(fitting.get(cls.rule, 99), len(names ^ group.keys()))
    best = [rule for rule, odd in fitting.items() if odd == min(fitting.values())]
    if len({rule.from_options(group).slots for rule in best}) != 1:
        raise ValueError("cannot tell which optimizer saved this state. Name it with --optimizer")
    return best[0]


def _holds(rule: type[Rule], group: Group, entry: Entry) -> bool:
    try:
        # A group that names its rule must have all of that rule's options.
        forms = options.read(rule, group | {"update_rule": rule.__name__})[0].rule.forms
    except KeyError, TypeError, ValueError:
        return False
    keys = dict.fromkeys(entry, "")
    return any(
        all(found_in(keys, slot) for slot in form.slots)
        and all(line.name in keys for line in form.line_slots)
        for form in forms
    )


def _stand_in(entry: Entry, slots: list[Slot]) -> Tensor | None:
    """A tensor like the weight, whose memory is never touched. None if no state has its shape."""
    dtypes = {key: HOST.dtype(x) for key, x in entry.items() if isinstance(x, Tensor)}
    residual = "residual" if ITEMSIZE.get(dtypes.get("residual", ""), 4) < 4 else None
    formats = ((slot, found_in(dtypes, slot)) for slot in slots if slot.every == 1)
    whole = (format.operands(slot)[0].name for slot, format in formats if format)
    if (key := residual or ("ema" if "ema" in dtypes else next(whole, None))) is None:
        return None
    model = entry[key]
    if not (residual or model.is_floating_point() or model.is_complex()) and "dim_order" in entry:
        model = model.permute(entry["dim_order"].argsort().tolist())
    if residual or model.dtype.itemsize < 4:
        return torch.empty_like(model, dtype=torch.bfloat16 if residual else torch.float32)
    return torch.empty_like(model)
