"""What the compact formats cost in accuracy."""

from functools import partial

import torch

from adamite.torch import Adam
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
