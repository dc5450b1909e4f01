"""Runs the suites named on the command line, or all of them."""

import argparse
from statistics import geometric_mean

from benchmarks import accuracy, contenders, fitting, processes, steps, timing

SUITES = [
    steps.adamw,
    steps.numpy,
    steps.family,
    steps.compiled,
    steps.clipping,
    steps.sparse,
    steps.formats,
    fitting.jax_steps,
    fitting.minimize,
    processes.training,
    processes.sharded,
    processes.first_step,
    processes.memory,
    accuracy.step_error,
    accuracy.final_loss,
]

parser = argparse.ArgumentParser(
    epilog="\n".join(f"{suite.__name__:10} {suite.__doc__}" for suite in SUITES),
    formatter_class=argparse.RawDescriptionHelpFormatter,
)
parser.add_argument("suites", nargs="*")
chosen = parser.parse_args().suites
if unknown := set(chosen) - {suite.__name__ for suite in SUITES}:
    parser.error(f"no such suite: {', '.join(sorted(unknown))}")

for suite in SUITES:
    if not chosen or suite.__name__ in chosen:
        print(f"\n## {suite.__doc__}", flush=True)
        suite()
        contenders.forget_gradients()
if timing.RATIOS:
    mean, worst = geometric_mean(timing.RATIOS), min(timing.RATIOS)
    print(f"\n{len(timing.RATIOS)} rows: {mean:.2f}x the fastest peer, and {worst:.2f}x at worst")
