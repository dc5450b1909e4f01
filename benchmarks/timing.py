"""Interleaved timing, and the rows that it prints."""

import gc
from collections.abc import Callable
from dataclasses import dataclass
from statistics import median
from time import perf_counter, sleep

_ROUNDS = 9
_BURST_SECONDS = 0.04


def _nothing():
    pass


@dataclass
class Contender:
    """Only `step` is timed."""

    step: Callable
    before: Callable = _nothing
    after: Callable = _nothing

    def time(self):
        self.before()
        start = perf_counter()
        self.step()
        elapsed = perf_counter() - start
        self.after()
        return elapsed


def race(contenders, rounds=_ROUNDS, burst=_BURST_SECONDS):
    """Each contender's median seconds a step, over rounds in which they take turns."""
    samples = {name: [] for name in contenders}
    for contender in contenders.values():
        for _ in range(2):
            contender.time()
    gc.collect()
    for _ in range(rounds):
        for name, contender in contenders.items():
            sleep(0.02)  # lets the last contender's threads stop spinning
            start = perf_counter()
            samples[name].append(contender.time())
            while perf_counter() - start < burst:
                samples[name].append(contender.time())
    return {name: median(times) for name, times in samples.items()}


ROWS = []
"""Each row so far that counts, with our speed over the fastest peer's."""


def report(title, seconds, references=("stream",), counted=True, cell=None):
    """Print a row. `references` are yardsticks, not peers. `counted` rows enter the mean.

    `cell` names a table, a line and a column, for a row that is one of a grid.
    """
    ours = seconds["adamite"]
    peers = {k: v for k, v in seconds.items() if k != "adamite" and k not in references}
    line = f"{title}: {ours * 1e3:.4g} ms"
    if peers:
        fastest = min(peers, key=peers.get)
        line += f", {peers[fastest] / ours:.2f}x {fastest}"
        if counted:
            row = {"title": title, "seconds": ours, "peer": fastest, "cell": cell}
            ROWS.append(row | {"ratio": peers[fastest] / ours})
    others = (f"{k} {v * 1e3:.4g} ({v / ours:.2f}x)" for k, v in seconds.items() if k != "adamite")
    print(f"{line}\n    {'; '.join(others)}", flush=True)
