"""Sorts a model's parameters into those for Muon and those for AdamW."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

from torch import nn

_CONVOLUTIONS = (
    *(nn.Conv1d, nn.Conv2d, nn.Conv3d),
    *(nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d),
)


def muon_groups(
    model: nn.Module, output: nn.Module | Iterable[nn.Module] | None = None, **adamw_options: Any
) -> list[dict[str, Any]]:
    """Groups for `Muon`, of the parameters that need a gradient.

    AdamW gets embeddings, tied weights, the output layer, and all that is not a matrix. Its group
    is last, and has `adamw_options`, such as an `lr` of its own. The `output` layer is by default
    the model's `get_output_embeddings()`, or else its last linear layer or convolution.

    >>> model = nn.Sequential(nn.Embedding(9, 4), nn.Linear(4, 4), nn.Linear(4, 9))
    >>> [[name for name, _ in group["params"]] for group in muon_groups(model, lr=3e-4)]
    [['1.weight'], ['0.weight', '1.bias', '2.weight', '2.bias']]
    """
    owned = [(module, p) for module in model.modules() for p in module.parameters(recurse=False)]
    owners, uses = {p: module for module, p in owned}, Counter(p for _, p in owned)
    heads = _output_layer(model) if output is None else output
    heads = [heads] if isinstance(heads, nn.Module) else heads
    of_heads = {p for head in heads for p in head.parameters()}

    matrices, stacks, others = (list[tuple[str, nn.Parameter]]() for _ in range(3))
    for name, parameter in model.named_parameters():
        if not parameter.requires_grad:
            continue
        owner = owners[parameter]
        is_convolution = isinstance(owner, _CONVOLUTIONS)
        is_table = isinstance(owner, nn.Embedding | nn.EmbeddingBag) or _names_a_table(name)
        is_matrix = sum(length > 1 for length in parameter.shape) > 1 and not is_table
        if not is_matrix or uses[parameter] > 1 or parameter in of_heads or parameter.is_complex():
            others.append((name, parameter))
        else:
            (matrices if is_convolution or parameter.ndim == 2 else stacks).append(
                (name, parameter)
            )
    groups: list[dict[str, Any]] = [
        {"params": matrices, "stacked": False},
        {"params": stacks, "stacked": True},
        {**adamw_options, "params": others, "use_muon": False},
    ]
    return [group for group in groups if group["params"]]


def _names_a_table(name: str) -> bool:
    """Learnt positions and tokens are often bare parameters."""
    parts = name.lower().split(".")
    own = parts[-2] if parts[-1] == "default" and len(parts) > 1 else parts[-1]  # PEFT's adapters
    return any(word in own for word in ("embed", "token", "position", "table"))


def _output_layer(model: nn.Module) -> Iterable[nn.Module]:
    if (head := getattr(model, "get_output_embeddings", lambda: None)()) is not None:
        return [head]
    return [m for m in model.modules() if isinstance(m, (nn.Linear, *_CONVOLUTIONS))][-1:]
