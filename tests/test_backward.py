"""Stepping during backward."""

import gc

import pytest
import torch
from table import ONE_OF_EACH, assert_same, each
from torch import nn

import adamite.torch


def _model():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(70, 70), nn.Tanh(), nn.Linear(70, 70), nn.Linear(70, 70))
    model[2].weight = model[0].weight
    return model


@each(ONE_OF_EACH)
@pytest.mark.parametrize("micro_batches", [1, 2])
@pytest.mark.filterwarnings("error")
def test_it_equals_stepping_afterwards(name, options, micro_batches):
    results = []
    for early in (True, False):
        model = _model()
        opt = getattr(adamite.torch, name)(model.parameters(), state_bits=8, **options)
        schedule = torch.optim.lr_scheduler.ExponentialLR(opt, 0.5)
        if early:
            opt.step_in_backward(micro_batches)
        for step in range(4):
            for micro_batch in range(micro_batches):
                # The last layer is left out of some passes.
                layers = model[:3] if (step + micro_batch) % 3 == 1 else model
                layers(torch.randn(5, 70)).square().mean().backward()
            assert (model[0].weight.grad is None) == early
            opt.step()
            opt.zero_grad()
            schedule.step()
            if step == 1:
                opt.load_state_dict(opt.state_dict())
        results.append(list(model.parameters()))
    assert_same(*results)


def test_gradients_are_freed_as_backward_goes():
    model, alive = nn.Sequential(*(nn.Linear(4, 4, bias=False) for _ in range(5))), []
    opt = adamite.torch.Adam(model.parameters())
    opt.step_in_backward()
    for layer in model:
        layer.weight.register_hook(
            lambda _: alive.append(sum(x.weight.grad is not None for x in model))
        )
    model(torch.ones(4)).sum().backward()
    assert alive == [0] * 5


def test_an_unannounced_micro_batch_raises_rather_than_steps_twice():
    weights = nn.Parameter(torch.zeros(1))
    opt = adamite.torch.SGD([weights], lr=1.0)
    opt.step_in_backward()
    weights.sum().backward()
    with pytest.raises(RuntimeError, match="micro_batches"):
        weights.sum().backward()
    assert weights == -1


@pytest.mark.parametrize(
    "option", [{"max_grad_norm": 1.0}, {"skip_nonfinite": True}, {"differentiable": True}]
)
def test_whole_step_options_are_refused(option):
    with pytest.raises(ValueError, match=next(iter(option))):
        adamite.torch.Adam(_model().parameters(), **option).step_in_backward()


def test_added_groups_join_and_removal_ends_it():
    a, b = nn.Parameter(torch.zeros(1)), nn.Parameter(torch.zeros(1))
    opt = adamite.torch.SGD([a], lr=1.0)
    handle = opt.step_in_backward()
    opt.add_param_group({"params": b, "lr": 2.0})
    (a + b).backward()
    opt.step()
    handle.remove()
    (a + b).backward()
    assert (a, b, a.grad, b.grad) == (-1, -2, 1, 1)


def test_a_dropped_optimizer_stops_stepping():
    weights = nn.Parameter(torch.zeros(1))
    adamite.torch.SGD([weights], lr=1.0).step_in_backward()
    gc.collect()
    weights.sum().backward()
    assert (weights, weights.grad) == (0, 1)
