"""optax's schedules, with our `inject_hyperparams`."""

from typing import Any

import optax

from adamite.optax.injection import inject_hyperparams

__all__ = sorted({inject_hyperparams.__name__, *(k for k in dir(optax.schedules) if k[0] != "_")})


def __getattr__(name: str) -> Any:
    if name.startswith("_"):
        raise AttributeError(name)
    return getattr(optax.schedules, name)
