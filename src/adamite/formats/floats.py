"""State kept as one float for each element."""

from collections.abc import Mapping
from dataclasses import dataclass

from adamite.formats.base import Format
from adamite.formats.half import HALF, widen
from adamite.formats.noise import Noise
from adamite.ops import Array, Operand, Ops, Slot

_RESOLUTION = {"float64": 2.0**-53, "float32": 2.0**-24, "bfloat16": 2.0**-6, "float16": 2.0**-9}


@dataclass(frozen=True)
class Floats(Format):
    """Half precision rounds stochastically: to nearest, v would never change."""

    dtype: str
    # Flushing subnormals would cut the derivative at zero, so differentiable steps do not.
    flush: bool = True

    @property
    def stochastic(self) -> bool:  # type: ignore[override]
        return self.dtype in HALF

    @property
    def largest(self) -> float:  # type: ignore[override]
        return 2.0**511 if self.dtype == "float64" else Format.largest

    @property
    def resolution(self) -> float:
        return _RESOLUTION[self.dtype]

    @classmethod
    def recognise(cls, slot: Slot, dtypes: Mapping[str, str]) -> Floats | None:
        return cls(dtypes[slot.name]) if slot.name in dtypes else None

    def operands(self, slot: Slot) -> tuple[Operand, ...]:
        return (Operand(slot.name, self.dtype, packed=slot.every > 1, every=slot.every),)

    def decode(self, xp: Ops, slot: Slot, stored: Mapping[str, Array], bound: Array) -> Array:
        value = widen(xp, stored[slot.name], self.dtype)
        # torch.optim lets a square overflow, and an average of infinity would become NaN.
        return xp.minimum(value, self.largest**2) if slot.squared else value

    def encode(
        self, xp: Ops, slot: Slot, value: Array, bound: Array, noise: Noise
    ) -> tuple[Array, ...]:
        wide = self.dtype == "float64"
        value = xp.cast(value, "float64" if wide else "float32")
        # A decaying average would stick at the smallest subnormal, where CPUs are slow.
        size, normal = value if slot.squared else abs(value), 2.0**-1022 if wide else 2.0**-126
        if self.dtype in HALF:
            return HALF[self.dtype].encode(xp, value, noise, rounds=size >= normal)[:1]
        return (xp.where(size < normal, 0.0, value) if self.flush else value,)
