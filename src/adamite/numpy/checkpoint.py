"""Optimizer state as a flat mapping of arrays, which `np.savez` and `np.load` keep whole."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from adamite.core import options
from adamite.core.atomic import replace_state
from adamite.core.groups import Group, Roster
from adamite.core.loading import Loader
from adamite.core.placement import State
from adamite.core.state import FORMAT_VERSION, check_version
from adamite.core.stepper import Stepper


def _parameters(roster: Roster) -> Iterator[tuple[str, int, Any, str]]:
    """The path, group index, array and state key of each parameter."""
    paths = (path for group in roster.groups for path in group["param_names"])
    return ((path, *member) for path, member in zip(paths, roster, strict=True))


def _shared(stepper: Stepper, groups: Sequence[Group]) -> Iterator[tuple[str, Group, str]]:
    """The key, group and name of each of the rules' shared scalars."""
    for index, group in enumerate(groups):
        for name in options.rule_of(group, stepper.rule).shared:
            yield f"shared.{index}.{name}", group, name


def save(
    stepper: Stepper, groups: Sequence[Group], state: State, copy: bool
) -> dict[str, NDArray[Any]]:
    flat = {
        "format_version": np.array(FORMAT_VERSION),
        "rule": np.array(stepper.rule.__name__),
        "steps": np.array(stepper.taken),
    }
    flat.update((key, np.array(group[name])) for key, group, name in _shared(stepper, groups))
    for path, _, parameter, key in _parameters(Roster(groups)):
        flat[f"{path}/shape"] = np.array(parameter.shape, np.int64)
        for name, value in state.get(key, {}).items():
            flat[f"{path}/{name}"] = np.array(value) if copy else np.asarray(value)
    # The list of keys tells a parameter that has no state from one whose state was lost.
    flat["contents"] = np.frombuffer("\0".join(flat).encode(), np.uint8)
    return flat


def load(stepper: Stepper, groups: Sequence[Group], state: State, flat: Mapping[str, Any]) -> None:
    """Reads one parameter's arrays at a time, and takes none until all have passed."""
    present = set(flat)
    for key in ("format_version", "contents"):
        if key not in present:
            raise ValueError(f"the checkpoint has no {key!r}, so it is not a whole state_dict()")
    check_version(int(flat["format_version"]), "the checkpoint")
    contents = bytes(flat["contents"]).decode().split("\0")
    if missing := [key for key in contents if key not in present]:
        raise ValueError(f"the checkpoint is incomplete: it has lost {missing}")
    if (saved_by := str(flat["rule"])) != stepper.rule.__name__:
        raise ValueError(f"the checkpoint is of {saved_by}, not of {stepper.rule.__name__}")
    steps = int(flat["steps"])

    names: dict[str, list[str]] = {}
    for key in contents:
        path, slash, name = key.rpartition("/")
        if slash:
            names.setdefault(path, []).append(name)
    parameters = list(_parameters(roster := Roster(groups)))
    if odd := names.keys() ^ {path for path, *_ in parameters}:
        raise ValueError(
            f"parameters {sorted(odd)} are in the checkpoint or the optimizer, not both"
        )

    def entry(path: str) -> dict[str, Any]:
        return {name: np.asarray(flat[f"{path}/{name}"]) for name in names[path] if name != "shape"}

    loader = Loader(stepper.host, stepper.rule, roster, state)
    for row, (path, _, parameter, key) in enumerate(parameters):
        if (shape := tuple(flat[f"{path}/shape"].tolist())) != parameter.shape:
            raise ValueError(f"{key} has shape {parameter.shape}, but was saved with shape {shape}")
        if saved := entry(path):
            loader.take([row], [saved], lambda value, _: np.array(value))
    shared = [
        partial(group.__setitem__, name, float(flat[key]))
        for key, group, name in _shared(stepper, groups)
    ]
    stepper.forget_plans()
    replace_state(state, loader.state(), partial(setattr, stepper, "taken", steps), *shared)
