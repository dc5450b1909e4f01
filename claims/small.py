"""Experiments on a few variables. Each returns its results, which the tests check."""

from functools import partial

import numpy as np
from tqdm import tqdm

import adamite
from claims.search import RIVALS, best_rate, half_decades


def bias_correction(figure):
    """The true moments of the gradient are 1 and 2."""
    rng, steps = np.random.default_rng(0), np.arange(1, 3001)
    weights = np.zeros(4000)
    opt, rows = adamite.Adam(weights), []
    for _ in steps:
        before = weights.mean()
        opt.step(1 + rng.standard_normal(len(weights)))
        state = opt.state_dict(copy=False)
        m, v = state["params/exp_avg"], state["params/exp_avg_sq"]
        rows.append((m.mean(), v.mean() / 2, (before - weights.mean()) / 1e-3, (m / v**0.5).mean()))
    m, v, corrected, uncorrected = np.transpose(rows)

    left, right = figure.subplots(1, 2)
    for name, raw, beta, colour in (("m", m, 0.9, "C0"), ("v", v, 0.999, "C1")):
        left.semilogx(steps, raw, f"{colour}--", label=f"{name}, uncorrected")
        left.semilogx(steps, raw / (1 - beta**steps), colour, label=f"{name}, corrected")
    left.set(xlabel="step", ylabel="estimate / true moment")
    right.semilogx(steps, uncorrected, "C2--", label="uncorrected")
    right.semilogx(steps, corrected, "C2", label="corrected")
    right.set(xlabel="step", ylabel="mean step / lr")
    left.legend(), right.legend()
    print(f"Uncorrected steps are up to {(uncorrected / corrected).max():.1f} times as large")
    return m, v, corrected, uncorrected


def local_gain(figure):
    steps = np.arange(300)
    signals = {
        "constant, 1000": np.full(300, 1e3),
        "constant, -0.001": np.full(300, -1e-3),
        "alternating": (-1.0) ** steps,
        "constant, then alternating": np.where(steps < 150, 1, (-1.0) ** steps),
    }
    weights = np.zeros(len(signals))
    opt, gains = adamite.Adam(weights), []
    for gradient in np.transpose(list(signals.values())):
        opt.step(gradient)
        gains.append(opt.local_gain(weights))
    axes = figure.subplots()
    axes.plot(gains, label=list(signals), linewidth=1)
    axes.set(xlabel="step", ylabel="local gain")
    axes.legend(title="gradient", loc="center left", bbox_to_anchor=(1, 0.5))
    print("Final gains:", gains[-1].round(3))
    return gains[-1]


_WELLS = [(np.array([-1.0, 0.0]), 1.0, 0.35), (np.array([1.0, 0.3]), 3.0, 0.6)]


def _surface(x):
    """A gentle bowl with a shallow well on the left and a deep one on the right."""
    value, slope = 0.15 * (x**2).sum(-1), 0.3 * x
    for centre, depth, width in _WELLS:
        well = depth * np.exp(-((x - centre) ** 2).sum(-1) / (2 * width**2))
        value, slope = value - well, slope + well[..., None] * (x - centre) / width**2
    return value, slope


def two_minima(figure):
    """From 200 starts behind the shallow well. Weights are independent, so all run at once."""
    starts = np.random.default_rng(0).uniform([-2.5, -0.6], [-2, 0.6], (200, 2))

    def paths(name, options, rate):
        x = starts.copy()
        opt = getattr(adamite, name)(x, lr=lambda t: rate * min(1, 2 - t / 500), **options)
        return np.array([x.copy()] + [opt.step(_surface(x)[1]) or x.copy() for _ in range(1000)])

    left, right = figure.subplots(1, 2)
    grid = np.stack(np.meshgrid(np.linspace(-2.6, 2, 99), np.linspace(-1.3, 1.5, 99)), -1)
    left.contour(grid[..., 0], grid[..., 1], _surface(grid)[0], 16, colors="0.75", linewidths=0.7)
    rates, shares = 10 ** np.arange(-2, 0.3, 0.25), {}
    for label, rival in tqdm(RIVALS.items(), leave=False):
        ends = (paths(*rival, rate)[-1] for rate in rates)
        shares[label] = [np.mean(_surface(end)[0] < -2.5) for end in ends]
        right.semilogx(rates, shares[label], "o-", label=label, markersize=3)
        print(label, np.round(shares[label], 2))
    for rate, colour in ((0.01, "C4"), (1.0, "C0")):
        left.plot(*paths(*RIVALS["Adam"], rate)[:, 0].T, colour, label=f"Adam, lr {rate}")
    right.set(xlabel="learning rate", ylabel="share that ends in the deep well")
    left.legend(), right.legend()
    return shares


def reddi(figure, steps=1_000_000):
    """On [-1, 1], the gradient is 1010 when t mod 101 = 1, and -10 otherwise. The optimum is -1."""
    rivals = {"Adam": ("Adam", {}), "AMSGrad": ("Adam", {"amsgrad": True}), "ADOPT": ("Adopt", {})}
    axes, ends = figure.subplots(), {}
    push, pull = np.array([1010.0]), np.array([-10.0])

    def path(name, options, rate):
        x, points = np.zeros(1), []
        opt = getattr(adamite, name)(x, lr=rate, betas=(0.9, 0.99), **options)
        for t in range(1, steps + 1):
            opt.step(push if t % 101 == 1 else pull)
            x[0] = min(max(x[0], -1), 1)
            if t % 1010 == 51:
                points.append(x[0])
        return points

    for label, rival in rivals.items():
        rate, points = best_rate(label, partial(path, *rival), [1e-4, 1e-3, 1e-2])
        axes.plot(np.arange(len(points)) * 1010, points, label=f"{label}, lr {rate}")
        ends[label] = points[-1]
    axes.set(xlabel="step", ylabel="x (the optimum is -1)")
    axes.legend()
    return ends


def _track(name, options, rate, noise, speed, steps):
    """The mean squared error at each step, on 50 quadratics whose curvatures span 100 to 1."""
    rng, curvature, x = np.random.default_rng(0), np.logspace(-2, 0, 50), np.zeros(50)
    opt, phases, errors = getattr(adamite, name)(x, lr=rate, **options), np.arange(50), []
    for t in range(steps):
        error = x - np.sin(phases + speed * t)
        opt.step(curvature * (error + noise * rng.standard_normal(50)))
        errors.append(np.mean(error**2))
    return np.array(errors)


def _late_mean(errors):
    return errors[len(errors) // 2 :].mean()


def drift(figure):
    axes, results = figure.subplots(), {}
    for label, rival in RIVALS.items():
        run = partial(_track, *rival, noise=0.3, speed=0.003, steps=20_000)
        rate, errors = best_rate(label, run, half_decades(-3, 1), _late_mean)
        axes.semilogy(
            np.arange(0, 20_000, 200),
            errors.reshape(100, -1).mean(1),
            label=f"{label}, lr {rate:.2g}",
        )
        results[label] = _late_mean(errors)
    axes.set(xlabel="step", ylabel="mean squared error")
    axes.legend(loc="center left", bbox_to_anchor=(1, 0.5))
    return results


def rising_noise(figure):
    """Left: each rival tuned at each level. Right: each keeps the rate tuned for the lowest."""
    levels, results = [0.1, 0.3, 1, 3, 10, 30], {}
    panels = figure.subplots(1, 2, sharey=True)
    for label, rival in RIVALS.items():
        runs = [partial(_track, *rival, noise=noise, speed=0, steps=2000) for noise in levels]
        searches = [best_rate(label, run, half_decades(-4, 0.5), _late_mean) for run in runs]
        tuned = [_late_mean(errors) for _, errors in searches]
        results[label] = tuned, [_late_mean(run(searches[0][0])) for run in runs]
        print(label, "tuned once:", np.round(results[label][1], 4))
        for axes, errors in zip(panels, results[label], strict=True):
            axes.loglog(levels, errors, "o-", label=label, markersize=3)
    for axes, title in zip(panels, ("tuned at each level", "tuned at the lowest"), strict=True):
        axes.set(xlabel="gradient noise", title=title)
    panels[0].set(ylabel="mean squared error")
    panels[0].legend()
    return results
