"""Reads and checks a group's options."""

from collections.abc import Container, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from math import inf, nextafter
from numbers import Integral
from typing import Any, Literal

import numpy as np

from adamite.formats.choice import check_width
from adamite.formats.noise import restarts_for
from adamite.ops import Array
from adamite.program import Decay, hyperparameters
from adamite.rules import Rule
from adamite.spec import Settings

StateBits = Literal[4, 8, 16, 32] | None
ResidualBits = Literal[0, 8, 16] | None
EngineName = Literal["portable"] | None

OWN = (
    "eps_root",
    "max_grad_norm",
    "skip_nonfinite",
    "ema_decay",
    "lazy",
    "state_bits",
    "residual_bits",
    "cautious",
    "cautious_decay",
    "engine",
)
"""The keyword-only options that adamite adds. None means that one is not set."""

EXECUTION = ("foreach", "fused", "capturable", "differentiable", "use_triton")
GLOBAL = ("max_grad_norm", "skip_nonfinite")
RECEIVERS_OWN = ("state_bits", "residual_bits", "engine")
"""The options that a load leaves as they are."""

OWN_STORAGE = ("state_bits", "residual_bits", "ema_decay")
"""The options that add to torch.optim's state, or change its form."""

_WORDS = {"true": True, "false": False, "none": None, "null": None}
_PLAIN = frozenset((float, int, bool, str, type(None)))
_PLUMBING = frozenset(("self", "params", "options", "__class__"))
_BUILT_IN = _PLAIN | {tuple, list, dict}
_FINITE, _UNDER_ONE = nextafter(inf, 0), nextafter(1, 0)
_ANY = -_FINITE, _FINITE, "finite"
_NOT_NEGATIVE = 0.0, _FINITE, "finite and not negative"
_FRACTION = 0.0, _UNDER_ONE, "at least 0 and less than 1"
_RANGES = {
    "beta1": _FRACTION,
    "beta2": _FRACTION,
    "beta3": (0.0, 1.0, "between 0 and 1"),
    "d0": (nextafter(0, 1), _FINITE, "positive and finite"),
    "growth_rate": (nextafter(0, 1), inf, "positive"),
    "r": _ANY,
    "ema_decay": _FRACTION,
    "alpha": (0.0, 1.0, "between 0 and 1"),
    "dampening": (0.0, 1.0, "between 0 and 1"),
    "beta2_decay": (-_FINITE, 0.0, "at most 0"),
    "d": (nextafter(0, 1), inf, "positive"),
    "max_grad_norm": (nextafter(0, 1), inf, "positive"),
}
_OPTIONAL = ("eps_root", "first_lr")
_STEERED = ("lr", "weight_decay", "momentum", "dampening", "beta1", "lr_decay", "momentum_decay")
"""Only a constructor limits these, as in torch: schedulers round and overshoot past zero."""

# PyTorch's words, which people search for and tests match.
_LABELS = {
    "lr": "learning rate",
    "eps": "epsilon value",
    "beta1": "beta parameter at index 0",
    "beta2": "beta parameter at index 1",
}
_HINTS = {
    "eps1": " (epsilon1 should be >= 0)",
    "beta2_decay": " (beta2_decay should be <= 0)",
    "d": " (in torch: Clipping threshold d should be >= 1)",
}
_SPELLINGS = {
    "beta1": "betas[0]",
    "beta2": "betas[1]",
    "eps1": "eps[0]",
    "eps2": "eps[1]",
    "mix": "alpha",
}
FLAGS = (
    "amsgrad",
    "maximize",
    "nesterov",
    "centered",
    "decoupled_weight_decay",
    "lazy",
    "skip_nonfinite",
    "cautious",
    "cautious_decay",
)


def rules_by_name() -> dict[str, type[Rule]]:
    found: list[Any] = [Rule]
    for rule in found:
        found += rule.__subclasses__()
    return {rule.__name__: rule for rule in found}


def rule_of(group: Mapping[str, Any], default: type[Rule]) -> type[Rule]:
    if (name := group.get("update_rule")) is None:
        return default
    if not isinstance(name, str) or (rule := rules_by_name().get(name)) is None:
        raise ValueError(f"update_rule must be the name of a rule, not {name!r}")
    return rule


def read(
    rule_type: type[Rule], group: Mapping[str, Any], strict: bool = False
) -> tuple[Settings, dict[str, Array]]:
    """A group's settings, and its hyperparameters: floats, or tensors as they were given.

    `strict` is for a constructor's arguments. Otherwise it refuses only what has no step.
    """
    rule_type = rule_of(group, rule_type)
    given = {**rule_type.shared, **group}
    given |= rule_type.spelled(given)
    if "update_rule" in given and (missing := {*rule_type.numbers} - {*given, *_OPTIONAL}):
        names = sorted(_SPELLINGS.get(name, name) for name in missing)
        raise ValueError(f"a group with update_rule {rule_type.__name__!r} needs {names}")
    if given.get("eps_root") and "eps_root" not in rule_type.numbers:
        raise ValueError(f"{rule_type.__name__} takes no square root, so it has no eps_root")
    for flag in FLAGS:
        if given.get(flag) not in (None, False, True):
            raise TypeError(f"{flag} must be True or False, not {given[flag]!r}")
    averaged, clips = given.get("ema_decay") is not None, given.get("max_grad_norm") is not None
    given["ema_decay"] = given["ema_decay"] if averaged else 0.0
    given["max_grad_norm"] = given["max_grad_norm"] if clips else inf
    numbers = {name: given.get(name, 0.0) for name in hyperparameters(rule_type)}
    for name, value in numbers.items():
        low, high, _ = _RANGES.get(name, _NOT_NEGATIVE)
        if type(value) is not float or not low <= value <= high:
            if name not in rule_type.shared:
                numbers[name] = number(name, value, strict, rule_type.corrected_by)
            elif not hasattr(value, "numel"):
                numbers[name] = float(value)
    numbers["direction"] = -1.0 if given.get("maximize") else 1.0

    rule = with_caution(
        rule_type.from_options(given), given.get("cautious"), given.get("cautious_decay")
    )
    if strict:
        rule.check_options(given)
    check_width(rule.slots, given.get("state_bits"))
    for slot in rule.slots:
        if slot.initial in given:
            number(slot.initial, given[slot.initial])
    decoupled = given.get("decoupled_weight_decay") or rule.cautious_decay
    decay: Decay = rule.decay or ("decoupled" if decoupled else "coupled")
    decays = not isinstance(numbers["weight_decay"], float) or numbers["weight_decay"] != 0
    lazy = rule.lazy if given.get("lazy") is None else bool(given["lazy"])
    if lazy and rule.forms[-1].line_slots:
        raise ValueError(f"{rule_type.__name__} averages over whole rows, so it cannot be lazy")
    if lazy and not rule.can_be_lazy:
        raise ValueError(f"{rule_type.__name__} moves every weight at each step: it cannot be lazy")
    settings = Settings(
        rule,
        decay if decays else None,
        *storage(given),
        restarts_for(slowest_decay(numbers), lazy),
        averaged,
        clips or bool(given.get("skip_nonfinite")),
        lazy,
        bool(given.get("differentiable")),
        bool(given.get("capturable", True)),  # an optimizer with no such option always is
        is_portable(given.get("engine")),
        bool(given.get("capturable") or given.get("fused")),
    )
    return settings, numbers


def is_portable(engine: object) -> bool:
    if engine not in (None, "portable"):
        raise ValueError(f"engine must be None or 'portable', not {engine!r}")
    return engine is not None


def with_caution[R: Rule](rule: R, cautious: object, cautious_decay: object) -> R:
    if not (cautious or cautious_decay):
        return rule
    if not rule.keeps_momentum:
        raise ValueError(f"{type(rule).__name__} keeps no first moment, so it cannot be cautious")
    return replace(rule, cautious=bool(cautious), cautious_decay=bool(cautious_decay))


def slowest_decay(numbers: Mapping[str, Any]) -> float:
    """The largest share of itself that a slot keeps at a step, or 1 if that is not known."""
    names = "beta1", "beta2", "beta3", "alpha", "momentum"
    decays = [numbers[name] for name in names if name in numbers]
    return max((x if isinstance(x, float | int) else 1.0 for x in decays), default=1.0)


def number(
    name: str, value: Any, strict: bool = True, corrected_by: Container[str] = ("beta1", "beta2")
) -> Array:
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
    if not strict and not low <= checked <= high:
        if name in ("beta1", "beta2") and abs(checked) == 1:
            if name not in corrected_by:
                return result
        elif name in _STEERED:
            low, high, wanted = _ANY
    if not low <= checked <= high:
        raise ValueError(
            f"Invalid {_LABELS.get(name, name + ' value')}: {value}. "
            f"{_SPELLINGS.get(name, name)} must be {wanted}{_HINTS.get(name, '')}"
        )
    return result


def initial_values(rule: Rule, group: Mapping[str, Any]) -> dict[str, float | str]:
    """What each slot starts from: a number, or "weight"."""
    return {
        slot.name: "weight" if slot.initial == "weight" else float(group.get(slot.initial or "", 0))
        for slot in rule.slots
    }


def storage(group: Mapping[str, Any]) -> tuple[int | None, int]:
    """A group's `state_bits` and `residual_bits`."""
    state_bits = _choice("state_bits", group.get("state_bits"), (None, 32, 16, 8, 4))
    kept = group.get("residual_bits")
    return state_bits, 8 if kept is None else _choice("residual_bits", kept, (0, 8, 16))


def _choice(name: str, value: Any, allowed: tuple[int | None, ...]) -> Any:
    if isinstance(value, bool) or value not in allowed:
        raise ValueError(f"{name} must be one of {allowed}, not {value!r}")
    return value and int(value)


def _disagreement(groups: Sequence[Mapping[str, Any]]) -> tuple[str, list[float]] | None:
    for name in GLOBAL if len(groups) > 1 else ():
        # One tensor is not read, as it may be on a device.
        given = {id(value): value for value in (group.get(name) for group in groups)}
        if len(given) > 1 and len(values := {float(x or 0) for x in given.values()}) > 1:
            return name, sorted(values)
    return None


def agree(groups: Sequence[Mapping[str, Any]]) -> bool:
    return _disagreement(groups) is None


def check_agreement(groups: Sequence[Mapping[str, Any]]) -> None:
    if found := _disagreement(groups):
        raise ValueError(
            f"{found[0]} applies to all groups at once, but they have {found[1]}. "
            "Pass it to the optimizer"
        )


def plain(value: Any) -> Any:
    """An option, with Python's own numbers and containers for those of other libraries."""
    if type(value) in _PLAIN or hasattr(value, "numel"):
        return value
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    if isinstance(value, Mapping):
        return {plain(key): plain(item) for key, item in value.items()}
    if isinstance(value, str):
        return str.__str__(value)
    if isinstance(value, Sequence) and not isinstance(value, bytes):
        return (list if isinstance(value, list) else tuple)(map(plain, value))
    if isinstance(value, Integral):
        return int(value)
    return float(value) if hasattr(value, "__float__") else value


def make_plain(group: dict[str, Any], skip: str) -> None:
    for name, value in group.items():
        if type(value) in _PLAIN or name == skip:
            continue
        if type(value) not in (tuple, list) or not _PLAIN.issuperset(map(type, value)):
            group[name] = plain(value)


def without_configs(given: dict[str, Any]) -> dict[str, Any]:
    """Options without a configuration library's containers, which refer to the whole of it."""
    return {
        name: plain(value)
        if type(value) not in _BUILT_IN and isinstance(value, Sequence | Mapping)
        else value
        for name, value in given.items()
    }


def from_text(given: Mapping[str, Any]) -> dict[str, Any]:
    """Options with their numbers, pairs and flags read, where a command line gave them as text."""
    return {name: _read_text(x) if name not in _PLUMBING else x for name, x in given.items()}


def _read_text(value: Any) -> Any:
    if type(value) in (list, tuple) and any(isinstance(x, str) for x in value):
        return type(value)(map(_read_text, value))
    if not isinstance(value, str):
        return value
    if (text := value.strip().lower())[:1] in ("(", "[") and text[-1] in ")]":
        parts = filter(None, map(str.strip, text[1:-1].split(",")))
        return (tuple if text[0] == "(" else list)(map(_read_text, parts))
    for read in (_WORDS.__getitem__, int, float):
        with suppress(KeyError, ValueError):
            return read(text)
    return value


def defaults_from(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """An optimizer's defaults, from the `locals()` of its constructor.

    Our own options appear only when set, so that checkpoints otherwise have torch's keys.
    """
    more = arguments.get("options", {})
    for name in more.keys() - OWN if more else ():
        raise TypeError(f"{type(arguments['self']).__name__} has no option {name!r}")
    given = from_text({**arguments, **more}).items()
    return without_configs(
        {k: v for k, v in given if k not in _PLUMBING and not (v is None and k in OWN)}
    )


def without_unset(arguments: Mapping[str, Any], name: str) -> dict[str, Any]:
    """For an option that torch's class lacks, and that its checkpoints should lack too."""
    given = from_text(arguments).items()
    return {key: value for key, value in given if key != name or value is not None}


def first_rate(lr: Any, wanted: object) -> dict[str, float]:
    """The option by which Lion's decay can be made independent of the rate's size."""
    if not _read_text(wanted):
        return {}
    if (first := float(lr(0) if callable(lr) else lr)) <= 0:
        raise ValueError("decoupled_weight_decay divides by the first lr, which must be positive")
    return {"first_lr": first}


def beta_from_half_life(half_life: float, batch_size: float = 1) -> float:
    """The β under which a sample's weight halves in `half_life` samples.

    >>> beta_from_half_life(1000, batch_size=500)
    0.7071067811865476
    """
    for name, value in (("half_life", half_life), ("batch_size", batch_size)):
        if not 0 < value < inf:
            raise ValueError(f"{name} must be positive and finite, not {value}")
    return float(0.5 ** (batch_size / half_life))
