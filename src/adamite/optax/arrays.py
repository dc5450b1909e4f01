"""`Ops` on JAX's arrays."""

import jax
import jax.numpy as jnp
from jax import lax

from adamite.engines.portable.arrays import ArrayOps
from adamite.ops import Array
from adamite.spec import Dims


class JaxOps(ArrayOps):
    def sqrt(self, x: Array) -> Array:
        return jnp.sqrt(x)

    def exp(self, x: Array) -> Array:
        return jnp.exp(x)

    def expm1(self, x: Array) -> Array:
        return jnp.expm1(x)

    def upload(self, x: Array, like: Array) -> Array:
        return self.cast(x, x.dtype.name)

    def where(self, condition: Array, a: Array, b: Array) -> Array:
        return jnp.where(condition, a, b)

    def cast(self, x: Array, dtype: str) -> Array:
        return jnp.asarray(x, jax.dtypes.canonicalize_dtype(dtype))

    def bitcast(self, x: Array, dtype: str) -> Array:
        return lax.bitcast_convert_type(x, dtype)

    def dtype(self, x: Array) -> str:
        return str(x.dtype.name)

    def block_max(self, x: Array) -> Array:
        return x.max(-1, keepdims=True)

    def block_min(self, x: Array) -> Array:
        return x.min(-1, keepdims=True)

    def maximum(self, a: Array, b: Array) -> Array:
        return jnp.maximum(a, b)

    def minimum(self, a: Array, b: Array) -> Array:
        return jnp.minimum(a, b)

    def real(self, x: Array) -> Array:
        return jnp.stack([x.real, x.imag], -1) if jnp.iscomplexobj(x) else x

    def permute(self, x: Array, order: Dims) -> Array:
        return x.transpose(order)

    def padded(self, x: Array, length: int) -> Array:
        return jnp.pad(x, (0, length - len(x)))

    def positions(self, start: int, shape: Dims, like: Array) -> Array:
        position = jnp.zeros((), "int32")
        for dim, length in enumerate(shape):
            position = position * length + lax.broadcasted_iota("int32", shape, dim)
        return position + start

    def broadcast(self, x: Array, shape: Dims) -> Array:
        return jnp.broadcast_to(x, shape)

    def reduce_dims(self, op: str, x: Array, dims: Dims) -> Array:
        x = self.cast(x, "float64")
        return (
            x.max(dims, keepdims=True, initial=-jnp.inf)
            if op == "max"
            else x.sum(dims, keepdims=True)
        )


XP = JaxOps()
