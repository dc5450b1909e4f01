"""A CPU engine on fixed arrays, for callers that are compiled themselves and so have no plan."""

from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from adamite.engines.cpu import kernels
from adamite.engines.cpu.engine import CpuEngine
from adamite.engines.cpu.loops import LANES
from adamite.engines.cpu.native import call, helper, record
from adamite.engines.cpu.tables import JOB, PROGRAM, ROW, prepare, run_chunk
from adamite.engines.memory import Tables, Task, View
from adamite.program import Program


def engine_on(
    tensors: Sequence[tuple[Program, Mapping[str, View]]],
    numbers: NDArray[np.float64],
    lanes: int = LANES,
) -> CpuEngine:
    """Each tensor has views of its gradient, weight, state and scalars. `numbers` has one row."""
    stages = [kernels.stages(program) for program, _ in tensors]
    sizes = np.array([views["weight"].size for _, views in tensors])
    gradients = np.array([views["gradient"].address for _, views in tensors])
    tables = Tables.of(
        [], np.zeros(len(tensors), np.int64), sizes, numbers, [], stages, np.arange(len(tensors))
    )
    tables.gradients[:] = gradients
    engine = CpuEngine(tables, beside_torch=False, lanes=lanes)
    for row, (program, given) in enumerate(tensors):
        names = "weight", *(operand.name for operand in program.state), *program.scalars
        views = {name: given[name] for name in names}
        addresses = np.array([[view.address for view in views.values()]])
        engine.place(task := Task(program, [row], views, addresses, sizes[row : row + 1]))
        engine.bind(task, [row], None, given["gradient"], None)
    return engine


@helper
def step_alone(work: int, address: int, size: int) -> None:
    """A whole step of one tensor's job on this thread, by calls of `worker.work`."""
    job = record(address, JOB, 0)
    last = record(record(job.rows, ROW, 0).program, PROGRAM, 0).last_stage
    if last == 0 and job.ticket != 0:
        # After its first run, nothing is left of such a job but the two kernels.
        prepare(job, np.int64(0), last)
        run_chunk(job, np.int64(0), last, np.int64(0), size, np.int64(0))
        return
    for stage in range(last + 1):
        job.ticket = job.ready = job.ordered = 0
        job.first_stage = job.last_stage = stage
        job.finishing, job.joining = stage == last, (stage > 0) & (job.join != 0)
        call(work, (address,))
