"""Lets `update` keep small steps to half-precision weights, under optax's own `apply_updates`.

The program computes the new weight and its residual, as for a whole step. The update is then chosen
so that adding it lands on that weight. Later links of a chain may change the update, and the user
may change the weight. So a residual counts only while the weight is the one that was expected.
Where it is not, the update is the plain one, as in optax.
"""

from typing import Any

import jax.numpy as jnp
from jax import lax

from adamite.formats.half import HALF
from adamite.formats.noise import NEAREST
from adamite.ops import Array
from adamite.optax import sharding
from adamite.optax.arrays import XP

_JUST_OVER_HALF = 9 / 16


def update_towards(target: Array, weight: Array, plain: Array, dtype: Any) -> Array:
    """An update that takes `weight` to `target`, and is near the `plain` one."""
    distance = target.astype("float32") - weight.astype("float32")
    # The least that moves a weight by one place is, on average, what a link that scales it needs.
    update = _rounded(distance, dtype)
    for nearer in (_rounded(x, dtype) for x in (_JUST_OVER_HALF * distance, plain)):
        update = jnp.where(_bits(applied(weight, nearer)) == _bits(target), nearer, update)
    return update


def applied(weight: Array, update: Array) -> Array:
    return (weight + update).astype(weight.dtype)


def _rounded(x: Array, dtype: Any) -> Array:
    """In integers, as XLA may skip a cast to half precision that is followed by arithmetic."""
    if dtype.name not in HALF:
        return x.astype(dtype)
    return XP.bitcast(HALF[dtype.name].encode(XP, x, NEAREST)[0].astype("int16"), dtype.name)


def _bits(x: Array) -> Array:
    return lax.bitcast_convert_type(x, "int16")


def checksum(weight: Array, last: Array) -> Array:
    """For a residual that has no room to say which weight it is for. It is never zero."""
    bits = _bits(weight).astype("int32")
    return sharding.summed_like(jnp.sum(bits * bits, dtype="int32"), last) | 1


def if_expected(residual: Array, weight: Array, last: Array) -> Array:
    """A `last` checksum of zero says that no `update` has made this residual."""
    return jnp.where((last == 0) | (last == checksum(weight, last)), residual, 0)
