"""Turns a rule into an optax transformation that can also take a whole step."""

from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from adamite.core import options
from adamite.engines.stages import reads_weight
from adamite.formats.noise import restarts_for
from adamite.ops import FLOATS, HALVES, Array
from adamite.optax import dispatch, storage
from adamite.optax.arrays import XP
from adamite.optax.leaf import Leaf, Way
from adamite.optax.links import FIRST_COUNT, Contents, Links, Tree, array_names, placeholder
from adamite.optax.pieces import Pieces
from adamite.optax.storage import Arrays, Storage
from adamite.optax.table import Table
from adamite.program import Program, hyperparameters
from adamite.rules import Rule
from adamite.spec import Settings

INIT_WATCHER: ContextVar[Callable[[Optimizer, Tree, Any], None]] = ContextVar("watcher")
"""Hears of each state that one of our optimizers makes, and of the parameters that it was given."""

RulesOf = Callable[[Any, Tree], Sequence[Rule]]
"""From the gradients' structure and their tree: each leaf's rule, if their flags differ."""


class State(NamedTuple):
    """The state in checkpoint format 1, which `convert_state` takes."""

    count: Array
    arrays: dict[str, Tree]


class Transformation(optax.GradientTransformationExtraArgs):  # type: ignore[misc]
    def step(self, grads: Tree, state: Any, params: Tree) -> tuple[Tree, Any]:
        """`update` and `apply_updates` in one pass. See also `apply_gradients`."""
        return self.update.__self__.step(grads, state, params)


def transformation(
    rule: Rule,
    numbers: Mapping[str, Any],
    twin: Any = None,
    state_bits: int | None = None,
    residual_bits: int | None = None,
    engine: options.EngineName = None,
    *,
    signed_dtype: Any = None,
    mask: Any = None,
    rules_of: RulesOf | None = None,
) -> Transformation:
    """`numbers` may be traced, or schedules.

    The state has the structure of optax's `twin`, which may come as `Links` already.
    """
    # Without a rate, optax leaves it and the change of sign to a later link of the chain.
    numbers = {"lr": -1.0} | {name: value for name, value in numbers.items() if value is not None}
    for name, value in numbers.items():
        if isinstance(value, int | float):
            options.number(name, value, False, rule.corrected_by)
        elif name in rule.corrected_by and _was_rounded_to_one(value):
            raise ValueError(
                f"{name} has been rounded to 1 in {value.dtype}. Use adamite.optax's "
                "inject_hyperparams, or give optax's hyperparam_dtype=jnp.float32"
            )
    if signed_dtype is not None:
        # inject_hyperparams takes a dtype for a schedule, and so passes an array of that dtype.
        signed_dtype = signed_dtype.dtype if isinstance(signed_dtype, jax.Array) else signed_dtype
        signed_dtype = jax.dtypes.canonicalize_dtype(signed_dtype).name
        if signed_dtype not in FLOATS or state_bits is not None:
            raise ValueError(
                "a dtype for the momentum must be a real float, and excludes state_bits"
            )
    stored = Storage(rule, state_bits, residual_bits, signed_dtype)
    links = twin if isinstance(twin, Links) else Links(rule, twin)
    optimizer = Optimizer(stored, links, numbers, mask, options.is_portable(engine), rules_of)
    return Transformation(optimizer.init, optimizer.update)


def _was_rounded_to_one(value: Any) -> bool:
    is_known = isinstance(value, jax.Array) and not isinstance(value, jax.core.Tracer)
    return is_known and value.dtype.name in HALVES and value.item() == 1


class Optimizer:
    def __init__(
        self,
        stored: Storage,
        links: Links,
        numbers: Mapping[str, Any],
        mask: Any,
        portable: bool,
        rules_of: RulesOf | None = None,
    ) -> None:
        self.rule, self.storage, self.links, self.mask = stored.rule, stored, links, mask
        self._numbers, self._portable, self._rules_of = numbers, portable, rules_of
        # `tree_map_params` asks for the structure of a state, and does not show the parameters.
        self._was_extended = not stored.is_default or not links

    def init(self, params: Tree) -> Any:
        if isinstance(params, type(placeholder())):
            return self.links.outline(self._was_extended)
        params = jax.tree.map(_concrete, params)
        paths, tree = jax.tree.flatten_with_path(params)
        programs = [self.storage.chosen(weight, path) for path, weight in paths]
        states = [*map(self._initial, programs, jax.tree.leaves(params))]
        contents = self.gathered(tree, programs, states)
        self._was_extended, state = contents.extended, self.links.write(contents)
        if watcher := INIT_WATCHER.get(None):
            watcher(self, params, state)
        return state

    def _initial(self, program: Program, weight: Array) -> dict[str, Array]:
        starts = {
            slot.name: XP.real(weight).astype(program.precision)
            if slot.initial == "weight"
            else self._numbers.get(slot.initial or "", 0)
            for slot in program.slots
        }
        scalars = {name: XP.cast(x, "float64") for name, x in self.rule.scalars.items()}
        is_complex = self.storage.complex_slots(program, weight)
        if all(map(_is_zero, starts.values())):
            return storage.zeros(program, weight, is_complex) | scalars
        return storage.encoded(program, weight, is_complex, starts) | scalars

    def gathered(
        self, tree: Any, programs: Sequence[Program], states: Sequence[Arrays]
    ) -> Contents:
        """The whole state before the first step, from each leaf's."""
        residuals = sum("residual" in state for state in states)
        names = array_names(*self.rule.forms)
        # optax has an array of one zero for what a leaf of this shape does not keep.
        states = [
            {k: jnp.zeros(1, each.weight) for k in {*names} - {*array_names(each.rule)}} | {**state}
            for each, state in zip(programs, states, strict=True)
        ]
        names += ["residual"] * bool(residuals)
        arrays = {name: tree.unflatten([state.get(name) for state in states]) for name in names}
        shared = {name: self._numbers.get(name, x) for name, x in self.rule.shared.items()}
        arrays |= {name: jnp.copy(XP.cast(x, "float64")) for name, x in shared.items()}

        is_ours = not self.storage.is_default or not self.links
        needs_noise = is_ours or any(program.weight in HALVES for program in programs)
        counted = self.links.counts or ["step"] * needs_noise
        return Contents(
            {name: jnp.full((), FIRST_COUNT.get(name, 0), "int32") for name in counted},
            arrays,
            [state["scales"] for state in states if "scales" in state],
            jnp.zeros(residuals, "int32") if residuals else None,
            is_ours or not {*counted, *arrays} <= {*self.links.names},
        )

    def update(
        self, updates: Tree, state: Any, params: Tree = None, **extra_args: Any
    ) -> tuple[Tree, Any]:
        """Extra arguments are for other links of a chain, as is usual in optax."""
        if params is None:
            decays = not _is_zero(self._numbers.get("weight_decay", 0))
            if (
                decays
                or self.rule.decay == "own"
                or reads_weight(replace(Settings(self.rule).program("float32", 0), updates=True))
            ):
                what = "weight decay" if decays else "this rule"
                raise ValueError(f"{what} needs the parameters: call update(grads, state, params)")
        return self._run(Way(whole_step=False), updates, state, params, 1.0)

    def step(self, grads: Tree, state: Any, params: Tree, scale: Array = 1.0) -> tuple[Tree, Any]:
        """`scale` multiplies the gradients."""
        return self._run(Way(whole_step=True), grads, state, params, scale)

    def _run(
        self, way: Way, grads: Tree, state: Any, params: Tree, scale: Array
    ) -> tuple[Tree, Any]:
        # A None among the gradients is a leaf that does not step.
        paths, tree = jax.tree.flatten_with_path(
            grads, is_leaf=lambda x: x is None or isinstance(x, Pieces)
        )
        weights = [None] * len(paths) if params is None else tree.flatten_up_to(params)
        table, decays = Table(self.rule, tree, self.links.read(state)), self._decays(tree, params)
        counts = table.contents.counts

        active = [index for index, (_, gradient) in enumerate(paths) if gradient is not None]
        leaves, programs, own_rules = [], [], self._rules_of and self._rules_of(tree, grads)
        for index in active:
            path, gradient = paths[index]
            leaf = _arrays(Leaf(gradient, weights[index], table.state(index, params is not None)))
            leaf = leaf._replace(state=self.storage.used(leaf.gradient.shape, leaf.state))
            found = self.storage.found(leaf.gradient, leaf.weight, leaf.state, path)
            found = replace(found, rule=own_rules[index]) if own_rules else found
            programs.append(self._program(found, decays[index], counts))
            if "residual" in leaf.state and not way.whole_step:
                leaf.state["checksum"] = table.checksum(index)
            leaves.append(leaf)

        count = (
            counts.get("step", next(iter(counts.values()))) if counts else jnp.zeros((), "int32")
        )
        given = {name: self._numbers.get(name, 0.0) for name in hyperparameters(self.rule)}
        numbers = {k: x(counts.get(k, count)) if callable(x) else x for k, x in given.items()}
        numbers |= table.shared | {"direction": scale}
        results = weights if way.whole_step else [None] * len(paths)
        if active:
            stepped = dispatch.run(way, self._portable, programs, numbers, count, leaves)
            for index, (results[index], new, table.shared) in zip(active, stepped, strict=True):
                table.replace(index, new)
        contents = table.gathered()._replace(counts=jax.tree.map(optax.safe_increment, counts))
        if way.whole_step:
            contents = contents._replace(checksums=jax.tree.map(jnp.zeros_like, contents.checksums))
        return tree.unflatten(results), self.links.write(contents)

    def _decays(self, tree: Any, params: Tree) -> list[bool]:
        decays = not _is_zero(self._numbers.get("weight_decay", 0))
        if self.mask is None or not decays:
            return [decays] * tree.num_leaves
        # A mask may be a function, or a tree that happens to be callable, such as a model.
        is_function = callable(self.mask) and all(map(callable, jax.tree.leaves(self.mask)))
        mask = self.mask(params) if is_function else self.mask
        whole = jax.tree.map(lambda on, part: jax.tree.map(lambda _: bool(on), part), mask, params)
        return [bool(on) for on in tree.flatten_up_to(whole)]

    def _program(self, found: Program, decays: bool, counts: Arrays) -> Program:
        decay: Any = (self.rule.decay or "decoupled") if decays else None
        program = replace(found, decay=decay, nearest=found.stochastic and not counts)
        if not program.stochastic:
            return program
        return replace(program, restarts=restarts_for(options.slowest_decay(self._numbers), False))


def _is_zero(value: Any) -> bool:
    return isinstance(value, int | float) and value == 0


def _concrete(x: Any) -> Array:
    return jnp.zeros_like(x) if isinstance(x, jax.ShapeDtypeStruct) else jnp.asarray(x)


def _arrays(leaf: Leaf) -> Any:
    return jax.tree.map(lambda x: x if isinstance(x, jax.Array) else jnp.asarray(x), leaf)
