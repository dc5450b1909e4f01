"""Reads one parameter's state, which the user may have edited, and refuses what cannot be its."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from math import inf, prod
from typing import Any

from adamite.core.host import Host
from adamite.engines.memory import View
from adamite.formats.base import Format
from adamite.formats.choice import found_in
from adamite.formats.floats import Floats
from adamite.ops import FLOATS, HALVES, ITEMSIZE, Array, Operand, Slot
from adamite.program import Program
from adamite.spec import Dims, Settings, StateSpec

Entry = Mapping[str, Any]

FORMAT_VERSION = 2
"""docs/checkpoints.md specifies it, and how it differs from version 1."""

RESIDUALS = ("int8", "int16")


def check_version(version: int, what: str) -> None:
    if version not in range(1, FORMAT_VERSION + 1):
        raise ValueError(
            f"{what} has format version {version}, but this adamite reads only up to version "
            f"{FORMAT_VERSION}. Upgrade adamite"
        )


@dataclass(slots=True)
class FoundState:
    """A parameter's state as it is, and the program that its group's settings ask for."""

    host: Host
    name: str
    parameter: Array
    view: View
    options: Mapping[str, Any]
    program: Program
    loading: bool  # the state is a checkpoint's
    entry: Entry  # less what we added, and the user's changes have made stale
    formats: dict[Slot, Format]  # of each slot that is there
    order: Dims  # in which elements are numbered: that of their blocks, or of memory
    on_device: bool  # where its scalars are to be
    own_residual: bool = False

    @classmethod
    def of(
        cls,
        host: Host,
        parameter: Array,
        name: str,
        options: Mapping[str, Any],
        settings: Settings,
        entry: Entry,
        loading: bool = False,
    ) -> FoundState:
        view, size = host.parameter(parameter, name), prod(parameter.shape)
        settings = settings.for_shape(parameter.shape)
        program = settings.program(view.dtype, size)
        is_complex = len(view.shape) > parameter.ndim
        if objection := program.rule.objection_to(parameter.shape, is_complex):
            raise (TypeError if is_complex else ValueError)(f"{name} {objection}")
        if program.sampled and not host.can_sample(parameter):
            settings = settings._replace(rule=settings.rule.unsampled())
            program = settings.program(view.dtype, size)
        if program.blocked and not host.keeps_blocks_whole(parameter):
            program = settings._replace(state_bits=16).program(view.dtype, size)
        if settings.differentiable and program.stochastic:
            raise ValueError(
                f"{name}: differentiable=True needs weights and state of 32 bits or more, "
                "as stochastic rounding has no derivative"
            )
        on_device = host.keeps_scalars_on_device(parameter, settings)
        if on_device and not host.has_float64(parameter):
            program = replace(program, scalar_dtypes=tuple((k, "float32") for k in program.scalars))
        given = host, name, parameter, view, options, program, loading, entry
        order = tuple(range(len(view.shape))) if program.sampled else view.order
        found = cls(*given, {}, order, on_device)
        if entry:
            check_version(int(entry.get("format_version", 1)), f"the state of {name}")
            found._read()
            if not loading:
                found._adopt(any_width=settings.state_bits is None)
        return found

    @property
    def spec(self) -> StateSpec:
        return StateSpec(self.program, self.view.shape, self.order)

    @property
    def has_state(self) -> bool:
        return bool(self.program.state or self.program.scalars)

    def dtypes(self) -> dict[str, str]:
        host = self.host
        return {k: host.dtype(x) for k, x in self.entry.items() if isinstance(x, host.array_type)}

    def _read(self) -> None:
        entry, slots, dtypes = self.entry, self.program.rule.slots, self.dtypes()
        stale = [slot.name for slot in slots if entry.get(slot.name, slot) is None]
        if "residual" in entry:
            if not self._is_our_residual(entry["residual"]):
                self.program = replace(self.program, residual_bits=0)
            elif dtypes["residual"] in RESIDUALS and self._fits(entry["residual"]):
                self.own_residual = True
            else:
                stale.append("residual")
        if ("ema_weight" in entry or self.program.averaged) and not self._fits(entry.get("ema")):
            stale += ["ema", "ema_weight"]

        formats = {slot: format for slot in slots if (format := found_in(dtypes, slot))}
        coded = [s for s, format in formats.items() if format.block > 1 and s.name not in dtypes]
        bounds = [slot.bounded_by.name for slot in coded if slot.bounded_by]
        shared = {operand for slot in coded for operand in formats[slot].operands(slot)}
        for slot, format in formats.items():
            # Codes give way to a plain array, unless another slot's are a ratio to them.
            if format.block > 1 and slot not in coded and slot.name not in bounds:
                stale += [o.name for o in format.operands(slot) if o not in shared]
                formats[slot] = Floats(dtypes[slot.name])
        if stale:
            self.entry = {key: value for key, value in entry.items() if key not in stale}
        self.formats = formats
        if coded:
            natural = tuple(range(len(self.view.shape)))
            self.order = tuple(int(dim) for dim in entry.get("dim_order", natural))
            if (self.order if self.program.sampled else tuple(sorted(self.order))) != natural:
                raise ValueError(
                    f"{self.name}: its 'dim_order' {self.order} does not fit its shape"
                )

    def _fits(self, x: Any) -> bool:
        """Whether this is an array with an element for each weight."""
        is_array = isinstance(x, self.host.array_type)
        return is_array and self.host.view(x, self.name).shape == self.view.shape

    def _is_our_residual(self, x: Any) -> bool:
        """People keep residuals of their own under this key, and torch.optim casts ours."""
        if not isinstance(x, self.host.array_type):
            return False
        if self.host.dtype(x) in RESIDUALS or self.view.dtype not in HALVES:
            return self.host.dtype(x) in RESIDUALS
        x = self.host.real(x)
        return bool((x.round() == x).all()) and (self.loading or bool(x.any()))

    def _adopt(self, any_width: bool) -> None:
        """Take on the dtypes of arrays that the user put there, so that they update in place."""
        program, formats = self.program, list(self.program.formats)
        for index, (slot, wanted) in enumerate(program.slots.items()):
            found = self.formats.get(slot)
            both = isinstance(wanted, Floats) and isinstance(found, Floats)
            if any_width and both and found.dtype in FLOATS:  # type: ignore[union-attr]
                wider = max(wanted.dtype, found.dtype, key=ITEMSIZE.__getitem__)  # type: ignore[attr-defined,union-attr]
                formats[index] = replace(wanted, dtype=wider)  # type: ignore[type-var]
        narrow = dict(program.scalar_dtypes)
        for key in program.scalars:
            dtype = self.scalar_dtype(self.entry.get(key))
            if dtype == "float32" or (key == "step" and dtype in ("int64", "int32")):
                narrow[key] = dtype
        if narrow or tuple(formats) != program.formats:
            self.program = replace(
                program, formats=tuple(formats), scalar_dtypes=(*narrow.items(),)
            )

    def scalar_dtype(self, value: object) -> str | None:
        return self.host.scalar_dtype(value, self.parameter, self.on_device)

    def check(self) -> dict[str, View]:
        """Refuse state that cannot be this parameter's. Returns a view of each of its arrays."""
        entry, rule, views = self.entry, self.program.rule, {}
        if not entry:
            return {}
        whole = self.loading and (bool(self.formats) or "step" in entry)
        # Slots that an option adds may be missing, as a scheduler can turn momentum on.
        needed = {slot.name for slot in rule.plainest().slots} if whole else set()
        for slot in rule.slots:
            format = self.formats.get(slot)
            if format and format.block > 1:
                needed.update([slot.bounded_by.name] if slot.bounded_by else [])
                for operand in format.operands(slot):
                    shape = self.spec.shape_of(operand)
                    views[operand.name] = self._array(operand.name, shape, operand.dtype)
        for slot in rule.slots:
            if slot.name in entry or (slot.name in needed and slot not in self.formats):
                shape = Operand(slot.name, "", every=slot.every).shape(self.view.shape)
                views[slot.name] = self._array(slot.name, shape, *FLOATS)
        for line in self.program.lines:
            if whole or line.name in entry:
                views[line.name] = self._array(
                    line.name, line.shape(self.view.shape), *FLOATS, line=line
                )
        if self.own_residual:
            views["residual"] = self._array("residual", self.view.shape, *RESIDUALS)
        if "ema" in entry and (self.program.averaged or "ema_weight" in entry):
            views["ema"] = self._array("ema", self.view.shape, *FLOATS)

        counted = ["step"] * (rule.counts_steps and not rule.may_lack_count)
        for key in (*rule.scalars, *counted) if whole else ():
            if key not in entry:
                raise ValueError(f"{self.name}: its state has no {key!r}")
        for key in self.program.scalars.keys() & entry.keys():
            value = entry[key]
            if not hasattr(value, "__float__") or prod(getattr(value, "shape", ())) != 1:
                raise ValueError(f"{self.name}: its {key!r} must be one number, not {value!r}")
        return views

    def _array(self, key: str, shape: Dims, *dtypes: str, line: Operand | None = None) -> View:
        if self.entry.get(key) is None:
            raise ValueError(f"{self.name}: its state has no {key!r}")
        view = self.host.view(self.entry[key], f"{key!r} of {self.name}")
        self.host.check_placement(self.entry[key], self.parameter, f"{key!r} of {self.name}", line)
        if view.shape != shape:
            raise ValueError(f"{self.name}: its {key!r} has shape {view.shape}, not {shape}")
        if view.dtype not in dtypes:
            raise TypeError(f"{self.name}: its {key!r} is {view.dtype}, not {' or '.join(dtypes)}")
        return view

    def first_impossible(self, entries: Sequence[Entry]) -> tuple[int, str] | None:
        """Among checked entries like this one, a value that no run can reach: where, and what."""
        for key in self.program.scalars.keys() & self.entry.keys():
            least = 0 if key in ("step", "ema_weight") else -inf
            for index, entry in enumerate(entries if self.host.can_fetch(self.entry[key]) else ()):
                value = entry[key].item() if hasattr(entry[key], "item") else entry[key]
                if not least <= value < inf:
                    return index, f"its {key!r} is {value}"
        sizes = [
            o for s, format in self.formats.items() if not s.signed for o in format.operands(s)
        ]
        for key, dtype, *_ in (*sizes, *(o for o in self.program.lines if o.name in self.entry)):
            arrays = [entry[key] for entry in entries]
            if dtype in FLOATS and self.host.any_negative(arrays):
                index = next(k for k, x in enumerate(arrays) if self.host.any_negative([x]))
                return index, f"its {key!r} has negative values or NaN"
        return None
