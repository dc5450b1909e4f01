"""What every rule provides, and the arithmetic that they share."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import MISSING, dataclass, field, fields, replace
from math import inf
from types import SimpleNamespace as Values
from typing import Any, ClassVar, Literal, Self

from adamite.ops import Array, LineSlot, Ops, Slot


@dataclass(frozen=True)
class Rule(ABC):
    """An update rule. Its fields are flags: each combination is compiled separately.

    In the methods, `h` holds the hyperparameters, `t` is the step from 1, `c` holds the
    coefficients, `g` is the gradient and `s` holds the slots. Clipping, weight decay
    and averaging are common to all rules, and live in `adamite.program`.
    """

    cautious: bool = field(default=False, kw_only=True)
    cautious_decay: bool = field(default=False, kw_only=True)

    numbers: ClassVar[tuple[str, ...]] = ()
    """The hyperparameters that `coefficients` reads, besides lr."""

    scalars: ClassVar[Mapping[str, float]] = {}
    """Running values kept once for each parameter, and what they start from."""

    shared: ClassVar[Mapping[str, float]] = {}
    """Running values kept once for the whole optimizer, and what they start from."""

    shared_by: ClassVar[Literal["optimizer", "group"]] = "optimizer"
    """For "group", each group has `shared` values of its own."""

    decay: ClassVar[Literal["decoupled", "own"] | None] = None
    """How the weights decay, if no option says. For "own", `descent` applies `c.decay`."""

    keeps_momentum: ClassVar[bool] = False
    """Whether `descent` passes a first moment through `heeded`, and so can be cautious."""

    lazy: ClassVar[bool] = False
    """Whether a sparse gradient moves only its own entries, unless the user says otherwise."""

    can_be_lazy: ClassVar[bool] = True

    recalls_gradients: ClassVar[bool] = False
    """Whether `exp_avg` and `exp_avg_sq` are running averages of the gradient and its square."""

    may_lack_count: ClassVar[bool] = False
    """Whether a whole checkpoint can come without step counts."""

    corrected_by: ClassVar[tuple[str, ...]] = ("beta1", "beta2")
    """The rates for which a bias correction would divide by zero at 1."""

    @classmethod
    def spelled(cls, options: Mapping[str, Any]) -> dict[str, Any]:
        """Those of `numbers` that a group has in a pair, or under another name."""
        return (
            dict(zip(("beta1", "beta2"), pair(options, "betas"), strict=True))
            if "betas" in options
            else {}
        )

    @classmethod
    def shared_at_start(cls, options: Mapping[str, Any]) -> dict[str, Any]:
        return dict(cls.shared)

    @classmethod
    def from_options(cls, options: Mapping[str, Any]) -> Self:
        """The rule for a group of options, named as PyTorch names them."""
        return cls()

    def plainest(self) -> Self:
        """With each flag at its default. Its slots are those that every run has."""
        return replace(
            self, **{f.name: f.default for f in fields(self) if f.default is not MISSING}
        )

    def check_options(self, options: Mapping[str, Any]) -> None:  # noqa: B027
        """Refuse a constructor's arguments that make no sense together."""

    @property
    def counts_steps(self) -> bool:
        """Whether the state has a step count even when nothing else needs one."""
        return True

    @property
    @abstractmethod
    def slots(self) -> tuple[Slot, ...]: ...

    @property
    def line_slots(self) -> tuple[LineSlot, ...]:
        return ()

    @property
    def line_dims(self) -> tuple[int, int]:
        """The dimensions, from the end, that a column and a row run along."""
        return -2, -1

    @property
    def forms(self) -> tuple[Self, ...]:
        """Each rule that `for_shape` can give, as far as slots and stages go."""
        return (self,)

    def for_shape(self, shape: Sequence[int]) -> Self:
        return self

    def unsampled(self) -> Self:
        """For a tensor whose state has to have its shape, as a shard's does."""
        return self

    def objection_to(self, shape: Sequence[int], is_complex: bool) -> str | None:
        """Why it cannot step such a parameter, in words that follow the parameter's name."""
        if self.line_slots and is_complex:
            return f"is a complex matrix, which {type(self).__name__} cannot factor"
        return None

    @abstractmethod
    def coefficients(self, xp: Ops, h: Values, t: Array, scalars: Values) -> Values:
        """All that is the same for every element, in float64.

        It advances `scalars`, which has the `shared` values too.
        """

    @abstractmethod
    def descent(self, xp: Ops, c: Values, g: Array, s: Values) -> Array:
        """What to subtract from the weight. Advances `s`.

        `s` also has the `weight`, and the `line_slots`, `scalars` and `shared` values to set.

        `c` also has two facts about the first slot's storage: `c.largest`, the largest value
        whose square it holds, and `c.resolution`, its relative precision. `c.wide` has the
        coefficients and the scalars in float64.
        """

    def decay_rate(self, h: Values) -> Array:
        return h.weight_decay

    def heeded(self, xp: Ops, momentum: Array, g: Array) -> Array:
        """The momentum. If cautious, only where the gradient agrees, and scaled up to match."""
        if not self.cautious:
            return momentum
        agrees = xp.where(momentum * xp.sign(g) > 0, xp.cast(1.0, xp.dtype(g)), 0.0)
        return momentum * (agrees * (1 / xp.maximum(xp.mean(agrees), 1e-3)))

    def decaying(self, xp: Ops, update: Array, weight: Array) -> Array:
        """The weight. With cautious decay, only where the update does not push it from zero."""
        return (
            xp.where(update * xp.sign(weight) < 0, 0.0, weight) if self.cautious_decay else weight
        )

    def gain(self, xp: Ops, h: Values, t: Array, s: Values) -> Array:
        """The bias-corrected first moment over the size of the gradients."""
        raise TypeError(f"{type(self).__name__} has no local gain: it does not keep both moments")


def pair(options: Mapping[str, Any], name: str) -> tuple[Any, Any]:
    try:
        first, second = options[name]
    except TypeError, ValueError:
        raise ValueError(f"{name} must be a pair of numbers, not {options[name]!r}") from None
    return first, second


def blend(average: Array, value: Array, rate: Array) -> Array:
    """β·average + (1 - β)·value, for rate = 1 - β.

    This order is exact at β = 0, and unlike β itself the rate keeps its precision in float32.
    """
    return (average - rate * average) + rate * value


def ramp(xp: Ops, t: Array, steps: Array) -> Array:
    """How much of a warm-up of `steps`, which may be 0, is done at step t."""
    return t / xp.maximum(t, steps)


def squarable(xp: Ops, c: Values, g: Array) -> Array:
    """Saturate a gradient whose square would overflow. Infinity becomes NaN, as in PyTorch."""
    return xp.clip(g, c.largest) + 0.0 * g


def quotient(xp: Ops, a: Array, b: Array) -> Array:
    """a / b, or zero where b is zero."""
    return a / xp.where(b == 0, inf, b)
