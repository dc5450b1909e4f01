"""The PyTorch optimizers that need less tuning than Adam, or fewer steps."""

from math import inf
from typing import Any

import torch
from torch import Tensor, optim
from torch.optim.optimizer import ParamsT, StateDict

from adamite import rules
from adamite.core import options
from adamite.core.docstrings import documented
from adamite.core.groups import Group, Roster
from adamite.core.muon import MuonAndAdamW
from adamite.core.options import EngineName, ResidualBits, StateBits
from adamite.core.schedule_free import ScheduleFreeModes
from adamite.core.state import Entry
from adamite.torch.base import RuleOptimizer
from adamite.torch.trainer import join_calling_trainer


@documented(
    rules.Prodigy,
    lr="Multiplies the rate that it finds. Leave it at 1, or let a schedule take it down from 1.",
)
class Prodigy(RuleOptimizer):
    """Adam that finds its own learning rate, with the arguments of prodigyopt.

    >>> import torch
    >>> w = torch.ones(1)
    >>> opt, w.grad = Prodigy([w]), torch.ones(1)
    >>> opt.step()
    >>> opt.found_lr
    1e-06
    """

    rule = rules.Prodigy

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1.0,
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
        fsdp_in_use: bool = False,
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
        """d times the first group's lr. Reading it waits for the device."""
        group = next(group for group in self.param_groups if "d" in group)
        return float(group["d"]) * float(group["lr"])

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        if any(hasattr(p, "_fsdp_flattened") for p in param_group["params"]):
            for group in (self.defaults, *self.param_groups):
                group["fsdp_in_use"] = True

    def _as_our_entry(self, entry: Entry, parameter: Tensor, group: Group) -> Entry:
        """prodigyopt keeps s and p0 flat, and a lone zero for a p0 of zeros."""
        s, p0 = entry.get("s"), entry.get("p0")
        if not (type(s) is type(p0) is Tensor):
            return entry
        if p0.ndim == 0 < s.ndim and not p0:
            p0 = torch.zeros_like(s)
        if group["slice_p"] == 1 and s.shape == p0.shape == (parameter.numel(),):
            s, p0 = s.reshape(parameter.shape), p0.reshape(parameter.shape)
        return {**entry, "s": s, "p0": p0}

    def state_dict(self, *, portable: bool = False) -> StateDict:
        """The state, as live tensors. With `portable=True` it is what prodigyopt can load."""
        saved = super().state_dict(portable=portable)
        for entry in saved["state"].values() if portable else ():
            entry.update({key: entry[key].flatten() for key in entry.keys() & {"s", "p0"}})
        return saved


@documented(
    rules.ScheduleFreeAdamW,
    betas="β1: the share of the average in the weight. β2: the share of v that a step keeps.",
)
class ScheduleFreeAdamW(ScheduleFreeModes, RuleOptimizer):
    """AdamW that needs no schedule. Call `eval()` to evaluate or save, and `train()` to go on.

    >>> import torch
    >>> w = torch.ones(1)
    >>> opt, w.grad = ScheduleFreeAdamW([w], lr=0.1), torch.ones(1)
    >>> opt.step()
    >>> opt.eval()
    >>> round(w.item(), 3)
    0.9
    """

    rule = rules.ScheduleFreeAdamW
    _has_joined_trainer = False

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 0.0025,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        warmup_steps: int = 0,
        r: float = 0.0,
        weight_lr_power: float = 2.0,
        foreach: bool | None = True,
        *,
        maximize: bool = False,
        max_grad_norm: float | None = None,
        skip_nonfinite: bool | None = None,
        state_bits: StateBits = None,
        residual_bits: ResidualBits = None,
        engine: EngineName = None,
    ) -> None:
        super().__init__(params, locals() | {"train_mode": True})

    def train(self) -> None:
        self._has_joined_trainer = self._has_joined_trainer or join_calling_trainer()
        super().train()

    def _update(self) -> None:
        self._check_training()
        super()._update()


@documented(
    rules.AdEMAMix,
    betas="β1, β2 and β3: the share of each running average that a step keeps.",
    alpha="How much of the slow average a step takes.",
)
class AdEMAMix(RuleOptimizer):
    """AdamW that also remembers gradients from thousands of steps ago, for long runs.

    >>> import torch
    >>> w = torch.ones(1)
    >>> opt, w.grad = AdEMAMix([w], lr=0.1), torch.ones(1)
    >>> opt.step()
    >>> round(w.item(), 3)
    0.9
    """

    rule = rules.AdEMAMix

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float, float] = (0.9, 0.999, 0.9999),
        alpha: float = 5.0,
        beta3_warmup: int | None = None,
        alpha_warmup: int | None = None,
        eps: float = 1e-8,
        weight_decay: float = 0,
        *,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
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
class Muon(MuonAndAdamW, RuleOptimizer, optim.Muon):
    """Orthogonal steps for matrices. A group with `use_muon=False` takes AdamW instead.

    >>> import torch
    >>> w = torch.ones(2, 2)
    >>> opt, w.grad = Muon([w], lr=0.1, weight_decay=0), torch.eye(2)
    >>> opt.step()
    >>> round(w[0, 0].item(), 1), w[0, 1].item()
    (0.9, 1.0)
    """

    rule = rules.Muon

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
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
        super().__init__(params, options.without_unset(locals(), "stacked"))

    def _check_group(self, group: Group) -> None:
        rule = options.read(self.rule, group)[0].rule
        for position, parameter in enumerate(group["params"]):
            if objection := rule.objection_to(parameter.shape, parameter.is_complex()):
                name = Roster.name_in(self.param_groups, len(self.param_groups) - 1, position)
                raise ValueError(f"{name} {objection}")
