"""Random sequences of all that users do, beside torch.optim, with guard cells round each tensor.

For a long run: `pytest tests/test_stateful.py --hypothesis-profile=long`.
"""

import io
from copy import deepcopy

import torch
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule
from table import CONFIGS
from torch.testing import assert_close

import adamite.torch

GUARD = 12345.0
SHAPES = st.lists(st.integers(0, 9), max_size=3) | st.sampled_from([[33, 40], [257]])
SEEDS = st.integers(0, 2**16)


class Pair(RuleBasedStateMachine):
    def guarded(self, values, seed):
        """A copy of `values` in a random layout, amid cells that must not change."""
        rng = torch.Generator().manual_seed(seed)
        strides, extent = [0] * values.dim(), 1
        for dim in torch.randperm(values.dim(), generator=rng).tolist():
            strides[dim] = extent * (1 + (torch.rand((), generator=rng).item() < 0.2))
            extent = strides[dim] * max(values.shape[dim], 1)
        memory = torch.full((extent + 130,), GUARD, dtype=torch.float64)
        outside = torch.ones(len(memory), dtype=torch.bool)
        outside.as_strided(values.shape, strides, 65).fill_(False)
        self.guards = [*self.guards[-40:], (memory, outside)]
        return memory.as_strided(values.shape, strides, 65).copy_(values)

    def new_parameters(self, shapes, seed):
        torch.manual_seed(seed)
        # The optimizer treats parameters with one shape and layout in bulk.
        theirs = [torch.randn(shape, dtype=torch.float64) for shape in shapes * (1 + seed % 3)]
        ours = [self.guarded(p, seed + k % len(shapes)) for k, p in enumerate(theirs)]
        self.pairs += zip(ours, theirs, strict=True)
        return ours, theirs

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
                theirs.grad = None if kind == 1 else torch.randn(theirs.shape, dtype=torch.float64)
                if kind == 2 and theirs.dim():
                    ours.grad = theirs.grad.relu_().to_sparse()
                else:
                    ours.grad = None if kind == 1 else self.guarded(theirs.grad, seed * vary)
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
        values = torch.randn(shape, dtype=torch.float64)
        for opt, parameter in zip((self.ours, self.theirs), self.pick(seed), strict=True):
            parameter.grad, parameter.data = None, self.guarded(values, seed)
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

    @rule(direction=st.sampled_from(["own", "to torch", "from torch"]))
    def save_and_load(self, direction):
        file = io.BytesIO()
        torch.save(
            deepcopy((self.theirs if direction == "from torch" else self.ours).state_dict()), file
        )
        file.seek(0)
        (self.theirs if direction == "to torch" else self.ours).load_state_dict(torch.load(file))

    @invariant()
    def weights_agree_and_guards_stand(self):
        for ours, theirs in self.pairs:
            # torch's NAdam keeps one of its scalars in float32.
            tolerance = 1e-6 if isinstance(self.theirs, torch.optim.NAdam) else 1e-9
            assert_close(ours, theirs, rtol=tolerance, atol=tolerance)
        assert all((memory[outside] == GUARD).all() for memory, outside in self.guards)


TestBesideTorch = Pair.TestCase
TestBesideTorch.settings = settings(stateful_step_count=30)
