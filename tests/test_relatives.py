"""Lamb, Lion and cautious steps, against the packages that define them."""

import jax
import jax.numpy as jnp
import lion_pytorch
import optax
import pytest
import timm.optim
import torch
from numpy.testing import assert_allclose
from table import TorchRun, gradients, noise, relative_error
from torch.testing import assert_close

import adamite.optax


def run_oracle(cls, start, stream, **options):
    weights = start.clone()
    opt = cls([weights], **options)
    for gradient in stream:
        weights.grad = gradient.clone()
        opt.step()
    return weights, opt


def problem(steps, size=300):
    return noise(size, 1, seed=5)[0].double(), list(gradients(size, steps, dtype=torch.float64))


def lamb_in_optax(start, stream, **options):
    with jax.enable_x64():
        tx, params = optax.lamb(1e-3, **options), jnp.array(start.numpy())

        def step(carry, gradient):
            updates, state = tx.update(gradient, carry[1], carry[0])
            return (optax.apply_updates(carry[0], updates), state), None

        (params, _), _ = jax.lax.scan(step, (params, tx.init(params)), torch.stack(stream).numpy())
        return torch.tensor(params.tolist(), dtype=torch.float64)


def steps_for(make):
    return 2000 if make.__name__ in ("TorchRun", "NumpyRun") else 30


@pytest.mark.parametrize("options", [{}, {"weight_decay": 0.1, "eps_root": 1e-9}], ids=str)
@pytest.mark.parametrize("scale", [0, 1])
def test_lamb_follows_optax(make, options, scale):
    start, stream = problem(steps_for(make))
    ours = make("Lamb", [scale * start], **options).run(stream)
    assert_close(ours, lamb_in_optax(scale * start, stream, **options), rtol=1e-10, atol=1e-12)


def test_lamb_with_no_update_stays_put(make):
    assert (make("Lamb", [torch.ones(4)]).run([torch.zeros(4)]) == 1).all()


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"weight_decay": 0.1, "betas": (0.8, 0.9)},
        {"weight_decay": 1e-4, "decoupled_weight_decay": True},
    ],
    ids=str,
)
def test_lion_follows_lion_pytorch(make, options):
    start, stream = problem(steps_for(make))
    theirs, _ = run_oracle(lion_pytorch.Lion, start, stream, **options)
    assert_close(make("Lion", [start], **options).run(stream), theirs, rtol=1e-10, atol=1e-12)


def test_lion_shares_checkpoints_with_lion_pytorch():
    start, stream = problem(9)
    options = {"weight_decay": 1e-4, "decoupled_weight_decay": True}
    weights, theirs = run_oracle(lion_pytorch.Lion, start, stream[:3], **options)
    ours = TorchRun("Lion", [weights], **options)
    ours.opt.load_state_dict(theirs.state_dict())
    ours.run(stream[3:6])
    assert ours.state().keys() == {"exp_avg"}
    theirs.load_state_dict(ours.save())
    for weights.grad in stream[6:]:
        theirs.step()
    assert_close(weights, run_oracle(lion_pytorch.Lion, start, stream, **options)[0])


CAUTIOUS = {
    "AdamW": (timm.optim.AdamWLegacy, {"weight_decay": 0.1}),
    "Lion": (timm.optim.Lion, {"lr": 1e-3, "weight_decay": 0.1}),
    "SGD": (timm.optim.SGDW, {"lr": 1e-6, "momentum": 0.9, "nesterov": True}),
}


@pytest.mark.parametrize("name", CAUTIOUS)
def test_cautious_steps_follow_timm(make, name):
    (start, stream), (cls, options) = problem(steps_for(make)), CAUTIOUS[name]
    theirs, _ = run_oracle(cls, start, stream, caution=True, foreach=False, **options)
    assert_close(
        make(name, [start], cautious=True, **options).run(stream), theirs, rtol=1e-9, atol=1e-11
    )


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("Adam", {}),
        ("NAdam", {}),
        ("RAdam", {}),
        ("Adamax", {}),
        ("Adopt", {}),
        ("SGD", {"momentum": 0.9}),
        ("Lion", {}),
    ],
)
def test_caution_masks_any_rules_step_and_decay(make, name, options):
    """Without decay, a step does not depend on the weights, so a plain run gives each update."""
    (weights, stream), plain = (
        problem(12),
        TorchRun(name, [torch.zeros(300).double()], lr=0.1, **options),
    )
    ours = make(
        name,
        [weights.clone()],
        lr=0.1,
        weight_decay=0.5,
        cautious=True,
        cautious_decay=True,
        **options,
    )
    for gradient in stream:
        plain.params[0].zero_()
        update = -plain.run([gradient])
        mask = (update * gradient > 0).double()
        update = update * mask / mask.mean().clamp_min(1e-3)
        weights = weights - update - 0.05 * weights * (update * weights >= 0)
    assert_close(ours.run(stream), weights)


def test_cautious_decay_inside_lambs_ratio(make):
    run = make(
        "Lamb",
        [torch.tensor([3.0, -4.0]).double()],
        lr=0.1,
        eps=0,
        weight_decay=1 / 3,
        cautious_decay=True,
    )
    update = torch.tensor([1 + 1, 1 + 0]).double()
    assert_close(run.run([torch.ones(2)]), torch.tensor([3, -4]) - 0.1 * update * 5 / 5**0.5)


@pytest.mark.parametrize(
    ("name", "options"),
    [("Lamb", {}), ("Lion", {}), ("AdamW", {"cautious": True, "cautious_decay": True})],
)
@pytest.mark.parametrize(
    ("dtype", "bits"),
    [("float32", 32), ("float32", 16), ("float32", 8), ("bfloat16", None), ("float16", 8)],
)
def test_every_format_and_front_end_tracks_float64(name, options, dtype, bits):
    start, stream = torch.ones(5000) / 8, [g + 0.5 for g in noise(5000, 200)]
    options = options | {"weight_decay": 0.1}
    exact = TorchRun(name, [start.double()], lr=0.01, **options).run(stream) - start
    ours = TorchRun(
        name, [start.to(getattr(torch, dtype), copy=True)], lr=0.01, state_bits=bits, **options
    ).run(stream)
    tx = getattr(adamite.optax, name.lower())(0.01, state_bits=bits, **options)
    params = jnp.array(start.numpy(), dtype)
    (params, _), _ = jax.lax.scan(
        lambda c, g: (tx.step(g, c[1], c[0]), None),
        (params, tx.init(params)),
        torch.stack(stream).numpy(),
    )
    for result in (ours, torch.tensor(params.astype("float32").tolist())):
        assert relative_error(result.double() - start, exact) < (1e-3 if bits == 32 else 0.02)


def test_cautious_updates_in_optax_follow_timm():
    start, stream = problem(20)
    theirs, _ = run_oracle(
        timm.optim.AdamWLegacy,
        start,
        stream,
        caution=True,
        weight_decay=1e-4,
        foreach=False,
    )
    with jax.enable_x64():
        tx, params = adamite.optax.adamw(1e-3, cautious=True), jnp.array(start.numpy())
        state = tx.init(params)
        for gradient in stream:
            updates, state = tx.update(gradient.numpy(), state, params)
            params = optax.apply_updates(params, updates)
    assert_allclose(params, theirs, rtol=1e-10)


def test_caution_needs_a_momentum(fused):
    with pytest.raises(ValueError, match="require a momentum"):
        fused("SGD", [torch.zeros(1)], cautious=True)
    run = fused("Adagrad", [torch.zeros(1)])
    run.opt.param_groups[0]["cautious"] = True
    with pytest.raises(ValueError, match="no first moment"):
        run.step(torch.ones(1))
