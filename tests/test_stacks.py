"""Real trainers: train, accumulate, clip, save and resume, also from stock AdamW."""

import lightning
import pytest
import torch
import transformers
from accelerate import Accelerator
from lightning.pytorch.core.optimizer import LightningOptimizer
from peft import LoraConfig, get_peft_model
from table import TorchRun, assert_same, noise, snapshot
from torch import nn
from torch.testing import assert_close

from adamite.engines.cpu.engine import CpuEngine
from adamite.torch import AdamW, ScheduleFreeAdamW

OPTIONS = {"lr": 0.01, "eps": 1e-4}
OURS = {"state_bits": 8, "ema_decay": 0.9, "max_grad_norm": 0.5}
TOKENS = torch.randint(64, (4, 16), generator=torch.Generator().manual_seed(0))


def language_model(lora=False):
    torch.manual_seed(0)
    no_dropout = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)
    config = transformers.GPT2Config(
        vocab_size=64, n_positions=16, n_embd=64, n_layer=1, n_head=2, **no_dropout
    )
    model = transformers.GPT2LMHeadModel(config)
    return get_peft_model(model, LoraConfig(r=32, target_modules=["c_attn"])) if lora else model


def finished(model, optimizer):
    while hasattr(optimizer, "optimizer"):
        optimizer = optimizer.optimizer
    if isinstance(optimizer, AdamW):
        assert all(isinstance(engine, CpuEngine) for engine in optimizer._stepper.plan.engines)
    return [parameter.detach().clone() for parameter in model.parameters()]


# Each driver takes six steps of two micro-batches. It saves after three, or resumes from there.


def with_trainer(folder, cls, options, resume=False, lora=False):
    arguments = transformers.TrainingArguments(
        folder,
        max_steps=6,
        save_steps=3,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        max_grad_norm=0.0 if "max_grad_norm" in options else 0.5,
        use_cpu=True,
        report_to=[],
        disable_tqdm=True,
    )
    trainer = transformers.Trainer(
        language_model(lora),
        arguments,
        train_dataset=[{"input_ids": row, "labels": row} for row in TOKENS],
        optimizer_cls_and_kwargs=(cls, OPTIONS | options),
    )
    trainer.train(resume_from_checkpoint=str(folder / "checkpoint-3") if resume else None)
    return finished(trainer.model, trainer.optimizer)


def with_lora(*args, **kwargs):
    return with_trainer(*args, **kwargs, lora=True)


def with_accelerate(folder, cls, options, resume=False):
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
    model = language_model()
    model, opt = accelerator.prepare(model, cls(model.parameters(), **OPTIONS, **options))
    if resume:
        accelerator.load_state(folder)
    for step in range(3 * resume, 6):
        for batch in TOKENS.chunk(2):
            with accelerator.accumulate(model):
                accelerator.backward(model(batch, labels=batch).loss)
                if accelerator.sync_gradients and "max_grad_norm" not in options:
                    accelerator.clip_grad_norm_(model.parameters(), 0.5)
                opt.step()
                opt.zero_grad()
        if step == 2:
            accelerator.save_state(folder, safe_serialization=False)
    return finished(model, opt)


def with_lightning(folder, cls, options, resume=False):
    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = language_model()

        def training_step(self, batch):
            return self.model(batch, labels=batch).loss

        def configure_optimizers(self):
            return cls(self.parameters(), **OPTIONS, **options)

    trainer = lightning.Trainer(
        accelerator="cpu",
        max_epochs=6,
        accumulate_grad_batches=2,
        gradient_clip_val=None if "max_grad_norm" in options else 0.5,
        logger=False,
        enable_progress_bar=False,
        callbacks=lightning.pytorch.callbacks.ModelCheckpoint(folder, "{epoch}", save_top_k=-1),
    )
    module, loader = Module(), torch.utils.data.DataLoader(TOKENS, 2)
    trainer.fit(module, loader, ckpt_path=folder / "epoch=2.ckpt" if resume else None)
    assert module.optimizers().state is trainer.optimizers[0].state
    return finished(module, trainer.optimizers[0])


STACKS = pytest.mark.parametrize(
    "train", [with_trainer, with_lora, with_accelerate, with_lightning]
)


@STACKS
def test_it_follows_stock_adamw_and_resumes_from_it(train, tmp_path):
    expected = train(tmp_path, torch.optim.AdamW, {})
    assert_close(train(tmp_path / "ours", AdamW, {}), expected)
    assert_close(train(tmp_path / "clipped", AdamW, {"max_grad_norm": 0.5}), expected)
    assert_close(train(tmp_path, AdamW, {}, resume=True), expected)
    assert_close(train(tmp_path, AdamW, OURS, resume=True), expected, rtol=0, atol=5e-3)


@STACKS
def test_our_options_resume_exactly(train, tmp_path):
    expected = train(tmp_path, AdamW, OURS)
    assert_same(train(tmp_path, AdamW, OURS, resume=True), expected)


@pytest.mark.parametrize("fused", [None, True])
@pytest.mark.parametrize("unscale_first", [False, True])
def test_grad_scaler(fused, unscale_first):
    scaled, plain = (TorchRun("AdamW", [torch.ones(5000)], fused=fused, **OURS) for _ in "ab")
    scaler, weights = torch.amp.GradScaler("cpu"), scaled.params[0].requires_grad_()
    for step, gradient in enumerate(noise(5000, 5)):
        gradient[0] = 1e38 if step == 2 else 0
        scaler.scale(weights @ gradient).backward()
        if unscale_first:
            scaler.unscale_(scaled.opt)
        scaler.step(scaled.opt)
        scaler.update()
        scaled.opt.zero_grad()
        if step != 2:
            plain.step(gradient)
            assert scaled.opt.grad_norm == plain.opt.grad_norm
        assert_same(snapshot(scaled), snapshot(plain))
    assert scaler.get_scale() == 2**15


def test_a_training_step_under_torch_compile():
    def train(wrap):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(80, 80), nn.Tanh())
        opt = AdamW(model.parameters(), **OURS)

        @wrap
        def step(batch):
            model(batch).square().mean().backward()
            opt.step()
            opt.zero_grad()

        for number, batch in enumerate(noise((4, 80), 12)):
            opt.param_groups[0]["lr"] = 0.01 / (1 + number)
            with torch.compiler.set_stance("fail_on_recompile" if number > 1 else "default"):
                step(batch)
        return finished(model, opt)

    assert_close(train(torch.compile(backend="aot_eager")), train(lambda step: step))


def test_loading_through_lightnings_wrapper_reaches_the_optimizer():
    source, target = (TorchRun("AdamW", [torch.ones(2)], lr=lr) for lr in (0.5, 0.1))
    source.step(torch.ones(2))
    LightningOptimizer(target.opt).load_state_dict(source.save())
    assert (target.state()["step"], target.opt.param_groups[0]["lr"]) == (1, 0.5)


def test_trainer_saves_schedule_frees_average_and_resumes_exactly(tmp_path):
    final = with_trainer(tmp_path, ScheduleFreeAdamW, {})
    assert_same(with_trainer(tmp_path, ScheduleFreeAdamW, {}, resume=True), final)
    for step in (3, 6):
        folder = tmp_path / f"checkpoint-{step}"
        model = transformers.GPT2LMHeadModel.from_pretrained(folder)
        state = torch.load(folder / "optimizer.pt")["state"][0]
        average = (state["y"] - 0.1 * state["z"]) / 0.9
        assert_close(model.transformer.wte.weight, average, rtol=0, atol=1e-7)
        assert (average - state["y"]).abs().max() > 1e-4
    assert_same([*model.parameters()], final)
