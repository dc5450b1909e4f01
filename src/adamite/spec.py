"""The one description of a parameter's state, which every front end shares. It holds no arrays."""

from dataclasses import dataclass
from functools import cache
from math import prod
from typing import NamedTuple

from adamite.formats.choice import SMALLEST_FOR_BLOCKS, formats_for
from adamite.formats.floats import Floats
from adamite.ops import HALVES, Operand
from adamite.program import Decay, Program
from adamite.rules import Rule

Dims = tuple[int, ...]


class Settings(NamedTuple):
    """The options that decide which kernels run, and what state there is."""

    rule: Rule
    decay: Decay = None
    state_bits: int | None = None
    residual_bits: int = 0
    restarts: int | None = None
    averaged: bool = False
    clips: bool = False
    lazy: bool = False
    differentiable: bool = False  # so subnormal moments are kept, for their derivative
    capturable: bool = False
    portable: bool = False  # only the host's own operations may run
    counts_on_device: bool = False  # the user has asked for it, as in torch.optim
    signed_dtype: str | None = None  # for the signed slots: optax's `mu_dtype`

    def for_shape(self, shape: Dims) -> Settings:
        rule = self.rule.for_shape(shape)
        return self if rule is self.rule else self._replace(rule=rule)

    def outlines(self) -> list[Program]:
        """For each form of the rule, a program that has the stages of all."""
        return [self._replace(rule=rule).program("float32", 0) for rule in self.rule.forms]

    def program(self, weight: str, size: int) -> Program:
        """The program for a weight of this dtype and size, and a gradient like it."""
        return _program(self, weight, SMALLEST_FOR_BLOCKS * (size >= SMALLEST_FOR_BLOCKS))


@cache
def _program(chosen: Settings, weight: str, size: int) -> Program:
    flush, slots = not chosen.differentiable, chosen.rule.slots
    formats = tuple(
        Floats(chosen.signed_dtype, flush) if chosen.signed_dtype and slot.signed else format
        for slot, format in zip(
            slots, formats_for(slots, weight, size, chosen.state_bits, flush), strict=True
        )
    )
    stochastic = weight in HALVES or any(format.stochastic for format in formats)
    return Program(
        chosen.rule,
        formats,
        weight,
        weight,
        chosen.decay,
        chosen.residual_bits * (weight in HALVES),
        chosen.averaged,
        chosen.clips,
        restarts=chosen.restarts if stochastic else None,
    )


@dataclass(frozen=True, slots=True)
class StateSpec:
    """`shape` is the parameter's, as a real array. Its elements are numbered in `order`."""

    program: Program
    shape: Dims
    order: Dims

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def ordered_shape(self) -> Dims:
        return permute(self.shape, self.order)

    def shape_of(self, operand: Operand) -> Dims:
        if operand.over:
            return operand.shape(self.shape)
        return operand.shape(self.ordered_shape) if operand.packed else self.shape

    def arrays(self) -> dict[str, tuple[Dims, str]]:
        """The shape and dtype of each array."""
        return {o.name: (self.shape_of(o), o.dtype) for o in self.program.state}


def permute(values: Dims, order: Dims) -> Dims:
    return tuple(values[dim] for dim in order)


def inverse(order: Dims) -> Dims:
    return tuple(order.index(dim) for dim in range(len(order)))
