"""The base class of the NumPy optimizers."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from operator import is_not
from typing import Any, ClassVar

from numpy.typing import NDArray

from adamite.core import options
from adamite.core.mixin import OptimizerMixin
from adamite.core.overlap import check_distinct
from adamite.core.report import Report
from adamite.core.stepper import Stepper
from adamite.numpy import checkpoint
from adamite.numpy.host import HOST
from adamite.numpy.nest import leaves, outline
from adamite.numpy.rows import summed

Rate = float | Callable[[int], float]
"""A learning rate, or a function of the number of steps already taken."""

_OPTIONS = {*options.OWN, "learning_rate", "beta1", "beta2"}


class Optimizer(OptimizerMixin):
    """Updates an array, or a nest of lists, tuples and dicts of arrays, in place.

    `param_groups` holds the options, as in PyTorch, and they may be changed between steps.
    """

    family: ClassVar[dict[str, type[OptimizerMixin]]] = {}
    _choosing: ClassVar[tuple[str, ...]] = ("update_rule",)  # the options that choose a rule
    _nest: Any = ()
    _arrays: Mapping[str, Any] = {}  # each leaf of the nest, when last seen

    def __init__(self, params: Any, arguments: Mapping[str, Any]) -> None:
        self.defaults = options.defaults_from(arguments)
        self.param_groups, self.state = [], {}
        self._stepper = Stepper(HOST, self.rule)
        self._outline = outline(params)

        groups: dict[Any, dict[str, Any]] = {}
        first_leaf: dict[int, int] = {}
        names, arrays = set(), {}
        self._repeats: list[tuple[int, int]] = []
        for leaf, (name, array, wrappers) in enumerate(leaves(params)):
            check_distinct(f"parameter {name!r}", HOST.parameter(array, f"parameter {name!r}"))
            arrays[name] = array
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
            group["params"].append(array)
            group["param_names"].append(name)
        if not names:
            raise ValueError("the optimizer got no parameters")
        self._nest, self._arrays = params, arrays
        self._leaves = [first_leaf[id(p)] for group in self.param_groups for p in group["params"]]
        self._in_order = not self._repeats and self._leaves == sorted(self._leaves)
        schedules = [group.pop("schedule") for group in self.param_groups]
        self._schedules = schedules if any(schedules) else []
        self._scheduled = [group["lr"] for group in self.param_groups]

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _scheduled=[group["lr"] for group in state["param_groups"]])

    def __setattr__(self, name: str, value: Any) -> None:
        own = vars(self)
        if "_scheduled" in own and name not in own and (name in self.defaults or name in _OPTIONS):
            raise AttributeError(
                f"setting {name} here would change nothing: options are in the dicts of "
                "param_groups, such as opt.param_groups[0]['lr']"
            )
        super().__setattr__(name, value)

    def _update_groups(self) -> Sequence[Any]:
        """Follow arrays that have been replaced in the user's nest."""
        super()._update_groups()
        containers: list[Any] = []
        now = {name: array for name, array, _ in leaves(self._nest, found=containers)}
        now = {name: now.get(name, array) for name, array in self._arrays.items()}
        if any(map(is_not, now.values(), self._arrays.values())):
            tied: dict[int, str] = {}
            for name, array in now.items():
                HOST.parameter(array, f"parameter {name!r}")
                if now[first := tied.setdefault(id(self._arrays[name]), name)] is not array:
                    raise ValueError(f"parameters {first!r} and {name!r} are no longer one array")
            if len(set(map(id, now.values()))) != len(tied):
                raise ValueError("two parameters have become one array: make a new optimizer")
            for group in self.param_groups:
                named = zip(group["param_names"], group["params"], strict=True)
                group["params"] = [p if now[k] is self._arrays[k] else now[k] for k, p in named]
            self._arrays = now
        return containers

    def _new_group(self, overrides: list[dict[str, Any]]) -> dict[str, Any]:
        given = options.without_configs(
            options.from_text({k: v for override in overrides for k, v in override.items()})
        )
        named = self._with_own_rule({k: v for k, v in given.items() if k in self._choosing})
        group = (
            self.defaults | named | given | {k: v for k, v in named.items() if k == "update_rule"}
        )
        for name in given.keys() - self.defaults.keys() - named.keys() - set(options.OWN):
            raise TypeError(f"{type(self).__name__} has no option {name!r}")
        schedule = group["lr"] if callable(group["lr"]) else None
        group.update(params=[], param_names=[], schedule=schedule)
        if schedule:
            group["lr"] = 0.0
        self.param_groups.append(group)
        options.read(self.rule, group, strict=True)
        options.check_agreement([self.param_groups[0], group])
        return group

    @property
    def steps(self) -> int:
        """How many steps have been taken, not counting skipped ones."""
        return self._stepper.taken

    def step(self, grads: Any) -> None:
        """Take one step. `grads` has the parameters' structure, with None for no gradient."""
        flat = self._flattened(grads)
        if self._schedules:
            self._follow_schedules()

        def gradients_of(parameters: list[Any]) -> list[Any]:
            if len(parameters) != len(flat):
                raise ValueError("the parameters of a NumPy optimizer are fixed when it is made")
            return flat

        self._stepper.step(self.param_groups, self.state, gradients_of, self._new_plan)

    def report(self, grads: Any = None) -> Report:
        """The state's size, and for each parameter its engine, format, and the size of a step.

        The step is the one that `grads` would cause. Without them, Adam's moments stand in.
        """
        with self._stepper.lock:
            self._update_groups()
            names = [name for group in self.param_groups for name in group["param_names"]]
            return self._report(names, self._flattened(grads))

    def __repr__(self) -> str:
        lines = []
        for group in self.param_groups:
            arrays, weights = len(group["params"]), sum(p.size for p in group["params"])
            shown = (f"{k}={v!r}" for k, v in group.items() if not k.startswith("param"))
            size = f"{arrays} array{'s' * (arrays != 1)}, {weights:,} weights"
            lines.append(f"  {size}: {', '.join(shown)}")
        return "\n".join([f"{type(self).__name__} after {self.steps} steps", *lines])

    def _flattened(self, grads: Any) -> list[Any]:
        """A gradient for each parameter, in the order of the groups."""
        if self._outline:
            flat: list[Any] = []
            self._outline.flatten(grads, flat)
        else:
            flat = [grads]
        return flat if self._in_order else self._by_group(flat)

    def _follow_schedules(self) -> None:
        for index, group in enumerate(self.param_groups[: len(self._schedules)]):
            if group["lr"] is not self._scheduled[index]:  # the user's own value ends a schedule
                self._schedules[index] = group["lr"] if callable(group["lr"]) else None
            if schedule := self._schedules[index]:
                group["lr"] = self._scheduled[index] = schedule(self._stepper.taken)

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
                flat[first] = summed(parts) if parts else None
        return [flat[leaf] for leaf in self._leaves]

    def state_dict(self, *, copy: bool = True) -> dict[str, NDArray[Any]]:
        """The state, for `np.savez`. With `copy=False` the arrays are the live ones."""
        with self._stepper.lock:
            self._update_groups()
            return checkpoint.save(self._stepper, self.param_groups, self.state, copy)

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Take the state of `state_dict()` or `np.load`. Options stay as they are."""
        with self._stepper.lock:
            self._update_groups()
            checkpoint.load(self._stepper, self.param_groups, self.state, state_dict)
