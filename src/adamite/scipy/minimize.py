"""`minimize`: reads SciPy's conventions, and reports in them."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from inspect import signature
from typing import TYPE_CHECKING, Any

import numpy as np

from adamite.core.extras import require
from adamite.core.options import number
from adamite.numpy import family, relatives
from adamite.numpy.optimizer import Optimizer, Rate
from adamite.scipy.advice import advice
from adamite.scipy.confirm import Confirmation
from adamite.scipy.loop import NEVER, CompiledLoop
from adamite.scipy.objective import Objective, read_bounds, shuffled_batches
from adamite.scipy.own_rates import AdamWithOwnRates
from adamite.scipy.search import Minibatches, Search

if TYPE_CHECKING:
    from scipy.optimize import OptimizeResult

_NOT_FOR_FITTING = ("ema_decay", "lazy", "skip_nonfinite", "state_bits", "residual_bits", "slice_p")
_MOST_STEPS = 10_000
_RULES = {
    name.lower(): cls
    for module in (family, relatives)
    for name, cls in vars(module).items()
    if isinstance(cls, type) and cls.__module__ == module.__name__ and cls is not relatives.Muon
}


def minimize(
    fun: Callable[..., Any],
    x0: Any,
    args: Any = (),
    *,
    jac: Any = None,
    bounds: Any = None,
    callback: Callable[..., Any] | None = None,
    rule: str | type[Optimizer] = "Adam",
    lr: Rate | None = None,
    maxiter: int | None = None,
    tol: float | None = None,
    gtol: float | None = None,
    xtol: float | None = None,
    ftol: float | None = None,
    data: Any = None,
    batch_size: int | None = None,
    seed: Any = 0,
    batches: Iterable[Any] | None = None,
    history: bool = False,
    progress: bool = False,
    disp: bool = False,
    finite_diff_rel_step: Any = None,
    options: Mapping[str, Any] | None = None,
    hess: None = None,
    hessp: None = None,
    constraints: Any = (),
    **rule_options: Any,
) -> "OptimizeResult":  # noqa: UP037 (SciPy is optional, and `signature` would evaluate it)
    """Minimize `fun(x, *args)` from `x0`. Also a `method=` for `scipy.optimize.minimize`.

    Without an `lr`, each variable finds its own. Other keywords, such as `betas`, go to the rule.
    docs/minimize.md describes them all.

    >>> result = minimize(lambda x: (x[0] - 3) ** 2, [0.0], jac=lambda x: 2 * (x - 3))
    >>> result.success, result.x.round(4)
    (True, array([3.]))
    """
    if options:
        given = {k: x for k, x in locals().items() if k not in ("options", "rule_options")}
        return minimize(**{**given, **rule_options, **options})
    require("scipy", "scipy")
    from scipy.optimize import OptimizeResult

    maxiter = _MOST_STEPS if maxiter is None else maxiter
    # SciPy may pass a method any argument that it gains, as None.
    rule_options = {name: x for name, x in rule_options.items() if x is not None}
    if hess is not None or hessp is not None or constraints not in ((), [], None):
        raise ValueError("adamite.minimize takes bounds, but no hess, hessp or constraints")
    if not 0 <= maxiter < np.inf or maxiter != int(maxiter):
        raise ValueError(f"maxiter must be a whole number that is not negative, not {maxiter}")
    start = np.atleast_1d(x0)
    if start.dtype.kind not in "biuf" or not start.size or not np.isfinite(start).all():
        raise ValueError("x0 must hold one or more finite real numbers")
    limits = read_bounds(bounds, start.size)
    x = np.clip(start.astype(np.float64).ravel(), *limits)
    optimizer = _optimizer(rule, x, rule_options | ({} if lr is None else {"lr": lr}))

    gtol = tol if gtol is None else gtol
    minibatches = _minibatches(data, batch_size, seed, batches)
    if minibatches and (xtol, ftol, None if minibatches.epoch else gtol) != (None, None, None):
        raise ValueError(
            "one batch cannot show convergence: a data set allows only gtol, which is tested on "
            "all of it after each epoch, and a stream allows no tolerance"
        )
    given = {"gtol": gtol, "xtol": xtol, "ftol": ftol}
    tolerances = {name: float(number(name, x)) for name, x in given.items() if x is not None}
    objective = Objective(fun, jac, args, start.shape, limits, finite_diff_rel_step)
    # Decoupled decay is a share of the rate, so it needs one that is given.
    decoupled = any(rule_options.get(name) for name in ("decoupled_weight_decay", "cautious_decay"))
    if own_rates := lr is None and type(optimizer) is family.Adam and not decoupled:
        is_noisy = objective.fit_to_start(x, minibatches is not None)
        optimizer = AdamWithOwnRates(x, is_noisy, rule_options)
    sign = -1.0 if optimizer.defaults.get("maximize") else 1.0
    confirmation = Confirmation(objective, limits, x.copy(), sign, own_rates, **tolerances)
    gtol = NEVER if minibatches else confirmation.gtol
    loop = CompiledLoop(optimizer, limits, gtol, tolerances.get("xtol", NEVER))

    def result(search: Search, **more: Any) -> OptimizeResult:
        x, gradient = (array.reshape(start.shape).copy() for array in (search.x, search.gradient))
        return OptimizeResult(x=x, fun=search.value, jac=gradient, nit=search.nit, **more)

    with ExitStack() as stack:
        search = Search(
            objective,
            loop,
            x,
            int(maxiter),
            confirmation,
            lr if callable(lr) else None,
            minibatches,
            callback and _in_its_convention(callback, result),
            _progress_bar(stack, int(maxiter)) if progress or disp else None,
            [] if history else None,
            own_rates,
        )
        status, message = search.run()
    message = " ".join([message, *advice(search, status, sign, own_rates and is_noisy)])
    counts = {"nfev": objective.nfev, "njev": objective.njev}
    final = result(search, success=status == 0, status=status, message=message, **counts)
    if search.history is not None:
        points = np.reshape([x for x, _ in search.history], (-1, *start.shape))
        final.history = OptimizeResult(x=points, fun=np.array([f for _, f in search.history]))
    return final


def _optimizer(rule: Any, x: Any, options: dict[str, Any]) -> Optimizer:
    cls = _RULES.get(rule.lower()) if isinstance(rule, str) else rule
    if not (isinstance(cls, type) and issubclass(cls, Optimizer)):
        raise ValueError(f"rule must be one of {sorted(_RULES)}, or such a class, not {rule!r}")
    for name in options.keys() & {*_NOT_FOR_FITTING}:
        raise TypeError(f"minimize has no option {name!r}: use adamite.{cls.__name__} itself")
    return cls(x, **options)


def _minibatches(data: Any, batch_size: Any, seed: Any, batches: Any) -> Minibatches | None:
    if (data is None) != (batch_size is None) or (data is not None and batches is not None):
        raise ValueError("give both data and batch_size, or batches, or none of them")
    if data is not None:
        stream, epoch = shuffled_batches(data, batch_size, seed)
        return Minibatches(stream, data, epoch)
    return None if batches is None else Minibatches(iter(batches))


def _in_its_convention(callback: Any, result: Callable[[Search], Any]) -> Callable[[Search], Any]:
    try:
        wants_result = set(signature(callback).parameters) == {"intermediate_result"}
    except ValueError:  # some built-ins have no signature
        wants_result = False
    if wants_result:
        return lambda search: callback(intermediate_result=result(search))
    return lambda search: callback(result(search).x)


def _progress_bar(stack: ExitStack, total: int) -> Callable[[Search], None]:
    from tqdm.auto import tqdm

    bar = stack.enter_context(tqdm(total=total, unit="step"))

    def show(search: Search) -> None:
        bar.set_postfix(fun=search.value, refresh=False)
        bar.update(search.nit - bar.n)

    return show
