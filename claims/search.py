"""The rivals, and the learning-rate search that each of them gets."""

import numpy as np
from tqdm import tqdm

RIVALS = {
    "Adam": ("Adam", {}),
    "SGD, Nesterov": ("SGD", {"momentum": 0.9, "nesterov": True}),
    "AdaGrad": ("Adagrad", {}),
    "RMSProp": ("RMSprop", {}),
}


def half_decades(low, high):
    return 10 ** np.arange(low, high + 0.25, 0.5)


def best_rate(label, run, rates, score=lambda curve: curve[-1]):
    """The rate whose run scores lowest, and that run's result."""
    with np.errstate(all="ignore"):
        results = [run(float(rate)) for rate in tqdm(rates, label, leave=False)]
    scores = np.nan_to_num([score(result) for result in results], nan=np.inf)
    best = int(scores.argmin())
    edge = " (at the edge of the search)" * (len(rates) > 1 and best in (0, len(rates) - 1))
    print(f"{label}: {scores[best]:.4g} at lr {rates[best]:.2g}{edge}", flush=True)
    return rates[best], results[best]
