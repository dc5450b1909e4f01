"""What `opt.report()` gives: a table to read, and the same as data."""

from dataclasses import dataclass
from typing import NamedTuple

_HEADINGS = "parameter", "engine", "format", "state", "gradient", "update/weight", "not finite"


class ParameterReport(NamedTuple):
    name: str
    engine: str
    format: str
    state_bytes: int
    torch_bytes: int  # what moments in the weight's own dtype would take, as in torch.optim
    gradient_norm: float | None
    update_ratio: float | None  # the norm of a step, over that of the weight
    not_finite: tuple[str, ...]  # "weight", "gradient", or keys of the state


@dataclass(frozen=True, repr=False)
class Report:
    parameters: list[ParameterReport]

    @property
    def state_bytes(self) -> int:
        return sum(each.state_bytes for each in self.parameters)

    @property
    def torch_bytes(self) -> int:
        return sum(each.torch_bytes for each in self.parameters)

    def as_dict(self) -> dict[str, float]:
        """The numbers under flat names, for a logger."""
        numbers: dict[str, float | None] = {
            "state_bytes": self.state_bytes,
            "torch_bytes": self.torch_bytes,
            "not_finite": sum(bool(each.not_finite) for each in self.parameters),
        }
        for each in self.parameters:
            numbers[f"gradient_norm/{each.name}"] = each.gradient_norm
            numbers[f"update_ratio/{each.name}"] = each.update_ratio
        return {name: value for name, value in numbers.items() if value is not None}

    def __repr__(self) -> str:
        rows = [_HEADINGS, *map(_cells, self.parameters)]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
        total = f"State: {_bytes(self.state_bytes)}. In torch.optim: {_bytes(self.torch_bytes)}."
        return "\n".join([total, *lines])


def _cells(each: ParameterReport) -> tuple[str, ...]:
    sizes = ("-" if x is None else f"{x:.1e}" for x in (each.gradient_norm, each.update_ratio))
    return *each[:3], _bytes(each.state_bytes), *sizes, ", ".join(each.not_finite)


def _bytes(count: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if count < 999.5 or unit == "GB":
            break
        count /= 1000
    return f"{count:.3g} {unit}"
