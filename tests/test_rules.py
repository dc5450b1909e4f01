"""Each rule against an independent oracle."""

import inspect
import math

import numpy as np
import pytest
import torch
from table import CONFIGS, Oracle, each, gradients, noise, relative_error
from torch.testing import assert_close

import adamite
import adamite.torch
from adamite.core.options import OWN

TORCH_NAMES = [*dict(CONFIGS), "SparseAdam"]


@pytest.fixture
def _float64_scalars():
    """torch's NAdam keeps its product of momenta in the default dtype."""
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)


@each(CONFIGS)
@pytest.mark.usefixtures("_float64_scalars")
def test_five_thousand_steps_follow_torch(fast, name, options):
    if name in ("Adamax", "RMSprop"):
        # Coupled decay makes these chaotic where gradients are tiny: any last bit grows.
        options = options | {"weight_decay": 0}
    start = torch.randn(301, dtype=torch.float32)
    stream = list(gradients(301, 5000))
    exact = Oracle(name, [start.double()], **options).run(stream)
    ours = fast(name, [start.double()], **options).run(stream)
    assert_close(ours, exact, rtol=1e-12, atol=1e-12)

    def error(run):
        weights = run(name, [start.clone()], **options).run(stream)
        return ((weights - exact) / (1 + exact.abs())).norm()

    assert error(fast) <= 2 * error(Oracle)


@each(CONFIGS)
@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
@pytest.mark.usefixtures("_float64_scalars")
def test_weights_and_state_match_torch(make, name, options, dtype):
    start = [torch.randn(shape, dtype=dtype) for shape in [(5, 7), (), (0, 2), (300,)]]
    ours, exact = (run(name, [p.clone() for p in start], **options) for run in (make, Oracle))
    for step in range(12):
        grads = [None if (step + k) % 5 == 0 else torch.randn_like(p) for k, p in enumerate(start)]
        ours.step(*grads)
        exact.step(*grads)
    assert_close(ours.params, exact.params, rtol=1e-12, atol=1e-12)
    for index in range(len(start)):
        expected = exact.state(index)
        actual = {key: ours.state(index)[key] for key in expected}
        assert_close(actual, expected, rtol=1e-12, atol=1e-12)
        # Dampening needs to know the first step, which torch tells from a missing buffer.
        extra = {"step"} if "dampening" in options else set()
        assert ours.state(index).keys() == expected.keys() | extra


def test_adopt_follows_optax(fused):
    import jax
    import optax

    start, stream = torch.randn(200).double(), list(gradients(200, 3000, dtype=torch.float64))
    with jax.enable_x64():
        tx = optax.contrib.adopt(1e-3)

        def step(carry, gradient):
            update, state = tx.update(gradient, carry[1])
            return (carry[0] + update, state), None

        weights = jax.numpy.array(start.numpy())
        (exact, _), _ = jax.lax.scan(step, (weights, tx.init(weights)), torch.stack(stream).numpy())
    # optax takes the clip's fourth root in float32.
    assert_close(
        fused("Adopt", [start]).run(stream), torch.tensor(np.array(exact)), rtol=0, atol=1e-8
    )


def test_adopt_by_hand(make):
    run = make("Adopt", [torch.zeros(1).double()], lr=0.5)
    assert run.run([torch.tensor([2.0])]) == 0
    assert run.run([torch.tensor([1.0])]).item() == pytest.approx(-0.5 * 0.1 * 0.5, rel=1e-12)


@pytest.mark.parametrize(("eps", "eps_root"), [(1e-8, 0), (0, 1e-8), (1e-6, 1e-10)])
def test_both_placements_of_epsilon(make, eps, eps_root):
    w = m = v = 0.0
    stream = [1e-5, -3e-5, 2e-6]
    for t, g in enumerate(stream, 1):
        m, v = 0.9 * m + 0.1 * g, 0.999 * v + 0.001 * g * g
        w -= 1e-3 * m / (1 - 0.9**t) / (math.sqrt(v / (1 - 0.999**t) + eps_root) + eps)
    run = make("Adam", [torch.zeros(()).double()], eps=eps, eps_root=eps_root)
    assert run.run(torch.tensor(stream, dtype=torch.float64)).item() == pytest.approx(w, rel=1e-12)


@pytest.mark.parametrize("name", TORCH_NAMES)
def test_signatures_and_defaults_are_torchs(name):
    def described(cls):
        named = inspect.signature(cls).parameters.values()
        return [(p.name, p.kind, p.default) for p in named if p.name not in OWN]

    theirs = getattr(torch.optim, name)
    assert described(getattr(adamite.torch, name)) == described(theirs)
    torch_only = ("foreach", "fused", "capturable", "differentiable")
    assert described(getattr(adamite, name)) == [
        p for p in described(theirs) if p[0] not in torch_only
    ]
    params = [torch.zeros(1)]
    assert getattr(adamite.torch, name)(params).defaults == theirs(params).defaults


@pytest.mark.parametrize("name", ["Adam", "Adopt", "RMSprop", "Adagrad", "NAdam", "RAdam"])
@pytest.mark.parametrize(("dtype", "huge"), [(torch.float32, 1e21), (torch.float64, 1e200)])
def test_one_huge_gradient_leaves_state_finite(make, name, dtype, huge):
    run = make(name, [torch.zeros(3, dtype=dtype)])
    run.run([torch.full((3,), g, dtype=dtype) for g in (huge, 1.0, -huge, 1.0)])
    assert all(value.isfinite().all() for value in (*run.params, *run.state().values()))


def test_a_huge_gradient_takes_an_ordinary_step(make):
    weights = make("Adam", [torch.zeros(2)]).run([torch.tensor([1e21, -3e38])])
    assert_close(weights, torch.tensor([-1e-3, 1e-3]))


@each(CONFIGS)
def test_nan_reaches_only_its_own_element(make, name, options):
    stream = noise(100, 3)
    clean = make(name, [torch.ones(100)], **options).run(stream)
    stream[1][17] = math.nan
    spoiled = make(name, [torch.ones(100)], **options).run(stream)
    assert spoiled[17].isnan()
    spoiled[17] = clean[17]
    assert torch.equal(spoiled, clean)


def test_momentum_reaches_zero_and_the_process_keeps_subnormals(fast):
    run = fast("Adam", [torch.zeros(40)])
    run.run([torch.ones(40)] + [torch.zeros(40)] * 1200)
    assert not run.state()["exp_avg"].any()
    assert np.float32(1e-38) / np.float32(8) > 0


def test_the_count_goes_past_two_to_the_24(make):
    run = make("Adam", [torch.zeros(1)])
    run.step(torch.ones(1))
    next(iter(run.opt.state.values()))["step"][...] = 2**24
    run.step(torch.ones(1))
    assert run.state()["step"].item() == 2**24 + 1


def test_an_integer_beta_is_accepted_and_exact(make):
    run = make("Adam", [torch.zeros(1)], betas=(0, 0.99))
    run.run([torch.tensor([1e4]), torch.tensor([1e-9])])
    assert run.state()["exp_avg"] == torch.tensor(1e-9)


def test_an_infinite_weight_stays_infinite(make):
    for name in ("Adam", "AdamW"):
        assert make(name, [torch.tensor([-math.inf])]).run([torch.zeros(1)]) == -math.inf


def test_centered_rmsprop_survives_a_constant_gradient(fused):
    run = fused("RMSprop", [torch.zeros(64)], centered=True, alpha=0.9)
    assert run.run([torch.rand(64) + 0.5] * 500).isfinite().all()


def test_small_decay_is_not_rounded_away(fused):
    weights = fused("AdamW", [torch.full((1,), 1.9)], lr=1e-3, weight_decay=1e-2)
    exact = torch.tensor([1.9 * (1 - 1e-5) ** 2000], dtype=torch.float64)
    assert relative_error(weights.run([torch.zeros(1)] * 2000), exact) < 1e-5
