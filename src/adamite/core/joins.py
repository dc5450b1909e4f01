"""Runs a step's stages, and between them pools sums across engines and processes."""

from collections.abc import Sequence
from functools import reduce

import numpy as np

from adamite.core.host import Host, Shards
from adamite.engines.memory import Engine, Tables
from adamite.engines.stages import Stages
from adamite.ops import Array


def check_overall(stages: Sequence[Stages], rules: Sequence[type]) -> None:
    """Groups pool their reductions over all tensors by position, and so have to agree."""
    takers = {
        (rule, s.overall)
        for rule, s in zip(rules, stages, strict=True)
        if len(s.overall) > 2 * s.clips
    }
    if len(takers) > 1:
        raise ValueError(
            "groups whose rules reduce over all tensors must have the same rule and flags"
        )


class StageRunner:
    def __init__(
        self, host: Host, tables: Tables, stages: Sequence[Stages], shards: Shards | None
    ) -> None:
        """`stages` has each group's."""
        self._host, self._tables, self._shards = host, tables, shards
        pauses = {each.stage for each in tables.overall}
        self._cut: dict[tuple[int, bool], list[int]] = {}  # places in `totals`, by stage and op
        for row in shards.rows if shards else ():
            own = stages[tables.groups[row]]
            pauses.update(each.stage for each in own.reductions)
            for each in own.totals:
                places = self._cut.setdefault((each.stage, each.op == "max"), [])
                places.append(row * tables.total_count + each.column)
        self.pauses = sorted(pauses)

    def run(self, engines: Sequence[Engine], scale: Array) -> None:
        first, alone = 0, len(engines) == 1 and engines[0].joins_alone and not self._shards
        if not alone:
            engines = [engine for engine in engines if not engine.idle]
            for engine in engines if self.pauses else ():
                self._clear(engine)
        for stage in self.pauses:
            for engine in engines:
                engine.reduce(first, stage, scale, alone and first > 0)
            if not alone:
                for is_max in (False, True):
                    self._pool(engines, stage, is_max)
            first = stage + 1
        for engine in engines:
            engine.finish(first, scale, alone and first > 0)

    def _clear(self, engine: Engine) -> None:
        """Rows that have no gradient, or are another engine's, add nothing."""
        engine.parts[...] = 0
        for each in self._tables.overall:
            if each.op == "max":
                engine.parts[:, each.column] = each.identity
        if self._cut:
            engine.totals[...] = 0

    def _pool(self, engines: Sequence[Engine], stage: int, is_max: bool) -> None:
        host, shards, tables = self._host, self._shards, self._tables
        columns = [
            r.column for r in tables.overall if r.stage == stage and (r.op == "max") == is_max
        ]
        places = self._cut.get((stage, is_max), [])
        lines = (
            [x for e in engines for x in e.lines(stage) if (x.reduction.op == "max") == is_max]
            if shards
            else []
        )
        if not (columns or places or lines) or not (engines or shards):
            return
        op, weights = "max" if is_max else "sum", None if is_max or not shards else shards.weights
        tensors = [[host.wrap(x) for x in (e.parts, e.totals, e.overall)] for e in engines]
        like = (
            shards.like
            if shards
            else next((x for x, *_ in tensors if host.must_stay(x)), tensors[0][0])
        )

        def weighted(x: Array, rows: Array = slice(None)) -> Array:
            x = host.to_device(x, like)
            return x if weights is None else (x.T * weights[rows]).T

        span = slice(min(columns, default=0), max(columns, default=-1) + 1)
        pieces = [
            host.to_device(
                host.reduce_dims(op, weighted(x[:, span]) if shards else x[:, span], (0,))[0], like
            )
            for x, *_ in tensors
        ]  # type: ignore[arg-type]
        if shards:
            pieces.append(host.table((span.stop - span.start,), like) + (-np.inf if is_max else 0))
        overall = reduce(host.maximum if is_max else lambda a, b: a + b, pieces)
        if shards:
            totals = host.table((len(places),), like)
            for _, x, _ in tensors if places else ():
                totals = totals + host.to_device(x.reshape(-1)[places], like)
            totals = (
                weighted(totals[:, None], [place // tables.total_count for place in places])[:, 0]
                if places
                else totals
            )
            overall, totals = shards.all_reduce(is_max, [overall, totals], lines)
        for _, own_totals, own_overall in tensors:
            if len(columns) == span.stop - span.start:
                own_overall[span] = overall
            else:
                for column in columns:
                    own_overall[column] = overall[column - span.start]
            if places:
                own_totals.reshape(-1)[places] = host.to_device(totals, own_totals)
