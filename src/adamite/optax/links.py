"""Reads and writes our state in the structure of optax's: a tuple of its chain's links."""

from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import jax
import optax

from adamite.ops import Array
from adamite.rules import Rule

Tree = Any

_SLOTS_OF_FIELD = {
    "mu": ("exp_avg", "grad_avg"),
    "nu": ("exp_avg_sq", "exp_inf", "square_avg"),
    "nu_max": ("max_exp_avg_sq",),
    "trace": ("momentum_buffer",),
    "sum_of_squares": ("sum",),
    "v_row": ("row_var",),
    "v_col": ("col_var",),
    "v": ("variance",),
    "ema": ("exp_avg",),
}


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
    """`twin` is optax's own optimizer, if it has one for this rule."""

    def __init__(self, rule: Rule, twin: Any) -> None:
        self._skeleton = jax.eval_shape(twin.init, placeholder()) if twin else ()
        self.paths, self._tree = jax.tree.flatten_with_path(
            self._skeleton, lambda x: isinstance(x, type(placeholder()))
        )
        slots, self.counts, self.names = set(array_names(*rule.forms)), [], []
        for (link, *_, field), _ in self.paths:
            if field.name != "count":
                (name,) = slots.intersection(_SLOTS_OF_FIELD[field.name])
            elif isinstance(self._skeleton[link.idx], optax.ScaleByScheduleState):
                self.counts.append(name := "lr")
            elif isinstance(self._skeleton[link.idx], optax.EmaState):
                self.counts.append(name := "averaged")
            else:
                self.counts.append(name := "weight_decay" if link.idx else "step")
            self.names.append(name)

    def __len__(self) -> int:
        return len(self._skeleton)

    def outline(self, extended: bool) -> tuple[Any, ...]:
        """For `tree_map_params`. To it, all of the extra link is one value that is no parameter."""
        return (*self._skeleton, *[0] * extended)

    def read(self, state: Sequence[Any]) -> Contents:
        try:
            found = self._tree.flatten_up_to(tuple(state[: len(self)]))
            (extra,) = state[len(self) :] or [ExtraState(None, {}, (), None)]
            step, arrays = extra.step, dict(zip(self.names, found, strict=True)) | extra.arrays
        except (ValueError, TypeError, KeyError, AttributeError) as error:
            raise ValueError(
                "this state does not have the optimizer's structure. For one that an older adamite "
                "made, or that was restored as plain dicts, call adamite.optax.convert_state"
            ) from error
        counts = {name: arrays.pop(name) for name in self.counts}
        counts |= {} if step is None else {"step": step}
        return Contents(counts, arrays, extra.scales, extra.checksums, len(state) > len(self))

    def write(self, contents: Contents) -> tuple[Any, ...]:
        rest = contents.counts | contents.arrays
        links = tuple(self._tree.unflatten([rest.pop(name) for name in self.names]))
        step = rest.pop("step", None)
        extra = ExtraState(step, rest, tuple(contents.scales), contents.checksums)
        return (*links, extra) if contents.extended else links
