"""Drop-in replacements for optax's optimizers. Every other name is optax's own."""

from typing import Any

import optax

from adamite.optax.family import (
    adagrad,
    adam,
    adamax,
    adamw,
    adopt,
    amsgrad,
    lamb,
    lion,
    nadam,
    radam,
    rmsprop,
    sgd,
)
from adamite.optax.packing import packed
from adamite.optax.transformation import State, Transformation

__all__ = [
    "State",
    "Transformation",
    "adagrad",
    "adam",
    "adamax",
    "adamw",
    "adopt",
    "amsgrad",
    "lamb",
    "lion",
    "nadam",
    "packed",
    "radam",
    "rmsprop",
    "sgd",
]


def __getattr__(name: str) -> Any:
    if name.startswith("_"):
        raise AttributeError(name)
    return getattr(optax, name)
