"""The PyTorch optimizers. Each is a subclass of torch.optim's, with its arguments and state."""

from torch import Tensor, optim
from torch.optim.optimizer import ParamsT

from adamite import rules
from adamite.core import options
from adamite.core.docstrings import documented
from adamite.core.options import EngineName, ResidualBits, StateBits
from adamite.torch.base import RuleOptimizer

Betas = tuple[float | Tensor, float | Tensor]


@documented(rules.Adam)
class Adam(RuleOptimizer, optim.Adam):
    """Adam. With `amsgrad`, it divides by the largest v so far.

    >>> import torch
    >>> w = torch.ones(1)
    >>> opt, w.grad = Adam([w], lr=0.1), torch.tensor([2.0])
    >>> opt.step()
    >>> round(w.item(), 3)
    0.9
    """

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


@documented(rules.Adam)
class AdamW(Adam, optim.AdamW):
    """Adam with decoupled decay: each step also takes lr·weight_decay·w from w.

    >>> import torch
    >>> w = torch.ones(1)
    >>> opt, w.grad = AdamW([w], lr=0.1), torch.tensor([2.0])
    >>> opt.step()
    >>> round(w.item(), 3)
    0.899
    """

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
        RuleOptimizer.__init__(self, params, locals() | {"decoupled_weight_decay": True})


@documented(rules.Adamax)
class Adamax(RuleOptimizer, optim.Adamax):
    """Adam with a decaying maximum of |g| in place of √v.

    >>> import torch
    >>> w = torch.ones(1)
    >>> opt, w.grad = Adamax([w], lr=0.1), torch.tensor([2.0])
    >>> opt.step()
    >>> round(w.item(), 3)
    0.9
    """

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


@documented(rules.NAdam)
class NAdam(RuleOptimizer, optim.NAdam):
    """Adam with Nesterov momentum.

    >>> import torch
    >>> w = torch.ones(1)
    >>> opt, w.grad = NAdam([w], lr=0.1), torch.tensor([2.0])
    >>> opt.step()
    >>> round(w.item(), 3)
    0.894
    """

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


@documented(rules.RAdam)
class RAdam(RuleOptimizer, optim.RAdam):
    """Rectified Adam, which warms up by itself.

    >>> import torch
    >>> w = torch.ones(1)
    >>> opt, w.grad = RAdam([w], lr=0.1), torch.tensor([2.0])
    >>> opt.step()
    >>> round(w.item(), 3)
    0.8
    """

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


@documented(rules.Adopt)
class Adopt(RuleOptimizer):
    """ADOPT, which converges for any β2. Its first step only measures the gradient.

    >>> import torch
    >>> w = torch.ones(1)
    >>> opt, w.grad = Adopt([w], lr=0.1), torch.tensor([2.0])
    >>> opt.step()
    >>> opt.step()
    >>> round(w.item(), 3)
    0.99
    """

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


@documented(rules.Lamb)
class Lamb(RuleOptimizer):
    """Adam whose step on each tensor is in proportion to that tensor, for large batches.

    >>> import torch
    >>> w = torch.ones(1)
    >>> opt, w.grad = Lamb([w], lr=0.1), torch.tensor([2.0])
    >>> opt.step()
    >>> round(w.item(), 3)
    0.9
    """

    rule = rules.Lamb

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: Betas = (0.9, 0.999),
        eps: float = 1e-6,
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
    rules.Lion, decoupled_weight_decay="Divide the decay by the first lr, as lion-pytorch does."
)
class Lion(RuleOptimizer):
    """Steps by the sign of the momentum, with half of Adam's state.

    >>> import torch
    >>> w = torch.ones(1)
    >>> opt, w.grad = Lion([w], lr=0.1), torch.tensor([2.0])
    >>> opt.step()
    >>> round(w.item(), 3)
    0.9
    """

    rule = rules.Lion

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-4,
        betas: Betas = (0.9, 0.99),
        weight_decay: float = 0.0,
        use_triton: bool = False,
        decoupled_weight_decay: bool = False,
        *,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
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
        super().__init__(params, locals() | options.first_rate(lr, decoupled_weight_decay))


@documented(rules.Adagrad)
class Adagrad(RuleOptimizer, optim.Adagrad):
    """AdaGrad: divides by the root of the sum of all squared gradients.

    >>> import torch
    >>> w = torch.ones(1)
    >>> opt, w.grad = Adagrad([w], lr=0.1), torch.tensor([2.0])
    >>> opt.step()
    >>> round(w.item(), 3)
    0.9
    """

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
        eps_root: float | None = None,
        max_grad_norm: float | None = None,
        skip_nonfinite: bool | None = None,
        ema_decay: float | None = None,
        lazy: bool | None = None,
        state_bits: StateBits = None,
        residual_bits: ResidualBits = None,
        engine: EngineName = None,
    ) -> None:
        super().__init__(params, locals())
        self._create_state()

    def share_memory(self) -> None:
        """Move the sums to shared memory, for training from several processes."""
        for entry in self.state.values():
            for value in entry.values():
                if isinstance(value, Tensor) and value.dim():
                    value.share_memory_()


@documented(rules.RMSprop)
class RMSprop(RuleOptimizer, optim.RMSprop):
    """RMSprop: divides by the root of a running mean of squared gradients.

    >>> import torch
    >>> w = torch.ones(1)
    >>> opt, w.grad = RMSprop([w], lr=0.01), torch.tensor([2.0])
    >>> opt.step()
    >>> round(w.item(), 3)
    0.9
    """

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
        *,
        eps_root: float | None = None,
        max_grad_norm: float | None = None,
        skip_nonfinite: bool | None = None,
        ema_decay: float | None = None,
        lazy: bool | None = None,
        state_bits: StateBits = None,
        residual_bits: ResidualBits = None,
        engine: EngineName = None,
    ) -> None:
        super().__init__(params, locals())


@documented(rules.SGD)
class SGD(RuleOptimizer, optim.SGD):
    """Stochastic gradient descent, with optional momentum.

    >>> import torch
    >>> w = torch.ones(1)
    >>> opt, w.grad = SGD([w], lr=0.1), torch.tensor([2.0])
    >>> opt.step()
    >>> round(w.item(), 3)
    0.8
    """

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


@documented(rules.SparseAdam)
class SparseAdam(RuleOptimizer, optim.SparseAdam):
    """Lazy Adam: a sparse gradient moves only its own entries.

    >>> import torch
    >>> w = torch.ones(1)
    >>> opt, w.grad = SparseAdam([w], lr=0.1), torch.tensor([2.0])
    >>> opt.step()
    >>> round(w.item(), 3)
    0.9
    """

    rule = rules.SparseAdam

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: Betas = (0.9, 0.999),
        eps: float = 1e-8,
        maximize: bool = False,
        *,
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
        if any(p.is_sparse for group in self.param_groups for p in group["params"]):
            raise ValueError("SparseAdam requires dense parameter tensors")


@documented(
    rules.Adafactor,
    lr="The most that a step may be, as a share of its tensor's root mean square.",
    eps="The floor of √v, by default the arithmetic's epsilon; and of a tensor's size.",
    weight_decay="The share of the weight to take away, times lr.",
)
class Adafactor(RuleOptimizer, optim.Adafactor):
    """Keeps v by rows and columns, and so has almost no state.

    >>> import torch
    >>> w = torch.ones(2, 2)
    >>> opt, w.grad = Adafactor([w]), torch.ones(2, 2)
    >>> opt.step()
    >>> round(w[0, 0].item(), 3)
    0.99
    """

    rule = rules.Adafactor

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-2,
        beta2_decay: float = -0.8,
        eps: tuple[float | None, float] = (None, 1e-3),
        d: float = 1.0,
        weight_decay: float = 0.0,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        beta1: float | None = None,
        max_grad_norm: float | None = None,
        skip_nonfinite: bool | None = None,
        ema_decay: float | None = None,
        state_bits: StateBits = None,
        residual_bits: ResidualBits = None,
        engine: EngineName = None,
    ) -> None:
        super().__init__(params, options.without_unset(locals(), "beta1"))
