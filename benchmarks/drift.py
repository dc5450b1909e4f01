"""How far each format's steps stray from float64's over a long run."""

from itertools import product

import ml_dtypes
import numpy as np

import adamite

SIZE = 4096
FORMATS = {
    "bfloat16 weights": (ml_dtypes.bfloat16, {}),
    "float16 weights": (np.float16, {}),
    "16-bit state": (np.float32, {"state_bits": 16}),
    "8-bit state": (np.float32, {"state_bits": 8}),
    "4-bit state": (np.float32, {"state_bits": 4}),
}
RULES = [
    ("Adam", {}),
    ("Adam", {"amsgrad": True}),
    ("NAdam", {}),
    ("RAdam", {}),
    ("Adamax", {}),
    ("Adopt", {}),
    ("SparseAdam", {}),
    ("Adagrad", {}),
    ("RMSprop", {}),
    ("RMSprop", {"momentum": 0.9}),
    ("RMSprop", {"centered": True}),
    ("SGD", {"momentum": 0.9, "nesterov": True}),
    ("SGD", {"momentum": 0.99, "dampening": 0.99}),
]
PATTERNS = ("steady", "noisy", "periodic", "mixed-scale", "rare")
BETAS = (0.99, 0.999, 0.99999)

# Denominators of the fractions nearest to the angles by which the rounding noise turns.
_RESONANT = [5, 8, 10, 11, 12, 13, 19, 21, 24, 29, 30, 33, 34, 41, 55, 70, 89, 91, 109, 112, 115]
_RESONANT += [144, 153, 169, 233, 360, 377, 408, 418, 571, 610, 985]
_PERIODS = np.array([*_RESONANT, 2, 3, 4, 7, 16, 32, 64, 256, 512, *range(100, 1001, 40)])


def kinds(pattern):
    """Elements of one kind are judged together, and the worst kind is reported."""
    count = {"periodic": len(_PERIODS), "mixed-scale": 13}.get(pattern, 1)
    return np.arange(SIZE) % count


def gradients(pattern, steps):
    rng, kind = np.random.default_rng(0), kinds(pattern)
    normal = rng.standard_normal(2**22, np.float32)
    scale = rng.uniform(0.5, 2, SIZE).astype(np.float32)
    if pattern == "mixed-scale":
        scale *= (10.0 ** (kind - 9)).astype(np.float32)
    for step, start in enumerate(rng.integers(len(normal) - 2 * SIZE, size=steps)):
        noise = normal[start : start + SIZE]
        if pattern == "steady":
            yield scale * (1 + np.float32(0.03) * noise)
        elif pattern == "periodic":
            yield scale * np.tile(step % _PERIODS == 0, SIZE // len(_PERIODS))
        elif pattern == "rare":  # once in 160 steps
            yield scale * (1 + noise / 2) * (normal[start + SIZE : start + 2 * SIZE] > 2.5)
        else:
            yield scale * (np.float32(0.5) + noise)


def errors(name, options, pattern, formats, steps=50_000):
    """Each format's worst error and worst bias, in the distance moved in a tenth of the run."""
    import scipy.sparse

    runs = {}
    for title, (dtype, storage) in {"exact": (np.float64, {}), **formats}.items():
        weights = np.zeros(SIZE, dtype)
        runs[title] = weights, getattr(adamite, name)(weights, lr=1e-4, **options, **storage)
    worst, kind = {title: np.zeros(2) for title in formats}, kinds(pattern)
    for step, gradient in enumerate(gradients(pattern, steps), 1):
        if name == "SparseAdam" and pattern in ("periodic", "rare"):
            gradient = scipy.sparse.coo_array(gradient)
        for _, optimizer in runs.values():
            optimizer.step(gradient)
        if step % (steps // 10) == 0:
            exact = runs["exact"][0]
            size = np.bincount(kind, exact**2)
            for title in formats:
                gap = runs[title][0].astype(np.float64) - exact
                # float16 cannot hold the distances that the smallest gradients move SGD.
                held = size > (1e-7 if runs[title][0].dtype == np.float16 else 0)
                error, bias = (np.bincount(kind, gap * x)[held] / size[held] for x in (gap, exact))
                worst[title] = np.maximum(worst[title], [error.max() ** 0.5, abs(bias).max()])
            for weights, _ in runs.values():
                weights[...] = 0
    return worst


def with_beta2(name, options, beta2):
    if name == "RMSprop":
        return options | {"alpha": beta2}
    return options if name in ("SGD", "Adagrad") else options | {"betas": (0.9, beta2)}


def drift():
    """Each format against float64 over 50,000 steps: the worst error, and the worst bias."""
    for name, options in RULES:
        variants = {repr(chosen := with_beta2(name, options, beta)): chosen for beta in BETAS}
        for chosen, pattern in product(variants.values(), PATTERNS):
            too_coarse = {"4-bit state"} if {"amsgrad", "centered"} & chosen.keys() else ()
            formats = {title: each for title, each in FORMATS.items() if title not in too_coarse}
            found = errors(name, chosen, pattern, formats)
            cells = "; ".join(f"{k} {error:.1%} ({bias:.1%})" for k, (error, bias) in found.items())
            print(f"{name} {chosen}, {pattern}: {cells}", flush=True)
