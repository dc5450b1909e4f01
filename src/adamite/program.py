"""One whole step on one element: decode, clip, decay, apply the rule, average, encode.

A `Program` joins a rule to its formats. Engines run programs, and name neither.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from types import SimpleNamespace as Values
from typing import Literal, NamedTuple

from adamite.formats import carrier
from adamite.formats.base import Format, decode_slots, encode_slots
from adamite.formats.floats import Floats
from adamite.formats.half import HALF, widen
from adamite.formats.noise import NEAREST, Noise
from adamite.ops import Array, Operand, Ops, Slot
from adamite.rules import Rule

Decay = Literal["coupled", "decoupled", "own"] | None

_LARGEST_FLOAT = {"float32": 3.4028234663852886e38, "float64": 1.7976931348623157e308}
_HUGE, _SHRINK = 2.0**480, 2.0**-600
_CLIP_MARGIN = 1e-6  # as in torch's clip_grad_norm_


class Outcome(NamedTuple):
    """What a step gives. An engine stores none of it if the report "scale" is NaN."""

    arrays: dict[str, Array]  # the operands that change
    scalars: dict[str, Array]
    reports: dict[str, Array]  # under the names of `Program.reports`


@dataclass(frozen=True)
class Program:
    rule: Rule
    formats: tuple[Format, ...]  # one for each of the rule's slots
    weight: str
    gradient: str
    decay: Decay = None
    residual_bits: int = 0
    averaged: bool = False
    clips: bool = False  # by the norm of all gradients, and skips the step if that is not finite
    masked: bool = False  # an operand "present" says which elements have a gradient
    restarts: int | None = None  # of the rounding noise
    paired: bool = False  # the parts of a complex number share their size, as in optax
    updates: bool = False  # it gives an "update" to add to the weight
    carrier: str | None = None  # a slot whose array also holds the residual
    nearest: bool = False  # there is no count to draw noise from, so it rounds to nearest
    scalar_dtypes: tuple[tuple[str, str], ...] = ()  # of those that are not stored as float64

    def __hash__(self) -> int:
        return self._hash

    @cached_property
    def _hash(self) -> int:
        return hash(tuple(getattr(self, name) for name in self.__dataclass_fields__))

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
        rounds = self.weight in HALF or any(format.stochastic for format in self.formats)
        return rounds and not self.nearest

    @cached_property
    def numbers(self) -> tuple[str, ...]:
        """The hyperparameters that `advance` reads."""
        return hyperparameters(self.rule)

    @cached_property
    def scalars(self) -> dict[str, float]:
        """The values kept for each parameter, and what they start from."""
        counted = {"step": 0.0} if self.rule.counts_steps or self.stochastic else {}
        return {**counted, **self.rule.scalars, **({"ema_weight": 0.0} if self.averaged else {})}

    def scalar_dtype(self, name: str) -> str:
        return dict(self.scalar_dtypes).get(name, "float64")

    @cached_property
    def reports(self) -> tuple[str, ...]:
        """What the gradient was multiplied by; any norm; and the optimizer's own new scalars."""
        return ("scale", *["norm"] * self.clips, *self.rule.shared)

    @cached_property
    def state(self) -> tuple[Operand, ...]:
        """The arrays kept for each parameter."""
        kept = [part for slot, format in self.slots.items() for part in format.operands(slot)]
        if self.carrier:
            kept = [o._replace(dtype="float32") if o.name == self.carrier else o for o in kept]
        elif self.residual_bits:
            kept.append(Operand("residual", f"int{self.residual_bits}"))
        if self.averaged:
            kept.append(Operand("ema", self.precision))
        return (*dict.fromkeys(kept), *self.lines)

    @cached_property
    def lines(self) -> tuple[Operand, ...]:
        along = dict(zip(("column", "row"), self.rule.line_dims, strict=True))
        return tuple(
            Operand(name, self.precision, False, True, over, along[over], squeezed)
            for name, over, squeezed in self.rule.line_slots
        )

    @cached_property
    def operands(self) -> tuple[Operand, ...]:
        """Every array that `apply` reads. The gradient is first."""
        given = (Operand("gradient", self.gradient), Operand("weight", self.weight))
        return given + self.state + (Operand("present", "uint8"),) * self.masked

    @cached_property
    def blocked(self) -> bool:
        return any(operand.per_block for operand in self.state)

    @cached_property
    def sampled(self) -> bool:
        return any(operand.every > 1 for operand in self.state)

    @property
    def keeps_order(self) -> bool:
        """Whether its state depends on the order in which elements are numbered."""
        return self.blocked or self.sampled

    def advance(
        self, xp: Ops, numbers: Mapping[str, Array], scalars: Mapping[str, Array], scale: Array
    ) -> dict[str, Array]:
        """What `apply` needs that depends on no array. `scale` multiplies the gradient."""
        h, rule = Values(**numbers), self.rule
        kept = Values(**scalars, **{name: numbers[name] for name in rule.shared})
        t = scalars.get("step", 0.0) + 1
        c = rule.coefficients(xp, h, t, kept)
        c.gradient_scale, c.gradient_sign = scale, h.direction
        if "step" in scalars:
            kept.step = t
        if self.clips:
            c.max_grad_norm = h.max_grad_norm
        if self.decay == "decoupled":
            c.decay = rule.decay_rate(h) * h.lr
            if rule.cautious_decay:
                c.rate_sign = h.lr
        elif self.decay or rule.decay == "own":
            c.decay = rule.decay_rate(h) if self.decay else 0.0
        if self.averaged:
            # Dividing by the total weight so far keeps the stored average bias-corrected.
            kept.ema_weight = h.ema_decay * kept.ema_weight + (1 - h.ema_decay)
            c.ema_rate = (1 - h.ema_decay) / kept.ema_weight
        return vars(c) | vars(kept)

    def _descend(
        self,
        xp: Ops,
        coefficients: Mapping[str, Array],
        weight: Array,
        gradient: Array,
        slots: Mapping[str, Array],
    ) -> tuple[Array, Outcome]:
        """What to subtract from the weight; and the rest, with decoded slots for its arrays."""
        rule, reports = self.rule, self._scaling(xp, coefficients, gradient)
        c = Values(**{name: xp.cast(value, self.precision) for name, value in coefficients.items()})
        c.wide = Values(**coefficients)
        first = self.formats[0] if self.formats else Floats(self.precision)
        c.largest, c.resolution = first.largest, first.resolution
        if self.precision == "float32":
            c.largest = Format.largest
        scale = xp.cast(reports["scale"] * coefficients["gradient_sign"], self.precision)
        gradient = xp.cast(gradient, self.precision) * scale
        if self.decay == "coupled":
            gradient = gradient + c.decay * weight

        given = {name: getattr(c, name) for name in (*rule.scalars, *rule.shared)}
        s = Values(**slots, **given, weight=weight)
        descent = rule.descent(xp, c, gradient, s)
        if self.decay == "decoupled":
            # The clip lets an infinite weight, such as a mask, stay infinite.
            finite = xp.clip(weight, _LARGEST_FLOAT[self.precision])
            update = descent * xp.sign(c.rate_sign) if rule.cautious_decay else descent
            descent = descent + c.decay * rule.decaying(xp, update, finite)

        kept = {name: coefficients[name] for name in (*self.scalars, *rule.shared)}
        for name, before in given.items():
            if getattr(s, name) is not before:
                kept[name] = xp.cast(getattr(s, name), "float64")
        reports |= {name: kept.pop(name) for name in rule.shared}
        return descent, Outcome({name: getattr(s, name) for name in slots}, kept, reports)

    def _scaling(self, xp: Ops, c: Mapping[str, Array], gradient: Array) -> dict[str, Array]:
        scale = c["gradient_scale"]
        if not self.clips:
            return {"scale": scale}
        norm = self._norm(xp, gradient) * scale
        return {"scale": scale * clip_ratio(xp, c["max_grad_norm"], norm) + 0 * norm, "norm": norm}

    def _norm(self, xp: Ops, gradient: Array) -> Array:
        """The norm of all gradients. Values whose squares would overflow are summed apart."""
        huge = None
        if self.gradient == "float64":
            is_huge = abs(gradient) > _HUGE
            huge = xp.where(is_huge, gradient * _SHRINK, 0.0)
            gradient = xp.where(is_huge, 0.0, gradient)
        usual, shrunk = (xp.reduce("squares", "all", part) for part in (gradient, huge))
        both = xp.sqrt(xp.where(shrunk == 0, 1.0, shrunk) + usual * _SHRINK * _SHRINK) / _SHRINK
        return xp.where(shrunk == 0, xp.sqrt(usual), both)

    def apply(
        self,
        xp: Ops,
        coefficients: Mapping[str, Array],
        stored: Mapping[str, Array],
        position: Array,
    ) -> Outcome:
        """One step, from what `advance` gave and the stored value of each operand."""
        noise = self.noise(xp, position, coefficients.get("step", 0.0))
        stored = carrier.unpacked(xp, self.carrier, stored) if self.carrier else stored
        gradient = widen(xp, stored["gradient"], self.gradient)
        old_weight = self.decode_weight(xp, stored)
        old_slots = decode_slots(xp, self.slots, stored, self.precision)
        old_slots |= {line.name: stored[line.name] for line in self.lines}

        descent, outcome = self._descend(xp, coefficients, old_weight, gradient, old_slots)
        weight, slots = old_weight - descent, outcome.arrays
        constant = [x.name for x in self.slots if slots[x.name] is old_slots[x.name]]
        if self.masked:
            present = stored["present"] != 0
            weight = xp.where(present, weight, old_weight)
            slots = {name: xp.where(present, slots[name], old_slots[name]) for name in slots}

        new = {"update": -descent} if self.updates else {}
        if self.residual_bits or not self.updates:
            rounding = noise if self.residual_bits else noise.for_weights()
            new |= self._encode_weight(xp, weight, rounding)
        new |= encode_slots(xp, self.slots, slots, noise)
        new = {name: x for name, x in new.items() if name not in constant or name == self.carrier}
        new |= {line.name: slots[line.name] for line in self.lines}
        new = carrier.packed(xp, self.carrier, new) if self.carrier else new
        if self.averaged:
            rate, ema = xp.cast(coefficients["ema_rate"], self.precision), stored["ema"]
            new["ema"] = xp.where(
                (rate == 1) | (ema == weight), weight, ema + rate * (weight - ema)
            )
        return outcome._replace(arrays=new)

    def noise(self, xp: Ops, position: Array, step: Array) -> Noise:
        return noise_at(xp, position, step, self.restarts) if self.stochastic else NEAREST

    def decode_weight(self, xp: Ops, stored: Mapping[str, Array]) -> Array:
        if self.weight not in HALF:
            return stored["weight"]
        half = HALF[self.weight]
        return half.decode(xp, stored["weight"], stored.get("residual"), self.residual_bits)

    def _encode_weight(self, xp: Ops, weight: Array, noise: Noise) -> dict[str, Array]:
        if self.weight not in HALF:
            return {"weight": weight}
        stored, residual = HALF[self.weight].encode(xp, weight, noise, self.residual_bits)
        return (
            {"weight": stored, "residual": residual} if self.residual_bits else {"weight": stored}
        )


def clip_ratio(xp: Ops, limit: Array, norm: Array) -> Array:
    """What clipping multiplies gradients of this norm by."""
    return xp.minimum(limit / (norm + _CLIP_MARGIN), 1.0)


def hyperparameters(rule: Rule | type[Rule]) -> tuple[str, ...]:
    """The numbers that a program reads, in the order of an engine's table."""
    common = "lr", "direction", "weight_decay", "ema_decay", "max_grad_norm"
    return (*common, *rule.numbers, *rule.shared)


def noise_at(xp: Ops, position: Array, step: Array, restarts: int | None = None) -> Noise:
    return Noise(position, xp.cast(xp.cast(step, "int64"), "int32"), restarts)
