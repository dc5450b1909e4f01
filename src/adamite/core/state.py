"""A parameter's state: checking it, and bringing it to the form that a program needs."""

from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from math import inf, prod
from typing import Any

from adamite.core.convert import convert_slots
from adamite.core.host import Host
from adamite.core.options import Settings, initial_values
from adamite.engines.memory import Dims, View, inverse, permute
from adamite.formats.base import Format
from adamite.formats.blocks import CODES, Blocks, has_codes, in_block_order, scale_shape
from adamite.formats.floats import Floats
from adamite.ops import FLOATS, HALVES, Array, Operand, Slot
from adamite.program import Program, state_format

FORMAT_VERSION = 1
"""Of state that torch.optim would not have written. docs/checkpoints.md specifies it."""

_RESIDUAL_BITS = {"int8": 8, "int16": 16}
_BLOCKS = Blocks()


def check_version(version: int, what: str) -> None:
    if version != FORMAT_VERSION:
        raise ValueError(
            f"{what} has format version {version}, but this adamite reads only version "
            f"{FORMAT_VERSION}. Upgrade adamite"
        )


@cache
def _program(settings: Settings, weight: str, format: Format) -> Program:
    residual_bits = settings.residual_bits if weight in HALVES else 0
    decay, averaged = settings.decay, settings.averaged
    return Program(settings.rule, format, weight, weight, decay, residual_bits, averaged)


@dataclass(slots=True)
class Keeper:
    """Keeps one parameter's state in the form that its group's settings ask for."""

    host: Host
    name: str
    parameter: Array
    view: View
    options: Mapping[str, Any]
    program: Program

    @classmethod
    def of(
        cls, host: Host, parameter: Array, name: str, options: Mapping[str, Any], settings: Settings
    ) -> "Keeper":
        view, size = host.parameter(parameter, name), prod(parameter.shape)
        format = state_format(view.dtype, size, settings.state_bits, settings.differentiable)
        if isinstance(format, Blocks) and not host.keeps_blocks_whole(parameter):
            format = state_format(view.dtype, size, 16)
        if settings.differentiable and (format.stochastic or view.dtype in HALVES):
            raise ValueError(
                f"{name}: differentiable=True needs weights and state of 32 bits or more, "
                "as stochastic rounding has no derivative"
            )
        return cls(host, name, parameter, view, options, _program(settings, view.dtype, format))

    @property
    def has_state(self) -> bool:
        return bool(self.program.state or self.program.scalars)

    def check(self, entry: Mapping[str, Any], complete: bool = False) -> dict[str, View]:
        """Refuse state that cannot be this parameter's. Returns a view of each of its arrays."""
        check_version(entry.get("format_version", FORMAT_VERSION), f"the state of {self.name}")
        if not entry:
            return {}
        views, order = {}, self.order(entry)
        for slot in self.program.rule.slots:
            if _is_blocked(entry, slot):
                for operand in _BLOCKS.operands(slot):
                    shape = self._shape(operand, order)
                    views[operand.name] = self._check_array(
                        entry, operand.name, shape, operand.dtype
                    )
                if slot.bounded_by and not _is_blocked(entry, slot.bounded_by):
                    self._check_array(entry, slot.bounded_by.name, self.view.shape, *FLOATS)
            elif complete or entry.get(slot.name) is not None:
                views[slot.name] = self._check_array(entry, slot.name, self.view.shape, *FLOATS)
        if "residual" in entry:
            views["residual"] = self._check_array(
                entry, "residual", self.view.shape, *_RESIDUAL_BITS
            )
        if "ema" in entry or "ema_weight" in entry:
            views["ema"] = self._check_array(entry, "ema", self.view.shape, *FLOATS)
        self._check_scalars(entry, complete)
        return views

    def _check_array(self, entry: Mapping[str, Any], key: str, shape: Dims, *dtypes: str) -> View:
        if entry.get(key) is None:
            raise ValueError(f"{self.name}: its state has no {key!r}")
        view = self.host.view(entry[key], f"{key!r} of {self.name}")
        self.host.check_placement(entry[key], self.parameter, f"{key!r} of {self.name}")
        if view.shape != shape:
            raise ValueError(f"{self.name}: its {key!r} has shape {view.shape}, not {shape}")
        if view.dtype not in dtypes:
            raise TypeError(f"{self.name}: its {key!r} is {view.dtype}, not {' or '.join(dtypes)}")
        return view

    def _check_scalars(self, entry: Mapping[str, Any], complete: bool) -> None:
        rule = self.program.rule
        needed = [*rule.scalars, *["step"] * rule.counts_steps * (not rule.may_lack_count)]
        for key in (needed if complete else []) + ["ema_weight"] * ("ema" in entry):
            if key not in entry:
                raise ValueError(f"{self.name}: its state has no {key!r}")
        for key in self.program.scalars.keys() & entry.keys():
            value = entry[key]
            if not hasattr(value, "__float__") or prod(getattr(value, "shape", ())) != 1:
                raise ValueError(f"{self.name}: its {key!r} must be one number, not {value!r}")
        if complete:
            self.check_counts([entry], [self.name])

    def check_counts(self, entries: Sequence[Mapping[str, Any]], names: Sequence[str]) -> None:
        """Refuse scalars that are out of range, in twins of this parameter's checked state."""
        for key in self.program.scalars.keys() & entries[0].keys():
            for entry, name in zip(entries, names, strict=True):
                if not 0 <= float(entry[key]) < inf:
                    raise ValueError(f"{name}: its {key!r} is {float(entry[key])}")

    def order(self, entry: Mapping[str, Any]) -> Dims:
        """The order in which elements are numbered: that of their blocks, or of memory."""
        if not has_codes(entry):
            return self.view.order
        natural = tuple(range(len(self.view.shape)))
        order = tuple(int(dim) for dim in entry.get("dim_order", natural))
        if sorted(order) != list(natural):
            raise ValueError(f"{self.name}: its 'dim_order' {order} does not fit its shape")
        return order

    def _shape(self, operand: Operand, order: Dims) -> Dims:
        if operand.per_block:
            return scale_shape(permute(self.view.shape, order))
        return permute(self.view.shape, order) if in_block_order(operand) else self.view.shape

    def conform(
        self, entry: Mapping[str, Any], owned: Container[str], program: Program | None = None
    ) -> dict[str, Any]:
        """Checked state, converted for `program`. It copies all but the `owned` keys' arrays."""
        program, host, order = program or self.program, self.host, self.order(entry)
        new, rule = dict(entry), program.rule
        for key, initial in program.scalars.items():
            if key == "step" and entry and key not in entry:
                initial = 1.0  # torch's SGD keeps no count, but state shows that it has stepped
            value = entry.get(key, initial)
            reusable = key in owned and host.is_scalar(value, self.parameter)
            new[key] = value if reusable else host.scalar(value, self.parameter)

        if self._converts_slots(entry, program):
            for slot in rule.slots:
                for key in (slot.name, *(operand.name for operand in _BLOCKS.operands(slot))):
                    new.pop(key, None)
            new.update(convert_slots(self, entry, program, order, new.get("step", 0.0)))
        if not program.residual_bits:
            new.pop("residual", None)
        if not program.averaged:
            new.pop("ema", None)
            new.pop("ema_weight", None)

        layout = order if program.blocked else self.view.order
        for operand in program.state:
            current = new.get(operand.name)
            if current is not entry.get(operand.name):
                usable = layout == order
            else:
                usable = operand.name in owned and self._serves(current, operand)
            if current is None or not usable:
                new[operand.name] = self._recreate(operand, current, layout)

        new.pop("dim_order", None)
        new.pop("format_version", None)
        if order != tuple(sorted(order)) and has_codes(new):
            new["dim_order"] = order
        if program.residual_bits or program.averaged or (program.format.stochastic and rule.slots):
            new["format_version"] = FORMAT_VERSION
        return new

    def converts(self, entry: Mapping[str, Any]) -> bool:
        """Whether `conform` computes new values, rather than copying them or starting at zero."""
        bits = self.program.residual_bits
        if bits and "residual" in entry and self.host.dtype(entry["residual"]) != f"int{bits}":
            return True
        return self._converts_slots(entry, self.program)

    def _converts_slots(self, entry: Mapping[str, Any], program: Program) -> bool:
        if not entry:
            # Zero bytes mean zero in every format, so most new state needs no encoding.
            return any(initial_values(program.rule, self.options).values())
        return self.formats(entry) != dict.fromkeys(program.rule.slots, _plain(program.format))

    def formats(self, entry: Mapping[str, Any]) -> dict[Slot, Format]:
        """The format of each slot that is there."""
        return {
            slot: _BLOCKS if _is_blocked(entry, slot) else Floats(self.host.dtype(entry[slot.name]))
            for slot in self.program.rule.slots
            if _is_blocked(entry, slot) or entry.get(slot.name) is not None
        }

    def _serves(self, x: Array, operand: Operand) -> bool:
        if x is None or not self.host.is_writable(x):
            return False
        view = self.host.view(x, self.name)
        placed = view.contiguous or not operand.per_block
        return placed and (view.dtype, view.device) == (operand.dtype, self.view.device)

    def allocate(self, operand: Operand, order: Dims, zeroed: bool = True) -> Array:
        host, shape = self.host, self._shape(operand, order)
        make = host.zeros if zeroed else host.empty
        if in_block_order(operand):
            natural = tuple(range(len(shape)))
            return host.spread(make(shape, operand.dtype, natural, self.parameter), self.parameter)
        return host.as_parameter(make(shape, operand.dtype, order, self.parameter), self.parameter)

    def _recreate(self, operand: Operand, source: Array, order: Dims) -> Array:
        host, target = self.host, self.allocate(operand, order, zeroed=source is None)
        if source is None:
            return target
        source = host.beside(host.real(source), self.parameter)
        if operand.name == "residual" and self.host.dtype(source) != operand.dtype:
            source = host.cast(source, "int16")
            source = source << 8 if operand.dtype == "int16" else source >> 8
        host.real(target)[...] = source
        return target

    def portable(self, entry: Mapping[str, Any]) -> dict[str, Any]:
        """The state as torch.optim keeps it, with moments of at least 32 bits."""
        weight = self.program.weight
        plain = Program(self.program.rule, Floats(self.program.precision), weight, weight)
        return self.conform(entry, entry, plain)

    def views(self, entry: Mapping[str, Any], order: Dims) -> dict[str, View]:
        """The weight, arrays and scalars of conforming state, with elements in `order`."""
        views = {"weight": self.view.permuted(order)}
        for operand in self.program.state:
            view = self.host.view(entry[operand.name], self.name)
            views[operand.name] = view if in_block_order(operand) else view.permuted(order)
        for key in self.program.scalars:
            views[key] = self.host.view(entry[key], self.name)
        return views

    def arrays(self, entry: Mapping[str, Any], order: Dims) -> dict[str, Array]:
        """Conforming state, with codes viewed in the parameter's own shape."""
        codes = (o for o in self.program.state if o.name.endswith(CODES))
        return {
            **entry,
            **{
                o.name: self.host.permute(self.host.real(entry[o.name]), inverse(order))
                for o in codes
            },
        }


def _plain(format: Format) -> Format:
    return Floats(format.dtype) if isinstance(format, Floats) else format


def _is_blocked(entry: Mapping[str, Any], slot: Slot) -> bool:
    return slot.name + CODES in entry
