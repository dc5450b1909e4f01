"""Libraries that choose an optimizer by its name, and give it options from a file or as text."""

from inspect import signature
from pkgutil import resolve_name

import lightning
import pytest
import timm.optim
import torch
from hydra.utils import instantiate
from lightning.pytorch.cli import LightningCLI
from omegaconf import OmegaConf
from table import assert_same, noise
from torch import nn
from torch.testing import assert_close

import adamite
import adamite.timm
import adamite.torch
import adamite.transformers

NAMES = [name for name in adamite.__all__ if hasattr(getattr(adamite, name), "rule")]


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 1))


def train(build, folder, resume=False):
    """Four clipped steps of two micro-batches. It saves after two, or resumes from there."""
    opt = build(model := network())
    for each, saved in zip(
        (model, opt), torch.load(folder / "saved") if resume else (), strict=False
    ):
        each.load_state_dict(saved)
    for step in range(2 * resume, 4):
        for batch in noise((4, 64), 2, step):
            model(batch).square().mean().backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        opt.step()
        opt.zero_grad()
        if step == 1:
            torch.save([model.state_dict(), opt.state_dict()], folder / "saved")
    return [*model.parameters()]


def in_timm(name, **options):
    return lambda model: timm.optim.create_optimizer_v2(model, name, 0.01, 0.1, **options)


@pytest.mark.parametrize("name", ["adamw", "adam", "sgd", "rmsprop", "adamax"])
def test_timm_gives_the_run_of_its_own_optimizer(tmp_path, name):
    expected = train(in_timm(name, eps=1e-3), tmp_path)
    assert_close(train(in_timm(f"adamite-{name}", eps=1e-3), tmp_path, resume=True), expected)
    assert_close(train(in_timm(f"adamite-{name}", eps=1e-3), tmp_path), expected)


@pytest.mark.parametrize("name", sorted({*NAMES} - {"SparseAdam"}))
def test_timm_builds_each_of_ours(tmp_path, name):
    build = in_timm(f"adamite-{name}", state_bits=None if name == "Adafactor" else 8)
    assert type(build(network())) is getattr(adamite.torch, name)
    assert_same(train(build, tmp_path), train(build, tmp_path, resume=True))


def test_hydra(tmp_path):
    config = OmegaConf.create(
        "{_target_: adamite.torch.AdamW, _partial_: true, betas: [0.8, 0.9], eps: 1e-3}"
    )

    def build(model):
        return instantiate(config)(model.parameters())

    expected = train(
        lambda m: torch.optim.AdamW(m.parameters(), betas=(0.8, 0.9), eps=1e-3), tmp_path
    )
    assert_close(train(build, tmp_path), expected)
    assert_close(train(build, tmp_path, resume=True), expected)


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = network()

    def training_step(self, batch):
        return self.model(batch).square().mean()

    def train_dataloader(self):
        return torch.utils.data.DataLoader(noise(64, 16), 4)


@pytest.mark.filterwarnings("ignore:LightningCLI's args")
def test_lightnings_command_line(tmp_path):
    def fit(*more):
        trainer = "max_epochs=2 accumulate_grad_batches=2 logger=false accelerator=cpu"
        given = [f"--trainer.{x}" for x in (*trainer.split(), f"default_root_dir={tmp_path}")]
        cli = LightningCLI(
            Module,
            args=["fit", *given, *more],
            save_config_callback=None,
            seed_everything_default=False,
        )
        return [*cli.model.parameters()]

    options = "--optimizer.betas=[0.8, 0.9]", "--optimizer.eps=1e-3"
    expected = fit("--optimizer=torch.optim.AdamW", *options, "--trainer.gradient_clip_val=0.1")
    ours = "--optimizer=adamite.torch.AdamW", *options, "--optimizer.max_grad_norm=0.1"
    fit(*ours, "--optimizer.state_bits=32", "--trainer.max_epochs=1")
    (saved,) = tmp_path.glob("checkpoints/epoch=0*")
    assert_close(fit(*ours, f"--ckpt_path={saved}"), expected)


@pytest.mark.parametrize(
    "path", [*(f"adamite.torch.{name}" for name in NAMES), "adamite.transformers.Adafactor"]
)
def test_a_dotted_path_with_every_option_as_text(path):
    cls, weights = resolve_name(path), [torch.zeros(2, 2)]
    options = {name: each.default for name, each in signature(cls).parameters.items()}
    options = {k: v for k, v in options.items() if k != "params"} | {"residual_bits": 16}
    for spell in (str, lambda value: str(value).lower()):
        as_text = cls(weights, **{name: spell(value) for name, value in options.items()})
        assert as_text.defaults == cls(weights, **options).defaults


def test_text_as_yaml_leaves_it():
    weights = torch.zeros(1)
    group = {"params": [weights], "lr": "1e-4", "name": "7"}
    opt = adamite.torch.Adam([group], betas=["0.5", "9e-1"], engine="portable")
    found = [opt.param_groups[0][name] for name in ("lr", "name", "betas", "engine")]
    assert found == [1e-4, "7", [0.5, 0.9], "portable"]
    with pytest.raises(TypeError, match="lr must be a number"):
        adamite.torch.Adam([weights], lr="__import__('os')")
