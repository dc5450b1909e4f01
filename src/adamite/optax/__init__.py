"""Drop-in replacements for optax's optimizers. Every other name is optax's own."""

from adamite.core.extras import require

require("optax", "jax", "optax")

import sys
from inspect import getmembers, ismodule
from typing import Any

import optax

from adamite.optax import contrib, schedules
from adamite.optax.apply import apply_gradients
from adamite.optax.contrib import ademamix, muon, prodigy, schedule_free_adamw
from adamite.optax.conversion import convert_state
from adamite.optax.family import (
    adafactor,
    adagrad,
    adam,
    adamax,
    adamaxw,
    adamw,
    adopt,
    amsgrad,
    lamb,
    lion,
    nadam,
    nadamw,
    radam,
    rmsprop,
    sgd,
)
from adamite.optax.injection import inject_hyperparams
from adamite.optax.links import ExtraState
from adamite.optax.packing import packed
from adamite.optax.transformation import State, Transformation

__all__ = [
    "ExtraState",
    "State",
    "Transformation",
    "adafactor",
    "adagrad",
    "adam",
    "adamax",
    "adamaxw",
    "adamw",
    "ademamix",
    "adopt",
    "amsgrad",
    "apply_gradients",
    "contrib",
    "convert_state",
    "inject_hyperparams",
    "lamb",
    "lion",
    "muon",
    "nadam",
    "nadamw",
    "packed",
    "prodigy",
    "radam",
    "rmsprop",
    "schedule_free_adamw",
    "schedules",
    "sgd",
]

# So that `from adamite.optax.losses import ...` works.
for _name, _module in getmembers(optax, ismodule):
    if _module.__name__ == f"optax.{_name}" and not _name.startswith("_"):
        sys.modules.setdefault(f"{__name__}.{_name}", _module)


def __getattr__(name: str) -> Any:
    if name.startswith("_"):
        raise AttributeError(name)
    return getattr(optax, name)
