"""`optimizer_for`, against the optimizers that Trainer builds by itself."""

import pytest
import transformers
from table import assert_same
from test_stacks import TOKENS, language_model
from torch.testing import assert_close

from adamite.torch import SGD, Adafactor, AdEMAMix, Lamb, Lion, Muon, Prodigy, ScheduleFreeAdamW
from adamite.transformers import optimizer_for

SETTINGS = {"learning_rate": 0.01, "adam_beta1": 0.7, "adam_beta2": 0.8, "adam_epsilon": 1e-4}


def arguments(folder, **settings):
    usual = {"max_grad_norm": 0.5, "weight_decay": 0.1, "warmup_steps": 1, "logging_steps": 1}
    steps = {"max_steps": 4, "save_steps": 2, "gradient_accumulation_steps": 2}
    quiet = {"use_cpu": True, "report_to": [], "disable_tqdm": True}
    return transformers.TrainingArguments(
        folder, per_device_train_batch_size=2, **usual | steps | quiet | settings
    )


def train(args, chosen=None, resume=False):
    """The weights, the logged norms, and the optimizer."""
    rows = [{"input_ids": row, "labels": row} for row in TOKENS]
    trainer = transformers.Trainer(
        language_model(), args, train_dataset=rows, optimizer_cls_and_kwargs=chosen
    )
    trainer.train(f"{args.output_dir}/checkpoint-2" if resume else None)
    norms = [entry["grad_norm"] for entry in trainer.state.log_history[:-1]]
    return [*trainer.model.parameters()], norms, trainer.optimizer.optimizer


@pytest.mark.parametrize(
    "settings",
    [
        {"adam_epsilon": 1e-4},
        SETTINGS,
        SETTINGS | {"optim": "adamw_torch", "max_grad_norm": 0},
        {"optim": "sgd", "optim_args": "momentum=0.9, nesterov=true", "learning_rate": 0.1},
    ],
    ids=str,
)
def test_it_gives_trainers_own_run_and_resumes_from_it(tmp_path, settings):
    args = arguments(tmp_path, **settings)
    weights, norms, _ = train(args)
    for resume in (True, False):
        found = train(args, optimizer_for(args), resume)
        assert type(found[2]).__module__.startswith("adamite")
        assert_close(found[0], weights, rtol=1e-5, atol=1e-6)
        assert found[1] == pytest.approx(norms, rel=1e-4)
    assert min(norms) > 0.5


@pytest.mark.parametrize("cls", [AdEMAMix, Lamb, Lion, Muon, Prodigy, ScheduleFreeAdamW, Adafactor])
def test_the_other_rules_train_and_resume_exactly(tmp_path, cls):
    args = arguments(tmp_path, **{} if cls is Adafactor else {"adam_beta2": 0.8})
    options = {} if cls is Adafactor else {"state_bits": 8}
    weights, _, opt = train(args, optimizer_for(args, cls, **options))
    assert_same(train(args, optimizer_for(args, cls, **options), resume=True)[0], weights)
    assert all(
        (new != old).any()
        for new, old in zip(weights, language_model().parameters(), strict=True)
        if old.ndim > 1
    )
    first, last = opt.param_groups[0], opt.param_groups[-1]
    assert (type(opt), first["weight_decay"], last["weight_decay"]) == (cls, 0.1, 0)
    assert last["initial_lr"] == (1 if cls is Prodigy else 5e-5)
    assert cls is Adafactor or last["betas"][1] == 0.8


@pytest.mark.parametrize(
    ("optim", "text", "name", "expected"),
    [
        ("paged_adamw_8bit", None, "AdamW", {"state_bits": 8}),
        ("adamw_torch_4bit", "amsgrad=False", "AdamW", {"state_bits": 4, "amsgrad": False}),
        ("lion_32bit", None, "Lion", {"betas": (0.9, 0.999)}),
        ("adafactor", None, "Adafactor", {"relative_step": False, "scale_parameter": False}),
        (
            "ademamix",
            "beta3=0.99,t_alpha=7",
            "AdEMAMix",
            {"betas": (0.9, 0.999, 0.99), "alpha_warmup": 7},
        ),
        ("schedule_free_adamw", "r=1", "ScheduleFreeAdamW", {"warmup_steps": 1, "r": 1}),
    ],
)
def test_optim_chooses_the_rule_and_the_width(tmp_path, optim, text, name, expected):
    cls, kwargs = optimizer_for(arguments(tmp_path, optim=optim, optim_args=text))
    assert cls.__name__ == name
    assert expected.items() <= cls(language_model().parameters(), **kwargs).defaults.items()


@pytest.mark.parametrize(
    ("settings", "options", "message"),
    [
        ({}, {"max_grad_norm": 1.0}, "clips already"),
        ({}, {"weight_decay": 0.3}, "in TrainingArguments"),
        ({"adam_beta2": 0.8}, {"cls": SGD}, "adam_beta2 is set"),
        ({"adam_epsilon": 0.1}, {"cls": Lion}, "adam_epsilon is set"),
        ({"optim": "galore_adamw"}, {}, "no rule for optim"),
        ({"optim_args": "rank=4"}, {}, "rank"),
        ({"optim_args": "beta3=0.9"}, {}, "beta3"),
        ({}, {"state_bits": 3}, "state_bits"),
    ],
)
def test_no_setting_is_dropped_silently(tmp_path, settings, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        optimizer_for(arguments(tmp_path, **settings), **options)
