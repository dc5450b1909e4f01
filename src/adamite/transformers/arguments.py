"""Carries the optimizer settings of `TrainingArguments` over to one of our optimizers."""

import re
from inspect import signature
from typing import Any

import torch

from adamite.deepspeed import configure
from adamite.torch import (
    SGD,
    Adagrad,
    AdamW,
    AdEMAMix,
    Lion,
    Muon,
    Prodigy,
    RMSprop,
    RuleOptimizer,
    ScheduleFreeAdamW,
    muon_groups,
)
from adamite.transformers.adafactor import Adafactor

_BY_NAME: dict[str, type[RuleOptimizer]] = {
    "adamw": AdamW,
    "adafactor": Adafactor,
    "adagrad": Adagrad,
    "ademamix": AdEMAMix,
    "lion": Lion,
    "rmsprop": RMSprop,
    "schedule_free_adamw": ScheduleFreeAdamW,
    "sgd": SGD,
}
_WHOSE = r"^paged_|_(torch|fused|apex|bnb|xla|npu|\d+bit)"
"""The parts of a value of `optim` that say whose code runs, or in what width."""

_SPELLINGS = {"t_alpha": "alpha_warmup", "t_beta3": "beta3_warmup"}


def optimizer_for(
    args: Any, cls: type[RuleOptimizer] | None = None, **options: Any
) -> tuple[Any, dict[str, Any]]:
    """The value for Trainer's `optimizer_cls_and_kwargs`, with the settings of `args`.

    `cls` is by default the rule that `args.optim` names, which is AdamW unless you have set it.
    `options` go to it as well. Trainer still clips, decays and schedules as `args` says.
    """
    named = args.optim.value
    if (cls := cls or _BY_NAME.get(re.sub(_WHOSE, "", named))) is None:
        raise ValueError(f"adamite has no rule for optim={named!r}. Pass one of ours as cls")
    if not (isinstance(cls, type) and issubclass(cls, RuleOptimizer)):
        raise TypeError(f"cls must be an optimizer class of adamite.torch, not {cls!r}")
    if "weight_decay" in options:
        raise ValueError("Trainer gives each group its weight_decay: set it in TrainingArguments")
    if options.get("max_grad_norm") is not None and args.max_grad_norm:
        raise ValueError("Trainer clips already: set max_grad_norm in TrainingArguments alone")

    given = _from_text(args.optim_args or "")
    kwargs = _settings(args, cls)
    if "betas" in kwargs:
        kwargs["betas"] = tuple(given.pop(f"beta{k}", x) for k, x in enumerate(kwargs["betas"], 1))
    kwargs |= given | options
    if bits := re.search("([48])bit", named):
        kwargs.setdefault("state_bits", int(bits[1]))
    # Building one on a stand-in finds bad options now, and not after the model has loaded.
    sample = cls([torch.zeros(2, 2, device="cpu")], **_without_adamws(kwargs))
    if plugin := getattr(args, "deepspeed_plugin", None):
        configure(plugin.deepspeed_config, sample)
    return _MuonForModel if cls is Muon else cls, kwargs


def _from_text(text: str) -> dict[str, Any]:
    """The options of `optim_args`, such as "momentum=0.9, nesterov=true"."""
    pairs = (part.partition("=") for part in re.split(r",(?=\s*\w+\s*=)", text) if part.strip())
    return {_SPELLINGS.get(k.strip(), k.strip()): value.strip() for k, _, value in pairs}


def _settings(args: Any, cls: type[RuleOptimizer]) -> dict[str, Any]:
    defaults, takes = type(args), signature(cls).parameters
    adams = {"betas": (args.adam_beta1, args.adam_beta2), "eps": args.adam_epsilon}
    # Prodigy's lr multiplies the rate that it finds, so Trainer's default would all but stop it.
    own_rate = issubclass(cls, Prodigy) and args.learning_rate == defaults.learning_rate
    kwargs: dict[str, Any] = {} if own_rate else {"lr": args.learning_rate}
    if cls is Muon:
        # This scale makes AdamW's rate serve for the matrices too.
        shared = {"weight_decay": args.weight_decay, "adjust_lr_fn": "match_rms_adamw"}
        return kwargs | shared | {"adamw": adams}
    if "betas" in takes:
        kwargs["betas"] = adams["betas"] + takes["betas"].default[2:]
        kwargs |= {"eps": adams["eps"]} if "eps" in takes else {}
    for name, used in {"adam_beta1": "betas", "adam_beta2": "betas", "adam_epsilon": "eps"}.items():
        if used not in kwargs and getattr(args, name) != getattr(defaults, name):
            raise ValueError(f"{name} is set, but means nothing to {cls.__name__}")
    if "fused" in takes and args.optim.value.endswith("fused"):
        kwargs["fused"] = True
    if issubclass(cls, Adafactor):
        kwargs |= {"scale_parameter": False, "relative_step": False}
    if issubclass(cls, ScheduleFreeAdamW):
        kwargs["warmup_steps"] = args.warmup_steps
    return kwargs


def _without_adamws(kwargs: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in kwargs.items() if name != "adamw"}


class _MuonForModel:
    """Trainer hands the whole model to a factory, and Muon needs it to sort the parameters."""

    def __call__(self, model: torch.nn.Module, adamw: dict[str, Any], **options: Any) -> Muon:
        groups = []
        for group in muon_groups(model, **adamw):
            # As in Trainer, biases and the gains of norms do not decay.
            for decays in (True, False):
                if some := [(k, p) for k, p in group["params"] if (p.ndim > 1) == decays]:
                    groups.append(
                        group | {"params": some} | ({} if decays else {"weight_decay": 0})
                    )
        return Muon(groups, **options)
