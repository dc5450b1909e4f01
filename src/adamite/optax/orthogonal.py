"""optax's Muon, with our momentum, formats and half-precision steps around its matrix products."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import prod, sqrt
from types import SimpleNamespace as Values
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax
from optax import ScalarOrSchedule
from optax.contrib import MuonDimensionNumbers

from adamite import rules
from adamite.core.docstrings import documented
from adamite.core.options import EngineName, ResidualBits, StateBits
from adamite.ops import Array, Ops
from adamite.optax.family import adamw
from adamite.optax.links import Links, Tree
from adamite.optax.transformation import transformation


@dataclass(frozen=True)
class _Orthogonal:
    """It calls `scale_by_muon` with no momentum, and so takes every option that optax has."""

    coefficients: tuple[Any, ...]
    steps: int | None  # None if they are traced
    adaptive: bool
    preconditioning: str
    like_adamw: bool
    axes: tuple[tuple[int, ...], ...] = ((0,), (1,))
    is_complex: bool = False

    def __call__(self, xp: Any, tensors: Array, eps: Array, steps: Array) -> Array:
        x = lax.complex(tensors[0, ..., 0], tensors[0, ..., 1]) if self.is_complex else tensors[0]
        tx = optax.contrib.scale_by_muon(
            self.coefficients,
            jnp.asarray(steps, "int32") if self.steps is None else self.steps,
            0.0,
            eps,
            nesterov=False,
            adaptive=self.adaptive,
            preconditioning=self.preconditioning,
            weight_dimension_numbers=MuonDimensionNumbers(*self.axes),
        )
        inputs, outputs = (prod(x.shape[axis] for axis in axes) for axes in self.axes)
        scale = sqrt(max(inputs, outputs) if self.like_adamw else max(1, outputs / max(inputs, 1)))
        return xp.real(scale * tx.update(x, tx.init(x))[0])[None]


@dataclass(frozen=True)
class _Muon(rules.Muon):
    """Its momentum has a bias correction."""

    numbers = ("momentum", "eps", "ns_steps", "rms")
    corrected_by = ("momentum",)

    @property
    def counts_steps(self) -> bool:
        return True

    def coefficients(self, xp: Ops, h: Values, t: Array, scalars: Values) -> Values:
        c = super().coefficients(xp, h, t, scalars)
        c.lr, c.eps, c.steps = h.lr * h.rms, h.eps, h.ns_steps
        c.of_moment = 1 / (1 - h.momentum**t)
        if self.nesterov:
            c.of_gradient = c.rate * c.of_moment
            c.of_moment = h.momentum / (1 - h.momentum ** (t + 1))
        return c

    def orthogonalized(self, xp: Ops, c: Values, m: Array, g: Array) -> Array:
        x = c.of_moment * m + c.of_gradient * g if self.nesterov else c.of_moment * m
        return xp.on_matrices(self.orthogonal, x, c.eps, c.steps)


@documented(
    rules.Muon,
    ns_coeffs="Those of x, x³ and x⁵ in an iteration of NS, a row of them for each, or a preset.",
    beta="The share of m that a step keeps.",
    eps="Added to a matrix's norm, and to AdamW's divisor.",
    weight_decay="The decay of Muon's leaves.",
    adaptive="Scale each step by its product with the momentum.",
    preconditioning="How a matrix is scaled before NS.",
    adam_b1="AdamW's β1.",
    adam_b2="AdamW's β2.",
    adam_eps_root="AdamW's eps_root.",
    adam_weight_decay="The decay of AdamW's leaves.",
    adam_learning_rate="AdamW's rate, if it is not Muon's.",
    muon_weight_dimension_numbers="A tree, or a function that gives one, with the axes of each of "
    "Muon's leaves and None for AdamW's. By default Muon takes all that have two dimensions.",
    consistent_rms="Scale steps to this root mean square, so that AdamW's rate serves. Try 0.2.",
)
def muon(
    learning_rate: ScalarOrSchedule,
    ns_coeffs: Any = (3.4445, -4.775, 2.0315),
    ns_steps: int = 5,
    beta: float = 0.95,
    eps: float = 1e-8,
    weight_decay: ScalarOrSchedule = 0.0,
    weight_decay_mask: Any = None,
    mu_dtype: Any = None,
    *,
    nesterov: bool = True,
    adaptive: bool = False,
    preconditioning: str = "frobenius",
    adam_b1: float = 0.9,
    adam_b2: float = 0.999,
    adam_eps_root: float = 0.0,
    adam_weight_decay: ScalarOrSchedule = 0.0,
    adam_learning_rate: ScalarOrSchedule | None = None,
    muon_weight_dimension_numbers: Any = None,
    consistent_rms: float | None = None,
    state_bits: StateBits = None,
    residual_bits: ResidualBits = None,
    engine: EngineName = None,
) -> optax.GradientTransformationExtraArgs:
    """Orthogonal steps for matrices, and AdamW for the other leaves.

    >>> import jax.numpy as jnp
    >>> tx, w = muon(0.1), jnp.ones((2, 2))
    >>> round(tx.update(jnp.eye(2), tx.init(w), w)[0][0, 0].item(), 1)
    -0.1
    """
    steps = None if isinstance(ns_steps, jax.core.Tracer) else int(ns_steps)
    table = _coefficients(ns_coeffs, steps)
    given = tuple(map(tuple, table.tolist()) if table.ndim == 2 else table.tolist())
    function = _Orthogonal(given, steps, adaptive, preconditioning, consistent_rms is not None)
    rule = _Muon(nesterov, function)

    def axes_of(params: Tree) -> Tree:
        """A tree like `params`, with `_Orthogonal`s for Muon's leaves and False for AdamW's."""

        def for_leaf(axes: MuonDimensionNumbers | None, x: Array) -> Any:
            if axes is None or (muon_weight_dimension_numbers is None and jnp.ndim(x) != 2):
                return False
            both = tuple(tuple(np.ravel(each).tolist()) for each in axes)
            return replace(function, axes=both, is_complex=bool(jnp.iscomplexobj(x)))

        chosen = muon_weight_dimension_numbers
        chosen = chosen(params) if callable(chosen) else chosen
        return jax.tree.map(
            lambda axes, part: jax.tree.map(lambda x: for_leaf(axes, x), part),
            MuonDimensionNumbers() if chosen is None else chosen,
            params,
            is_leaf=lambda x: x is None or isinstance(x, MuonDimensionNumbers),
        )

    def rules_of(tree: Any, grads: Tree) -> Sequence[rules.Rule]:
        return [replace(rule, orthogonal=x) for x in tree.flatten_up_to(axes_of(grads))]

    numbers = {"lr": learning_rate, "momentum": beta, "eps": eps, "ns_steps": ns_steps}
    numbers |= {
        "weight_decay": weight_decay,
        "rms": 1.0 if consistent_rms is None else consistent_rms,
    }
    twin = optax.chain(
        optax.contrib.scale_by_muon(),
        optax.identity(),
        optax.add_decayed_weights(weight_decay, weight_decay_mask),
        optax.scale_by_learning_rate(learning_rate),
    )
    storage: dict[str, Any] = {
        "state_bits": state_bits,
        "residual_bits": residual_bits,
        "engine": engine,
    }
    links = Links(rule, twin, {"ns_coeffs": jnp.asarray(table)})
    sides = {
        "muon": transformation(
            rule,
            numbers,
            links,
            **storage,
            signed_dtype=mu_dtype,
            mask=weight_decay_mask,
            rules_of=rules_of,
        ),
        "adam": adamw(
            learning_rate if adam_learning_rate is None else adam_learning_rate,
            *(adam_b1, adam_b2, eps, adam_eps_root, mu_dtype, adam_weight_decay),
            nesterov=nesterov,
            **storage,
        ),
    }
    return optax.partition(
        sides, lambda params: jax.tree.map(lambda x: "muon" if x else "adam", axes_of(params))
    )


def _coefficients(given: Any, steps: int | None) -> Any:
    """As optax keeps them in its state, where a preset's name has been looked up."""
    with jax.ensure_compile_time_eval():
        state = optax.contrib.muon(1.0, given, 5 if steps is None else steps).init(())
        return np.asarray(optax.tree.get(state, "ns_coeffs"))
