"""Turns parameters into the engines' tasks. State changes only once all input has passed."""

from collections.abc import Hashable, Mapping, MutableMapping, Sequence
from dataclasses import dataclass, replace
from types import MappingProxyType
from typing import Any, NamedTuple

from adamite.core import twins
from adamite.core.groups import Group, Member
from adamite.core.host import Host
from adamite.core.options import Settings
from adamite.core.overlap import check_distinct, extents, lie_apart, sharing
from adamite.core.state import Keeper
from adamite.engines.memory import Task, View
from adamite.ops import Array

State = MutableMapping[Any, dict[str, Any]]

_NO_STATE: twins.Entry = MappingProxyType({})


class Place(NamedTuple):
    """Tasks with the same place run as one batch."""

    engine: str
    device: str
    scope: Hashable
    turn: int = 0  # weights that share memory step one after another


@dataclass(slots=True)
class _Checked:
    """Twins that have passed. `views` are of what the first of them already has in memory."""

    indices: list[int]
    members: list[Member]
    entries: list[twins.Entry]
    keeper: Keeper
    place: Place
    views: dict[str, View]


def make_tasks(
    host: Host,
    groups: Sequence[Group],
    settings: Sequence[Settings],
    members: Sequence[Member],
    state: State,
    gradients: Sequence[Array],
) -> tuple[dict[Place, list[Task]], list[Any]]:
    """Tasks for the parameters that have a gradient now, or have had one; and each one's state."""
    keys = [host.key(parameter, name) for _, parameter, name in members]
    entries = [state.get(key, _NO_STATE) for key in keys]
    checked = _check(host, groups, settings, members, entries, gradients)
    checked = _in_turns(checked, _check_overlap(host, checked))

    # People rely on state being in the order of the parameters, as it is in torch.optim.
    lacking = (each for each in checked if each.keeper.has_state and not each.entries[0])
    for index in sorted(index for each in lacking for index in each.indices):
        entries[index] = state.setdefault(keys[index], {})
    tasks: dict[Place, list[Task]] = {}
    for each in checked:
        task = _task(each, [entries[index] for index in each.indices], settings)
        tasks.setdefault(each.place, []).append(task)
    return dict(sorted(tasks.items(), key=lambda pair: pair[0].turn)), entries


def _check(
    host: Host,
    groups: Sequence[Group],
    settings: Sequence[Settings],
    members: Sequence[Member],
    entries: Sequence[twins.Entry],
    gradients: Sequence[Array],
) -> list[_Checked]:
    checked = []
    for indices in twins.find(host, groups, settings, members, entries, gradients):
        first = indices[0]
        (group, parameter, name), entry, gradient = members[first], entries[first], gradients[first]
        if gradient is None and not entry:
            continue
        try:
            keeper = Keeper.of(host, parameter, name, groups[group], settings[group], entry)
            views = {"weight": keeper.view} | keeper.check(entry)
        except (TypeError, ValueError):
            if gradient is None:
                continue  # nothing happens to a parameter without a gradient, not even an error
            raise
        if gradient is not None:
            host.gradient(gradient, parameter, name)
        for key in keeper.program.scalars:
            if host.scalar_dtype(entry.get(key), parameter) == keeper.program.scalar_dtype(key):
                views[key] = host.view(entry[key], name)
        engine = host.engine(parameter, settings[group])
        place = Place(engine, keeper.view.device, host.scope(parameter))
        chosen = [members[index] for index in indices], [entries[index] for index in indices]
        checked.append(_Checked(indices, *chosen, keeper, place, views))
    return checked


def _check_overlap(host: Host, checked: Sequence[_Checked]) -> dict[int, int]:
    """Refuse state that shares memory. Returns a turn for each weight that follows another."""

    def label(name: str, key: str) -> str:
        return name if key == "weight" else f"{key!r} of {name}"

    placed = []
    for each in checked:
        for key, view in each.views.items():
            check_distinct(label(each.keeper.name, key), view)
        weights = [parameter for _, parameter, _ in each.members]
        placed.append((each.views, twins.addresses(host, each.views, weights, each.entries)))
    if lie_apart(extents(placed)):
        return {}
    arrays = sorted(
        (index, key, name, view._replace(address=address))
        for each, (views, addresses) in zip(checked, placed, strict=True)
        for index, (*_, name), row in zip(
            each.indices, each.members, addresses.tolist(), strict=True
        )
        for (key, view), address in zip(views.items(), row, strict=True)
    )
    turns: dict[int, int] = {}
    for earlier, later in sorted(sharing([view for *_, view in arrays])):
        (a, a_key, a_name, _), (b, b_key, b_name, _) = arrays[earlier], arrays[later]
        if {a_key, b_key} != {"weight"}:
            raise ValueError(
                f"{label(a_name, a_key)} and {label(b_name, b_key)} overlap in memory. "
                "Give each its own"
            )
        turns[b] = max(turns.get(b, 0), turns.get(a, 0) + 1)
    return turns


def _in_turns(checked: list[_Checked], turns: Mapping[int, int]) -> list[_Checked]:
    if not turns:
        return checked
    parts = []
    for each in checked:
        for turn in sorted({turns.get(index, 0) for index in each.indices}):
            some = [k for k, index in enumerate(each.indices) if turns.get(index, 0) == turn]
            indices, members = [each.indices[k] for k in some], [each.members[k] for k in some]
            entries = [each.entries[k] for k in some]
            _, parameter, name = members[0]
            view = each.keeper.host.parameter(parameter, name)
            keeper = replace(each.keeper, name=name, parameter=parameter, view=view)
            parts.append(
                _Checked(indices, members, entries, keeper, each.place._replace(turn=turn), {})
            )
    return parts


def _task(checked: _Checked, entries: list[Any], settings: Sequence[Settings]) -> Task:
    keeper = checked.keeper
    for entry, new in zip(entries, twins.conformed(keeper, entries, set(entries[0])), strict=True):
        if new is not entry:
            _replace_contents(entry, new)

    groups, weights, _ = map(list, zip(*checked.members, strict=True))
    order, chosen = keeper.order(entries[0]), settings[groups[0]]
    views = keeper.views(entries[0], order)
    addresses = twins.addresses(keeper.host, views, weights, entries)
    if checked.place.engine != "array":
        for (key, view), present in zip(views.items(), addresses.min(0), strict=True):
            if view.size and not present:
                raise RuntimeError(f"{key!r} of {keeper.name} has no memory for a kernel to use")
    flags = chosen.lazy, chosen.differentiable, chosen.capturable
    described = keeper.program, views, addresses, checked.indices, groups, order
    return Task(*described, *flags, weights)


def _replace_contents(entry: dict[str, Any], new: Mapping[str, Any]) -> None:
    """Others may hold a parameter's dict, so it changes in place."""
    entry.update(new)
    if len(entry) > len(new):
        for stale in entry.keys() - new.keys():
            del entry[stale]
