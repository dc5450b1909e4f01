"""Reads and writes our state in the structure of optax's: a tuple of its chain's links."""

from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from adamite.ops import Array
from adamite.rules import Rule

Tree = Any

_SLOTS_OF_FIELD = {
    "mu": ("exp_avg", "grad_avg", "momentum_buffer"),
    "nu": ("exp_avg_sq", "exp_inf", "square_avg"),
    "nu_max": ("max_exp_avg_sq",),
    "trace": ("momentum_buffer",),
    "sum_of_squares": ("sum",),
    "v_row": ("row_var",),
    "v_col": ("col_var",),
    "v": ("variance",),
    "ema": ("exp_avg",),
    "m1": ("exp_avg",),
    "m2": ("exp_avg_slow",),
    "grad_sum": ("s",),
    "params0": ("p0",),
    "estim_lr": ("d",),
    "numerator_weighted": ("d_numerator",),
    "max_lr": ("lr_max",),
}
_COUNT_OF_FIELD = {"count_m2": "beta3", "step_count": "next_lr"}

FIRST_COUNT = {"next_lr": 1}
"""The counts that do not start from zero."""


class ExtraState(NamedTuple):
    """One more link, for what optax's have no place for.

    Each of `arrays` is a tree like the parameters, with None where a leaf has no such array, or a
    scalar for the whole optimizer. `scales` has an item for each leaf that is stored in blocks, and
    `checksums` for each that has a residual.
    """

    step: Array | None
    arrays: dict[str, Tree]
    scales: Sequence[Array]
    checksums: Array | None


class Contents(NamedTuple):
    """All of a state. `counts` has any "step" first, then those of schedules under their names."""

    counts: dict[str, Array]
    arrays: dict[str, Tree]
    scales: Sequence[Array] = ()
    checksums: Array | None = None
    extended: bool = False


def array_names(*forms: Rule) -> list[str]:
    """Of what these rules keep for each leaf."""
    kept = (name for rule in forms for name, *_ in (*rule.slots, *rule.line_slots))
    return [*dict.fromkeys(kept), *forms[0].scalars]


@cache
def placeholder() -> Any:
    """What `optax.tree_map_params` gives to `init`, to find the trees that are like parameters."""
    seen: list[Any] = []
    optax.tree_map_params(seen.append, id, None)
    return seen[0]


class Links:
    """`twin` is optax's own optimizer, if it has one for this rule.

    `constants` are the values of its fields that never change. If its state is not a chain's,
    `extended` is a type that has the same fields, and then one for an `ExtraState`.
    """

    def __init__(
        self,
        rule: Rule,
        twin: Any,
        constants: Mapping[str, Array] | None = None,
        extended: Any = None,
    ) -> None:
        self._skeleton: Any = jax.eval_shape(twin.init, placeholder()) if twin else ()
        self.paths, self._tree = jax.tree.flatten_with_path(
            self._skeleton, lambda x: isinstance(x, type(placeholder()))
        )
        self.constants, self._extended = constants or {}, extended
        self.extra_key = "extra" if extended else str(len(self))
        self.counts: list[str] = []
        self.names: list[str] = []
        kept = {*array_names(*rule.forms), *rule.shared, *self.constants}
        for path, _ in self.paths:
            if (field := path[-1].name) == "count" or field in _COUNT_OF_FIELD:
                self.counts.append(name := _COUNT_OF_FIELD.get(field) or self._counted_by(path))
            else:
                # RMSprop's mu is its grad_avg, although it may have a momentum_buffer too.
                name = next(x for x in _SLOTS_OF_FIELD.get(field, (field,)) if x in kept)
            self.names.append(name)

    def _counted_by(self, path: Sequence[Any]) -> str:
        """What the count at this path is for: the "step", or a schedule."""
        chain = self._skeleton
        for key in path[:-1]:
            if hasattr(key, "name"):
                chain = getattr(chain, key.name)
            elif isinstance(chain[key.idx], optax.ScaleByScheduleState):
                return "lr"
            elif isinstance(chain[key.idx], optax.EmaState):
                return "averaged"
            else:
                return "weight_decay" if key.idx else "step"
        return "step"

    def __len__(self) -> int:
        return len(self._skeleton)

    def _with_extra(self, links: Sequence[Any], extra: Any) -> tuple[Any, ...]:
        return self._extended(*links, extra) if self._extended else (*links, extra)

    def outline(self, extended: bool) -> tuple[Any, ...]:
        """For `tree_map_params`. To it, all of the extra link is one value that is no parameter."""
        return self._with_extra(self._skeleton, 0) if extended else self._skeleton

    def read(self, state: Sequence[Any]) -> Contents:
        try:
            links = tuple(state[: len(self)])
            found = self._tree.flatten_up_to(
                self._skeleton._make(links) if self._extended else links
            )
            (extra,) = state[len(self) :] or [ExtraState(None, {}, (), None)]
            step, arrays = extra.step, dict(zip(self.names, found, strict=True)) | extra.arrays
        except (ValueError, TypeError, KeyError, AttributeError) as error:
            raise ValueError(
                "this state does not have the optimizer's structure. For one that an older adamite "
                "made, or that was restored as plain dicts, call adamite.optax.convert_state"
            ) from error
        counts = {name: arrays.pop(name) for name in self.counts}
        counts |= {} if step is None else {"step": step}
        arrays = {name: x for name, x in arrays.items() if name not in self.constants}
        return Contents(counts, arrays, extra.scales, extra.checksums, len(state) > len(self))

    def write(self, contents: Contents) -> tuple[Any, ...]:
        # Copies, as a state may be donated.
        rest = contents.counts | contents.arrays | jax.tree.map(jnp.copy, dict(self.constants))
        links = self._tree.unflatten([rest.pop(name) for name in self.names])
        step = rest.pop("step", None)
        extra = ExtraState(step, rest, tuple(contents.scales), contents.checksums)
        return self._with_extra(links, extra) if contents.extended else links
