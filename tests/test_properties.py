"""Seeded property tests."""

import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st
from table import RUNS, Oracle, TorchRun, present, sparse
from torch.testing import assert_close

from adamite.engines.portable.frame import Frame
from adamite.formats.base import decode_slots, encode_slots
from adamite.formats.blocks import Blocks
from adamite.formats.floats import Floats
from adamite.numpy.host import HOST as xp
from adamite.ops import Slot
from adamite.program import noise_at


@given(
    shape=st.lists(st.integers(1, 23), min_size=1, max_size=4),
    dtype=st.sampled_from([torch.float32, torch.float64, torch.bfloat16]),
    bits=st.sampled_from([None, 8]),
    front_end=st.sampled_from(["torch", "numpy"]),
    data=st.data(),
)
def test_guard_cells_survive(shape, dtype, bits, front_end, data):
    def view_in_guards():
        order = data.draw(st.permutations(range(len(shape))))
        steps = [data.draw(st.integers(1, 2)) for _ in shape]
        margin = data.draw(st.integers(0, 1))
        room = torch.full([shape[d] * steps[d] + 2 * margin for d in order], 7.0, dtype=dtype)
        flat = torch.cat([room.new_full((300,), 7), room.flatten(), room.new_full((300,), 7)])
        room = flat[300:-300].view(room.shape).permute(*np.argsort(order))
        cut = tuple(slice(margin, margin + n * k, k) for n, k in zip(shape, steps, strict=True))
        return flat, room[cut]

    (memory, weights), (_, gradient) = view_in_guards(), view_in_guards()
    signs = torch.randn(shape).sign()
    weights.zero_()
    gradient.copy_(signs)
    RUNS[front_end]("Adam", [weights], lr=0.125, state_bits=bits).step(gradient)
    assert_close(weights, (-0.125 * signs).to(dtype))
    weights.fill_(7)
    assert (memory == 7).all()


@given(
    shape=st.lists(st.integers(1, 40), min_size=1, max_size=3),
    lazy=st.booleans(),
    options=st.sampled_from([{}, {"ema_decay": 0.5}, {"state_bits": 8}]),
    dtype=st.sampled_from([torch.float32, torch.complex64]),
    data=st.data(),
)
def test_any_layout_and_number_of_dense_dimensions(shape, lazy, options, dtype, data):
    order = data.draw(st.permutations(range(len(shape))))
    weights = torch.empty_permuted(shape, order, dtype=dtype).normal_()
    if data.draw(st.booleans()):
        weights = torch.cat([weights, weights], -1)[..., ::2]
    leading, entries = data.draw(st.integers(1, len(shape))), data.draw(st.integers(0, 50))
    start, gradient = weights.clone(), sparse(shape, entries, leading, dtype)
    TorchRun("AdamW", [weights], lr=0.1, lazy=lazy, **options).step(gradient)
    expected = Oracle("AdamW", [start.clone()], lr=0.1).run([gradient.to_dense()])
    assert_close(weights, torch.where(present(gradient), expected, start) if lazy else expected)


SQUARE = Slot("v", squared=True)


SLOTS = (SQUARE, Slot("m", signed=True, bounded_by=SQUARE), Slot("b", signed=True))


@given(
    format=st.sampled_from([Blocks(), Floats("bfloat16")]),
    octaves=st.sampled_from([0.01, 1, 10, 40, 100]),
    seed=st.integers(0, 1000),
)
def test_rounding_is_unbiased(format, octaves, seed):
    rng, steps = np.random.default_rng(seed), 2000
    v = 2 ** (octaves * rng.uniform(-1, 1, 256)) * (rng.random(256) > 0.1)
    exact = {"v": v, "m": np.sqrt(v) * rng.uniform(-1, 1, 256), "b": rng.normal(size=256)}
    values = {name: np.tile(x.astype(np.float32), (steps, 1)) for name, x in exact.items()}
    clock = noise_at(xp, xp.positions(0, (1, 256), None), np.arange(steps)[:, None])
    with np.errstate(all="ignore"):
        stored = encode_slots(xp, dict.fromkeys(SLOTS, format), values, clock)
        for operand in (part for slot in SLOTS for part in format.operands(slot)):
            frame = Frame(xp, (steps, 256), True, None)
            kept = frame.unloaded(stored[operand.name][:, None], operand)
            stored[operand.name] = frame.loaded(kept, operand)[:, 0]
        decoded = decode_slots(xp, dict.fromkeys(SLOTS, format), stored, "float64")
    for name, samples in decoded.items():
        # Rounding to nearest would be off by up to half the spacing, in every sample alike.
        spacing, bias = np.ptp(samples, axis=0), abs(samples.mean(0) - values[name][0])
        size = np.sqrt(v) if name == "m" else abs(exact[name])
        assert (bias <= 0.01 * spacing + (size + (name == "b") / 30) / steps).all()
