"""Makes transformers' Trainer save a schedule-free optimizer's averaged weights.

Trainer calls the optimizer's `train()` before each batch, but `eval()` only when it evaluates.
"""

import sys
from typing import Any


def join_calling_trainer() -> bool:
    """Give our callback to the Trainer that is running, if one is."""
    if (module := sys.modules.get("transformers.trainer")) is None:
        return False
    frame: Any = sys._getframe(1)
    while frame and frame.f_globals is not vars(module):
        frame = frame.f_back
    if not frame or not isinstance(trainer := frame.f_locals.get("self"), module.Trainer):
        return False
    from transformers import TrainerCallback

    class SaveTheAverage(TrainerCallback):  # type: ignore[misc]
        def on_step_end(self, args: Any, state: Any, control: Any, **given: Any) -> None:
            if control.should_save:
                self.on_epoch_end(args, state, control, **given)

        def on_epoch_end(self, args: Any, state: Any, control: Any, **given: Any) -> None:
            """A run's last epoch ends before any best model is loaded."""
            getattr(given["optimizer"], "eval", lambda: None)()

    trainer.add_callback(SaveTheAverage)
    return True
