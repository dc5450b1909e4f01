"""The validation loss that each format reaches, each at its own best rate."""

from functools import cache, partial
from statistics import mean

import torch

import adamite.torch
from benchmarks import problems


class NoisyAdamW(torch.optim.AdamW):
    """A control. If noise lowers a problem's loss, the problem cannot tell formats apart."""

    @torch.no_grad()
    def step(self):
        params = self.param_groups[0]["params"]
        before = [p.clone() for p in params]
        super().step()
        for p, old in zip(params, before, strict=True):
            p += 2 * (p - old) * torch.randn_like(p)


def _contenders():
    """Each one's weights, optimizer, and first rate as a multiple of AdamW's."""
    ours, theirs = adamite.torch.AdamW, partial(torch.optim.AdamW, fused=True)
    return {
        "torch.optim, float32": (torch.float32, theirs, 1),
        "the same, with noise": (torch.float32, partial(NoisyAdamW, fused=True), 1),
        "8-bit state": (torch.float32, partial(ours, state_bits=8), 1),
        "4-bit state": (torch.float32, partial(ours, state_bits=4), 1),
        "Adafactor": (torch.float32, adamite.torch.Adafactor, 8),
        "torch.optim, bfloat16": (torch.bfloat16, theirs, 1),
        "bfloat16": (torch.bfloat16, ours, 1),
        "bfloat16, 4-bit, no residual": (
            torch.bfloat16,
            partial(ours, state_bits=4, residual_bits=0),
            1,
        ),
    }


def _train(build, steps, dtype, make, rate, seed):
    model, batch_loss, validation_loss = build(seed)
    opt = make(model.to(dtype).parameters(), lr=rate)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        opt, lambda step: min((step + 1) / (steps // 20), 1 - step / steps)
    )
    for _ in range(steps):
        batch_loss().backward()
        opt.step()
        opt.zero_grad()
        schedule.step()
    return validation_loss()


def _best_rate(loss, rate):
    """Doubles or halves it while the loss falls."""
    for factor in (2, 0.5):
        while loss(rate * factor) < loss(rate):
            rate *= factor
    return rate


def _compare(build, steps, first_rate):
    for name, (dtype, make, multiple) in _contenders().items():
        loss = cache(partial(_train, build, steps, dtype, make))
        rate = _best_rate(lambda rate, loss=loss: loss(rate, 0), first_rate * multiple)
        losses = [loss(rate, seed) for seed in range(3)]
        each = " ".join(f"{x:.4f}" for x in losses)
        print(f"{name}: lr {rate:.2g}, mean {mean(losses):.4f} ({each})", flush=True)


def from_scratch():
    """A byte-level language model after 1,000 steps: the rate from one seed, the loss of three."""
    _compare(problems.from_scratch, 1000, 0.016)


def fine_tuning():
    """distilgpt2 after 40 steps: the rate from one seed, the loss of three."""
    _compare(problems.fine_tuning, 40, 1e-4)
