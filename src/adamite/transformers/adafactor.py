"""A drop-in replacement for the Adafactor of transformers."""

from typing import ClassVar

from torch.optim.optimizer import ParamsT
from transformers import optimization

from adamite import rules
from adamite.core import options
from adamite.core.docstrings import documented
from adamite.core.mixin import OptimizerMixin
from adamite.core.options import EngineName, ResidualBits, StateBits
from adamite.torch import RuleOptimizer


@documented(
    rules.TransformersAdafactor,
    lr="The learning rate, if `relative_step` is off.",
    eps="What is added to g², and the least that a weight's size counts as.",
    weight_decay="The share of the weight to take away, times the rate.",
)
class Adafactor(RuleOptimizer, optimization.Adafactor):  # type: ignore[misc]
    """Adafactor, with the arguments and the checkpoints of `transformers.Adafactor`.

    >>> import torch
    >>> w = torch.ones(2, 2)
    >>> opt, w.grad = Adafactor([w]), torch.ones(2, 2)
    >>> opt.step()
    >>> round(w[0, 0].item(), 3)
    0.99
    """

    rule = rules.TransformersAdafactor
    family: ClassVar[dict[str, type[OptimizerMixin]]] = dict(RuleOptimizer.family)

    def __init__(
        self,
        params: ParamsT,
        lr: float | None = None,
        eps: tuple[float, float] = (1e-30, 1e-3),
        clip_threshold: float = 1.0,
        decay_rate: float = -0.8,
        beta1: float | None = None,
        weight_decay: float = 0.0,
        scale_parameter: bool = True,
        relative_step: bool = True,
        warmup_init: bool = False,
        *,
        max_grad_norm: float | None = None,
        skip_nonfinite: bool | None = None,
        ema_decay: float | None = None,
        state_bits: StateBits = None,
        residual_bits: ResidualBits = None,
        engine: EngineName = None,
    ) -> None:
        given = options.from_text(locals())
        if given["lr"] is not None and given["relative_step"]:
            raise ValueError("lr has no effect with relative_step=True: set relative_step=False")
        if given["warmup_init"] and not given["relative_step"]:
            raise ValueError("warmup_init=True needs relative_step=True")
        super().__init__(params, given)
