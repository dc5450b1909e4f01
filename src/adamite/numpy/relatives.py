"""The NumPy optimizers that need less tuning than Adam, or fewer steps."""

from collections.abc import Mapping
from math import inf
from typing import Any

from adamite import rules
from adamite.core.docstrings import documented
from adamite.core.muon import MuonAndAdamW
from adamite.core.options import EngineName, ResidualBits, StateBits
from adamite.core.schedule_free import TRAINED, ScheduleFreeModes
from adamite.numpy.optimizer import Optimizer, Rate


@documented(
    rules.Prodigy,
    lr="Multiplies the rate that it finds. Leave it at 1, or let a schedule take it down from 1.",
)
class Prodigy(Optimizer):
    """Adam that finds its own learning rate, with the arguments of prodigyopt.

    >>> import numpy as np
    >>> opt = Prodigy(w := np.ones(1))
    >>> opt.step(np.ones(1))
    >>> opt.found_lr
    1e-06
    """

    rule = rules.Prodigy

    def __init__(
        self,
        params: Any,
        lr: Rate = 1.0,
        betas: tuple[float, float] = (0.9, 0.999),
        beta3: float | None = None,
        eps: float = 1e-8,
        weight_decay: float = 0,
        decouple: bool = True,
        use_bias_correction: bool = False,
        safeguard_warmup: bool = False,
        d0: float = 1e-6,
        d_coef: float = 1.0,
        growth_rate: float = inf,
        slice_p: int = 1,
        *,
        maximize: bool = False,
        max_grad_norm: float | None = None,
        skip_nonfinite: bool | None = None,
        ema_decay: float | None = None,
        state_bits: StateBits = None,
        residual_bits: ResidualBits = None,
        engine: EngineName = None,
    ) -> None:
        super().__init__(params, locals())

    @property
    def found_lr(self) -> float:
        """d times the first group's lr."""
        group = next(group for group in self.param_groups if "d" in group)
        return float(group["d"]) * float(group["lr"])


@documented(
    rules.ScheduleFreeAdamW,
    betas="β1: the share of the average in the weight. β2: the share of v that a step keeps.",
)
class ScheduleFreeAdamW(ScheduleFreeModes, Optimizer):
    """AdamW that needs no schedule. Call `eval()` to evaluate or save, and `train()` to go on.

    >>> import numpy as np
    >>> opt = ScheduleFreeAdamW(w := np.ones(1), lr=0.1)
    >>> opt.step(np.ones(1))
    >>> opt.eval()
    >>> round(w.item(), 3)
    0.9
    """

    rule = rules.ScheduleFreeAdamW

    def __init__(
        self,
        params: Any,
        lr: Rate = 0.0025,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        warmup_steps: int = 0,
        r: float = 0.0,
        weight_lr_power: float = 2.0,
        *,
        maximize: bool = False,
        max_grad_norm: float | None = None,
        skip_nonfinite: bool | None = None,
        state_bits: StateBits = None,
        residual_bits: ResidualBits = None,
        engine: EngineName = None,
    ) -> None:
        super().__init__(params, locals() | {"train_mode": True})

    def step(self, grads: Any) -> None:
        self._check_training()
        super().step(grads)

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        super().load_state_dict(state_dict)
        is_training = not any(TRAINED in entry for entry in self.state.values())
        for group in self.param_groups:
            group["train_mode"] = is_training


@documented(
    rules.AdEMAMix,
    betas="β1, β2 and β3: the share of each running average that a step keeps.",
    alpha="How much of the slow average a step takes.",
)
class AdEMAMix(Optimizer):
    """AdamW that also remembers gradients from thousands of steps ago, for long runs.

    >>> import numpy as np
    >>> opt = AdEMAMix(w := np.ones(1), lr=0.1)
    >>> opt.step(np.ones(1))
    >>> round(w.item(), 3)
    0.9
    """

    rule = rules.AdEMAMix

    def __init__(
        self,
        params: Any,
        lr: Rate = 1e-3,
        betas: tuple[float, float, float] = (0.9, 0.999, 0.9999),
        alpha: float = 5.0,
        beta3_warmup: int | None = None,
        alpha_warmup: int | None = None,
        eps: float = 1e-8,
        weight_decay: float = 0,
        *,
        maximize: bool = False,
        eps_root: float | None = None,
        max_grad_norm: float | None = None,
        skip_nonfinite: bool | None = None,
        ema_decay: float | None = None,
        lazy: bool | None = None,
        state_bits: StateBits = None,
        residual_bits: ResidualBits = None,
        cautious: bool | None = None,
        cautious_decay: bool | None = None,
        engine: EngineName = None,
    ) -> None:
        super().__init__(params, locals())


@documented(
    rules.Muon,
    momentum="The share of m that a step keeps.",
    eps="The least that a matrix's norm counts as.",
)
class Muon(MuonAndAdamW, Optimizer):
    """Orthogonal steps for matrices. A group with `use_muon=False` takes AdamW instead.

    >>> import numpy as np
    >>> opt = Muon(w := np.ones((2, 2)), lr=0.1, weight_decay=0)
    >>> opt.step(np.eye(2))
    >>> round(w[0, 0].item(), 1), w[0, 1].item()
    (0.9, 1.0)
    """

    rule = rules.Muon
    _choosing = (*Optimizer._choosing, "use_muon")

    def __init__(
        self,
        params: Any,
        lr: Rate = 1e-3,
        weight_decay: float = 0.1,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_coefficients: tuple[float, float, float] = (3.4445, -4.775, 2.0315),
        eps: float = 1e-7,
        ns_steps: int = 5,
        adjust_lr_fn: str | None = None,
        *,
        stacked: bool | None = None,
        maximize: bool = False,
        max_grad_norm: float | None = None,
        skip_nonfinite: bool | None = None,
        ema_decay: float | None = None,
        state_bits: StateBits = None,
        residual_bits: ResidualBits = None,
        engine: EngineName = None,
    ) -> None:
        super().__init__(params, locals())
