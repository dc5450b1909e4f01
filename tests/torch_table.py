"""Runs torch's own table of configurations and bad inputs. Prints how many cases passed."""

import warnings
from copy import deepcopy

import pytest
import torch
from table import unrounded_products
from torch.testing._internal.common_optimizers import (
    _get_optim_inputs_including_global_cliquey_kwargs,
    optim_db,
)

import adamite.torch

# torch refuses these for limits of its own kernels, which ours do not have.
ACCEPTED = ("as a Tensor is not supported", "both floats or both Tensors", "complex parameters")


def check_configuration(info, ours, options):
    results = []
    for cls in (ours, info.optim_cls):
        torch.manual_seed(0)
        params = [torch.randn(3, 4, dtype=torch.float64) for _ in range(2)]
        opt = cls(params, **deepcopy(options))
        for _ in range(8):
            for p in params:
                gradient = torch.randn_like(p)
                p.grad = (
                    gradient.relu().to_sparse() if info.only_supports_sparse_grads else gradient
                )
            with unrounded_products():
                opt.step()
        results.append(params)
    # torch computes in float32 with the table's tensor hyperparameters.
    torch.testing.assert_close(*results, rtol=1e-5, atol=1e-6)


def check_error(ours, case):
    given = case.optimizer_error_input
    params = [torch.zeros(1, requires_grad=True)] if given.params is None else given.params
    if case.error_regex == "Adafactor does not support complex parameters":
        with pytest.raises(TypeError, match="complex matrix"):
            ours(params, **given.kwargs).step()
        return
    if case.error_regex == "Muon does not support complex parameters":
        with pytest.raises(ValueError, match=case.error_regex):  # at once, and not at the step
            ours(params, **given.kwargs)
        return
    if any(words in case.error_regex for words in ACCEPTED):
        ours(params, **given.kwargs).step()
        return
    with (
        warnings.catch_warnings(action="error"),
        pytest.raises(case.error_type, match=case.error_regex),
    ):
        ours(params, **given.kwargs)


if __name__ == "__main__":
    torch.set_num_threads(1)
    count = 0
    for info in optim_db:
        if (ours := getattr(adamite.torch, info.optim_cls.__name__)) is not info.optim_cls:
            for case in _get_optim_inputs_including_global_cliquey_kwargs(
                "cpu", torch.float64, info
            ):
                check_configuration(info, ours, case.kwargs)
                count += 1
            for case in info.optim_error_inputs_func(device="cpu", dtype=torch.float32):
                check_error(ours, case)
                count += 1
    print(count)
