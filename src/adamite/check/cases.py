"""Short runs of each rule and format, and how far they may end from a run in float64."""

from collections.abc import Iterator, Sequence
from itertools import cycle
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Values = Sequence[NDArray[np.float64]]

_SHAPES = (64, 128), (4500,), (7, 3)
_STEPS = 12
_RULES: dict[str, dict[str, Any]] = {
    "Adam": {"amsgrad": True, "weight_decay": 0.01},
    "Adamax": {},
    "NAdam": {},
    "RAdam": {},
    "Adopt": {},
    "Lamb": {"weight_decay": 0.01},
    "Lion": {"weight_decay": 0.01},
    "Adagrad": {},
    "RMSprop": {"momentum": 0.9},
    "SGD": {"momentum": 0.9},
    "AdEMAMix": {},
    "ScheduleFreeAdamW": {},
    "Prodigy": {"d0": 1.0, "slice_p": 11},
}
_FORMATS = ("float32", 16), ("float32", 8), ("bfloat16", None), ("float16", None), ("bfloat16", 8)


class Case(NamedTuple):
    name: str
    options: dict[str, Any]
    dtype: str = "float32"
    state_bits: int | None = None

    def __str__(self) -> str:
        state = [f"{self.state_bits}-bit state"] if self.state_bits else []
        return ", ".join([self.name, self.dtype, *state, *self.options])

    @property
    def limit(self) -> float:
        """Of `error`. It is a few times what the format costs."""
        if self.dtype == "float32" and not self.state_bits:
            return 1e-4
        if self.state_bits == 4:
            return 0.3
        return 0.1 if self.state_bits == 8 or self.name == "Lion" else 0.03


def cases() -> Iterator[Case]:
    """Each rule in float32 and in one other format, and AdamW in all."""
    yield Case("AdamW", {})
    yield Case("AdamW", {"max_grad_norm": 1.0})
    yield Case("AdamW", {"cautious": True})
    yield from (Case("AdamW", {}, *format) for format in (*_FORMATS, ("float32", 4)))
    yield from (Case("Adafactor", {}, dtype) for dtype in ("float32", "bfloat16"))
    for (name, options), format in zip(_RULES.items(), cycle(_FORMATS)):
        yield Case(name, options)
        yield Case(name, options, *format)


def problem() -> tuple[Values, list[Values]]:
    """Weights, and the gradients of each step. Every dtype holds them exactly."""
    random = np.random.default_rng(0)

    def coarse(x: NDArray[np.float64]) -> NDArray[np.float64]:
        mantissa, exponent = np.frexp(x)
        return np.where(abs(x) < 2**-14, 2**-14, np.ldexp(np.round(mantissa * 128) / 128, exponent))

    weights = [coarse(0.02 * random.standard_normal(shape)) for shape in _SHAPES]
    scales = [10 ** random.uniform(-1, 0, shape) for shape in _SHAPES]
    drifts = [random.standard_normal(shape) for shape in _SHAPES]
    return weights, [
        [
            coarse(s * (d + random.standard_normal(d.shape)))
            for s, d in zip(scales, drifts, strict=True)
        ]
        for _ in range(_STEPS)
    ]


def error(start: Values, found: Values, exact: Values) -> float:
    """The worst tensor's error, as a share of the distance that it should have moved."""
    shares = []
    for before, ours, wanted in zip(start, found, exact, strict=True):
        if not np.isfinite(ours).all():
            return np.inf
        # A last bit can tip the sign of a rare weight's step.
        errors = np.sort(abs(ours - wanted), None)[: ours.size - ours.size // 2000]
        shares.append(float(np.linalg.norm(errors) / np.linalg.norm(wanted - before)))
    return max(shares)
