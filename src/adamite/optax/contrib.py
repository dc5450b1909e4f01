"""optax.contrib, with our optimizers in place of its own."""

from typing import Any

import optax

from adamite.optax.family import adopt
from adamite.optax.orthogonal import muon
from adamite.optax.relatives import ademamix, prodigy, schedule_free_adamw

__all__ = ["ademamix", "adopt", "muon", "prodigy", "schedule_free_adamw"]
__all__ += sorted({name for name in dir(optax.contrib) if name[0] != "_"} - {*__all__})


def __getattr__(name: str) -> Any:
    if name.startswith("_"):
        raise AttributeError(name)
    return getattr(optax.contrib, name)
