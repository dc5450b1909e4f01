"""The base class of the NumPy optimizers."""

import warnings
from collections.abc import Callable, Mapping
from typing import Any

from numpy.typing import NDArray

from adamite.core import options
from adamite.core.optimizer import Shared
from adamite.core.overlap import check_disjoint
from adamite.core.stepper import Stepper
from adamite.numpy import checkpoint
from adamite.numpy.host import HOST
from adamite.numpy.nest import leaves, outline

Rate = float | Callable[[int], float]
"""A learning rate, or a function of the number of steps already taken."""


class Optimizer(Shared):
    """Updates an array, or a nest of lists, tuples and dicts of arrays, in place.

    `param_groups` holds the options, as in PyTorch, and they may be changed between steps.
    """

    def __init__(self, params: Any, arguments: Mapping[str, Any]) -> None:
        self.defaults = options.defaults_from(arguments)
        self.param_groups, self.state = [], {}
        self._stepper = Stepper(HOST, self.rule)
        self._outline = outline(params)

        groups: dict[Any, dict[str, Any]] = {}
        first_leaf: dict[int, int] = {}
        names, views = set(), []
        self._repeats: list[tuple[int, int]] = []
        for leaf, (name, array, wrappers) in enumerate(leaves(params)):
            view = HOST.parameter(array, f"parameter {name!r}")
            if wrappers not in groups:
                groups[wrappers] = self._new_group([wrapper.options for wrapper in wrappers])
            group = groups[wrappers]
            if first_leaf.setdefault(id(array), leaf) != leaf:
                if not any(array is other for other in group["params"]):
                    raise ValueError(f"parameter {name!r} appears in more than one group")
                message = (
                    f"parameter {name!r} is a duplicate: it takes one step, on the summed gradient"
                )
                warnings.warn(message, stacklevel=3)
                self._repeats.append((first_leaf[id(array)], leaf))
                continue
            if name in names:
                raise ValueError(f"two parameters have the name {name!r}")
            names.add(name)
            views.append((f"parameter {name!r}", view))
            group["params"].append(array)
            group["param_names"].append(name)
        if not views:
            raise ValueError("the optimizer got no parameters")
        check_disjoint(views)
        self._leaves = [first_leaf[id(p)] for group in self.param_groups for p in group["params"]]
        self._in_order = not self._repeats and self._leaves == sorted(self._leaves)
        self._schedules = [group.pop("schedule") for group in self.param_groups]

    def _new_group(self, overrides: list[dict[str, Any]]) -> dict[str, Any]:
        group = dict(self.defaults)
        for override in overrides:
            for name in override.keys() - self.defaults.keys() - set(options.OWN):
                raise TypeError(f"{type(self).__name__} has no option {name!r}")
            group.update(override)
        schedule = group["lr"] if callable(group["lr"]) else None
        group.update(params=[], param_names=[], schedule=schedule)
        if schedule:
            group["lr"] = 0.0
        self.param_groups.append(group)
        options.read(self.rule, group)
        options.check_agreement([self.param_groups[0], group])
        return group

    @property
    def steps(self) -> int:
        """How many steps have been taken, not counting skipped ones."""
        return self._stepper.taken

    def step(self, grads: Any) -> None:
        """Take one step. `grads` has the parameters' structure, with None for no gradient."""
        if self._outline:
            flat: list[Any] = []
            self._outline.flatten(grads, flat)
        else:
            flat = [grads]
        if not self._in_order:
            flat = self._by_group(flat)
        if any(self._schedules):
            for group, schedule in zip(self.param_groups, self._schedules, strict=True):
                if schedule:
                    group["lr"] = schedule(self._stepper.taken)

        def gradients_of(parameters: list[Any]) -> list[Any]:
            if len(parameters) != len(flat):
                raise ValueError("the parameters of a NumPy optimizer are fixed when it is made")
            return flat

        self._stepper.step(self.param_groups, self.state, gradients_of)

    def _by_group(self, flat: list[Any]) -> list[Any]:
        if self._repeats:
            named = (zip(g["params"], g["param_names"], strict=True) for g in self.param_groups)
            owner = dict(
                zip(self._leaves, (pair for pairs in named for pair in pairs), strict=True)
            )
            for first, repeat in self._repeats:
                parameter, name = owner[first]
                given = [flat[leaf] for leaf in (first, repeat) if flat[leaf] is not None]
                parts = [HOST.gradient(part, parameter, f"parameter {name!r}") for part in given]
                flat[first] = sum(parts[1:], parts[0]) if parts else None
        return [flat[leaf] for leaf in self._leaves]

    def state_dict(self, *, copy: bool = True) -> dict[str, NDArray[Any]]:
        """The state, for `np.savez`. With `copy=False` the arrays are the live ones."""
        with self._stepper.lock:
            return checkpoint.save(self._stepper, self.param_groups, self.state, copy)

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Take the state of `state_dict()` or `np.load`. Options stay as they are."""
        with self._stepper.lock:
            checkpoint.load(self._stepper, self.param_groups, self.state, state_dict)
