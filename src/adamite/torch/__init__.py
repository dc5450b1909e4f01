"""Drop-in replacements for the optimizers of torch.optim. Every other name is torch.optim's own."""

from adamite.core.extras import require

require("torch", "torch")

import sys
from typing import Any

import torch.optim
from torch.optim import Optimizer, lr_scheduler, swa_utils

from adamite.core.options import beta_from_half_life
from adamite.torch.base import RuleOptimizer
from adamite.torch.family import (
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
from adamite.torch.muon_groups import muon_groups
from adamite.torch.relatives import AdEMAMix, Muon, Prodigy, ScheduleFreeAdamW

AdamWScheduleFree = ScheduleFreeAdamW  # its name in the package schedulefree

__all__ = [
    "SGD",
    "AdEMAMix",
    "Adafactor",
    "Adagrad",
    "Adam",
    "AdamW",
    "AdamWScheduleFree",
    "Adamax",
    "Adopt",
    "Lamb",
    "Lion",
    "Muon",
    "NAdam",
    "Optimizer",
    "Prodigy",
    "RAdam",
    "RMSprop",
    "RuleOptimizer",
    "ScheduleFreeAdamW",
    "SparseAdam",
    "beta_from_half_life",
    "lr_scheduler",
    "muon_groups",
    "swa_utils",
]
__all__ += sorted(set(torch.optim.__all__) - set(__all__))

# For `from adamite.torch.lr_scheduler import ...`.
for _name in ("lr_scheduler", "swa_utils", "optimizer"):
    sys.modules[f"{__name__}.{_name}"] = sys.modules[f"torch.optim.{_name}"]


def __getattr__(name: str) -> Any:
    if name.startswith("__"):
        raise AttributeError(name)
    return getattr(torch.optim, name)


def __dir__() -> list[str]:
    return __all__
