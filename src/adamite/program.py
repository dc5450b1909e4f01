"""One whole step on one element: decode, apply the rule, encode.

A `Program` joins a rule to its formats. Engines run programs, and name neither.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from types import SimpleNamespace as Values
from typing import Literal

from adamite.formats.base import Format, decode_slots, encode_slots
from adamite.formats.half import HALF, widen
from adamite.formats.noise import NEAREST, Noise
from adamite.ops import Array, Operand, Ops, Slot
from adamite.rules import Rule

Decay = Literal["coupled", "decoupled"] | None

_LARGEST_FLOAT = {"float32": 3.4028234663852886e38, "float64": 1.7976931348623157e308}


@dataclass(frozen=True)
class Program:
    rule: Rule
    formats: tuple[Format, ...]  # one for each of the rule's slots
    weight: str
    gradient: str
    decay: Decay = None
    residual_bits: int = 0
    averaged: bool = False
    masked: bool = False  # an operand "present" says which elements have a gradient
    restarts: int | None = None  # of the rounding noise
    scalar_dtypes: tuple[tuple[str, str], ...] = ()  # of those that are not stored as float64

    @property
    def precision(self) -> str:
        """The dtype of the arithmetic."""
        return "float64" if self.weight == "float64" else "float32"

    @cached_property
    def slots(self) -> dict[Slot, Format]:
        return dict(zip(self.rule.slots, self.formats, strict=True))

    @cached_property
    def stochastic(self) -> bool:
        """Whether anything is rounded with noise."""
        return self.weight in HALF or any(format.stochastic for format in self.formats)

    @cached_property
    def numbers(self) -> tuple[str, ...]:
        """The hyperparameters that `advance` reads."""
        return hyperparameters(self.rule)

    @cached_property
    def scalars(self) -> dict[str, float]:
        """The float64 values kept for each parameter, and what they start from."""
        counted = {"step": 0.0} if self.rule.counts_steps or self.stochastic else {}
        return {**counted, **self.rule.scalars, **({"ema_weight": 0.0} if self.averaged else {})}

    def scalar_dtype(self, name: str) -> str:
        return dict(self.scalar_dtypes).get(name, "float64")

    @cached_property
    def state(self) -> tuple[Operand, ...]:
        """The arrays kept for each parameter."""
        kept = [part for slot, format in self.slots.items() for part in format.operands(slot)]
        if self.residual_bits:
            kept.append(Operand("residual", f"int{self.residual_bits}"))
        if self.averaged:
            kept.append(Operand("ema", self.precision))
        return tuple(kept)

    @cached_property
    def operands(self) -> tuple[Operand, ...]:
        """Every array that `apply` reads. The gradient is first."""
        given = (Operand("gradient", self.gradient), Operand("weight", self.weight))
        return given + self.state + (Operand("present", "uint8"),) * self.masked

    @cached_property
    def blocked(self) -> bool:
        return any(operand.per_block for operand in self.state)

    def advance(
        self, xp: Ops, numbers: Mapping[str, Array], scalars: Mapping[str, Array], scale: Array
    ) -> tuple[dict[str, Array], dict[str, Array]]:
        """This step's coefficients, and the new scalars. `scale` multiplies the gradient."""
        h, kept = Values(**numbers), Values(**scalars)
        t = scalars.get("step", 0.0) + 1
        c = self.rule.coefficients(xp, h, t, kept)
        c.gradient_scale = h.direction * scale
        if "step" in scalars:
            c.step = kept.step = t
        if self.decay:
            c.decay = h.weight_decay * h.lr if self.decay == "decoupled" else h.weight_decay
        if self.averaged:
            # Dividing by the total weight so far keeps the stored average bias-corrected.
            kept.ema_weight = h.ema_decay * kept.ema_weight + (1 - h.ema_decay)
            c.ema_rate = (1 - h.ema_decay) / kept.ema_weight
        return vars(c), vars(kept)

    def descend(
        self,
        xp: Ops,
        coefficients: Mapping[str, Array],
        weight: Array,
        gradient: Array,
        slots: Mapping[str, Array],
    ) -> tuple[Array, dict[str, Array]]:
        """What to subtract from the weight, and the new slots, all as decoded values."""
        c = Values(**{name: xp.cast(value, self.precision) for name, value in coefficients.items()})
        if self.formats:
            c.largest, c.resolution = self.formats[0].largest, self.formats[0].resolution
        if self.precision == "float32":
            c.largest = Format.largest
        s = Values(**slots)
        gradient = gradient * c.gradient_scale
        if self.decay == "coupled":
            gradient = gradient + c.decay * weight
        descent = self.rule.descent(xp, c, gradient, s)
        if self.decay == "decoupled":
            # The clip lets an infinite weight, such as a mask, stay infinite.
            descent = descent + c.decay * xp.clip(weight, _LARGEST_FLOAT[self.precision])
        return descent, vars(s)

    def apply(
        self,
        xp: Ops,
        coefficients: Mapping[str, Array],
        stored: Mapping[str, Array],
        position: Array,
    ) -> dict[str, Array]:
        """The new value of each operand that changes."""
        noise = NEAREST
        if self.stochastic:
            noise = noise_at(xp, position, coefficients["step"], self.restarts)
        gradient = xp.cast(widen(xp, stored["gradient"], self.gradient), self.precision)
        old_weight = self.decode_weight(xp, stored)
        old_slots = self.decode_slots(xp, stored)

        descent, slots = self.descend(xp, coefficients, old_weight, gradient, old_slots)
        weight = old_weight - descent
        if self.masked:
            present = stored["present"] != 0
            weight = xp.where(present, weight, old_weight)
            slots = {name: xp.where(present, slots[name], old_slots[name]) for name in slots}

        new = self._encode_weight(xp, weight, noise)
        new.update(encode_slots(xp, self.slots, slots, noise))
        if self.averaged:
            rate, ema = xp.cast(coefficients["ema_rate"], self.precision), stored["ema"]
            new["ema"] = xp.where(
                (rate == 1) | (ema == weight), weight, ema + rate * (weight - ema)
            )
        return new

    def decode_slots(self, xp: Ops, stored: Mapping[str, Array]) -> dict[str, Array]:
        return decode_slots(xp, self.slots, stored, self.precision)

    def decode_weight(self, xp: Ops, stored: Mapping[str, Array]) -> Array:
        if self.weight not in HALF:
            return stored["weight"]
        half = HALF[self.weight]
        return half.decode(xp, stored["weight"], stored.get("residual"), self.residual_bits)

    def _encode_weight(self, xp: Ops, weight: Array, noise: Noise) -> dict[str, Array]:
        if self.weight not in HALF:
            return {"weight": weight}
        stored, residual = HALF[self.weight].encode(
            xp, weight, noise.for_weights(), self.residual_bits
        )
        return (
            {"weight": stored, "residual": residual} if self.residual_bits else {"weight": stored}
        )


def hyperparameters(rule: Rule | type[Rule]) -> tuple[str, ...]:
    """The numbers that a program reads, in the order of an engine's table."""
    return ("lr", "direction", "weight_decay", "ema_decay", *rule.numbers)


def noise_at(xp: Ops, position: Array, step: Array, restarts: int | None = None) -> Noise:
    return Noise(position, xp.cast(xp.cast(step, "int64"), "int32"), restarts)
