"""Adafactor, and the flags by which torch's, transformers' and optax's differ."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from types import SimpleNamespace as Values
from typing import Any, ClassVar, Literal, Self

from adamite.ops import Array, LineSlot, Ops, Slot
from adamite.rules.base import Rule, blend, pair, squarable

_MACHINE_EPS = {"float32": 2.0**-23, "float64": 2.0**-52}


@dataclass(frozen=True)
class Adafactor(Rule):
    """At step t, with gradient g. A vector keeps v itself, and a matrix only R and C:

        b = t^beta2_decay
        R = (1 - b)·R + b·(mean of g² in each row)       C likewise, in each column
        v = R·C / mean(R)                                u = g / √v
        w = w - min(lr, 1/√t)·max(eps[1], rms(w))·u / max(1, rms(u) / d)

    Shazeer and Stern, "Adafactor: Adaptive Learning Rates with Sublinear Memory Cost", arXiv
    1804.04235.
    """

    factored: bool = False
    one_matrix: bool = False
    momentum: bool = False
    clipped: bool = True
    scaled: bool = True  # by the weight's root mean square
    rate: Literal["lr", "at most lr", "warming up"] = "at most lr"
    eps: Literal["floor", "machine floor", "added"] = "machine floor"

    numbers = ("beta2_decay", "eps1", "eps2", "d", "momentum", "offset")
    keys: ClassVar[tuple[str, str, str]] = "variance", "row_var", "col_var"
    squeezed: ClassVar[bool] = False
    decay: ClassVar[Literal["decoupled", "own"] | None] = "decoupled"
    corrected_by = ()

    @classmethod
    def spelled(cls, options: Mapping[str, Any]) -> dict[str, Any]:
        eps1, eps2 = pair(options, "eps")
        momentum = 0.0 if options.get("beta1") is None else options["beta1"]
        eps1 = 0.0 if eps1 is None else eps1
        return {"eps1": eps1, "eps2": eps2, "momentum": momentum, "offset": 0.0}

    @classmethod
    def from_options(cls, options: Mapping[str, Any]) -> Self:
        eps: Any = "machine floor" if options["eps"][0] is None else "floor"
        return cls(momentum=options.get("beta1") is not None, eps=eps)

    def check_options(self, options: Mapping[str, Any]) -> None:
        if not self.momentum and options.get("state_bits") not in (None, 32):
            raise ValueError("state_bits narrows only Adafactor's momentum, which needs a beta1")
        if not 0 <= options["momentum"] < 1:
            raise ValueError(f"beta1 must be at least 0 and less than 1, not {options['beta1']}")
        if self.eps != "added" and not options["d"] >= 1:
            raise ValueError(f"Clipping threshold d should be >= 1 but is: {options['d']}")

    @property
    def forms(self) -> tuple[Self, ...]:
        return tuple(Adafactor.for_shape(self, (1,) * rank) for rank in (1, 2, 3))

    def for_shape(self, shape: Sequence[int]) -> Self:
        return replace(self, factored=len(shape) > 1, one_matrix=len(shape) == 2)

    @property
    def slots(self) -> tuple[Slot, ...]:
        whole = [Slot(self.keys[0], squared=True, role="exact")] * (not self.factored)
        return (*whole, *[Slot("exp_avg", signed=True)] * self.momentum)

    @property
    def line_slots(self) -> tuple[LineSlot, ...]:
        _, row, column = self.keys
        both = LineSlot(row, "row", self.squeezed), LineSlot(column, "column", self.squeezed)
        return both * self.factored

    def coefficients(self, xp: Ops, h: Values, t: Array, scalars: Values) -> Values:
        most = 1e-6 * t if self.rate == "warming up" else h.lr
        rate = most if self.rate == "lr" else xp.minimum(most, 1 / xp.sqrt(t))
        c = Values(lr=rate, rate2=(t - h.offset) ** h.beta2_decay, rate1=1 - h.momentum)
        c.eps1, c.least_square, c.per_square = h.eps1, h.eps2 * h.eps2, 1 / (h.d * h.d)
        return c

    def descent(self, xp: Ops, c: Values, g: Array, s: Values) -> Array:
        g = squarable(xp, c, g)
        u = g * self._inverse_root(xp, c, xp.square(g), s)
        rate = self._rate(xp, c, s)
        if self.clipped:
            step = u * (rate / xp.sqrt(xp.maximum(xp.mean(xp.square(u)) * c.per_square, 1.0)))
        else:
            step = u * rate
        if self.momentum:
            step = s.exp_avg = blend(s.exp_avg, step, c.rate1)
        return step

    def _rate(self, xp: Ops, c: Values, s: Values) -> Array:
        if not self.scaled:
            return c.lr
        return c.lr * xp.sqrt(xp.maximum(xp.mean(xp.square(s.weight)), c.least_square))

    def _inverse_root(self, xp: Ops, c: Values, square: Array, s: Values) -> Array:
        """1/√v. Advances v."""
        floor = (
            c.eps1
            if self.eps == "floor"
            else xp.cast(_MACHINE_EPS[xp.dtype(square)], xp.dtype(square))
        )

        def advanced(key: str, value: Array) -> Array:
            value = value + c.eps1 if self.eps == "added" else value
            setattr(s, key, blend(getattr(s, key), value, c.rate2))
            return getattr(s, key)

        if self.factored:
            before = getattr(s, self.keys[1])
            rows, columns = (advanced(x.name, xp.mean(square, x.over)) for x in self.line_slots)
            if self.one_matrix:
                # The mean of an average is the average of the means, which saves a stage.
                gained = xp.mean(square) + c.eps1 if self.eps == "added" else xp.mean(square)
                mean = blend(xp.mean(before), gained, c.rate2)
            else:
                mean = xp.mean(rows, "column")
            mean = mean if self.eps == "added" else xp.maximum(mean, floor)
            # Each factor is computed once for its row or its column.
            inverse = (1 / xp.sqrt(rows)) * (xp.sqrt(mean) / xp.sqrt(columns))
        else:
            inverse = 1 / xp.sqrt(advanced(self.keys[0], square))
        return inverse if self.eps == "added" else xp.minimum(inverse, 1 / floor)


@dataclass(frozen=True)
class TransformersAdafactor(Adafactor):
    """Adafactor as transformers has it, with eps[0] added to g². With beta1, m averages the steps:

        rate = min(0.01, 1/√t), or lr; times max(eps[1], rms(w)) if scale_parameter
        w = w - rate·(weight_decay·w + u / max(1, rms(u) / clip_threshold))

    Shazeer and Stern, "Adafactor: Adaptive Learning Rates with Sublinear Memory Cost", arXiv
    1804.04235.
    """

    keys = "exp_avg_sq", "exp_avg_sq_row", "exp_avg_sq_col"
    squeezed = True
    scalars: ClassVar[Mapping[str, float]] = {"RMS": 0.0}
    decay = "own"

    @classmethod
    def spelled(cls, options: Mapping[str, Any]) -> dict[str, Any]:
        own = {"beta2_decay": options["decay_rate"], "d": options["clip_threshold"]}
        if options["relative_step"]:
            own["lr"] = 0.01
        elif options["lr"] is None and "params" not in options:
            own["lr"] = 0.0  # these are the defaults, and each group may have a rate of its own
        return super().spelled(options) | own

    @classmethod
    def from_options(cls, options: Mapping[str, Any]) -> Self:
        relative = "warming up" if options["warmup_init"] else "at most lr"
        rate: Any = relative if options["relative_step"] else "lr"
        momentum, scaled = options["beta1"] is not None, bool(options["scale_parameter"])
        return cls(momentum=momentum, scaled=scaled, rate=rate, eps="added")

    def descent(self, xp: Ops, c: Values, g: Array, s: Values) -> Array:
        s.RMS = xp.sqrt(xp.mean(xp.square(s.weight)))
        return super().descent(xp, c, g, s) + (c.decay * self._rate(xp, c, s)) * s.weight
