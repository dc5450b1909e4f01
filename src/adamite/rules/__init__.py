"""The mathematics of each optimizer, on one element. Rules know nothing of storage."""

from adamite.rules.adafactor import Adafactor, TransformersAdafactor
from adamite.rules.adagrad import Adagrad
from adamite.rules.adam import Adam, NAdam, RAdam, SparseAdam
from adamite.rules.adamax import Adamax
from adamite.rules.ademamix import AdEMAMix
from adamite.rules.adopt import Adopt
from adamite.rules.base import Rule
from adamite.rules.lamb import Lamb
from adamite.rules.lion import Lion
from adamite.rules.muon import Muon
from adamite.rules.prodigy import Prodigy
from adamite.rules.rmsprop import RMSprop
from adamite.rules.schedule_free import ScheduleFreeAdamW
from adamite.rules.sgd import SGD

__all__ = [
    "SGD",
    "AdEMAMix",
    "Adafactor",
    "Adagrad",
    "Adam",
    "Adamax",
    "Adopt",
    "Lamb",
    "Lion",
    "Muon",
    "NAdam",
    "Prodigy",
    "RAdam",
    "RMSprop",
    "Rule",
    "ScheduleFreeAdamW",
    "SparseAdam",
    "TransformersAdafactor",
]
