"""optax.contrib, with our optimizers in place of its own."""

from typing import Any

import optax

from adamite.optax.family import adopt

__all__ = sorted({adopt.__name__, *(k for k in dir(optax.contrib) if k[0] != "_")})


def __getattr__(name: str) -> Any:
    if name.startswith("_"):
        raise AttributeError(name)
    return getattr(optax.contrib, name)
