"""What the compact formats cost in accuracy."""

from functools import partial

import numpy as np
import torch

from adamite.torch import Adam, AdamW
from benchmarks import problems


def step_error():
    """‖step - float32 Adam's‖ / ‖float32 Adam's‖, on the gradients of 2,000 real steps."""
    import bitsandbytes
    import torchao.optim

    formats = {
        "float32": Adam,
        "16-bit": partial(Adam, state_bits=16),
        "8-bit": partial(Adam, state_bits=8),
        "bitsandbytes": bitsandbytes.optim.Adam8bit,
        "4-bit": partial(Adam, state_bits=4),
        "torchao 4-bit": torchao.optim.Adam4bit,
    }
    for build in (problems.transformer, problems.relu_network):
        model, batch_loss, _ = build(0)
        trainer = torch.optim.AdamW(model.parameters(), 3e-3, fused=True)
        # All these libraries keep smaller tensors in 32 bits, which would flatter them.
        large = [p for p in model.parameters() if p.numel() >= 4096]
        steps = {name: [torch.zeros_like(p) for p in large] for name in formats}
        optimizers = {name: make(steps[name], lr=1.0) for name, make in formats.items()}
        squares = dict.fromkeys(formats, 0.0)
        for _ in range(2000):
            trainer.zero_grad()
            batch_loss().backward()
            for name, optimizer in optimizers.items():
                for step, parameter in zip(steps[name], large, strict=True):
                    step.zero_().grad = parameter.grad
                optimizer.step()
                for step, exact in zip(steps[name], steps["float32"], strict=True):
                    squares[name] += float(
                        (exact if step is exact else step - exact).square().sum()
                    )
            trainer.step()
        size = squares.pop("float32")
        errors = "; ".join(f"{name} {(error / size) ** 0.5:.2%}" for name, error in squares.items())
        idle = float((large[0].grad == 0).all(1).float().mean())
        print(f"{build.__name__}: {errors}. Idle rows in its first layer: {idle:.0%}", flush=True)


def final_loss():
    """Validation loss after 1,500 AdamW steps, for three seeds."""
    formats = {
        "float32": (torch.float32, {}),
        "16-bit state": (torch.float32, {"state_bits": 16}),
        "8-bit state": (torch.float32, {"state_bits": 8}),
        "bfloat16": (torch.bfloat16, {}),
        "bfloat16, 8-bit, no residual": (torch.bfloat16, {"state_bits": 8, "residual_bits": 0}),
    }
    for build in (problems.transformer, problems.cnn):
        for name, (dtype, options) in formats.items():
            losses = []
            for seed in range(3):
                model, batch_loss, validation_loss = build(seed)
                opt = AdamW(model.to(dtype).parameters(), 3e-3, **options)
                schedule = torch.optim.lr_scheduler.CosineAnnealingLR(opt, 1500)
                for _ in range(1500):
                    batch_loss().backward()
                    opt.step()
                    opt.zero_grad()
                    schedule.step()
                losses.append(validation_loss())
            each = " ".join(f"{loss:.4f}" for loss in losses)
            print(f"{build.__name__}, {name}: mean {np.mean(losses):.4f} ({each})", flush=True)
