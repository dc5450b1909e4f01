"""A parameter's state: checking it, and bringing it to the form that a program needs."""

from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from math import inf, prod
from typing import Any

from adamite.core.convert import convert_slots
from adamite.core.host import Host
from adamite.core.options import Settings, initial_values
from adamite.engines.memory import Dims, View, permute
from adamite.formats.base import Format
from adamite.formats.blocks import CODES, Blocks, has_codes, in_block_order, scale_shape
from adamite.formats.choice import SMALLEST_FOR_BLOCKS, format_for, found_in
from adamite.formats.floats import Floats
from adamite.ops import FLOATS, HALVES, ITEMSIZE, Array, Operand, Slot
from adamite.program import Program

FORMAT_VERSION = 2
"""docs/checkpoints.md specifies it, and how it differs from version 1."""

_RESIDUAL_BITS = {"int8": 8, "int16": 16}
_BLOCKS = Blocks()


def check_version(version: int, what: str) -> None:
    if version not in range(1, FORMAT_VERSION + 1):
        raise ValueError(
            f"{what} has format version {version}, but this adamite reads only up to version "
            f"{FORMAT_VERSION}. Upgrade adamite"
        )


@cache
def _program(settings: Settings, weight: str, large: bool) -> Program:
    rule, size, flush = settings.rule, large * SMALLEST_FOR_BLOCKS, not settings.differentiable
    formats = tuple(format_for(s, weight, size, settings.state_bits, flush) for s in rule.slots)
    residual_bits = settings.residual_bits if weight in HALVES else 0
    program = Program(
        rule, formats, weight, weight, settings.decay, residual_bits, settings.averaged
    )
    return replace(program, restarts=settings.restarts) if program.stochastic else program


@dataclass(slots=True)
class Keeper:
    """Keeps one parameter's state in the form that its group's settings ask for."""

    host: Host
    name: str
    parameter: Array
    view: View
    options: Mapping[str, Any]
    program: Program
    loading: bool = False

    @classmethod
    def of(
        cls,
        host: Host,
        parameter: Array,
        name: str,
        options: Mapping[str, Any],
        settings: Settings,
        entry: Mapping[str, Any],
        loading: bool = False,
    ) -> "Keeper":
        """`entry` is the parameter's state, or with `loading` a checkpoint's."""
        view, large = host.parameter(parameter, name), prod(parameter.shape) >= SMALLEST_FOR_BLOCKS
        if settings.state_bits == 8 and large and not host.keeps_blocks_whole(parameter):
            settings = settings._replace(state_bits=16)
        program = _program(settings, view.dtype, large)
        if settings.differentiable and program.stochastic:
            raise ValueError(
                f"{name}: differentiable=True needs weights and state of 32 bits or more, "
                "as stochastic rounding has no derivative"
            )
        keeper = cls(host, name, parameter, view, options, program, loading)
        if entry and program.residual_bits and keeper._is_users_residual(entry):
            keeper.program = replace(program, residual_bits=0)
        if entry and not loading:
            keeper._adopt(entry, settings.state_bits is None)
        return keeper

    def _adopt(self, entry: Mapping[str, Any], any_width: bool) -> None:
        """Take on the dtypes of arrays that the user put there, so that they update in place."""
        host, program = self.host, self.program
        formats, dtypes = list(program.formats), self._dtypes(entry)
        for index, (slot, format) in enumerate(program.slots.items()):
            if any_width and isinstance(format, Floats) and dtypes.get(slot.name) in FLOATS:
                wider = max(format.dtype, dtypes[slot.name], key=ITEMSIZE.__getitem__)
                formats[index] = replace(format, dtype=wider)
        scalars = (
            (key, host.scalar_dtype(entry.get(key), self.parameter)) for key in program.scalars
        )
        narrow = tuple(
            (key, dtype)
            for key, dtype in scalars
            if dtype == "float32" or (key == "step" and dtype in ("int64", "int32"))
        )
        if narrow or tuple(formats) != program.formats:
            self.program = replace(program, formats=tuple(formats), scalar_dtypes=narrow)

    def _dtypes(self, entry: Mapping[str, Any]) -> dict[str, str]:
        array = self.host.reader.array_type
        return {key: self.host.dtype(x) for key, x in entry.items() if isinstance(x, array)}

    def _fits(self, x: Any) -> bool:
        """Whether this is an array with an element for each weight."""
        is_array = isinstance(x, self.host.reader.array_type)
        return is_array and self.host.view(x, self.name).shape == self.view.shape

    def _is_users_residual(self, entry: Mapping[str, Any]) -> bool:
        """People keep residuals of their own under this key, and torch.optim casts ours."""
        if "residual" not in entry:
            return False
        x = entry["residual"]
        if not isinstance(x, self.host.reader.array_type):
            return True
        if self.host.dtype(x) in _RESIDUAL_BITS:
            return False
        if self.view.dtype not in HALVES:
            return True
        x = self.host.real(x)
        return not (bool((x.round() == x).all()) and (self.loading or bool(x.any())))

    def _current(self, entry: Mapping[str, Any]) -> Mapping[str, Any]:
        """`entry`, less what we added and the user's changes have made stale."""
        slots = self.program.rule.slots
        stale = [slot.name for slot in slots if entry.get(slot.name, slot) is None]
        if "residual" in entry and not self._is_users_residual(entry):
            residual = entry["residual"]
            if self.host.dtype(residual) not in _RESIDUAL_BITS or not self._fits(residual):
                stale.append("residual")
        if "ema_weight" in entry or (self.program.averaged and "ema" in entry):
            stale += [] if self._fits(entry.get("ema")) else ["ema", "ema_weight"]
        coded = [s for s in slots if _is_blocked(entry, s) and entry.get(s.name) is None]
        for slot in slots:
            # Codes give way to a plain array, but another slot's may be a ratio to them.
            needed = slot in coded or any(
                s.bounded_by and s.bounded_by.name == slot.name for s in coded
            )
            if _is_blocked(entry, slot) and not needed:
                stale += [operand.name for operand in _BLOCKS.operands(slot)]
        return {key: x for key, x in entry.items() if key not in stale} if stale else entry

    @property
    def has_state(self) -> bool:
        return bool(self.program.state or self.program.scalars)

    def check(self, entry: Mapping[str, Any]) -> dict[str, View]:
        """Refuse state that cannot be this parameter's. Returns a view of each of its arrays."""
        if not entry:
            return {}
        check_version(int(entry.get("format_version", 1)), f"the state of {self.name}")
        entry, views = self._current(entry), {}
        order, formats = self.order(entry), self.formats(entry)
        # Slots that an option adds may be missing, as a scheduler can turn momentum on.
        needed = {slot.name for slot in type(self.program.rule)().slots} if self.loading else ()
        begun = bool(formats) or "step" in entry
        for slot in self.program.rule.slots:
            if _is_blocked(entry, slot):
                for operand in formats.get(slot, _BLOCKS).operands(slot):
                    shape = self._shape(operand, order)
                    views[operand.name] = self._check_array(
                        entry, operand.name, shape, operand.dtype
                    )
                if slot.bounded_by and not _is_blocked(entry, slot.bounded_by):
                    self._check_array(entry, slot.bounded_by.name, self.view.shape, *FLOATS)
            if slot.name in entry or (begun and slot.name in needed and slot not in formats):
                views[slot.name] = self._check_array(entry, slot.name, self.view.shape, *FLOATS)
        if "residual" in entry and self.program.residual_bits:
            views["residual"] = self._check_array(
                entry, "residual", self.view.shape, *_RESIDUAL_BITS
            )
        if "ema" in entry and (self.program.averaged or "ema_weight" in entry):
            views["ema"] = self._check_array(entry, "ema", self.view.shape, *FLOATS)
        self._check_scalars(entry, self.loading and begun)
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
        for key in needed if complete else ():
            if key not in entry:
                raise ValueError(f"{self.name}: its state has no {key!r}")
        for key in self.program.scalars.keys() & entry.keys():
            value = entry[key]
            if not hasattr(value, "__float__") or prod(getattr(value, "shape", ())) != 1:
                raise ValueError(f"{self.name}: its {key!r} must be one number, not {value!r}")

    def check_values(self, entries: Sequence[Mapping[str, Any]], names: Sequence[str]) -> None:
        """Refuse values that no run can reach, in twins of this parameter's checked state."""
        first = self._current(entries[0])
        for key in self.program.scalars.keys() & first.keys():
            if not self.host.can_fetch(first[key]):
                continue
            for entry, name in zip(entries, names, strict=True):
                value = entry[key].item() if hasattr(entry[key], "item") else entry[key]
                if not 0 <= value < inf:
                    raise ValueError(f"{name}: its {key!r} is {value}")
        for slot, format in self.formats(first).items():
            for operand in () if slot.signed else format.operands(slot):
                if operand.dtype in FLOATS and self.host.any_negative(
                    [entry[operand.name] for entry in entries]
                ):
                    bad = (self.host.any_negative([entry[operand.name]]) for entry in entries)
                    name = next(name for name, found in zip(names, bad, strict=True) if found)
                    raise ValueError(f"{name}: its {operand.name!r} has negative values or NaN")

    def order(self, entry: Mapping[str, Any]) -> Dims:
        """The order in which elements are numbered: that of their blocks, or of memory."""
        if not has_codes(entry) or not has_codes(self._current(entry)):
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
        program, host, entry = program or self.program, self.host, self._current(entry)
        new, rule, order = dict(entry), program.rule, self.order(entry)
        if rule.may_lack_count and rule.counts_steps and "step" in program.scalars:
            # torch's SGD keeps no count: a step is its first if there is no momentum yet.
            new["step"] = new.get("step", 1.0) if self.formats(entry) else 0.0
        if program.averaged and "ema" in entry:
            new.setdefault("ema_weight", 1.0)  # an average that the user began is whole
        for key, initial in program.scalars.items():
            value = new.get(key, initial)
            dtype = host.scalar_dtype(value, self.parameter) if key in owned else None
            new[key] = (
                value if dtype == program.scalar_dtype(key) else host.scalar(value, self.parameter)
            )

        if slots := self._slots_to_convert(entry, program):
            for slot in slots:
                for key in (slot.name, *(operand.name for operand in _BLOCKS.operands(slot))):
                    new.pop(key, None)
            new.update(convert_slots(self, entry, slots, order, new.get("step", 0.0)))
        if not program.residual_bits and "residual" in entry and not self._is_users_residual(entry):
            del new["residual"]
        if not program.averaged and "ema_weight" in entry:
            del new["ema"], new["ema_weight"]

        layout = order if program.blocked else self.view.order
        for operand in program.state:
            current = new.get(operand.name)
            if current is not entry.get(operand.name):
                usable = layout == order
            else:
                usable = operand.name in owned and self._serves(current, operand)
            if current is None or not usable:
                new[operand.name] = self._recreate(operand, current, layout)

        new.pop("format_version", None)
        if order == tuple(sorted(order)) or not has_codes(new):
            new.pop("dim_order", None)
        elif (
            "dim_order" not in owned
            or not self._dtypes(new).get("dim_order")
            or not has_codes(entry)
        ):
            new["dim_order"] = host.integers(order)
        return new

    def converts(self, entry: Mapping[str, Any]) -> bool:
        """Whether `conform` computes new values, rather than copying them or starting at zero."""
        bits = self.program.residual_bits
        if bits and "residual" in entry and self.host.dtype(entry["residual"]) != f"int{bits}":
            return True
        return self._current(entry) is not entry or bool(
            self._slots_to_convert(entry, self.program)
        )

    def _slots_to_convert(self, entry: Mapping[str, Any], program: Program) -> dict[Slot, Format]:
        found = self.formats(entry)
        if not found:
            # Zero bytes mean zero in every format, so most new state needs no encoding.
            return program.slots if any(initial_values(program.rule, self.options).values()) else {}
        slots = {
            slot: format
            for slot, format in program.slots.items()
            if found.get(slot) != _plain(format)
            or (_is_blocked(entry, slot) and slot.name in entry)
        }
        # Codes may be ratios to each other, so they are all made again if any are.
        return program.slots if slots and program.blocked else slots

    def formats(self, entry: Mapping[str, Any]) -> dict[Slot, Format]:
        """The format of each slot that is there."""
        dtypes = self._dtypes(entry)
        found = ((slot, found_in(dtypes, slot)) for slot in self.program.rule.slots)
        return {slot: format for slot, format in found if format}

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
        rule, weight, wide = self.program.rule, self.program.weight, Floats(self.program.precision)
        return self.conform(entry, entry, Program(rule, (wide,) * len(rule.slots), weight, weight))

    def views(self, entry: Mapping[str, Any], order: Dims) -> dict[str, View]:
        """The weight, arrays and scalars of conforming state, with elements in `order`."""
        views = {"weight": self.view.permuted(order)}
        for operand in self.program.state:
            view = self.host.view(entry[operand.name], self.name)
            views[operand.name] = view if in_block_order(operand) else view.permuted(order)
        for key in self.program.scalars:
            views[key] = self.host.view(entry[key], self.name)
        return views


def _plain(format: Format) -> Format:
    return Floats(format.dtype) if isinstance(format, Floats) else format


def _is_blocked(entry: Mapping[str, Any], slot: Slot) -> bool:
    return slot.name + CODES in entry
