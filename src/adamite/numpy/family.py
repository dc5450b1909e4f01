"""The NumPy optimizers. Their mathematics and defaults are those of torch.optim."""

from typing import Any

from adamite import rules
from adamite.core import options
from adamite.core.docstrings import documented
from adamite.core.options import EngineName, ResidualBits, StateBits
from adamite.numpy.optimizer import Optimizer, Rate


@documented(rules.Adam)
class Adam(Optimizer):
    """Adam. With `amsgrad`, it divides by the largest v so far.

    >>> import numpy as np
    >>> opt = Adam(w := np.ones(1), lr=0.1)
    >>> opt.step([2.0])
    >>> round(w.item(), 3)
    0.9
    """

    rule = rules.Adam

    def __init__(
        self,
        params: Any,
        lr: Rate = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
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
class AdamW(Adam):
    """Adam with decoupled decay: each step also takes lr·weight_decay·w from w.

    >>> import numpy as np
    >>> opt = AdamW(w := np.ones(1), lr=0.1)
    >>> opt.step([2.0])
    >>> round(w.item(), 3)
    0.899
    """

    fixed = ("decoupled_weight_decay",)

    def __init__(
        self,
        params: Any,
        lr: Rate = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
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
        Optimizer.__init__(self, params, locals() | {"decoupled_weight_decay": True})


@documented(rules.Adamax)
class Adamax(Optimizer):
    """Adam with a decaying maximum of |g| in place of √v.

    >>> import numpy as np
    >>> opt = Adamax(w := np.ones(1), lr=0.1)
    >>> opt.step([2.0])
    >>> round(w.item(), 3)
    0.9
    """

    rule = rules.Adamax

    def __init__(
        self,
        params: Any,
        lr: Rate = 2e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        *,
        maximize: bool = False,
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
class NAdam(Optimizer):
    """Adam with Nesterov momentum.

    >>> import numpy as np
    >>> opt = NAdam(w := np.ones(1), lr=0.1)
    >>> opt.step([2.0])
    >>> round(w.item(), 3)
    0.894
    """

    rule = rules.NAdam

    def __init__(
        self,
        params: Any,
        lr: Rate = 2e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        momentum_decay: float = 4e-3,
        decoupled_weight_decay: bool = False,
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


@documented(rules.RAdam)
class RAdam(Optimizer):
    """Rectified Adam, which warms up by itself.

    >>> import numpy as np
    >>> opt = RAdam(w := np.ones(1), lr=0.1)
    >>> opt.step([2.0])
    >>> round(w.item(), 3)
    0.8
    """

    rule = rules.RAdam

    def __init__(
        self,
        params: Any,
        lr: Rate = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        decoupled_weight_decay: bool = False,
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


@documented(rules.Adopt)
class Adopt(Optimizer):
    """ADOPT, which converges for any β2. Its first step only measures the gradient.

    >>> import numpy as np
    >>> opt = Adopt(w := np.ones(1), lr=0.1)
    >>> opt.step([2.0])
    >>> opt.step([2.0])
    >>> round(w.item(), 3)
    0.99
    """

    rule = rules.Adopt

    def __init__(
        self,
        params: Any,
        lr: Rate = 1e-3,
        betas: tuple[float, float] = (0.9, 0.9999),
        eps: float = 1e-6,
        weight_decay: float = 0,
        decoupled_weight_decay: bool = False,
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


@documented(rules.Lamb)
class Lamb(Optimizer):
    """Adam whose step on each tensor is in proportion to that tensor, for large batches.

    >>> import numpy as np
    >>> opt = Lamb(w := np.ones(1), lr=0.1)
    >>> opt.step([2.0])
    >>> round(w.item(), 3)
    0.9
    """

    rule = rules.Lamb

    def __init__(
        self,
        params: Any,
        lr: Rate = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-6,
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
    rules.Lion, decoupled_weight_decay="Divide the decay by the first lr, as lion-pytorch does."
)
class Lion(Optimizer):
    """Steps by the sign of the momentum, with half of Adam's state.

    >>> import numpy as np
    >>> opt = Lion(w := np.ones(1), lr=0.1)
    >>> opt.step([2.0])
    >>> round(w.item(), 3)
    0.9
    """

    rule = rules.Lion

    def __init__(
        self,
        params: Any,
        lr: Rate = 1e-4,
        betas: tuple[float, float] = (0.9, 0.99),
        weight_decay: float = 0.0,
        decoupled_weight_decay: bool = False,
        *,
        maximize: bool = False,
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
class Adagrad(Optimizer):
    """AdaGrad: divides by the root of the sum of all squared gradients.

    >>> import numpy as np
    >>> opt = Adagrad(w := np.ones(1), lr=0.1)
    >>> opt.step([2.0])
    >>> round(w.item(), 3)
    0.9
    """

    rule = rules.Adagrad

    def __init__(
        self,
        params: Any,
        lr: Rate = 1e-2,
        lr_decay: float = 0,
        weight_decay: float = 0,
        initial_accumulator_value: float = 0,
        eps: float = 1e-10,
        *,
        maximize: bool = False,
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


@documented(rules.RMSprop)
class RMSprop(Optimizer):
    """RMSprop: divides by the root of a running mean of squared gradients.

    >>> import numpy as np
    >>> opt = RMSprop(w := np.ones(1), lr=0.01)
    >>> opt.step([2.0])
    >>> round(w.item(), 3)
    0.9
    """

    rule = rules.RMSprop

    def __init__(
        self,
        params: Any,
        lr: Rate = 1e-2,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0,
        momentum: float = 0,
        centered: bool = False,
        maximize: bool = False,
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
class SGD(Optimizer):
    """Stochastic gradient descent, with optional momentum.

    >>> import numpy as np
    >>> opt = SGD(w := np.ones(1), lr=0.1)
    >>> opt.step([2.0])
    >>> round(w.item(), 3)
    0.8
    """

    rule = rules.SGD

    def __init__(
        self,
        params: Any,
        lr: Rate = 1e-3,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float = 0,
        nesterov: bool = False,
        *,
        maximize: bool = False,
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
class SparseAdam(Optimizer):
    """Lazy Adam: a sparse gradient moves only its own entries.

    >>> import numpy as np
    >>> opt = SparseAdam(w := np.ones(1), lr=0.1)
    >>> opt.step([2.0])
    >>> round(w.item(), 3)
    0.9
    """

    rule = rules.SparseAdam

    def __init__(
        self,
        params: Any,
        lr: Rate = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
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


@documented(
    rules.Adafactor,
    lr="The most that a step may be, as a share of its tensor's root mean square.",
    eps="The floor of √v, by default the arithmetic's epsilon; and of a tensor's size.",
    weight_decay="The share of the weight to take away, times lr.",
)
class Adafactor(Optimizer):
    """Keeps v by rows and columns, and so has almost no state.

    >>> import numpy as np
    >>> opt = Adafactor(w := np.ones((2, 2)))
    >>> opt.step(np.ones((2, 2)))
    >>> round(w[0, 0].item(), 3)
    0.99
    """

    rule = rules.Adafactor

    def __init__(
        self,
        params: Any,
        lr: Rate = 1e-2,
        beta2_decay: float = -0.8,
        eps: tuple[float | None, float] = (None, 1e-3),
        d: float = 1.0,
        weight_decay: float = 0.0,
        *,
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
