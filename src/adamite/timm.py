"""Importing this gives timm our optimizers, under names such as "adamite-adamw"."""

from adamite.core.extras import require

require("timm", "torch", "timm")

from collections.abc import Iterator
from inspect import signature
from typing import Any

from timm.optim import OptimInfo
from timm.optim._optim_factory import default_registry  # timm has no public way to add to it

import adamite.torch


def _muon(params: Any, **options: Any) -> adamite.torch.Muon:
    """As in timm's Muon, AdamW takes vectors and the groups that timm marks."""
    params = list(params)
    groups = params if params and isinstance(params[0], dict) else [{"params": params}]

    def halves(group: dict[str, Any]) -> Iterator[dict[str, Any]]:
        for use_muon in (True, False):
            chosen = [
                p
                for p in group["params"]
                if use_muon == (p.ndim > 1 and not group.get("use_fallback"))
            ]
            if chosen:
                yield group | {"params": chosen, "use_muon": use_muon}

    groups = [half for group in groups for half in halves(group)]
    options.setdefault("stacked", False)
    return adamite.torch.Muon(groups, **options)


def _register() -> None:
    for name in adamite.torch.__all__:
        cls = getattr(adamite.torch, name)
        # timm passes each a weight_decay.
        if not hasattr(cls, "rule") or "weight_decay" not in (takes := signature(cls).parameters):
            continue
        info = OptimInfo(
            f"adamite-{name.lower()}",  # timm would drop all before an underscore
            _muon if name == "Muon" else cls,
            f"adamite's {name}",
            has_eps="eps" in takes,
            has_momentum="momentum" in takes,
            has_betas="betas" in takes,
            num_betas=len(takes["betas"].default) if "betas" in takes else 2,
            # timm's "sgd" and "rmsprop" have these.
            defaults={"SGD": {"nesterov": True}, "RMSprop": {"alpha": 0.9}}.get(name),
        )
        default_registry.register(info)


_register()
