"""Any layout gives the contiguous result, and nothing outside a tensor is written."""

import numpy as np
import pytest
import torch
from table import Oracle, TorchRun, assert_same, noise, same_bits, snapshot
from torch.testing import assert_close

import adamite

LAYOUTS = {
    "transposed": lambda x: x.permute(3, 2, 1, 0).contiguous().permute(3, 2, 1, 0),
    "channels last": lambda x: x.contiguous(memory_format=torch.channels_last),
    "sliced": lambda x: torch.cat([x, x], 3)[..., : x.shape[3]],
    "stepped": lambda x: x.repeat_interleave(2, 3)[..., ::2],
    "offset": lambda x: torch.cat([x.new_zeros(1), x.flatten()])[1:].view(x.shape),
    "contiguous": torch.clone,
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64])
def test_weights_and_gradients_in_any_layout(make, layout, dtype):
    start = torch.randn(5, 6, 7, 11, dtype=dtype)
    plain, odd = make("AdamW", [start.clone()]), make("AdamW", [LAYOUTS[layout](start)])
    for arrange in LAYOUTS.values():
        gradient = torch.randn_like(start)
        plain.step(gradient)
        odd.step(arrange(gradient))
    assert_close(snapshot(odd), snapshot(plain))


def test_two_columns_of_four(make):
    whole = torch.zeros(2, 4)
    make("Adam", [whole[:, :2]], lr=0.1).step(torch.ones(2, 2))
    assert_close(whole, torch.tensor([[-0.1, -0.1, 0, 0]] * 2))


def test_gradients_with_stride_zero_or_lazy_bits(make):
    z = torch.randn(6, 4, dtype=torch.complex64)
    for usual, odd in [(z.real, z.real[0].expand(6, 4)), (z.imag, z.conj().imag), (z, z.conj())]:
        runs = [make("Adam", [torch.ones(6, 4, dtype=odd.dtype)]) for _ in range(2)]
        runs[0].run([usual, odd])
        runs[1].run([usual, odd.clone().contiguous()])
        assert_same(*map(snapshot, runs))


def test_numpy_reversed_fortran_and_unaligned_arrays():
    start, gradient = np.random.default_rng(0).normal(size=(2, 50, 40))
    unaligned = np.zeros(start.nbytes + 1, np.uint8)[1:].view(np.float64).reshape(start.shape)
    unaligned[...] = start
    arrays = [start.copy(), start[::-1].copy()[::-1], np.asfortranarray(start), unaligned]
    adamite.Adam(arrays).step([gradient, gradient, gradient[::-1].copy()[::-1], gradient])
    assert all(np.array_equal(array, arrays[0]) for array in arrays)
    assert not np.array_equal(arrays[0], start)


def test_interleaved_parameters_are_not_an_overlap(make):
    whole = torch.zeros(3, 4)
    make("Adam", [whole[:, :2], whole[:, 2:]], lr=0.1).step(torch.ones(3, 2), -torch.ones(3, 2))
    assert_close(whole, torch.tensor([[-0.1, -0.1, 0.1, 0.1]] * 3))


def test_overlapping_parameters_step_in_turn_as_in_torch(make):
    wholes = [torch.ones(6, 6).double() for _ in "ab"]
    for whole, kind in zip(wholes, (make, Oracle), strict=True):
        run = kind("AdamW", [whole[:4], whole.t(), whole[2:], whole[1:5]], lr=0.1, weight_decay=1)
        for seed in range(3):
            run.step(*(noise(p.shape, 1, seed + 9 * k)[0] for k, p in enumerate(run.params)))
    assert_close(*wholes)


def test_a_parameter_that_overlaps_itself_is_refused(make):
    whole = torch.zeros(6)
    with pytest.raises(ValueError, match=r"overlaps itself|read-only"):
        make("Adam", [whole[:1].expand(5)]).step(torch.ones(5))
    assert not whole.any()


def test_a_parameter_listed_twice_takes_one_step():
    tensor, array = torch.zeros(2), np.zeros(2)
    with pytest.warns(UserWarning, match="duplicate"):
        TorchRun("Adam", [tensor, tensor], lr=0.1).step(torch.ones(2), torch.ones(2))
    with pytest.warns(UserWarning, match="duplicate"):
        adamite.Adam([array, array], lr=0.1).step([np.ones(2), np.ones(2)])
    assert [*tensor.tolist(), *array] == pytest.approx([-0.1] * 4)


def test_gradients_that_are_the_weights_themselves(make):
    x, y = noise((40, 40), 2)
    aliased, copied = (make("SGD", [x.clone(), y.clone()], lr=0.5) for _ in range(2))
    for run in (aliased, copied):
        run.step(x, y.t())  # the layouts are familiar by the time the aliases come
    aliased.step(aliased.params[1].detach(), aliased.params[0].t())
    copied.step(copied.params[1].clone(), copied.params[0].t().clone())
    assert all(map(same_bits, aliased.params, copied.params))
