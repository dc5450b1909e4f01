"""Adam and its family as fused kernels. These names are for NumPy; see also `adamite.torch`."""

from adamite.core.options import beta_from_half_life
from adamite.numpy.family import (
    SGD,
    Adafactor,
    Adagrad,
    Adam,
    Adamax,
    AdamW,
    Adopt,
    Lamb,
    Lion,
    NAdam,
    RAdam,
    RMSprop,
    SparseAdam,
)
from adamite.numpy.nest import Group
from adamite.numpy.optimizer import Optimizer
from adamite.numpy.relatives import AdEMAMix, Muon, Prodigy, ScheduleFreeAdamW
from adamite.numpy.rows import RowGradient
from adamite.scipy.minimize import minimize

__version__ = "0.1.0"

__all__ = [
    "SGD",
    "AdEMAMix",
    "Adafactor",
    "Adagrad",
    "Adam",
    "AdamW",
    "Adamax",
    "Adopt",
    "Group",
    "Lamb",
    "Lion",
    "Muon",
    "NAdam",
    "Optimizer",
    "Prodigy",
    "RAdam",
    "RMSprop",
    "RowGradient",
    "ScheduleFreeAdamW",
    "SparseAdam",
    "beta_from_half_life",
    "minimize",
]
