"""For transformers: its Adafactor, and our optimizers in its Trainer."""

from adamite.core.extras import require

require("transformers", "torch", "transformers")

from adamite.transformers.adafactor import Adafactor
from adamite.transformers.arguments import optimizer_for

__all__ = ["Adafactor", "optimizer_for"]
