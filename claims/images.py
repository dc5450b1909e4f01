"""Experiments on Fashion-MNIST."""

from contextlib import nullcontext
from functools import partial

import numpy as np
import torch
from torch import nn
from torch.nn.functional import cross_entropy
from tqdm import tqdm

import adamite.torch
from benchmarks import problems
from claims.search import RIVALS, best_rate, half_decades


def _logistic():
    return nn.Sequential(nn.Flatten(), nn.Linear(784, 10))


def _two_layers(width=128):
    hidden = nn.Linear(784, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU()
    return nn.Sequential(nn.Flatten(), *hidden, nn.Linear(width, 10))


def _train(build, name, options, rate, steps, seed=0, every=None, size=60_000):
    """The model, its optimizer, and the loss on 10,000 training images after `every` steps."""
    images, labels = problems.fashion_mnist("train")
    torch.manual_seed(seed)
    model, losses = build(), []
    opt = getattr(adamite.torch, name)(model.parameters(), lr=rate, **options)
    for step, batch in enumerate(torch.randint(size, (steps, 64)), 1):
        cross_entropy(model(images[batch]), labels[batch]).backward()
        opt.step()
        opt.zero_grad()
        if step % (every or steps) == 0:
            with torch.no_grad():
                losses.append(cross_entropy(model(images[:10_000]), labels[:10_000]).item())
    return model, opt, losses


def _losses(*args, **kwargs):
    return _train(*args, **kwargs)[2]


def paper_comparison(figure):
    """Five epochs at a constant rate. The score is the mean loss over the last epoch."""
    models = {"logistic regression": _logistic, "two hidden layers": _two_layers}
    for axes, (title, build) in zip(figure.subplots(1, 2), models.items(), strict=True):
        for label, rival in RIVALS.items():
            run = partial(_losses, build, *rival, steps=4700, every=235)
            rates = (
                half_decades(-4, -2) if label in ("Adam", "RMSProp") else half_decades(-2.5, -0.5)
            )
            rate, losses = best_rate(f"{title}, {label}", run, rates, lambda c: np.mean(c[-4:]))
            axes.plot(np.arange(1, 21) / 4, losses, label=f"{label}, lr {rate:.2g}")
        axes.set(xlabel="epoch", ylabel="training loss", title=title)
        axes.legend()


def _error(name, options, rate, seed, held_out):
    def build():
        return problems.cnn(seed).model

    model, opt, _ = _train(build, name, options, rate, 4000, seed, size=50_000)
    with torch.no_grad(), opt.averaged() if "ema_decay" in options else nullcontext():
        return (model(held_out[0]).argmax(1) != held_out[1]).float().mean().item()


def generalisation(figure):
    """Rates are chosen on 10,000 held-out training images, and tested with five other seeds."""
    rivals = {
        "SGD, Nesterov": (*RIVALS["SGD, Nesterov"], half_decades(-2, -0.5)),
        "Adam": ("Adam", {}, half_decades(-3.5, -2)),
        "AdamW": ("AdamW", {"weight_decay": 0.1}, half_decades(-3.5, -2)),
        "AdamW, cautious": (
            "AdamW",
            {"weight_decay": 0.1, "cautious": True},
            half_decades(-3.5, -2),
        ),
        "AdamW, cautious decay": (
            "AdamW",
            {"weight_decay": 0.1, "cautious_decay": True},
            half_decades(-3.5, -2),
        ),
        "AdamW, averaged": (
            "AdamW",
            {"weight_decay": 0.1, "ema_decay": 0.995},
            half_decades(-3, -1.5),
        ),
    }
    validation = [x[50_000:] for x in problems.fashion_mnist("train")]
    axes = figure.subplots()
    for label, (name, options, rates) in rivals.items():
        run = partial(_error, name, options)
        rate, _ = best_rate(label, partial(run, seed=0, held_out=validation), rates, float)
        test = problems.fashion_mnist("t10k")
        scores = [100 - 100 * run(rate, seed, test) for seed in tqdm(range(1, 6), leave=False)]
        axes.plot(scores, [f"{label}, lr {rate:.2g}"] * 5, "o")
        print(f"{label}: test accuracy {np.mean(scores):.2f} ± {np.std(scores, ddof=1):.2f}")
    axes.set(xlabel="test accuracy, %")


def sensitivity(figure):
    """The mean loss over the last 400 of 2,000 steps of a two-layer network."""

    def score(name, rate, **options):
        losses = _losses(partial(_two_layers, 64), name, options, rate, 2000, every=100)
        return np.mean(losses[-4:])

    figure.set_size_inches(11, 3.8)
    left, *grids = figure.subplots(1, 3)
    rates = half_decades(-4.5, 0)
    for label, (name, options) in tqdm([*RIVALS.items(), ("ADOPT", ("Adopt", {}))], leave=False):
        scores = np.array([score(name, rate, **options) for rate in rates])
        left.semilogx(rates, np.nan_to_num(scores, nan=9), "o-", label=label, markersize=3)
        print(label, scores.round(3))
    left.set(xlabel="learning rate", ylabel="training loss", ylim=(0.3, 0.9))
    figure.legend(loc="outside lower left", ncols=5)

    betas = [0.5, 0.9, 0.99, 0.999]
    for axes, (title, name) in zip(grids, {"Adam": "Adam", "ADOPT": "Adopt"}.items(), strict=True):
        table = [[score(name, 3e-3, betas=(a, b)) for b in betas] for a in tqdm(betas, leave=False)]
        print(title, np.fmin(table, 9).round(3), sep="\n")
        axes.imshow(np.fmin(table, 0.9), "Oranges", vmin=0.3, vmax=1.3, origin="lower")
        for (row, column), value in np.ndenumerate(table):
            box = {"fill": False} if row == column else None
            axes.text(
                column,
                row,
                f"{value:.3f}" if value < 2 else "diverges",
                ha="center",
                va="center",
                bbox=box,
                fontsize=8,
            )
        axes.set_xticks(range(4), betas), axes.set_yticks(range(4), betas)
        axes.set(xlabel="β2", ylabel="β1", title=f"{title} at lr 0.003; β1 = β2 boxed")
