"""Reads and checks a group's options."""

from collections.abc import Mapping, Sequence
from math import inf, nextafter
from typing import Any, Literal, NamedTuple, TypedDict

from adamite.ops import Array
from adamite.program import Decay, hyperparameters
from adamite.rules import Rule


class Options(TypedDict, total=False):
    """The keyword-only options that adamite adds to every optimizer."""

    eps_root: float
    max_grad_norm: float | None
    skip_nonfinite: bool
    ema_decay: float | None
    lazy: bool
    state_bits: Literal[8, 16, 32] | None
    residual_bits: Literal[0, 8, 16]


OWN = tuple(Options.__annotations__)
GLOBAL = ("max_grad_norm", "skip_nonfinite")
STORAGE = ("state_bits", "residual_bits")

_FINITE, _UNDER_ONE = nextafter(inf, 0), nextafter(1, 0)
_NOT_NEGATIVE = 0.0, _FINITE, "finite and not negative"
_FRACTION = 0.0, _UNDER_ONE, "at least 0 and less than 1"
_RANGES = {
    "beta1": _FRACTION,
    "beta2": _FRACTION,
    "ema_decay": _FRACTION,
    "alpha": (0.0, 1.0, "between 0 and 1"),
    "dampening": (-_FINITE, _FINITE, "finite"),
    "max_grad_norm": (nextafter(0, 1), inf, "positive"),
}
# PyTorch's words, which people search for and tests match.
_LABELS = {
    "lr": "learning rate",
    "eps": "epsilon value",
    "beta1": "beta parameter at index 0",
    "beta2": "beta parameter at index 1",
}
_SPELLINGS = {"beta1": "betas[0]", "beta2": "betas[1]"}
_FLAGS = (
    "amsgrad",
    "maximize",
    "nesterov",
    "centered",
    "decoupled_weight_decay",
    "lazy",
    "skip_nonfinite",
)


class Settings(NamedTuple):
    """The options that decide which kernels run, and what state there is."""

    rule: Rule
    decay: Decay
    averaged: bool
    lazy: bool
    state_bits: int | None
    residual_bits: int
    differentiable: bool
    capturable: bool
    max_grad_norm: float | None
    skip_nonfinite: bool


def read(rule_type: type[Rule], group: Mapping[str, Any]) -> tuple[Settings, dict[str, Array]]:
    """A group's settings, and its hyperparameters: floats, or tensors as they were given."""
    given = dict(group)
    if "betas" in given:
        try:
            given["beta1"], given["beta2"] = given["betas"]
        except (TypeError, ValueError):
            raise ValueError(f"betas must be a pair of numbers, not {given['betas']!r}") from None
    if given.get("eps_root") and "eps_root" not in rule_type.numbers:
        raise ValueError(f"{rule_type.__name__} takes no square root, so it has no eps_root")
    for flag in _FLAGS:
        if given.get(flag) not in (None, False, True):
            raise TypeError(f"{flag} must be True or False, not {given[flag]!r}")
    averaged = given.get("ema_decay") is not None
    if not averaged:
        given["ema_decay"] = 0.0
    numbers = {name: number(name, given.get(name, 0.0)) for name in hyperparameters(rule_type)}
    numbers["direction"] = -1.0 if given.get("maximize") else 1.0

    rule = rule_type.from_options(given)
    for slot in rule.slots:
        if slot.initial in given:
            number(slot.initial, given[slot.initial])
    decay: Decay = "decoupled" if given.get("decoupled_weight_decay") else "coupled"
    decays = not isinstance(numbers["weight_decay"], float) or numbers["weight_decay"] != 0
    limit = given.get("max_grad_norm")
    settings = Settings(
        rule,
        decay if decays else None,
        averaged,
        bool(given.get("lazy", rule.lazy)),
        *storage(given),
        bool(given.get("differentiable")),
        bool(given.get("capturable", True)),  # an optimizer with no such option always is
        None if limit is None else float(number("max_grad_norm", limit)),
        bool(given.get("skip_nonfinite")),
    )
    return settings, numbers


def number(name: str, value: Any) -> Array:
    """Check one hyperparameter. A tensor on a device is not read, as that would wait for it."""
    result = checked = value
    if type(value) is not float:
        if hasattr(value, "numel"):
            if value.numel() != 1:
                raise ValueError(f"Tensor {_SPELLINGS.get(name, name)} must be 1-element")
            if not value.is_cpu:
                return value
            checked = value.item()
        elif hasattr(value, "__float__") and getattr(value, "size", 1) == 1:
            result = checked = float(value.item() if hasattr(value, "item") else value)
        else:
            raise TypeError(f"{_SPELLINGS.get(name, name)} must be a number, not {value!r}")
    low, high, wanted = _RANGES.get(name, _NOT_NEGATIVE)
    if not low <= checked <= high:
        raise ValueError(
            f"Invalid {_LABELS.get(name, name + ' value')}: {value}. "
            f"{_SPELLINGS.get(name, name)} must be {wanted}"
        )
    return result


def initial_values(rule: Rule, group: Mapping[str, Any]) -> dict[str, float]:
    """What each slot starts from."""
    return {slot.name: float(group.get(slot.initial or "", 0)) for slot in rule.slots}


def storage(group: Mapping[str, Any]) -> tuple[int | None, int]:
    """A group's `state_bits` and `residual_bits`."""
    state_bits = _choice("state_bits", group.get("state_bits"), (None, 32, 16, 8))
    return state_bits, _choice("residual_bits", group.get("residual_bits", 8), (0, 8, 16))


def _choice(name: str, value: Any, allowed: tuple[int | None, ...]) -> Any:
    if isinstance(value, bool) or value not in allowed:
        raise ValueError(f"{name} must be one of {allowed}, not {value!r}")
    return value and int(value)


def clip_ratio(limit: float, norm: Array) -> Array:
    """What clipping multiplies gradients by, if it is under 1. The margin is torch's."""
    return limit / (norm + 1e-6)


def check_agreement(groups: Sequence[Mapping[str, Any]]) -> None:
    for name in GLOBAL:
        if len(values := {float(group.get(name) or 0) for group in groups}) > 1:
            raise ValueError(
                f"{name} applies to all groups at once, but they have {sorted(values)}. "
                "Pass it to the optimizer"
            )


def defaults_from(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """An optimizer's defaults, from the `locals()` of its constructor.

    Our own options appear only when set, so that checkpoints otherwise have torch's keys.
    """
    options = arguments["options"]
    for name in options.keys() - OWN:
        raise TypeError(f"{type(arguments['self']).__name__} has no option {name!r}")
    plumbing = ("self", "params", "options", "__class__")
    named = {name: value for name, value in arguments.items() if name not in plumbing}
    return named | {name: value for name, value in options.items() if value is not None}


def beta_from_half_life(half_life: float, batch_size: float = 1) -> float:
    """The β under which a sample's weight halves in `half_life` samples.

    >>> beta_from_half_life(1000, batch_size=500)
    0.7071067811865476
    """
    for name, value in (("half_life", half_life), ("batch_size", batch_size)):
        if not 0 < value < inf:
            raise ValueError(f"{name} must be positive and finite, not {value}")
    return float(0.5 ** (batch_size / half_life))
