"""The mathematics of each optimizer, on one element. Rules know nothing of storage."""

from adamite.rules.adafactor import Adafactor, TransformersAdafactor
from adamite.rules.adagrad import Adagrad
from adamite.rules.adam import Adam, NAdam, RAdam, SparseAdam
from adamite.rules.adamax import Adamax
from adamite.rules.adopt import Adopt
from adamite.rules.base import Rule
from adamite.rules.lamb import Lamb
from adamite.rules.lion import Lion
from adamite.rules.rmsprop import RMSprop
from adamite.rules.sgd import SGD

__all__ = [
    "SGD",
    "Adafactor",
    "Adagrad",
    "Adam",
    "Adamax",
    "Adopt",
    "Lamb",
    "Lion",
    "NAdam",
    "RAdam",
    "RMSprop",
    "Rule",
    "SparseAdam",
    "TransformersAdafactor",
]
