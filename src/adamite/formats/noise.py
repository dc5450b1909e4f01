"""The noise behind stochastic rounding."""

from adamite.ops import Array

# Quadratic irrationals, whose multiples cover the circle evenly, alone and together.
_TURNS = [(5**0.5 - 1) / 2, 2**0.5 - 1, (3**0.5 - 1) / 2, (13**0.5 - 3) / 2, (21**0.5 - 3) / 2]

NEVER, SELDOM, ALWAYS = None, 6, 0
"""How often noise restarts, as a power of two of steps."""

_SHORT_MEMORY = 0.999


def restarts_for(decay: float, lazy: bool) -> int | None:
    """For averages that keep `decay` of themselves a step. A short memory forgets a resonance."""
    return ALWAYS if lazy else NEVER if decay <= _SHORT_MEMORY else SELDOM


def _int32(turn: float) -> int:
    return (int(turn * 2**32) | 1) - (2**32 if turn >= 0.5 else 0)


class Noise:
    """Uniform noise that depends only on an element's position and the step.

    So runs repeat, resumes are exact, and replicas agree. The noise turns by an irrational
    angle with each step. A high draw is soon followed by a low one, and the errors that a
    running average gathers largely cancel.

    But some periods bring it back to nearly the same angle, and a gradient with such a period
    would always be rounded the same way. So every 2^`restarts` steps it jumps to a random angle.
    """

    def __init__(
        self, position: Array, step: Array, restarts: int | None = NEVER, stream: int = 0
    ) -> None:
        self._position, self._step, self._restarts, self._stream = position, step, restarts, stream

    def stream(self, index: int) -> Noise:
        """Noise for another array of the same element."""
        return Noise(self._position, self._step, self._restarts, index)

    def for_weights(self) -> Noise:
        """For a weight with no residual, which never forgets an error."""
        return Noise(self._position, self._step, ALWAYS if self._restarts == ALWAYS else SELDOM)

    def bits(self, count: int) -> Array:
        """Integers below 2^count."""
        in_time, in_space = (_int32(_TURNS[(self._stream + k) % len(_TURNS)]) for k in (0, 2))
        clock = self._step
        if self._restarts is not NEVER:
            clock = clock + _scrambled(clock >> self._restarts)
        angle = self._position * in_space + clock * in_time
        return (angle >> (32 - count)) & (2**count - 1)


class _Nearest(Noise):
    def stream(self, index: int) -> Noise:
        return self

    def for_weights(self) -> Noise:
        return self

    def bits(self, count: int) -> Array:
        return 2 ** (count - 1)


NEAREST: Noise = _Nearest(None, None)
"""In place of noise, it rounds to the nearest value."""


def _scrambled(x: Array) -> Array:
    for turn in _TURNS[:2]:
        x = x * _int32(turn)
        x = x ^ ((x >> 15) & 0x1FFFF)
    return x
