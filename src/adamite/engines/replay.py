"""Runs one stage of a program on whole arrays, by running the program as far as that stage."""

from collections.abc import Callable
from typing import TypeVar

from adamite.engines.frame import ArrayOps, Frame
from adamite.engines.stages import Reduction, stages_of
from adamite.ops import Array, Ops, Over, Reducer
from adamite.program import Program

Result = TypeVar("Result")


class _Gathered(Exception):
    """The stage has all its reductions, so the rest of the program need not run."""


def replay(
    xp: ArrayOps,
    frame: Frame,
    program: Program,
    stage: int,
    known: Callable[[Reduction], Array],
    present: Array,
    run: Callable[[Ops], Result],
) -> tuple[dict[Reduction, Array], Result | None]:
    """This tensor's part of the stage's reductions; and if it is the last, what `run` gives.

    `known` gives the finished reductions of earlier stages.
    """
    calls = stages_of(program, True).calls
    if not calls:
        return {}, run(xp)
    due, following = {each for each in calls if each.stage == stage}, iter(calls)
    found: dict[Reduction, Array] = {}
    mask = None if present is None else frame.to_lanes(present)

    def reduce(op: Reducer, over: Over, x: Array) -> Array:
        each = next(following)
        if each.stage < stage:
            return frame.spread(over, known(each))
        if each in due and each not in found:
            found[each] = each.identity if x is None else frame.gather(op, over, x, mask)
            if len(found) == len(due):
                raise _Gathered
        return xp.cast(1.0, "float64")  # nothing that this stage gathers depends on it

    try:
        return found, run(xp.with_reductions(reduce))
    except _Gathered:
        return found, None
