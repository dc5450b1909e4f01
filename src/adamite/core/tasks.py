"""Turns parameters into the engines' tasks. State changes only once all input has passed."""

from collections.abc import Hashable, Mapping, MutableMapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any, NamedTuple

from adamite.core import twins
from adamite.core.groups import Group, Member
from adamite.core.host import Host
from adamite.core.options import Settings
from adamite.core.overlap import check_disjoint, check_distinct, extents, lie_apart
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
) -> dict[Place, list[Task]]:
    """Tasks for the parameters that have a gradient now, or have had one."""
    keys = [host.key(parameter, name) for _, parameter, name in members]
    entries = [state.get(key, _NO_STATE) for key in keys]
    checked = _check(host, groups, settings, members, entries, gradients)
    _check_overlap(host, checked)

    # People rely on state being in the order of the parameters, as it is in torch.optim.
    lacking = (each for each in checked if each.keeper.has_state and not each.entries[0])
    for index in sorted(index for each in lacking for index in each.indices):
        entries[index] = state.setdefault(keys[index], {})
    tasks: dict[Place, list[Task]] = {}
    for each in checked:
        task = _task(each, [entries[index] for index in each.indices], settings)
        tasks.setdefault(each.place, []).append(task)
    return tasks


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
            keeper = Keeper.of(host, parameter, name, groups[group], settings[group])
            views = {"weight": keeper.view} | keeper.check(entry)
        except (TypeError, ValueError):
            if gradient is None:
                continue  # nothing happens to a parameter without a gradient, not even an error
            raise
        if gradient is not None:
            host.gradient(gradient, parameter, name)
        for key in keeper.program.scalars:
            if host.is_scalar(entry.get(key), parameter):
                views[key] = host.view(entry[key], name)
        engine = host.engine(parameter, settings[group])
        place = Place(engine, keeper.view.device, host.scope(parameter))
        chosen = [members[index] for index in indices], [entries[index] for index in indices]
        checked.append(_Checked(indices, *chosen, keeper, place, views))
    return checked


def _check_overlap(host: Host, checked: Sequence[_Checked]) -> None:
    def label(name: str, key: str) -> str:
        return name if key == "weight" else f"{key!r} of {name}"

    placed = []
    for each in checked:
        for key, view in each.views.items():
            check_distinct(label(each.keeper.name, key), view)
        weights = [parameter for _, parameter, _ in each.members]
        placed.append((each.views, twins.addresses(host, each.views, weights, each.entries)))
    if not lie_apart(extents(placed)):
        check_disjoint(
            [
                (label(name, key), view._replace(address=address))
                for each, (views, addresses) in zip(checked, placed, strict=True)
                for (*_, name), row in zip(each.members, addresses.tolist(), strict=True)
                for (key, view), address in zip(views.items(), row, strict=True)
            ]
        )


def _task(checked: _Checked, entries: list[Any], settings: Sequence[Settings]) -> Task:
    keeper = checked.keeper
    for entry, new in zip(entries, twins.conformed(keeper, entries, set(entries[0])), strict=True):
        if new is not entry:
            _replace_contents(entry, new)

    groups, weights, _ = map(list, zip(*checked.members, strict=True))
    order, chosen = keeper.order(entries[0]), settings[groups[0]]
    views = keeper.views(entries[0], order)
    addresses = twins.addresses(keeper.host, views, weights, entries)
    if "dim_order" in entries[0]:
        entries = [keeper.arrays(entry, order) for entry in entries]
    flags = chosen.lazy, chosen.differentiable, chosen.capturable
    described = keeper.program, views, addresses, checked.indices, groups, order
    return Task(*described, *flags, weights, entries)


def _replace_contents(entry: dict[str, Any], new: Mapping[str, Any]) -> None:
    """Others may hold a parameter's dict, so it changes in place."""
    entry.update(new)
    if len(entry) > len(new):
        for stale in entry.keys() - new.keys():
            del entry[stale]
