"""Reruns the experiments named on the command line, or all, and redraws docs/figures."""

import sys
from pathlib import Path

import torch
from matplotlib.figure import Figure

from claims import images, small, tuning, words

EXPERIMENTS = [
    small.bias_correction,
    small.local_gain,
    small.two_minima,
    small.reddi,
    small.drift,
    small.rising_noise,
    words.sparse_features,
    images.paper_comparison,
    images.generalisation,
    images.sensitivity,
    tuning.no_tuning,
    tuning.fewer_steps,
]
FIGURES = Path(__file__).parent.parent / "docs" / "figures"

names = {experiment.__name__: experiment for experiment in EXPERIMENTS}
if unknown := set(sys.argv[1:]) - names.keys():
    sys.exit(f"No such experiment: {', '.join(unknown)}. There are: {', '.join(names)}")
torch.set_num_threads(1)  # torch's sums, and so the results, depend on the threads
FIGURES.mkdir(exist_ok=True)
for name in sys.argv[1:] or names:
    print(f"\n## {name}", flush=True)
    figure = Figure(figsize=(9, 3.4), layout="constrained")
    names[name](figure)
    figure.savefig(FIGURES / f"{name}.png", dpi=90)
