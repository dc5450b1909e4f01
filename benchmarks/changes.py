"""Steps between which something changes, beside torch's default mode."""

from itertools import count

import torch

import adamite.torch
from benchmarks.timing import Contender, race, report


def _model(cls, tensors, **options):
    params = [torch.nn.Parameter(torch.randn(301)) for _ in range(tensors)]
    return params, [torch.randn(301) for _ in params], cls(params, **options)


def _few(module, name, tensors, some):
    """A different few have a gradient at each step. It is their first until all have had one."""
    params, grads, opt = _model(getattr(module, name), tensors)
    starts, chosen = count(0, some), []

    def before():
        start = next(starts) % tensors
        chosen[:] = range(start, start + some)
        for k in chosen:
            params[k].grad = grads[k]

    def after():
        for k in chosen:
            params[k].grad = None

    return Contender(opt.step, before, after)


def _all(module, change, clips=False):
    ours = module is adamite.torch
    params, grads, opt = _model(
        module.AdamW, 300, **{"max_grad_norm": 1.0} if ours and clips else {}
    )
    steps = count()

    def before():
        for parameter, gradient in zip(params, grads, strict=True):
            parameter.grad = gradient.clone()
        change(opt, params, next(steps))

    def clip_and_step():
        torch.nn.utils.clip_grad_norm_(params, opt.param_groups[0]["max_grad_norm"])
        opt.step()

    return Contender(clip_and_step if clips and not ours else opt.step, before)


def _keep_copies(opt, params, step):
    for parameter in params if step else ():
        opt.state[parameter]["old"] = parameter.detach().clone()


def _new_limit(opt, params, step):
    opt.param_groups[0]["max_grad_norm"] = 1 + 1 / (1 + step)


def _new_data(opt, params, step):
    params[step % 300].data = params[step % 300].data.clone()


def _gains(module):
    params, grads, opt = _model(module.AdamW, 1000)
    for parameter, gradient in zip(params, grads, strict=True):
        parameter.grad = gradient
    opt.step()

    def by_hand(parameter):
        state, (beta1, beta2) = opt.state[parameter], opt.param_groups[0]["betas"]
        step = state["step"].item()
        root = (state["exp_avg_sq"] / (1 - beta2**step)).sqrt()
        return torch.where(root == 0, 0, state["exp_avg"] / (1 - beta1**step) / root)

    gain = getattr(opt, "local_gain", by_hand)
    return Contender(lambda: [gain(parameter) for parameter in params])


def changes():
    """Gradients that come and go, and state, options and weights that the user replaces."""
    cases = {
        "SGD, a different 20 of 2,000": lambda m: _few(m, "SGD", 2000, 20),
        "AdamW, first gradients for 5 of 20,000": lambda m: _few(m, "AdamW", 20_000, 5),
        "AdamW, the user's own new state in each of 300": lambda m: _all(m, _keep_copies),
        "AdamW, a new max_grad_norm, 300 small": lambda m: _all(m, _new_limit, clips=True),
        "AdamW, new data for one of 300": lambda m: _all(m, _new_data),
        "local_gain for each of 1,000": _gains,
    }
    for title, make in cases.items():
        report(title, race({"adamite": make(adamite.torch), "torch": make(torch.optim)}))
