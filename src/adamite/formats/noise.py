"""The noise behind stochastic rounding."""

from adamite.ops import Array

# Quadratic irrationals, whose multiples cover the circle evenly, alone and together.
_TURNS = [(5**0.5 - 1) / 2, 2**0.5 - 1, (3**0.5 - 1) / 2, (13**0.5 - 3) / 2, (21**0.5 - 3) / 2]


def _int32(turn: float) -> int:
    return (int(turn * 2**32) | 1) - (2**32 if turn >= 0.5 else 0)


class Noise:
    """Uniform noise that depends only on an element's position and the step.

    So runs repeat, resumes are exact, and replicas agree. The noise turns by an irrational
    angle with each step. A high draw is soon followed by a low one, and the errors that a
    running average gathers largely cancel.
    """

    def __init__(self, position: Array, step: Array, stream: int = 0) -> None:
        self._position, self._step, self._stream = position, step, stream

    def stream(self, index: int) -> "Noise":
        """Noise for another array of the same element."""
        return Noise(self._position, self._step, index)

    def bits(self, count: int) -> Array:
        """Integers below 2^count."""
        in_time, in_space = (_int32(_TURNS[(self._stream + k) % len(_TURNS)]) for k in (0, 2))
        angle = self._position * in_space + self._step * in_time
        return (angle >> (32 - count)) & (2**count - 1)
