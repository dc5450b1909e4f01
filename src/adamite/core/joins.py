"""Runs a step's stages, and between them pools sums across engines and processes."""

from collections.abc import Mapping, Sequence
from functools import reduce
from itertools import product
from operator import add
from typing import Literal

import numpy as np

from adamite.core.host import Host, Shards
from adamite.engines.memory import Engine, Tables
from adamite.engines.stages import Reduction, Stages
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
        self, host: Host, tables: Tables, cut: Mapping[int, Stages], shards: Shards | None
    ) -> None:
        """`cut` has the stages of each row that is sharded."""
        self._host, self._tables, self._shards = host, tables, shards
        pauses = {each.stage for each in tables.overall}
        self._cut: dict[tuple[int, bool], list[int]] = {}  # places in `totals`, by stage and op
        for row, own in cut.items():
            pauses.update(each.stage for each in own.reductions)
            for each in own.totals:
                places = self._cut.setdefault((each.stage, each.op == "max"), [])
                places.append(row * tables.total_count + each.column)
        self.pauses, tables.last_pause = sorted(pauses), max(pauses, default=-1)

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
                self._pool(engines, stage, "sum")
                self._pool(engines, stage, "max")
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

    def _pool(self, engines: Sequence[Engine], stage: int, op: Literal["sum", "max"]) -> None:
        """Counts are pooled with the sums."""
        host, shards = self._host, self._shards

        def is_due(each: Reduction) -> bool:
            return each.stage == stage and (each.op == "max") == (op == "max")

        columns = [each.column for each in self._tables.overall if is_due(each)]
        places = self._cut.get((stage, op == "max"), [])
        lines = [line for e in engines for line in e.lines(stage) if is_due(line.reduction)]
        if not (columns and engines) and not (shards and (columns or places or lines)):
            return
        # A slice spares a device the indices. The columns between are computed, and left.
        span = slice(min(columns, default=0), max(columns, default=-1) + 1)
        overall = self._overall(engines, span, op)
        if shards:
            vectors = [overall, self._totals(engines, places, op, shards)]
            overall, totals = shards.all_reduce(op == "max", vectors, lines)
            for table in (host.wrap(engine.totals) for engine in engines if places):
                table.reshape(-1)[places] = host.to_device(totals, table)
        runs = (
            [span] if len(columns) == span.stop - span.start else [slice(k, k + 1) for k in columns]
        )
        for engine, run in product(engines, runs):
            table, part = (
                host.wrap(engine.overall),
                slice(run.start - span.start, run.stop - span.start),
            )
            table[run] = host.to_device(overall[part], table)

    def _overall(self, engines: Sequence[Engine], span: slice, op: Literal["sum", "max"]) -> Array:
        """This process's part of some reductions over all tensors."""
        host, shards = self._host, self._shards
        tables = [host.wrap(engine.parts)[:, span] for engine in engines]
        if shards:
            nothing = host.table((len(shards.weights), span.stop - span.start), shards.like)
            tables = [host.to_device(table, shards.like) for table in tables]
            tables = tables or [nothing - np.inf if op == "max" else nothing]
            tables = (
                [table * shards.weights[:, None] for table in tables] if op == "sum" else tables
            )
        like = next(filter(host.must_stay, tables), tables[0])
        vectors = (host.to_device(host.reduce_dims(op, table, (0,))[0], like) for table in tables)
        return reduce(host.maximum if op == "max" else add, vectors)

    def _totals(
        self, engines: Sequence[Engine], places: list[int], op: str, shards: Shards
    ) -> Array:
        """This process's part of reductions over tensors that are cut."""
        host, totals = self._host, self._host.table((len(places),), shards.like)
        for engine in engines if places else ():
            totals = totals + host.to_device(host.wrap(engine.totals).reshape(-1)[places], totals)
        rows = [place // self._tables.total_count for place in places]
        return totals * shards.weights[rows] if op == "sum" and places else totals
