"""Turns a rule into an optax transformation that can also take a whole step."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from adamite.core import options
from adamite.formats.base import Format
from adamite.formats.blocks import scale_shape
from adamite.formats.choice import format_for, found_in
from adamite.formats.floats import Floats
from adamite.formats.noise import restarts_for
from adamite.ops import FLOATS, HALVES, Array
from adamite.optax import ffi, leaf
from adamite.optax.pieces import Pieces, on_joined
from adamite.program import Program, hyperparameters
from adamite.rules import Rule

Tree = Any


class State(NamedTuple):
    """Each of `arrays` is a tree like the parameters, with None where a leaf has no such array."""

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
        bits, residual_bits = options.storage(chosen)
        starts = ((slot.name, self.numbers.get(slot.initial or "", 0)) for slot in self.rule.slots)
        initial = {name: value for name, value in starts if not _is_zero(value)}
        paths, tree = jax.tree.flatten_with_path(params)
        states = []
        for path, weight in paths:
            weight = jnp.asarray(weight)
            dtype = _dtype(weight, path)
            formats = tuple(
                Floats(self.signed_dtype, False)
                if self.signed_dtype and slot.signed
                else format_for(slot, dtype, weight.size, bits, flush=False)
                for slot in self.rule.slots
            )
            kept = residual_bits * (dtype in HALVES)
            program = Program(self.rule, formats, dtype, dtype, None, kept)
            states.append(leaf.initial_state(program, weight, initial))
        names = {name for state in states for name in state} or {s.name for s in self.rule.slots}
        return State(jnp.zeros((), "int32"), _gather(tree, sorted(names), states))

    def update(
        self, updates: Tree, state: State, params: Tree = None, **extra_args: Any
    ) -> tuple[Tree, State]:
        """Extra arguments are for other links of a chain, as is usual in optax."""
        if params is None and not _is_zero(self.numbers.get("weight_decay", 0)):
            raise ValueError("weight decay needs the parameters: call update(grads, state, params)")
        return self._run(leaf.update, updates, state, params)

    def step(self, grads: Tree, state: State, params: Tree) -> tuple[Tree, State]:
        return self._run(leaf.step, grads, state, params)

    def _run(self, run: Any, grads: Tree, state: State, params: Tree) -> tuple[Tree, State]:
        # A None among the gradients is a leaf that does not step.
        paths, tree = jax.tree.flatten_with_path(
            grads, is_leaf=lambda x: x is None or isinstance(x, Pieces)
        )
        weights = [None] * len(paths) if params is None else tree.flatten_up_to(params)
        columns = {name: tree.flatten_up_to(arrays) for name, arrays in state.arrays.items()}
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
        numbers["direction"] = 1.0
        results = weights if run is leaf.step else [None] * len(paths)
        if active:
            stepped = _differentiable(run, programs, numbers, state.count, leaves)
            for index, (result, new) in zip(active, stepped, strict=True):
                results[index], states[index] = result, new
        count = optax.safe_increment(state.count)
        return tree.unflatten(results), State(count, _gather(tree, list(columns), states))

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
        decay: Any = "decoupled" if decays else None
        program = Program(self.rule, formats, dtype, _dtype(gradient, path), decay, kept)
        if program.stochastic:
            program = replace(
                program, restarts=restarts_for(options.slowest_decay(self.numbers), False)
            )

        shape = gradient.shape + (2,) * _is_complex(gradient)
        wanted: dict[str, Any] = {
            o.name: (scale_shape(shape) if o.per_block else shape, o.dtype) for o in program.state
        }
        found = {name: (x.shape, x.dtype.name) for name, x in state.items()}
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
        lambda x: x if isinstance(x, jax.Array) else jnp.asarray(x), (gradient, weight, state)
    )


def _gather(
    tree: Any, names: Sequence[str], states: Sequence[Mapping[str, Array]]
) -> dict[str, Tree]:
    return {name: tree.unflatten([state.get(name) for state in states]) for name in names}


def _differentiable(
    run: Any, programs: Sequence[Program], numbers: Mapping[str, Any], count: Array, leaves: Any
) -> Any:
    """Step the leaves by the fastest means, and take any derivative through jax.numpy."""
    fixed = {name: value for name, value in numbers.items() if isinstance(value, int | float)}
    traced = {name: jnp.asarray(value) for name, value in numbers.items() if name not in fixed}

    def in_numpy(each: Callable[..., Any], traced: Any, count: Array, leaves: Any) -> Any:
        coefficients = {}
        for program in dict.fromkeys(programs):
            steps = {"step": leaf.XP.cast(count, "float64")}
            coefficients[program] = program.advance(leaf.XP, fixed | traced, steps, 1.0)[0]
            coefficients[program]["step"] = count + 1
        return [
            on_joined(partial(each, p, coefficients[p]), *arrays)
            for p, arrays in zip(programs, leaves, strict=True)
        ]

    fastest: Any = partial(in_numpy, run)
    if run is leaf.step and ffi.usable() and not any(_is_complex(g) for g, *_ in leaves):
        fastest = partial(ffi.step, programs, fixed)
    elif not any(p.stochastic or p.gradient in HALVES for p in programs):
        return fastest(traced, count, leaves)

    def tangents(primals: Any, directions: Any) -> Any:
        smooth = partial(in_numpy, partial(leaf.unrounded, run))
        return function(*primals), jax.jvp(smooth, primals, directions)[1]

    function = jax.custom_jvp(lambda *primals: fastest(*primals))
    function.defjvp(tangents)
    return function(traced, count, leaves)
