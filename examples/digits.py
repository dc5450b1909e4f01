"""Trains a NumPy network on scikit-learn's digits, and plots the run."""

import sys
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from tqdm import trange

import adamite

EPOCHS, BATCH = 60, 64


def forward(params, x):
    hidden = np.maximum(x @ params["w1"] + params["b1"], 0)
    logits = hidden @ params["w2"] + params["b2"]
    odds = np.exp(logits - logits.max(axis=1, keepdims=True))
    return hidden, odds / odds.sum(axis=1, keepdims=True)


def loss_and_gradients(params, x, labels):
    hidden, chances = forward(params, x)
    right = np.arange(len(x)), labels
    loss = -np.log(chances[right]).mean()
    chances[right] -= 1
    error = chances / len(x)
    inner = error @ params["w2"].T * (hidden > 0)
    return loss, {"w1": x.T @ inner, "b1": inner.sum(0), "w2": hidden.T @ error, "b2": error.sum(0)}


def plot(losses, accuracies, path):
    figure = Figure(figsize=(9, 3.5), layout="constrained")
    left, right = figure.subplots(1, 2)
    left.semilogy(range(1, EPOCHS + 1), losses)
    left.set(xlabel="epoch", ylabel="training loss")
    right.plot(range(1, EPOCHS + 1), accuracies)
    right.set(xlabel="epoch", ylabel="test accuracy")
    figure.suptitle("adamite.AdamW on scikit-learn's digits")
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path)


def main(path):
    images, labels = load_digits(return_X_y=True)
    x, test_x, y, test_y = train_test_split(np.float32(images / 16), labels, random_state=0)
    rng = np.random.default_rng(0)
    params = {
        "w1": rng.standard_normal((64, 64), np.float32) / 8,
        "b1": np.zeros(64, np.float32),
        "w2": rng.standard_normal((64, 10), np.float32) / 8,
        "b2": np.zeros(10, np.float32),
    }
    opt = adamite.AdamW(params, lr=5e-3)

    losses, accuracies = [], []
    for _ in trange(EPOCHS, unit="epoch"):
        batch_losses = []
        for batch in np.array_split(rng.permutation(len(x)), len(x) // BATCH):
            loss, grads = loss_and_gradients(params, x[batch], y[batch])
            opt.step(grads)
            batch_losses.append(loss)
        losses.append(np.mean(batch_losses))
        accuracies.append(np.mean(forward(params, test_x)[1].argmax(axis=1) == test_y))

    plot(losses, accuracies, path)
    print(f"Test accuracy: {accuracies[-1]:.1%}\nPlot: {path}")


if __name__ == "__main__":
    main(Path(sys.argv[1] if len(sys.argv) > 1 else "out/digits.png"))
