"""Measures one parameter for a report. It works on copies, so the run does not change."""

from collections.abc import Mapping
from math import inf, isfinite, nan, prod
from typing import Any

import numpy as np

from adamite.core import options
from adamite.core.convert import portable
from adamite.core.host import Host
from adamite.core.plan import Plan
from adamite.core.report import ParameterReport
from adamite.core.state import FoundState
from adamite.core.stepper import Stepper
from adamite.formats.blocks import Blocks
from adamite.formats.floats import Floats
from adamite.ops import FLOATS, ITEMSIZE, Array
from adamite.spec import Settings

_ALONE = dict.fromkeys((*options.OWN_STORAGE, *options.GLOBAL, *options.EXECUTION, "fsdp_in_use"))
"""What is off for the trial step of one parameter."""


def measure(
    label: str, found: FoundState, settings: Settings, gradient: Array, scale: float
) -> ParameterReport:
    """`gradient` has been checked, or is None. Clipping would multiply it by `scale`."""
    host, entry, weight = found.host, found.entry, found.host.plain(found.parameter)
    views = found.check()
    decoded = portable(found) if entry else {}
    wide = {key: host.plain(x) for key, x in decoded.items() if _is_float(host, x)}
    sizes = {key: norm(host, x) for key, x in ({"weight": weight} | wide).items()}
    if gradient is not None:
        sizes["gradient"] = norm(host, gradient)
    size, not_finite = sizes.get("gradient"), tuple(k for k, x in sizes.items() if not isfinite(x))

    rule, step = settings.rule, float(wide.get("step", 0))
    if gradient is None and step > 0 and rule.recalls_gradients:
        # With m for the gradient and the count set back, a step is all but the last one.
        gradient, scale, wide["step"] = wide["exp_avg"], 1.0, wide["step"] - 1
        beta2 = float(rule.spelled(found.options)["beta2"])
        size = norm(host, host.sqrt(host.real(wide["exp_avg_sq"]))) / (1 - beta2**step) ** 0.5
        gradient = -gradient if found.options.get("maximize") else gradient
    ratio = None
    if gradient is not None and found.view.size and found.options.get("train_mode", True):
        moved = nan if not_finite else _trial_step(found, weight, gradient, wide, scale)
        ratio = moved / sizes["weight"] if sizes["weight"] else moved and moved * inf

    engine = host.engine_for(found.parameter, settings, found.program)
    return ParameterReport(
        label,
        "portable" if engine == "whole" else engine,
        _format(found),
        sum(view.size * ITEMSIZE[view.dtype] for view in views.values()),
        _torch_elements(found) * ITEMSIZE[found.view.dtype] * bool(entry),
        size,
        ratio,
        not_finite,
    )


def _is_float(host: Host, x: Any) -> bool:
    return isinstance(x, host.array_type) and host.dtype(x) in FLOATS


def norm(host: Host, x: Array) -> float:
    """The 2-norm, which is finite if all elements are."""
    values = host.entries(x)[1] if host.is_sparse(x) else host.real(host.plain(x))
    if not prod(values.shape):
        return 0.0
    with np.errstate(all="ignore"):
        largest = float(abs(values).max())
        if not 0 < largest < inf:
            return largest
        return largest * float(((values / largest) ** 2).sum()) ** 0.5


def _trial_step(
    found: FoundState, weight: Array, gradient: Array, state: Mapping[str, Array], scale: float
) -> float:
    """How far a step would move the weight."""
    host, moved = found.host, found.host.copy(weight)
    group = {**found.options, **_ALONE, "params": [moved], "param_names": [""]}
    group["engine"], rule = "portable", type(found.program.rule)
    copies = {host.key(moved, "parameter ''"): {k: host.copy(x) for k, x in state.items()}}
    gradient = gradient if host.is_sparse(gradient) else host.plain(gradient)
    Stepper(host, rule).step(
        [group], copies, lambda _: [gradient], lambda: Plan(host, rule, [group]), scale
    )
    return norm(host, moved - weight)


def _format(found: FoundState) -> str:
    formats = (found.formats or found.program.slots).values()
    names = [
        each.dtype if isinstance(each, Floats) else "8-bit" if isinstance(each, Blocks) else "4-bit"
        for each in formats
    ]
    more = {
        "factors": found.program.lines,
        "residual": found.program.residual_bits,
        "average": found.program.averaged,
    }
    return " + ".join([*dict.fromkeys(names), *filter(more.get, more)]) or "none"


def _torch_elements(found: FoundState) -> int:
    program, shape = found.program, found.view.shape
    whole = sum(-(-found.view.size // slot.every) for slot in program.rule.slots)
    return whole + sum(prod(line.shape(shape)) for line in program.lines)
