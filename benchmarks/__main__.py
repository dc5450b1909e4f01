"""Runs the suites named on the command line, or all of them."""

import argparse
from pathlib import Path

from benchmarks import (
    accuracy,
    adafactor,
    changes,
    contenders,
    drift,
    fitting,
    grid,
    less_tuning,
    offload,
    portable,
    processes,
    quality,
    relatives,
    results,
    steps,
    sweep,
    timing,
)

SUITES = [
    steps.adamw,
    steps.public,
    portable.portable,
    steps.numpy,
    steps.family,
    steps.compiled,
    relatives.relatives,
    adafactor.adafactor,
    less_tuning.less_tuning,
    less_tuning.muon,
    changes.changes,
    steps.clipping,
    steps.sparse,
    steps.formats,
    steps.four_bits,
    fitting.jax_steps,
    fitting.jax_chains,
    fitting.minimize,
    processes.sharded,
    offload.one_each,
    offload.zero_offload,
    grid.torch_grid,
    grid.numpy_grid,
    grid.jax_grid,
    sweep.sizes,
    sweep.layouts,
    sweep.chores,
    sweep.conditions,
    processes.training,
    processes.first_step,
    processes.memory,
    accuracy.step_error,
    drift.drift,
    quality.from_scratch,
    quality.fine_tuning,
]

parser = argparse.ArgumentParser(
    epilog="\n".join(f"{suite.__name__:11} {suite.__doc__}" for suite in SUITES),
    formatter_class=argparse.RawDescriptionHelpFormatter,
)
parser.add_argument("suites", nargs="*")
chosen = parser.parse_args().suites
if unknown := set(chosen) - {suite.__name__ for suite in SUITES}:
    parser.error(f"no such suite: {', '.join(sorted(unknown))}")

out = Path("out/bench")
for suite in SUITES:
    if not chosen or suite.__name__ in chosen:
        print(f"\n## {suite.__doc__}", flush=True)
        suite()
        results.save(out, suite.__name__, timing.ROWS)
        timing.ROWS.clear()
        contenders.forget_gradients()
results.summarise(out)
