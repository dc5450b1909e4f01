"""The rules that promise less tuning, or fewer steps, beside AdamW with a searched rate."""

from contextlib import contextmanager
from functools import partial
from math import cos, pi
from time import perf_counter

import numpy as np
import torch

import adamite.torch
from benchmarks import problems
from claims.search import best_rate, half_decades

_WARM_UP = 50


def _cosine(step, steps):
    return min((step + 1) / _WARM_UP, (1 + cos(pi * step / steps)) / 2)


def _level(step, _):
    return min((step + 1) / _WARM_UP, 1)


@contextmanager
def _evaluating(opt):
    getattr(opt, "eval", lambda: None)()
    yield
    getattr(opt, "train", lambda: None)()


def _train(build, steps, make, schedule, rate, every=100):
    """A row for each `every` steps: the step, the seconds of training, and the validation loss."""
    model, batch_loss, validation_loss = build(0)
    opt, seconds, curve = make(model, lr=rate), 0.0, []
    scheduler = torch.optim.lr_scheduler.LambdaLR(opt, lambda step: schedule(step, steps))
    for step in range(1, steps + 1):
        start = perf_counter()
        batch_loss().backward()
        opt.step()
        opt.zero_grad()
        scheduler.step()
        seconds += perf_counter() - start
        if step % every == 0:
            with _evaluating(opt):
                curve.append((step, seconds, validation_loss()))
    return np.array(curve)


def _on_all(cls, **options):
    return lambda model, lr: cls(model.parameters(), lr=lr, **options)


def _last_loss(curve):
    return curve[-1, 2]


def no_tuning(figure):
    """A rival with one rate has its default, and no search."""
    adamw, prodigy = _on_all(adamite.torch.Adam), _on_all(adamite.torch.Prodigy)
    free = _on_all(adamite.torch.ScheduleFreeAdamW)
    tasks = {
        "language model": (problems.from_scratch, 1000, half_decades(-2.5, -1)),
        "ReLU network": (problems.relu_network, 3000, half_decades(-3, -1.5)),
    }
    for axes, (title, (build, steps, rates)) in zip(
        figure.subplots(1, 2), tasks.items(), strict=True
    ):
        rivals = {
            "AdamW, cosine, searched": (adamw, _cosine, rates),
            "AdamW, cosine, default": (adamw, _cosine, [1e-3]),
            "Prodigy, cosine": (prodigy, _cosine, [1.0]),
            "Prodigy, no decay": (prodigy, _level, [1.0]),
            "schedule-free, default": (free, _level, [0.0025]),
            "schedule-free, searched": (free, _level, rates),
        }
        for label, (make, schedule, tried) in rivals.items():
            run = partial(_train, build, steps, make, schedule, every=steps // 5)
            _, curve = best_rate(f"{title}, {label}", run, tried, _last_loss)
            axes.plot(curve[:, 0], curve[:, 2], label=label)
        axes.set(xlabel="step", ylabel="validation loss", title=title)
    axes.legend(fontsize=8)


def fewer_steps(figure, steps=1500):
    """At a level rate, so that a run may stop anywhere. The goal is AdamW's last loss."""

    def muon(model, lr):
        groups = adamite.torch.muon_groups(model)
        return adamite.torch.Muon(groups, lr, weight_decay=0, adjust_lr_fn="match_rms_adamw")

    slow = {"betas": (0.9, 0.999, 0.999), "alpha_warmup": steps, "beta3_warmup": steps}
    rivals = {
        "AdamW": _on_all(adamite.torch.Adam),
        "AdEMAMix": _on_all(adamite.torch.AdEMAMix, **slow),
        "Muon": muon,
    }
    by_step, by_time = figure.subplots(1, 2, sharey=True)
    goal = None
    for label, make in rivals.items():
        run = partial(_train, problems.from_scratch, steps, make, _level)
        lowest = -3 if label == "AdEMAMix" else -2.5  # its slow average lengthens the steps
        rate, curve = best_rate(label, run, half_decades(lowest, -1.5), _last_loss)
        goal = goal or _last_loss(curve)
        record = np.minimum.accumulate(curve[:, 2])
        step, seconds = (np.interp(-goal, -record, x, right=np.nan) for x in curve.T[:2])
        print(f"{label}: a loss of {goal:.3f} after {step:.0f} steps and {seconds:.1f} s")
        by_step.plot(curve[:, 0], curve[:, 2], label=f"{label}, lr {rate:.2g}")
        by_time.plot(curve[:, 1], curve[:, 2])
    by_step.set(xlabel="step", ylabel="validation loss", ylim=(None, 2.3))
    by_time.set(xlabel="seconds of training")
    by_step.legend()
