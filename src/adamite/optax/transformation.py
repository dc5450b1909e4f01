"""Turns a rule into an optax transformation that can also take a whole step."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from adamite.core import options
from adamite.engines.stages import reads_weight, stages_of
from adamite.formats.base import Format
from adamite.formats.choice import found_in
from adamite.formats.floats import Floats
from adamite.formats.noise import restarts_for
from adamite.ops import FLOATS, HALVES, Array
from adamite.optax import ffi, leaf
from adamite.optax.leaf import Leaf, Result, Way
from adamite.optax.pieces import Pieces, cut_like, joined
from adamite.program import Program, hyperparameters
from adamite.rules import Rule
from adamite.spec import Settings

Tree = Any


class State(NamedTuple):
    """Each of `arrays` is a tree like the parameters, with None where a leaf has no such array.

    A scalar that the rule keeps for the whole optimizer is there as it is.
    """

    count: Array
    arrays: dict[str, Tree]


class Transformation(optax.GradientTransformationExtraArgs):  # type: ignore[misc]
    def step(self, grads: Tree, state: State, params: Tree) -> tuple[Tree, State]:
        """`update` and `apply_updates` in one pass, keeping small updates to half precision."""
        return self.update.__self__.step(grads, state, params)


def transformation(
    rule: Rule,
    numbers: Mapping[str, Any],
    state_bits: int | None,
    residual_bits: int | None,
    signed_dtype: Any = None,
    mask: Any = None,
) -> Transformation:
    """`numbers` may be traced, or schedules. `signed_dtype` is optax's `mu_dtype`."""
    # Without a rate, optax leaves it and the change of sign to a later link of the chain.
    numbers = {"lr": -1.0} | {name: value for name, value in numbers.items() if value is not None}
    for name, value in numbers.items():
        if isinstance(value, int | float):
            options.number(name, value, False, rule.corrected_by)
    if signed_dtype is not None:
        signed_dtype = jax.dtypes.canonicalize_dtype(signed_dtype).name
        if signed_dtype not in FLOATS or state_bits is not None:
            raise ValueError(
                "a dtype for the momentum must be a real float, and excludes state_bits"
            )
    storage = {"state_bits": state_bits, "residual_bits": residual_bits}
    optimizer = _Optimizer(rule, numbers, storage, signed_dtype, mask)
    return Transformation(optimizer.init, optimizer.update)


@dataclass(frozen=True, eq=False)
class _Optimizer:
    rule: Rule
    numbers: Mapping[str, Any]
    storage: Mapping[str, Any]
    signed_dtype: str | None
    mask: Any

    def init(self, params: Tree) -> State:
        chosen = {name: int(x) for name, x in self.storage.items() if x is not None}
        settings = Settings(
            self.rule,
            None,
            *options.storage(chosen),
            differentiable=True,
            signed_dtype=self.signed_dtype,
        )
        starts = {slot.name: self.numbers.get(slot.initial or "", 0) for slot in self.rule.slots}
        starts |= {slot.name: "weight" for slot in self.rule.slots if slot.initial == "weight"}
        initial = {name: value for name, value in starts.items() if not _is_zero(value)}
        paths, tree = jax.tree.flatten_with_path(params)
        states = []
        for path, weight in paths:
            weight = jnp.asarray(weight)
            program = settings.program(_dtype(weight, path), weight.size)
            states.append(leaf.initial_state(program, weight, initial))
        names = {name for state in states for name in state} or {s.name for s in self.rule.slots}
        shared = {name: leaf.XP.cast(x, "float64") for name, x in self.rule.shared.items()}
        return State(jnp.zeros((), "int32"), _gather(tree, sorted(names), states) | shared)

    def update(
        self, updates: Tree, state: State, params: Tree = None, **extra_args: Any
    ) -> tuple[Tree, State]:
        """Extra arguments are for other links of a chain, as is usual in optax."""
        if params is None:
            decays = not _is_zero(self.numbers.get("weight_decay", 0))
            if decays or reads_weight(
                replace(Settings(self.rule).program("float32", 0), updates=True)
            ):
                what = "weight decay" if decays else "this rule"
                raise ValueError(f"{what} needs the parameters: call update(grads, state, params)")
        return self._run(Way(whole_step=False), updates, state, params)

    def step(self, grads: Tree, state: State, params: Tree) -> tuple[Tree, State]:
        return self._run(Way(whole_step=True), grads, state, params)

    def _run(self, way: Way, grads: Tree, state: State, params: Tree) -> tuple[Tree, State]:
        # A None among the gradients is a leaf that does not step.
        paths, tree = jax.tree.flatten_with_path(
            grads, is_leaf=lambda x: x is None or isinstance(x, Pieces)
        )
        weights = [None] * len(paths) if params is None else tree.flatten_up_to(params)
        shared = {name: state.arrays[name] for name in self.rule.shared}
        columns = {k: tree.flatten_up_to(x) for k, x in state.arrays.items() if k not in shared}
        states = [
            {k: v[i] for k, v in columns.items() if v[i] is not None} for i in range(len(paths))
        ]
        decays = self._decays(tree, params)

        active = [index for index, (_, gradient) in enumerate(paths) if gradient is not None]
        leaves = [_arrays(paths[i][1], weights[i], states[i]) for i in active]
        programs = [
            self._program(paths[i][0], decays[i], *arrays)
            for i, arrays in zip(active, leaves, strict=True)
        ]
        given = {name: self.numbers.get(name, 0.0) for name in hyperparameters(self.rule)}
        numbers = {k: v(state.count) if callable(v) else v for k, v in given.items()}
        numbers |= shared | {"direction": 1.0}
        results = weights if way.whole_step else [None] * len(paths)
        if active:
            stepped = _differentiable(way, programs, numbers, state.count, leaves)
            for index, result in zip(active, stepped, strict=True):
                results[index], states[index], shared = result
        arrays = _gather(tree, list(columns), states) | shared
        return tree.unflatten(results), State(optax.safe_increment(state.count), arrays)

    def _decays(self, tree: Any, params: Tree) -> list[bool]:
        decays = not _is_zero(self.numbers.get("weight_decay", 0))
        if self.mask is None or not decays:
            return [decays] * tree.num_leaves
        # A mask may be a function, or a tree that happens to be callable, such as a model.
        is_function = callable(self.mask) and all(map(callable, jax.tree.leaves(self.mask)))
        mask = self.mask(params) if is_function else self.mask
        whole = jax.tree.map(lambda on, part: jax.tree.map(lambda _: bool(on), part), mask, params)
        return [bool(on) for on in tree.flatten_up_to(whole)]

    def _program(
        self, path: Any, decays: bool, gradient: Array, weight: Array, state: Mapping[str, Array]
    ) -> Program:
        """The formats are read from the state, which `inject_hyperparams` cannot make abstract."""
        dtypes = {name: x.dtype.name for name, x in state.items()}
        formats = tuple(found_in(dtypes, s, False) or Floats("float32") for s in self.rule.slots)
        dtype = _dtype(gradient if weight is None else weight, path)
        if weight is None and "residual" not in state:
            dtype = jnp.result_type(dtype, *self._likely_weights(formats)).name
        kept = 8 * state["residual"].dtype.itemsize if "residual" in state else 0
        decay: Any = (self.rule.decay or "decoupled") if decays else None
        program = Program(self.rule, formats, dtype, _dtype(gradient, path), decay, kept)
        if program.stochastic:
            program = replace(
                program, restarts=restarts_for(options.slowest_decay(self.numbers), False)
            )

        wanted: dict[str, Any] = leaf.spec_of(program, gradient).arrays()
        found = {name: (x.shape, x.dtype.name) for name, x in state.items()}
        wanted |= {
            k: ((), found.get(k, ((), "float32"))[1]) for k in leaf.scalars_in_state(program)
        }
        if weight is not None:
            wanted["parameter"] = gradient.shape, _is_complex(gradient) and "complex"
            found["parameter"] = weight.shape, _is_complex(weight) and "complex"
        if found != wanted:
            raise ValueError(
                f"parameter {jax.tree_util.keystr(path)}: its gradient, of shape {gradient.shape}, "
                f"needs {wanted}, but comes with {found}"
            )
        return program

    def _likely_weights(self, formats: Sequence[Format]) -> list[str]:
        """Without the parameters, only the state can tell that they are wider than the gradient."""
        if self.storage["state_bits"] is not None:
            return ["float32"] * bool(formats)
        pairs = zip(self.rule.slots, formats, strict=True)
        told = [
            f
            for slot, f in pairs
            if slot.role != "maximised" and not (slot.signed and self.signed_dtype)
        ]
        return [f.dtype for f in told if isinstance(f, Floats) and f.dtype not in HALVES]


def _is_zero(value: Any) -> bool:
    return isinstance(value, int | float) and value == 0


def _is_complex(x: Array) -> bool:
    return bool(x.dtype.kind == "c")


def _dtype(x: Array, path: Any) -> str:
    if not jnp.issubdtype(x.dtype, jnp.inexact) or jnp.finfo(x.dtype).dtype.name not in FLOATS:
        raise TypeError(
            f"parameter {jax.tree_util.keystr(path)} is {x.dtype}, which cannot be trained. "
            "Leave it out with optax.masked"
        )
    return str(jnp.finfo(x.dtype).dtype.name)


def _arrays(gradient: Any, weight: Any, state: Any) -> Any:
    return jax.tree.map(
        lambda x: x if isinstance(x, jax.Array) else jnp.asarray(x), Leaf(gradient, weight, state)
    )


def _gather(
    tree: Any, names: Sequence[str], states: Sequence[Mapping[str, Array]]
) -> dict[str, Tree]:
    return {name: tree.unflatten([state.get(name) for state in states]) for name in names}


def _differentiable(
    way: Way, programs: Sequence[Program], numbers: Mapping[str, Any], count: Array, leaves: Any
) -> list[Result]:
    """Step the leaves by the fastest means, and take any derivative through jax.numpy."""
    fixed = {name: value for name, value in numbers.items() if isinstance(value, int | float)}
    traced = {name: jnp.asarray(value) for name, value in numbers.items() if name not in fixed}

    def in_numpy(way: Way, traced: Any, count: Array, leaves: Sequence[Leaf]) -> list[Result]:
        results = leaf.run_all(way, programs, fixed | traced, count, [*map(joined, leaves)])
        return [*map(cut_like, results, leaves)]

    fastest: Any = partial(in_numpy, way)
    stages, rule = stages_of(programs[0], True), programs[0].rule
    # The bridge steps a few leaves to a call, and passes no scalars but the count.
    simple = not (stages.overall or stages.lines or rule.scalars or rule.shared)
    if way.whole_step and simple and not any(_is_complex(g) for g, *_ in leaves) and ffi.usable():
        fastest = partial(ffi.step, programs, fixed)
    elif not any(p.stochastic or p.gradient in HALVES for p in programs):
        return fastest(traced, count, leaves)

    def tangents(primals: Any, directions: Any) -> Any:
        smooth = partial(in_numpy, way._replace(rounded=False))
        return function(*primals), jax.jvp(smooth, primals, directions)[1]

    function = jax.custom_jvp(lambda *primals: fastest(*primals))
    function.defjvp(tangents)
    return function(traced, count, leaves)
