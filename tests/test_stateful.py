"""Random sequences of all that users do, beside torch.optim, with guard cells round each tensor.

For a long run: `pytest tests/test_stateful.py --hypothesis-profile=long`.
"""

import io
import warnings
from collections import deque
from copy import deepcopy

import torch
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule
from table import CONFIGS, interrupted_at
from torch.optim import lr_scheduler
from torch.testing import assert_close

import adamite.torch

GUARD = 123
SHAPES = st.lists(st.integers(0, 9), max_size=3) | st.sampled_from([[33, 40], [257]])
SEEDS = st.integers(0, 2**16)
FRACTIONS = st.sampled_from([0.0, 0.1, 1 / 3, 0.9, 1.0])
SCHEDULERS = {
    "linear": lambda o, n, a, b: lr_scheduler.LinearLR(o, a or 1.0, b, n),
    "polynomial": lambda o, n, a, b: lr_scheduler.PolynomialLR(o, n, 1 + a),
    "cosine": lambda o, n, a, b: lr_scheduler.CosineAnnealingLR(o, n, a / 1000),
    "restarts": lambda o, n, a, b: lr_scheduler.CosineAnnealingWarmRestarts(o, n // 2),
    "exponential": lambda o, n, a, b: lr_scheduler.ExponentialLR(o, a),
    "lambda": lambda o, n, a, b: lr_scheduler.LambdaLR(o, lambda t: a - b * t / n),
    "cyclic": lambda o, n, a, b: lr_scheduler.CyclicLR(
        o, 0, 0.01, n // 2, cycle_momentum=_cycles(o), base_momentum=0.8 * a
    ),
    "one cycle": lambda o, n, a, b: lr_scheduler.OneCycleLR(
        o, 0.01, n, None, None, 0.4, "linear", _cycles(o), 0.8 * a, 0.9, three_phase=b == 0.1
    ),
}


def _cycles(opt):
    # torch's RMSprop fails if its momentum starts late.
    return "betas" in opt.defaults or isinstance(opt, torch.optim.SGD)


class Pair(RuleBasedStateMachine):
    dtype = torch.float64

    def guarded(self, values, seed):
        """A copy of `values` in a random layout, amid cells that must not change."""
        rng = torch.Generator().manual_seed(seed)
        strides, extent = [0] * values.dim(), 1
        for dim in torch.randperm(values.dim(), generator=rng).tolist():
            strides[dim] = extent * (1 + (torch.rand((), generator=rng).item() < 0.2))
            extent = strides[dim] * max(values.shape[dim], 1)
        memory = torch.full((extent + 130,), GUARD, dtype=values.dtype)
        outside = torch.ones(len(memory), dtype=torch.bool)
        outside.as_strided(values.shape, strides, 65).fill_(False)
        self.guards = [*self.guards[-40:], (memory, outside)]
        return memory.as_strided(values.shape, strides, 65).copy_(values)

    def new_parameters(self, shapes, seed):
        torch.manual_seed(seed)
        # The optimizer treats parameters with one shape and layout in bulk.
        theirs = [self.random(shape) for shape in shapes * (1 + seed % 3)]
        ours = [
            self.guarded(p.to(self.dtype), seed + k % len(shapes)) for k, p in enumerate(theirs)
        ]
        self.pairs += zip(ours, theirs, strict=True)
        return ours, theirs

    def random(self, shape):
        return torch.randn(shape, dtype=torch.float64).to(self.dtype).double()

    def pick(self, seed):
        return self.pairs[seed % len(self.pairs)]

    @initialize(
        config=st.sampled_from(CONFIGS), shapes=st.lists(SHAPES, min_size=1, max_size=4), seed=SEEDS
    )
    def start(self, config, shapes, seed):
        self.guards, self.pairs, (name, options) = [], [], config
        ours, theirs = self.new_parameters(shapes, seed)
        self.ours = getattr(adamite.torch, name)(ours, **options)
        self.theirs = getattr(torch.optim, name)(theirs, **options)

    @rule(seed=SEEDS, count=st.integers(1, 3), vary=st.booleans())
    def step(self, seed, count, vary):
        torch.manual_seed(seed)
        for _ in range(count):
            for ours, theirs in self.pairs:
                kind = torch.randint(6, ()).item() if vary else 0
                theirs.grad = None if kind == 1 else self.random(theirs.shape)
                if kind == 2 and theirs.dim():
                    ours.grad = theirs.grad.relu_().to(self.dtype).to_sparse()
                else:
                    ours.grad = (
                        None if kind == 1 else self.guarded(theirs.grad.to(self.dtype), seed * vary)
                    )
            self.ours.step()
            self.theirs.step()

    @rule(seed=SEEDS)
    def move_weights(self, seed):
        ours, _ = self.pick(seed)
        ours.data = self.guarded(ours, seed)

    @rule(seed=SEEDS)
    def move_state(self, seed):
        entry = self.ours.state.get(self.pick(seed)[0], {})
        entry.update({key: self.guarded(value, seed) for key, value in entry.items()})

    @rule(seed=SEEDS, shape=SHAPES)
    def reshape_and_reset(self, seed, shape):
        values = self.random(shape)
        for opt, parameter in zip((self.ours, self.theirs), self.pick(seed), strict=True):
            parameter.grad, parameter.data = None, self.guarded(values.to(parameter.dtype), seed)
            opt.state.pop(parameter, None)

    @rule(shapes=st.lists(SHAPES, max_size=2), seed=SEEDS)
    def add_group(self, shapes, seed):
        for opt, params in zip(
            (self.ours, self.theirs), self.new_parameters(shapes, seed), strict=True
        ):
            opt.add_param_group({"params": params, "lr": 0.02})

    @rule(
        seed=SEEDS,
        change=st.sampled_from(
            [
                ("lr", 0.0),
                ("lr", 0.03),
                ("weight_decay", 0),
                ("weight_decay", 0.2),
                ("maximize", True),
                ("betas", (0.5, 0.9)),
                ("eps", 0.1),
            ]
        ),
    )
    def change_option(self, seed, change):
        for opt in (self.ours, self.theirs):
            group = opt.param_groups[seed % len(opt.param_groups)]
            if change[0] in group:
                group.update([change])

    @rule(
        kind=st.sampled_from(list(SCHEDULERS)),
        steps=st.integers(6, 12),
        a=FRACTIONS,
        b=FRACTIONS,
        seed=SEEDS,
    )
    def schedule_to_the_end(self, kind, steps, a, b, seed):
        for group in (*self.ours.param_groups, *self.theirs.param_groups):
            for key in ("initial_lr", "max_lr", "min_lr"):
                group.pop(key, None)
        with warnings.catch_warnings(action="ignore"):
            schedules = [SCHEDULERS[kind](opt, steps, a, b) for opt in (self.ours, self.theirs)]
            for step in range(steps):
                self.step(seed + step, 1, False)
                for schedule in schedules:
                    schedule.step()
                self.compare()

    @rule(
        seed=SEEDS, edit=st.sampled_from(["zero", "assign", "scale", "new dict", "note", "clear"])
    )
    def edit_state(self, seed, edit):
        keys = self.theirs.state.get(self.pick(seed)[1], {}).keys() - {"step", "mu_product", "note"}
        for opt, parameter in zip((self.ours, self.theirs), self.pick(seed), strict=True):
            entry = opt.state[parameter]
            if edit == "clear":
                entry.clear()
            elif edit == "new dict":
                opt.state[parameter] = dict(entry)
            elif edit == "note" and keys:
                entry["note"] = parameter.clone()
            for key in keys:
                if edit == "zero":
                    entry[key].zero_()
                elif edit == "assign":
                    entry[key] = torch.zeros_like(parameter)
                elif edit == "scale":
                    entry[key] = (
                        entry[key] / 4 if key in ("exp_avg", "momentum_buffer") else entry[key]
                    )

    @rule(seed=SEEDS, grow=st.booleans())
    def resize(self, seed, grow):
        def resized(x):
            return torch.cat([x, x[:2]]) if grow else x[1:].clone()

        if self.pick(seed)[0].dim():
            keys = self.theirs.state.get(self.pick(seed)[1], {}).keys() - {"step", "mu_product"}
            for opt, parameter in zip((self.ours, self.theirs), self.pick(seed), strict=True):
                parameter.grad, parameter.data = None, resized(parameter.data)
                opt.state[parameter].update({k: resized(opt.state[parameter][k]) for k in keys})

    @rule(seed=SEEDS, container=st.sampled_from([list, tuple, deque]))
    def change_container(self, seed, container):
        group = self.ours.param_groups[seed % len(self.ours.param_groups)]
        group["params"] = container(group["params"])

    @rule(
        direction=st.sampled_from(["own", "to torch", "from torch", "through torch"]),
        line=st.none() | st.integers(0, 900),
    )
    def save_and_load(self, direction, line):
        file = io.BytesIO()
        torch.save(
            deepcopy((self.theirs if direction == "from torch" else self.ours).state_dict()), file
        )
        file.seek(0)
        saved = torch.load(file)
        if direction == "to torch":
            if self.dtype == torch.float64:
                self.theirs.load_state_dict(saved)
            return
        if direction == "through torch" and self.dtype != torch.float16:  # it would flush v
            stock = type(self.theirs)(
                [{"params": list(g["params"])} for g in self.ours.param_groups]
            )
            stock.load_state_dict(saved)
            saved = stock.state_dict()
        # Both states are of this moment, so either outcome must go on as torch does.
        interrupted_at(10**9 if line is None else line, lambda: self.ours.load_state_dict(saved))

    def compare(self):
        for ours, theirs in self.pairs:
            # torch's NAdam keeps one of its scalars in float32.
            tolerance = 1e-6 if isinstance(self.theirs, torch.optim.NAdam) else 1e-9
            assert_close(ours, theirs, rtol=tolerance, atol=tolerance)

    @invariant()
    def weights_agree_and_guards_stand(self):
        self.compare()
        assert all((memory[outside] == GUARD).all() for memory, outside in self.guards)


class BFloat16Pair(Pair):
    """Ours are half precision. Their error may be a spacing, and a share of the way travelled."""

    dtype = torch.bfloat16

    def step(self, seed, count, vary):
        for index in range(count):
            before = [theirs.clone() for _, theirs in self.pairs]
            super().step(seed + index, 1, vary)
            moves = [
                (x - p).abs().max()
                for x, (_, p) in zip(before, self.pairs, strict=True)
                if p.numel()
            ]
            self.travelled += float(max(moves, default=0))

    step, travelled = rule(seed=SEEDS, count=st.integers(1, 3), vary=st.booleans())(step), 0.0

    def compare(self):
        spacing = torch.finfo(self.dtype).eps
        for ours, theirs in self.pairs:
            assert_close(ours.double(), theirs, rtol=2 * spacing, atol=0.1 * self.travelled + 1e-6)


class Float16Pair(BFloat16Pair):
    dtype = torch.float16


TestBesideTorch, TestBFloat16, TestFloat16 = (
    Pair.TestCase,
    BFloat16Pair.TestCase,
    Float16Pair.TestCase,
)
TestBesideTorch.settings = TestBFloat16.settings = TestFloat16.settings = settings(
    stateful_step_count=30
)
