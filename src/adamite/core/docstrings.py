"""Completes an optimizer's docstring with its rule's equations and citation, and its arguments."""

from collections.abc import Callable
from inspect import cleandoc, signature
from textwrap import fill
from typing import Any

_ARGUMENTS = {
    "params": "The parameters, or groups of them that have options of their own.",
    "lr": "The learning rate.",
    "betas": "β1 and β2: the share of each running average that a step keeps.",
    "eps": "Keeps the divisor from zero.",
    "weight_decay": "The share of the weight to add to the gradient, or if decoupled, the step.",
    "decoupled_weight_decay": "Take lr·weight_decay·w from the weight, and leave the gradient.",
    "amsgrad": "Divide by the largest v so far.",
    "momentum_decay": "How quickly the momentum rises to β1.",
    "lr_decay": "How quickly the rate falls.",
    "initial_accumulator_value": "What the sum starts from.",
    "alpha": "The share of v that a step keeps.",
    "momentum": "The share of b that a step keeps.",
    "centered": "Divide by the gradient's variance.",
    "dampening": "The share of each gradient that the momentum leaves out.",
    "nesterov": "Use Nesterov's momentum.",
    "maximize": "Climb rather than descend.",
    "foreach": "Accepted as in torch.optim. The step is always fused.",
    "use_triton": "Accepted as in lion-pytorch. CUDA tensors always get Triton's kernels.",
    "fused": "Let GradScaler undo its scale inside the step.",
    "capturable": "Allow the step in a CUDA graph.",
    "differentiable": "Let autograd see through the step.",
    "eps_root": "Added inside the square root. The default is 0.",
    "max_grad_norm": "Clip the norm of all gradients to this, and skip a step if it is not finite.",
    "skip_nonfinite": "Skip a whole step if any gradient is not finite.",
    "ema_decay": "Keep an average of the weights with this decay, for `averaged()`.",
    "lazy": "Let a sparse gradient touch only its own entries.",
    "state_bits": "32, 16, 8 or 4 bits for each moment. The default follows the weights.",
    "residual_bits": "0, 8 or 16 more bits for each half-precision weight. The default is 8.",
    "cautious": "Step only where the momentum and the gradient agree (arXiv 2411.16085).",
    "cautious_decay": "Decoupled decay, only where the step shrinks a weight (arXiv 2510.12402).",
    "engine": '"portable" uses only the host\'s own operations. The default chooses the fastest.',
    "beta2_decay": "The power of the step count that gives the share of g² in v.",
    "decay_rate": "The power of the step count that gives the share of g² in v.",
    "d": "The most that the root mean square of a step may be, before the rate.",
    "clip_threshold": "The most that the root mean square of a step may be, before the rate.",
    "beta1": "Keep a momentum of the steps, with this share kept at each. The default is none.",
    "scale_parameter": "Step each tensor in proportion to its root mean square.",
    "relative_step": "Take the rate from the step count.",
    "warmup_init": "Let that rate rise from 1e-6.",
    "beta3": "The share of r and s that a step keeps. The default is √β2.",
    "decouple": "Take the decay from the weight, and leave the gradient.",
    "use_bias_correction": "Correct the bias of m and v, as Adam does.",
    "safeguard_warmup": "Leave lr out of s, so that a warm-up does not inflate d.",
    "d0": "What d starts from.",
    "d_coef": "Multiplies the estimate of d. Change this, rather than lr, to tune it.",
    "growth_rate": "The most that a step may multiply d by.",
    "fsdp_in_use": "Sum over all ranks, as each has its own part of the model. FSDP needs no flag.",
    "slice_p": "Keep s and w0 for only every so many weights. 11 is usual.",
    "warmup_steps": "The steps over which the rate rises from zero.",
    "r": "The power of the step count in a step's share of the average.",
    "weight_lr_power": "The power of the rate in a step's share of the average.",
    "beta3_warmup": "The steps over which β3 rises from β1. The length of the run is usual.",
    "alpha_warmup": "The steps over which alpha rises from zero.",
    "ns_coefficients": "Those of x, x³ and x⁵ in an iteration of NS.",
    "ns_steps": "How many iterations NS takes.",
    "adjust_lr_fn": '"match_rms_adamw" scales by 0.2·√max(A, B), so that AdamW\'s lr serves, and '
    '"spectral_unclamped" by √(A/B).',
    "stacked": "True for stacks of matrices, False for convolutions. 3 dimensions need it.",
    # optax's names.
    "min_dim_size_to_factor": "A leaf is factored if two of its dimensions are at least this.",
    "decay_offset": "The step count from which v starts.",
    "multiply_by_parameter_scale": "Step each leaf in proportion to its root mean square.",
    "clipping_threshold": "The most that the root mean square of a step may be, or None.",
    "dtype_momentum": "The dtype of the momentum, unless `state_bits` is set.",
    "weight_decay_rate": "The share of the weight to take away at each step, whatever the rate.",
    "weight_decay_mask": "A tree of booleans, or a function that gives one, for leaves that decay.",
    "factored": "Keep v by rows and columns.",
    "learning_rate": "The learning rate, a schedule, or None to leave it to a later link.",
    "b1": "β1: the share of the first moment that a step keeps.",
    "b2": "β2: the share of the second moment that a step keeps.",
    "mu_dtype": "The dtype of the first moment.",
    "accumulator_dtype": "The dtype of the momentum.",
    "mask": "A tree of booleans, or a function that gives one, for the leaves that decay.",
    "bias_correction_mu": "Correct the first moment's bias.",
    "bias_correction_nu": "Correct the second moment's bias.",
    "bias_correction": "Correct the bias of v.",
    "threshold": "How many samples v has to rest on.",
    "use_clipping": "Clip the normalised gradient.",
    "clip_value_fn": "The limit of that clipping, as a function of the step.",
    "decay": "alpha: the share of v that a step keeps.",
    "initial_scale": "What v starts from.",
    "eps_in_sqrt": "Add eps inside the square root.",
}


def documented[Documented](rule: type, **arguments: str) -> Callable[[Documented], Documented]:
    """For a docstring that has a summary and then an example. `arguments` replace the usual."""

    def complete(target: Any) -> Any:
        if target.__doc__ and rule.__doc__:  # `python -OO` drops them
            summary, _, example = cleandoc(target.__doc__).partition("\n\n>>>")
            equations, _, citation = cleandoc(rule.__doc__).rpartition("\n\n")
            texts = _ARGUMENTS | arguments
            listed = (
                fill(
                    f"{name}: {texts[name]}", 96, initial_indent=" " * 4, subsequent_indent=" " * 8
                )
                for name in signature(target).parameters
            )
            parts = summary, equations, "\n".join(["Args:", *listed]), f">>>{example}", citation
            target.__doc__ = "\n\n".join(parts)
        return target

    return complete
