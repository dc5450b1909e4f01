"""Muon: momentum that is made nearly orthogonal, for matrices."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from math import prod, sqrt
from types import SimpleNamespace as Values
from typing import Any, ClassVar, Self

from adamite.ops import Array, Ops, Slot
from adamite.rules.base import Rule, blend, squarable

_SCALES = {
    "original": lambda rows, columns: sqrt(max(1, rows / columns)),
    "match_rms_adamw": lambda rows, columns: 0.2 * sqrt(max(rows, columns)),
    "spectral_unclamped": lambda rows, columns: sqrt(rows / columns),
}


@dataclass(frozen=True)
class NewtonSchulz:
    """Takes the singular values of each matrix to about 1, and scales it by its shape."""

    coefficients: tuple[float, ...] = (3.4445, -4.775, 2.0315)
    steps: int = 5
    eps: float = 1e-7
    adjust: str = "original"  # one of `_SCALES`
    stacked: bool | None = None  # the matrices are the last two dimensions

    def __call__(self, xp: Any, tensors: Array) -> Array:
        shape, (a, b, c) = tensors.shape, self.coefficients
        rows, columns = shape[-2:] if self.stacked else (shape[1], prod(shape[2:]))
        if not prod(shape):
            return tensors
        x, dtype = tensors.reshape(-1, rows, columns), xp.dtype(tensors)
        norms = xp.at_least(xp.sqrt(xp.reduce_dims("sum", x * x, (1, 2))), max(self.eps, 1e-30))
        x = xp.cast(x * xp.cast(1 / norms, dtype), xp.dtype_for_products(x))
        for _ in range(self.steps):
            # The smaller of the two Gram matrices serves.
            turned = xp.permute(x, (0, 2, 1))
            gram = turned @ x if rows > columns else x @ turned
            factor = xp.add_product(b, gram, c, gram, gram)
            x = xp.add_product(a, x, 1, *((x, factor) if rows > columns else (factor, x)))
        return xp.cast(x, dtype).reshape(shape) * _SCALES[self.adjust](rows, columns)


@dataclass(frozen=True)
class Muon(Rule):
    """For a matrix with A rows and B columns. NS takes its singular values to about 1:

        m = momentum·m + (1 - momentum)·g
        u = NS(momentum·m + (1 - momentum)·g),  or NS(m) without nesterov
        w = w - lr·(√max(1, A/B)·u + weight_decay·w)

    Jordan et al., "Muon: An optimizer for hidden layers in neural networks", 2024.
    """

    nesterov: bool = True
    orthogonal: Any = field(default=NewtonSchulz())

    numbers: ClassVar[tuple[str, ...]] = ("momentum",)
    corrected_by: ClassVar[tuple[str, ...]] = ()
    can_be_lazy = False
    decay = "decoupled"

    @classmethod
    def from_options(cls, options: Mapping[str, Any]) -> Self:
        if not options.get("use_muon", True):
            raise ValueError("use_muon=False can be set only as a group is added to the optimizer")
        if (adjust := options["adjust_lr_fn"]) not in (None, *_SCALES):
            raise ValueError(f"Adjust learning rate function {adjust} is not supported")
        if (steps := options["ns_steps"]) not in range(100):
            raise ValueError(f"ns_steps must be a whole number under 100, not {steps!r}")
        if len(coefficients := tuple(map(float, options["ns_coefficients"]))) != 3:
            raise ValueError(f"ns_coefficients must be three numbers, not {coefficients}")
        if not (eps := float(options["eps"])) >= 0:
            raise ValueError(f"Invalid epsilon value: {eps}. eps must not be negative")
        adjust, stacked = adjust or "original", options.get("stacked")
        function = NewtonSchulz(coefficients, int(steps), eps, adjust, stacked)
        return cls(bool(options["nesterov"]), function)

    def objection_to(self, shape: Sequence[int], is_complex: bool) -> str | None:
        if is_complex:
            return "is complex, and Muon does not support complex parameters"
        if len(shape) < 2:
            return (
                f"has shape {tuple(shape)}, but Muon only supports 2D parameters and larger. Put "
                "it in a group with use_muon=False, as adamite.torch.muon_groups does"
            )
        if len(shape) == 3 and self.orthogonal.stacked is None:
            return (
                f"has shape {tuple(shape)}, and Muon only supports 2D parameters unless it is told "
                "more: set stacked=True for a stack of matrices, or False for a convolution"
            )
        return None

    @property
    def counts_steps(self) -> bool:
        return False

    @property
    def slots(self) -> tuple[Slot, ...]:
        return (Slot("momentum_buffer", signed=True),)

    def coefficients(self, xp: Ops, h: Values, t: Array, scalars: Values) -> Values:
        return Values(lr=h.lr, rate=1 - h.momentum)

    def descent(self, xp: Ops, c: Values, g: Array, s: Values) -> Array:
        g = squarable(xp, c, g)
        m = s.momentum_buffer = blend(s.momentum_buffer, g, c.rate)
        return c.lr * self.orthogonalized(xp, c, m, g)

    def orthogonalized(self, xp: Ops, c: Values, m: Array, g: Array) -> Array:
        return xp.on_matrices(self.orthogonal, blend(m, g, c.rate) if self.nesterov else m)
