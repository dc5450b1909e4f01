"""Sparse bag-of-words features from real text: which package of Python's is a sentence from?"""

import ast
import re
import sysconfig
from functools import partial
from pathlib import Path

import numpy as np
from scipy.special import log_softmax
from sklearn.feature_extraction.text import CountVectorizer

import adamite
from claims.search import RIVALS, best_rate, half_decades

PACKAGES = ["asyncio", "email", "http", "importlib", "logging", "tkinter", "unittest", "xml"]
EPOCHS, BATCH = 15, 32


def _sentences():
    """Each distinct sentence of the packages' docstrings, with its package's index."""
    found, documented = {}, ast.Module | ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef
    for label, package in enumerate(PACKAGES):
        for path in sorted(Path(sysconfig.get_path("stdlib"), package).rglob("*.py")):
            nodes = () if "test" in path.parts else ast.walk(ast.parse(path.read_bytes()))
            for text in (ast.get_docstring(n) or "" for n in nodes if isinstance(n, documented)):
                found |= {s: label for s in re.split(r"\.\s", text) if len(s.split()) >= 5}
    return list(found), np.array(list(found.values()))


def _train(features, labels, name, options, rate):
    rng, weights = np.random.default_rng(0), np.zeros((features.shape[1], len(PACKAGES)))
    opt, losses = getattr(adamite, name)(weights, lr=rate, **options), []
    truth = np.eye(len(PACKAGES))[labels]
    # The training set is separable, so its loss would only reward ever larger rates.
    test, train = np.split(rng.permutation(len(labels)), [len(labels) // 5])
    for _ in range(EPOCHS):
        for batch in np.array_split(rng.permutation(train), len(train) // BATCH):
            x = features[batch]
            error = np.exp(log_softmax(x @ weights, axis=1)) - truth[batch]
            opt.step(x.T @ type(x)(error / len(batch)))
        losses.append(-(log_softmax(features[test] @ weights, axis=1) * truth[test]).sum(1).mean())
    return losses


def sparse_features(figure):
    sentences, labels = _sentences()
    features = CountVectorizer(binary=True, dtype=np.float64).fit_transform(sentences)
    print(f"{features.shape} features, {features.nnz / np.prod(features.shape):.2%} of them set")
    axes = figure.subplots()
    for label, rival in RIVALS.items():
        run = partial(_train, features, labels, *rival)
        rate, losses = best_rate(label, run, half_decades(-3, 1), min)
        axes.plot(range(1, EPOCHS + 1), losses, label=f"{label}, lr {rate:.2g}")
    axes.set(xlabel="epoch", ylabel="held-out loss", ylim=(0.4, 0.8))
    axes.legend()
