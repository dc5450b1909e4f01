"""The PyTorch optimizers. Each is a subclass of torch.optim's, with its arguments and state."""

from typing import Unpack

from torch import Tensor, optim
from torch.optim.optimizer import ParamsT

from adamite import rules
from adamite.core.options import Options
from adamite.torch.base import RuleOptimizer

Betas = tuple[float | Tensor, float | Tensor]


class Adam(RuleOptimizer, optim.Adam):
    """Adam. With `amsgrad`, it divides by the largest v so far."""

    rule = rules.Adam

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: Betas = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        decoupled_weight_decay: bool = False,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(params, locals())


class AdamW(Adam, optim.AdamW):
    """Adam with decoupled decay: each step also takes lr·weight_decay·w from w."""

    fixed = ("decoupled_weight_decay",)

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: Betas = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        **options: Unpack[Options],
    ) -> None:
        RuleOptimizer.__init__(self, params, locals() | {"decoupled_weight_decay": True})


class Adamax(RuleOptimizer, optim.Adamax):
    """Adam with a decaying maximum of |g| in place of √v."""

    rule = rules.Adamax

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 2e-3,
        betas: Betas = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        foreach: bool | None = None,
        *,
        maximize: bool = False,
        differentiable: bool = False,
        capturable: bool = False,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(params, locals())


class NAdam(RuleOptimizer, optim.NAdam):
    """Adam with Nesterov momentum."""

    rule = rules.NAdam

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 2e-3,
        betas: Betas = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        momentum_decay: float = 4e-3,
        decoupled_weight_decay: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(params, locals())


class RAdam(RuleOptimizer, optim.RAdam):
    """Rectified Adam, which warms up by itself."""

    rule = rules.RAdam

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: Betas = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        decoupled_weight_decay: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(params, locals())


class Adopt(RuleOptimizer):
    """ADOPT, which converges for any β2. Its first step only measures the gradient."""

    rule = rules.Adopt

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: Betas = (0.9, 0.9999),
        eps: float = 1e-6,
        weight_decay: float = 0,
        decoupled_weight_decay: bool = False,
        *,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(params, locals())


class Adagrad(RuleOptimizer, optim.Adagrad):
    """AdaGrad: divides by the root of the sum of all squared gradients."""

    rule = rules.Adagrad

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-2,
        lr_decay: float = 0,
        weight_decay: float = 0,
        initial_accumulator_value: float = 0,
        eps: float = 1e-10,
        foreach: bool | None = None,
        *,
        maximize: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(params, locals())
        self._create_state()

    def share_memory(self) -> None:
        """Move the sums to shared memory, for training from several processes."""
        for entry in self.state.values():
            for value in entry.values():
                if isinstance(value, Tensor) and value.dim():
                    value.share_memory_()


class RMSprop(RuleOptimizer, optim.RMSprop):
    """RMSprop: divides by the root of a running mean of squared gradients."""

    rule = rules.RMSprop

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-2,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0,
        momentum: float = 0,
        centered: bool = False,
        capturable: bool = False,
        foreach: bool | None = None,
        maximize: bool = False,
        differentiable: bool = False,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(params, locals())


class SGD(RuleOptimizer, optim.SGD):
    """Stochastic gradient descent, with optional momentum."""

    rule = rules.SGD

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float = 0,
        nesterov: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        differentiable: bool = False,
        fused: bool | None = None,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(params, locals())


class SparseAdam(RuleOptimizer, optim.SparseAdam):
    """Lazy Adam: a sparse gradient moves only its own entries."""

    rule = rules.SparseAdam

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: Betas = (0.9, 0.999),
        eps: float = 1e-8,
        maximize: bool = False,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(params, locals())
        if any(p.is_sparse for group in self.param_groups for p in group["params"]):
            raise ValueError("SparseAdam requires dense parameter tensors")
