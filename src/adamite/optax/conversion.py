"""Brings a saved state to the structure and the formats that a transformation needs."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp

from adamite.formats.choice import found_in
from adamite.formats.half import resized
from adamite.ops import Array
from adamite.optax import storage
from adamite.optax.links import Tree, array_names
from adamite.optax.storage import Arrays
from adamite.optax.transformation import INIT_WATCHER, Optimizer
from adamite.program import Program

Keys = tuple[str, ...]


def convert_state(saved: Any, tx: Any, params: Tree) -> Any:
    """The state for `tx` that holds what `saved` does.

    `tx` may be any transformation that has our optimizers in it. `saved` may come from optax's own,
    from ours with another `state_bits` or `residual_bits`, or from an older adamite. It may also be
    the plain dicts and lists that Orbax or Flax restore without a target.

    >>> import jax.numpy as jnp, optax, adamite.optax
    >>> w = jnp.ones(5000)
    >>> tx = adamite.optax.adam(0.1, state_bits=8)
    >>> convert_state(optax.adam(0.1).init(w), tx, w)[0].mu.dtype.name
    'int8'
    """
    ours: dict[int, tuple[Optimizer, Tree, Any]] = {}

    def note(optimizer: Optimizer, given: Tree, state: Any) -> None:
        ours[id(state)] = optimizer, given, state

    token = INIT_WATCHER.set(note)
    try:
        fresh = tx.init(params)
    finally:
        INIT_WATCHER.reset(token)
    source = _Source(saved)

    def converted(path: Any, x: Any) -> Any:
        if id(x) in ours:
            return _OneOptimizer(source, _keys(path), *ours[id(x)]).converted()
        return source.like(_keys(path), x)

    state = jax.tree.map_with_path(converted, fresh, is_leaf=lambda x: id(x) in ours)
    source.check_all_taken()
    return state


def _keys(path: Any) -> Keys:
    """An index, an attribute and a key look alike, as they do in a checkpoint."""
    return tuple(jax.tree_util.keystr((key,), simple=True) for key in path)


class _Source:
    """The saved arrays, each of which has to be taken."""

    def __init__(self, saved: Any) -> None:
        self._left = {_keys(path): x for path, x in jax.tree.leaves_with_path(saved)}

    def get(self, *keys: str) -> Array:
        x = self._left.pop(keys, None)
        return None if x is None else jnp.asarray(x)

    def like(self, keys: Keys, model: Any) -> Any:
        if keys not in self._left:
            raise ValueError(f"the saved state has no {'/'.join(keys)}")
        x = self._left.pop(keys)
        if jnp.shape(x) != jnp.shape(model):
            raise ValueError(
                f"{'/'.join(keys)} was saved with shape {jnp.shape(x)}, not {jnp.shape(model)}"
            )
        return _placed(x, model)

    def has(self, *keys: str) -> bool:
        return keys in self._left

    def check_all_taken(self) -> None:
        # optax's `inject_hyperparams` takes these options for hyperparameters.
        lost = ["/".join(keys) for keys in self._left if not "".join(keys).endswith("_bits")]
        if lost:
            raise ValueError(f"the transformation has no place for the saved {', '.join(lost[:3])}")


def _placed(x: Any, model: Any) -> Any:
    if not isinstance(model, jax.Array):
        return x
    x = jnp.asarray(x, model.dtype)
    is_committed = not isinstance(model, jax.core.Tracer) and model.committed
    return jax.device_put(x, model.sharding) if is_committed else x


class _OneOptimizer:
    """The state of one of our optimizers, which was saved under `prefix`."""

    def __init__(
        self, source: _Source, prefix: Keys, optimizer: Optimizer, params: Tree, fresh: Any
    ) -> None:
        self._source, self._prefix, self._optimizer = source, prefix, optimizer
        self._params, self._fresh, links = params, fresh, optimizer.links
        has_own_count = any(_keys(path) == ("count",) for path, _ in links.paths)
        self._is_format_1 = source.has(*prefix, "count") and not has_own_count
        self._extra = prefix if self._is_format_1 else (*prefix, links.extra_key)
        self._fields = {
            name: (*prefix, *_keys(path))
            for name, (path, _) in zip(links.names, links.paths, strict=True)
            if not self._is_format_1
        }
        self._scales_taken = 0

    def converted(self) -> Any:
        optimizer, source = self._optimizer, self._source
        paths, tree = jax.tree.flatten_with_path(self._params)
        programs = [optimizer.storage.chosen(weight, path) for path, weight in paths]
        states = [
            self._leaf(path, x, each) for (path, x), each in zip(paths, programs, strict=True)
        ]
        contents = optimizer.gathered(tree, programs, states)

        step = source.get(*self._extra, "count" if self._is_format_1 else "step")
        for name, zero in contents.counts.items():
            saved = source.like(self._fields[name], zero) if name in self._fields else step
            contents.counts[name] = zero if saved is None else saved
        for name in optimizer.rule.shared:
            contents.arrays[name] = source.like(self._field(name), contents.arrays[name])
        for name in optimizer.links.constants:
            source.get(*self._field(name))  # the transformation's own takes its place
        checksums = source.get(*self._extra, "checksums")
        if jax.tree.map(jnp.shape, checksums) == jax.tree.map(jnp.shape, contents.checksums):
            contents = contents._replace(checksums=checksums)
        return jax.tree.map(_placed, optimizer.links.write(contents), self._fresh)

    def _field(self, name: str) -> Keys:
        return self._fields.get(name, (*self._extra, "arrays", name))

    def _leaf(self, path: Any, weight: Array, program: Program) -> dict[str, Array]:
        rule = program.rule

        def get(name: str) -> Array:
            return self._source.get(*self._field(name), *_keys(path))

        names = [*array_names(*rule.forms), "residual"]
        state = {name: x for name in names if (x := get(name)) is not None}
        state = self._optimizer.storage.used(weight.shape, state)
        if self._is_format_1:
            state |= _codes_of_format_1(program, get)
            if getattr(rule, "lr_before_momentum", False) and "momentum_buffer" in state:
                state["momentum_buffer"] = -state["momentum_buffer"]  # optax's has the other sign
        elif any(storage.is_codes(state.get(slot.name, weight)) for slot in rule.slots):
            scales = self._source.get(*self._extra, "scales", str(self._scales_taken))
            state |= {} if scales is None else {"scales": scales}
            self._scales_taken += 1

        reader = replace(self._optimizer.storage, residual_bits=0 if self._is_format_1 else None)
        found = reader.found(weight, weight, state, path)
        new = _recoded(found, program, weight, state, reader.complex_slots(program, weight))
        return new | {
            k: state[k].real for k in (*rule.scalars, *(line.name for line in rule.line_slots))
        }


def _codes_of_format_1(program: Program, get: Callable[[str], Array]) -> dict[str, Array]:
    """It has an array under each operand's name."""
    state, scales = {}, []
    for slot in program.slots:
        if (codes := get(name := f"{slot.name}_codes")) is not None:
            format = found_in({name: codes.dtype.name}, slot)
            state[slot.name] = codes
            scales += [get(operand.name) for operand in format.operands(slot)[1:]] if format else []
    return state | ({"scales": jnp.stack(scales)} if scales else {})


def _recoded(
    found: Program, wanted: Program, weight: Array, state: Arrays, is_complex: Sequence[str]
) -> dict[str, Array]:
    values, residual = storage.decoded(found, weight, state)
    if residual is not None:
        residual = resized(residual, found.residual_bits, wanted.residual_bits)
    new = storage.encoded(wanted, weight, is_complex, values, residual)
    if wanted.blocked and found.formats == wanted.formats:  # to encode them again would add noise
        new |= {name: x for name, x in state.items() if name != "residual"}
    return new
