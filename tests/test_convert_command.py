"""`python -m adamite convert`, against loading the same file into an optimizer that has a model."""

import argparse

import pytest
import torch
from table import ONE_OF_EACH, Oracle, TorchRun, assert_same, each, noise, snapshot
from torch.testing import assert_close

from adamite.__main__ import main

SHAPES = [(16, 32, 3, 3), (9, 3)]
MORE = [("Adafactor", {"beta1": 0.9}), ("Muon", {}), ("AdEMAMix", {}), ("ScheduleFreeAdamW", {})]


def trained(name, dtype=torch.float32, **options):
    weights = [torch.randn(shape).to(dtype) for shape in SHAPES]
    weights[0] = weights[0].contiguous(memory_format=torch.channels_last)
    run = TorchRun(name, weights, **options)
    for grads in zip(*(noise(shape, 3) for shape in SHAPES), strict=True):
        run.step(*(g.to(dtype) for g in grads))
    return run


def converted(folder, saved, *arguments):
    torch.save(saved, source := folder / "in.pt")
    before, target = source.read_bytes(), folder / "out.pt"
    assert main(["convert", str(source), str(target), *arguments]) == 0
    assert source.read_bytes() == before
    result = torch.load(target)
    target.unlink()
    return result


@each([*ONE_OF_EACH, *MORE, ("Prodigy", {"slice_p": 3})])
@pytest.mark.parametrize(
    ("dtype", "old", "new"), [(torch.float32, None, 8), (torch.bfloat16, 8, 32)], ids=str
)
def test_another_width(tmp_path, name, options, dtype, old, new):
    run = trained(name, dtype, state_bits=old, **options)
    found = converted(tmp_path, run.save(), "--to", str(new))
    direct, after = (TorchRun(name, run.params, state_bits=new, **options) for _ in "ab")
    direct.opt.load_state_dict(run.save())
    after.opt.load_state_dict(found)
    assert_same(snapshot(after), snapshot(direct))
    dtypes = [
        {k: x.dtype for k, x in state.items()} for state in (found["state"][0], direct.state())
    ]
    assert dtypes[0] == dtypes[1]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("bits", [None, 8, 4])
def test_torchs_form_inside_a_larger_checkpoint(tmp_path, dtype, bits, capsys):
    run = trained("AdamW", dtype, state_bits=bits, ema_decay=0.9)
    saved = {
        "epoch": 3,
        "model": {"w": run.params[0]},
        "optimizer_states": [run.save(), run.save()],
    }
    found = converted(tmp_path, saved, "--to", "torch")
    assert "Converted 2 optimizers" in capsys.readouterr().out
    assert_close((found["epoch"], found["model"]), (3, saved["model"]))
    expected, stock = run.opt.state_dict(portable=True), Oracle("AdamW", run.params)
    for each_one in found["optimizer_states"]:
        assert each_one["param_groups"] == expected["param_groups"]
        assert_close(each_one["state"], expected["state"], rtol=0, atol=0)
    stock.opt.load_state_dict(found["optimizer_states"][0])
    stock.step(*map(torch.ones_like, run.params))
    assert stock.state()["step"] == 4


def test_a_checkpoint_of_torchs_shrinks(tmp_path):
    stock = Oracle("AdamW", [torch.zeros(64, 256)])
    stock.run(noise((64, 256), 3))
    state = converted(tmp_path, stock.save(), "--to", "4")["state"][0]
    assert sum(x.nbytes for x in state.values()) < 1.1 * 64 * 256


def test_an_optimizer_can_be_named(tmp_path, capsys):
    saved = trained("Adam").save()
    with pytest.raises(SystemExit):
        converted(tmp_path, saved, "--to", "8", "--optimizer", "Adm")
    assert "AdamW" in capsys.readouterr().err
    assert (
        "exp_avg_codes"
        in converted(tmp_path, saved, "--to", "8", "--optimizer", "Adam")["state"][0]
    )


def _without(key):
    saved = trained("Adam", state_bits=8).save()
    del saved["state"][0][key]
    return saved


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: {"weights": torch.ones(1)}, "holds no optimizer"),
        (lambda: {"arguments": argparse.Namespace()}, "only tensors and plain values"),
        (lambda: _without("exp_avg_unit"), "has no 'exp_avg_unit'"),
        (lambda: {"state": {0: {"x": 1}}, "param_groups": [{"params": [0]}]}, "--optimizer"),
    ],
)
def test_a_file_that_it_cannot_convert_leaves_nothing(tmp_path, capsys, make, message):
    with pytest.raises(SystemExit):
        converted(tmp_path, make(), "--to", "torch")
    assert message in capsys.readouterr().err
    assert not (tmp_path / "out.pt").exists()


@pytest.mark.parametrize("target", ["in.pt", "link.pt"])
def test_it_never_writes_over_its_input(tmp_path, capsys, target):
    torch.save(trained("Adam").save(), source := tmp_path / "in.pt")
    (tmp_path / "link.pt").symlink_to(source)
    before = source.read_bytes()
    with pytest.raises(SystemExit):
        main(["convert", str(source), str(tmp_path / target), "--to", "8"])
    assert "exists already" in capsys.readouterr().err
    assert source.read_bytes() == before


def test_factored_state_loses_only_its_residual(tmp_path):
    run = trained("Adafactor", torch.bfloat16)
    found, expected = converted(tmp_path, run.save(), "--to", "torch"), run.save()
    for entry in expected["state"].values():
        del entry["residual"]
    assert_close(found["state"], expected["state"], rtol=0, atol=0)
