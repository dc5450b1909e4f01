"""Picks the cases of a grid that `pytest --sample` runs."""

from collections import defaultdict
from zlib import crc32


def _values(case):
    return {(name, id(value)) for name, value in case.callspec.params.items()}


def _covering(cases):
    """Few of one test's cases, among which each argument takes each of its values."""
    cases = sorted(cases, key=lambda case: crc32(case.nodeid.encode()))
    values = [_values(case) for case in cases]
    unseen = set().union(*values)
    while unseen:
        best = max(range(len(cases)), key=lambda k: len(values[k] & unseen))
        unseen -= values[best]
        yield cases[best]


def sample(items):
    grids, items = defaultdict(list), [x for x in items if not x.get_closest_marker("whole")]
    for item in items:
        if hasattr(item, "callspec"):
            grids[item.path, item.originalname].append(item)
    chosen = {case for cases in grids.values() for case in _covering(cases)}
    return [item for item in items if item in chosen or not hasattr(item, "callspec")]
