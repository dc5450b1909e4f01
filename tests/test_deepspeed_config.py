"""What `configure` sets and refuses. ranks.py runs DeepSpeed itself."""

from copy import deepcopy

import pytest
import torch

import adamite.torch
from adamite.deepspeed import configure


def optimizer(name="AdamW", **options):
    return getattr(adamite.torch, name)([torch.zeros(2, 2)], **options)


@pytest.mark.parametrize(
    ("zero", "name", "options", "message"),
    [
        ({"offload_optimizer": {"device": "cpu", "ratio": 0.3}}, "AdamW", {}, "ratio"),
        ({"offload_optimizer": {"device": "nvme"}}, "AdamW", {"state_bits": 8}, "NVMe"),
        ({"offload_optimizer": {"super_offload": True}}, "AdamW", {}, "super_offload"),
        ({"zenflow": {}}, "AdamW", {}, "zenflow"),
        ({"elastic_checkpoint": True}, "AdamW", {"state_bits": 16}, "elastic"),
        ({}, "Adagrad", {}, "replace any Adagrad"),
        ({}, "AdamW", {"max_grad_norm": 1.0}, "gradient_clipping"),
        ({}, "AdamW", {"ema_decay": 0.9}, "average"),
        ({}, "ScheduleFreeAdamW", {}, "average"),
        ({}, "AdamW", {"cautious": True}, "whole tensors"),
        *(({}, name, {}, "whole tensors") for name in ("Lamb", "Adafactor", "Muon", "Prodigy")),
    ],
)
def test_it_refuses_what_zero_would_swap_or_spoil(zero, name, options, message):
    config, opt = {"zero_optimization": {"stage": 2} | zero}, optimizer(name, **options)
    before = deepcopy(config)
    with pytest.raises(ValueError, match=message):
        configure(config, opt)
    assert config == before
    assert configure({}, opt)["zero_force_ds_cpu_optimizer"] is False


def test_deepspeeds_own_optimizer_is_refused():
    with pytest.raises(ValueError, match="of DeepSpeed's own"):
        configure({"optimizer": {"type": "Adam"}}, optimizer())
