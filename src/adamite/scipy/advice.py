"""What to try after a run that has not converged."""

from collections.abc import Iterator

from adamite.scipy.search import BAD_VALUE, OUT_OF_STEPS, Search


def advice(search: Search, status: int, sign: float, is_noisy: bool) -> Iterator[str]:
    """`sign` is -1 if the run maximized."""
    if status == BAD_VALUE.status and not search.nit:
        yield "Try an x0 at which fun and its gradient are finite."
    elif status == BAD_VALUE.status:
        yield "Try bounds that keep x where fun is finite."
        yield from ["Or try a smaller lr."] * (not search.own_rates)
    if status != OUT_OF_STEPS.status:
        return
    if is_noisy or search.batches:
        yield "No test can pass amid noise, so x may be good. To refine it, try a larger maxiter"
        yield "or batch_size." if search.batches else "or a less noisy function."
    elif sign * search.value < sign * search.earlier_value:
        yield "The value was still improving: try a larger maxiter. If fun is smooth, L-BFGS-B or"
        yield "least_squares will be faster, above all where variables are strongly correlated."
    else:
        yield "The value has stopped improving: check that jac is right, or try a larger gtol."
    if not search.own_rates:
        yield "Or give no lr and no rule, so that each variable finds its own rate."
