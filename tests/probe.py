"""A rule that uses every kind of stage, and the same mathematics written out in NumPy."""

from dataclasses import dataclass
from types import SimpleNamespace
from typing import ClassVar

import numpy as np
from table import noise

import adamite
import adamite.torch
from adamite.ops import Slot
from adamite.rules.base import Rule


@dataclass(frozen=True)
class ProbeRule(Rule):
    """With `lines`, it divides by row and column statistics, as Adafactor does."""

    lines: bool = True

    slots = (Slot("anchor", signed=True, initial="weight"), Slot("mean", signed=True))
    scalars: ClassVar = {"peak": 0.5}
    shared: ClassVar = {"reach": 1.0}

    @classmethod
    def from_options(cls, options):
        return cls(options["lines"])

    def coefficients(self, xp, h, t, scalars):
        return SimpleNamespace(lr=h.lr)

    def descent(self, xp, c, g, s):
        s.mean = 0.5 * s.mean + 0.5 * g
        u = s.mean
        if self.lines:
            u = u / (1 + xp.mean(g * g, "row")) / (1 + xp.max(abs(g), "column"))
            u = u / (1 + xp.norm(u, "column")) + 0.01 * xp.sum(g, "row")
        s.peak = xp.maximum(0.9 * s.peak, xp.max(abs(u)))
        moved = xp.sum(abs(s.weight - s.anchor), "all") + xp.max(u / s.peak, "all")
        s.reach = 0.5 * s.reach + 0.5 / (1 + abs(moved))
        return c.lr * s.reach * (u / s.peak) / (1 + xp.mean(abs(u * s.reach)))


class Probe(adamite.Optimizer):
    rule = ProbeRule

    def __init__(self, params, lr=0.1, lines=True, **options):
        super().__init__(params, locals())


class TorchProbe(adamite.torch.RuleOptimizer):
    rule = ProbeRule

    def __init__(self, params, lr=0.1, lines=True, **options):
        super().__init__(params, locals())


def expected(start, stream, lines=True, max_grad_norm=np.inf):
    """The weights after a stream of lists of gradients, in which None is no gradient."""
    weights = [np.array(x, float, ndmin=2) for x in start]
    anchors, means = [w.copy() for w in weights], [0 * w for w in weights]
    peaks, reach = [0.5] * len(weights), 1.0
    for gradients in stream:
        given = {k: np.array(g, float, ndmin=2) for k, g in enumerate(gradients) if g is not None}
        norm = np.sqrt(sum((g * g).sum() for g in given.values()))
        updates = {}
        for k, g in given.items():
            g = g * min(1, max_grad_norm / (norm + 1e-6))
            u = means[k] = (means[k] + g) / 2
            if lines:
                u = u / (1 + (g * g).mean(-1, keepdims=True)) / (1 + abs(g).max(-2, keepdims=True))
                u = (
                    u / (1 + np.linalg.norm(u, axis=-2, keepdims=True))
                    + g.sum(-1, keepdims=True) / 100
                )
            updates[k], peaks[k] = u, max(0.9 * peaks[k], abs(u).max())
        moved = sum(abs(weights[k] - anchors[k]).sum() for k in given)
        reach = reach / 2 + 0.5 / (
            1 + abs(moved + max((u / peaks[k]).max() for k, u in updates.items()))
        )
        for k, u in updates.items():
            weights[k] = weights[k] - 0.1 * reach * u / peaks[k] / (1 + abs(u * reach).mean())
    return [w.reshape(np.shape(x)) for w, x in zip(weights, start, strict=True)]


def problem(shapes=((7, 45), (3, 5, 4), (33,), (), (70, 67)), steps=4, gaps=True):
    start = [noise(shape, 1, seed)[0].double() for seed, shape in enumerate(shapes)]
    stream = [
        [
            None if gaps and (k + t) % 4 == 3 else noise(shape, 1, 10 * t + k)[0].double()
            for k, shape in enumerate(shapes)
        ]
        for t in range(1, 1 + steps)
    ]
    return start, stream


def as_numpy(nest):
    if isinstance(nest, list | tuple):
        return [as_numpy(item) for item in nest]
    return nest if nest is None else nest.numpy().copy()
