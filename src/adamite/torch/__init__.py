"""Drop-in replacements for the optimizers of torch.optim."""

from adamite.core.options import beta_from_half_life
from adamite.torch.family import (
    SGD,
    Adagrad,
    Adam,
    Adamax,
    AdamW,
    Adopt,
    NAdam,
    RAdam,
    RMSprop,
    SparseAdam,
)
from adamite.torch.optimizer import Optimizer

__all__ = [
    "SGD",
    "Adagrad",
    "Adam",
    "AdamW",
    "Adamax",
    "Adopt",
    "NAdam",
    "Optimizer",
    "RAdam",
    "RMSprop",
    "SparseAdam",
    "beta_from_half_life",
]
