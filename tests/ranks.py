"""What each rank runs for test_distributed.py: `ranks.py FOLDER RANK WORLD SCENARIO...`."""

import math
import os
import signal
import sys
from copy import deepcopy
from datetime import timedelta
from functools import partial
from itertools import product
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from table import assert_same, relative_error
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import (
    CPUOffloadPolicy,
    FullyShardedDataParallel,
    MixedPrecisionPolicy,
    fully_shard,
)
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

from adamite.core.plan import Plan
from adamite.deepspeed import configure
from adamite.engines.cpu.engine import CpuEngine
from adamite.torch import SGD, Adafactor, AdamW, Lamb, Muon, Prodigy, ScheduleFreeAdamW, muon_groups
from adamite.torch.host import HOST

FOLDER, RANK, WORLD = Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3])
# A large eps keeps the rounding of a reduced gradient from being magnified.
OPTIONS = {"lr": 0.01, "eps": 1e-3}
STORAGE = {
    "32": (torch.float32, {}),
    "16": (torch.float32, {"state_bits": 16, "ema_decay": 0.9}),
    "8": (torch.bfloat16, {"state_bits": 8, "ema_decay": 0.9, "max_grad_norm": 1.0}),
    "4": (torch.float32, {"state_bits": 4}),
    "factored": (torch.float32, {"beta1": 0.9, "state_bits": 16}),
}


def network(dtype=torch.float32):
    """Its shards are uneven, and on all ranks but the first the last layer's are empty."""
    torch.manual_seed(0)
    layers = nn.Linear(256, 66), nn.Tanh(), nn.Linear(66, 67), nn.Tanh(), nn.Linear(67, 1)
    return nn.Sequential(*layers).to(dtype)


def sharded(model, **options):
    options.setdefault("mesh", init_device_mesh("cpu", (WORLD,)))
    for layer in (model[0], model):
        fully_shard(layer, **options)
    return model


def loss(model, step, split=True):
    generator = torch.Generator().manual_seed(step)
    x, y = torch.randn(12, 256, generator=generator), torch.randn(12, 1, generator=generator)
    if split:
        x, y = x.chunk(WORLD)[RANK], y.chunk(WORLD)[RANK]
    return (model(x.to(next(model.parameters()).dtype)).float() - y).square().mean()


def backward(model, step, split=True):
    loss(model, step, split).backward()


def train(model, opt, steps=range(4), split=True):
    for step in steps:
        backward(model, step, split)
        opt.step()
        opt.zero_grad()
    return weights(model)


def whole(x):
    return (x.full_tensor() if isinstance(x, DTensor) else x).detach().clone()


def weights(model):
    return [whole(parameter) for parameter in model.parameters()]


def one_process(max_grad_norm=math.inf):
    """Stock torch's weights after four steps, and its last norm."""
    model = network()
    opt = torch.optim.AdamW(model.parameters(), **OPTIONS)
    for step in range(4):
        backward(model, step, split=False)
        norm = nn.utils.clip_grad_norm_(model.parameters(), max_grad_norm)
        opt.step()
        opt.zero_grad()
    return weights(model), norm.item()


def check_clipped_training(model, split=True):
    opt = AdamW(model.parameters(), max_grad_norm=0.5, **OPTIONS)
    expected, norm = one_process(0.5)
    assert_close(train(model, opt, split=split), expected)
    assert opt.grad_norm == pytest.approx(norm, rel=1e-4)
    assert all(isinstance(engine, CpuEngine) for engine in opt._stepper.plan.engines)
    return opt


def assert_replicated(tensors):
    everyone = [None] * WORLD
    dist.all_gather_object(everyone, tensors)
    for theirs in everyone:
        assert_same(theirs, tensors)


def ddp():
    check_clipped_training(DistributedDataParallel(network(), gradient_as_bucket_view=True))


def ddp_replicas_round_alike():
    model = DistributedDataParallel(network(torch.bfloat16))
    torch.manual_seed(RANK)
    torch.set_num_threads(1 + RANK % 2)
    assert_replicated(train(model, AdamW(model.parameters(), state_bits=8, residual_bits=0)))
    torch.set_num_threads(1)


def ddp_refuses_stepping_in_backward():
    with pytest.raises(RuntimeError, match="before DDP"):
        AdamW(DistributedDataParallel(network()).parameters()).step_in_backward()


def zero():
    def build(**options):
        model = DistributedDataParallel(network())
        first, *rest = model.parameters()
        groups = [{"params": [first]}, {"params": rest}]
        return model, ZeroRedundancyOptimizer(groups, AdamW, **OPTIONS, **options)

    assert_close(train(*build()), one_process()[0])
    model, opt = build(state_bits=8)
    train(model, opt)
    opt.consolidate_state_dict()
    saved = [opt.state_dict() if RANK == 0 else None]
    dist.broadcast_object_list(saved)
    resumed, second = build(state_bits=8)
    resumed.load_state_dict(model.state_dict())
    second.load_state_dict(deepcopy(saved[0]))
    # Equal batches, as a new DDP sums the ranks' gradients in another order.
    assert_same(train(resumed, second, split=False), train(model, opt, split=False))
    with pytest.raises(ValueError, match="one rank's part"):
        build(max_grad_norm=1.0)


def _zero_config(stage, offload, clipping=0.5):
    os.environ.update(LOCAL_RANK=str(RANK), RANK=str(RANK), WORLD_SIZE=str(WORLD))
    import deepspeed

    # Its shared-memory collectives would need a C++ compiler.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    deepspeed.init_distributed("gloo", auto_mpi_discovery=False)
    sizes = dict.fromkeys(("reduce_bucket_size", "allgather_bucket_size", "sub_group_size"), 20_000)
    return {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_accumulation_steps": 2,
        "gradient_clipping": clipping,
        "zero_optimization": {"stage": stage, **sizes}
        | ({"offload_optimizer": {"device": "cpu"}} if offload else {}),
    }


def _in_two_groups(model, **options):
    first, *rest = model.parameters()
    return AdamW([{"params": [first]}, {"params": rest}], **OPTIONS, **options)


def _gathered(model):
    import deepspeed

    with deepspeed.zero.GatheredParameters([*model.parameters()]):
        return weights(model)


def with_deepspeed(config, options, resume=False, prepare=configure):
    """Four steps of two micro-batches. It saves after two, or resumes from there."""
    import deepspeed

    opt = _in_two_groups(model := network(), **options)
    engine, *_ = deepspeed.initialize(model=model, optimizer=opt, config=prepare(config, opt))
    if resume:
        engine.load_checkpoint(FOLDER / "zero")
    for step in range(2 * resume, 4):
        for _ in range(2):
            engine.backward(loss(engine, step))
            engine.step()
        if step == 1:
            engine.save_checkpoint(FOLDER / "zero")
    return _gathered(model), opt


def with_accelerate(config, options, resume=False):
    from accelerate import Accelerator, DeepSpeedPlugin
    from accelerate.state import AcceleratorState

    os.environ.update(ACCELERATE_USE_DEEPSPEED="true")
    AcceleratorState._reset_state(True)
    accelerator = Accelerator(deepspeed_plugin=DeepSpeedPlugin(hf_ds_config=config))
    opt = _in_two_groups(model := network(), **options)
    configure(accelerator.deepspeed_plugin.deepspeed_config, opt)
    engine, wrapped = accelerator.prepare(model, opt)
    if resume:
        accelerator.load_state(FOLDER / "accelerate")
    for step in range(2 * resume, 4):
        for _ in range(2):
            with accelerator.accumulate(engine):
                accelerator.backward(loss(engine, step))
                wrapped.step()
        if step == 1:
            accelerator.save_state(FOLDER / "accelerate")
    return _gathered(model), opt


def _check_zero(drive):
    expected, start = one_process(0.5)[0], network()[0].weight.detach()
    for stage, offload in product((1, 2, 3), (False, True)):
        config = partial(_zero_config, stage, offload)
        with mock.patch.object(Plan, "__init__", autospec=True, side_effect=Plan.__init__) as plans:
            found, opt = drive(config(), {})
        assert_close(found, expected)
        assert plans.call_count == len(opt.state) >= 2  # one for each flat partition
        compact, opt = drive(config(), {"state_bits": 8})
        assert any("exp_avg_codes" in entry for entry in opt.state.values())
        assert relative_error(compact[0] - start, (expected[0] - start).double()) < 0.03
        assert_same(drive(config(), {"state_bits": 8}, resume=True)[0], compact)


def zero_trains_and_resumes():
    _check_zero(with_deepspeed)


def zero_trains_and_resumes_through_accelerate():
    _check_zero(with_accelerate)


def trainer_keeps_our_optimizer_under_zero():
    import transformers
    from accelerate.state import AcceleratorState

    from adamite.transformers import optimizer_for

    AcceleratorState._reset_state(True)
    given = {"max_steps": 2, "per_device_train_batch_size": 1, "gradient_accumulation_steps": 2}
    config = _zero_config(2, offload=True, clipping="auto")
    args = transformers.TrainingArguments(
        FOLDER / "trainer", adam_beta2=0.8, deepspeed=config, report_to=[], **given
    )
    model = transformers.GPT2LMHeadModel(
        transformers.GPT2Config(vocab_size=64, n_embd=16, n_layer=1, n_head=2)
    )
    rows = [{"input_ids": row, "labels": row} for row in torch.arange(64).view(4, 16)]
    trainer = transformers.Trainer(
        model, args, train_dataset=rows, optimizer_cls_and_kwargs=optimizer_for(args)
    )
    trainer.train()
    opt = trainer.deepspeed.basic_optimizer
    assert (type(opt), opt.param_groups[0]["betas"]) == (AdamW, (0.9, 0.8))
    assert [entry["step"] for entry in opt.state.values()] == [2, 2]


def deepspeed_clips_globally_or_refuses():
    def unchecked(stage, **options):
        config = _zero_config(stage, False, 0) | {"zero_allow_untested_optimizer": True}
        return with_deepspeed(config, options, prepare=lambda *_: config)

    assert_close(unchecked(0, max_grad_norm=0.5)[0], one_process(0.5)[0])
    assert_close(unchecked(2)[0], one_process()[0])
    for stage, option in ((1, "skip_nonfinite"), (2, "max_grad_norm"), (3, "max_grad_norm")):
        with pytest.raises(ValueError, match="under DeepSpeed's ZeRO"):
            unchecked(stage, **{option: True})
    with pytest.raises(ValueError, match="flat or partial tensors"):
        unchecked(2, cautious=True)
    with (
        pytest.raises(RuntimeError, match="only copies"),
        unchecked(2, ema_decay=0.9)[1].averaged(),
    ):
        pass


def an_unknown_partitioner_is_refused():
    model = network()
    opt = AdamW(model.parameters(), max_grad_norm=1.0)
    part = nn.utils.parameters_to_vector(model.parameters()).detach().chunk(WORLD)[RANK].clone()
    part.grad, opt.param_groups[0]["params"] = torch.ones_like(part), [part]
    with pytest.raises(ValueError, match="flat partitions"):
        opt.step()


def marked_tensor_parallel_weights_are_refused():
    model = network()
    model[0].weight.tensor_model_parallel = True
    backward(model, 0)
    with pytest.raises(ValueError, match="tensor parallelism"):
        AdamW(model.parameters(), skip_nonfinite=True).step()


def fsdp1_refuses_clipping():
    model = FullyShardedDataParallel(network(), device_id=torch.device("cpu"), use_orig_params=True)
    backward(model, 0)
    with pytest.raises(ValueError, match="one rank's part"):
        AdamW(model.parameters(), max_grad_norm=1.0).step()


def fsdp_refuses_differentiable_steps_before_making_state():
    model = sharded(network())
    opt = AdamW(model.parameters(), differentiable=True)
    backward(model, 0)
    with pytest.raises(ValueError, match="DTensors"):
        opt.step()
    assert not opt.state


def fsdp():
    opt = check_clipped_training(sharded(network()))
    for parameter, entry in opt.state.items():
        assert entry["exp_avg"].to_local().shape == parameter.to_local().shape


def fsdp_offloaded():
    def build():
        return sharded(network(), offload_policy=CPUOffloadPolicy(pin_memory=False))

    check_clipped_training(build())
    runs = [
        (model := build(), AdamW(model.parameters(), state_bits=8, max_grad_norm=0.5)) for _ in "ab"
    ]
    train(*runs[0])
    _save(*runs[0], "offloaded")
    _load(*runs[1], "offloaded")
    for model, _ in runs:
        backward(model, 9)  # to accumulate
    model, opt = runs[0]
    if RANK == 0:  # it must not wait for the others
        first = opt.report(model).parameters[0]
        assert (first.name, first.format) == ("0.weight", "8-bit")
        assert first.gradient_norm == pytest.approx(model[0].weight.grad.to_local().norm().item())
    assert_same(*(train(*run, range(4, 6)) for run in runs))


def fsdp_replicated_and_sharded():
    for shape in ((WORLD, 1), (1, WORLD)):
        mesh = init_device_mesh("cpu", shape, mesh_dim_names=("replicate", "shard"))
        check_clipped_training(sharded(network(), mesh=mesh))


def fsdp_mixed_precision():
    policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    models = [sharded(network(), mp_policy=policy) for _ in range(2)]
    ours = train(models[0], AdamW(models[0].parameters(), **OPTIONS), range(2))
    assert_close(
        ours,
        train(models[1], torch.optim.AdamW(models[1].parameters(), **OPTIONS), range(2)),
        rtol=0,
        atol=2e-4,
    )


def fsdp_steps_without_communication():
    model = sharded(network())
    opt = AdamW(model.parameters(), state_bits=8)
    for step in range(2):
        backward(model, step)
        with torch.profiler.profile() as profile:
            opt.step()
        assert not [event.name for event in profile.events() if "c10d" in event.name]
    # Rows of 256 hold whole blocks. Rows of 66 do not, so they take 16 bits.
    assert opt.state[model[0].weight]["exp_avg_codes"].shape == (66, 256)
    assert opt.state[model[2].weight]["exp_avg"].dtype == torch.bfloat16


def fsdp_skips_on_every_rank():
    model = sharded(network())
    opt, before = AdamW(model.parameters(), skip_nonfinite=True), weights(model)
    backward(model, 0)
    if RANK == WORLD - 1:
        model[0].weight.grad.to_local()[0, 0] = math.nan
    opt.step()
    assert opt.step_skipped
    assert_same(weights(model), before)


def fsdp_steps_in_backward_on_reduced_gradients():
    model = sharded(network())
    opt = AdamW(model.parameters(), **OPTIONS)
    opt.step_in_backward()
    for step in range(4):
        backward(model, step)
        assert all(parameter.grad is None for parameter in model.parameters())
        opt.step()
    assert_close(weights(model), one_process()[0])


def fsdp_swaps_the_average_in():
    model, plain = sharded(network()), network()
    opts = [AdamW(m.parameters(), ema_decay=0.5, **OPTIONS) for m in (model, plain)]
    trained = train(model, opts[0])
    train(plain, opts[1], split=False)
    with opts[0].averaged(), opts[1].averaged():
        assert_close(weights(model), weights(plain))
    assert_same(weights(model), trained)
    gains = opts[0].local_gain(model[0].weight), opts[1].local_gain(plain[0].weight)
    assert_close(*map(whole, gains), rtol=1e-3, atol=1e-3)


def stages_cover_whole_tensors():
    from probe import TorchProbe

    mesh = init_device_mesh("cpu", (WORLD,))
    plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
    cases = [
        (Lamb, OPTIONS | {"weight_decay": 0.1, "cautious": True, "max_grad_norm": 0.5}),
        (Lamb, OPTIONS | {"state_bits": 8}),
        (TorchProbe, {"lines": False}),
        (TorchProbe, {"max_grad_norm": 0.5}),
    ]
    for cls, options in cases:
        plain = network(torch.float64)
        expected = train(plain, cls(plain.parameters(), **options), split=False)
        replicated = init_device_mesh("cpu", (WORLD, 1), mesh_dim_names=("replicate", "shard"))
        for model in (
            sharded(network(torch.float64)),
            sharded(network(torch.float64), mesh=replicated),
            parallelize_module(network(torch.float64), mesh, plan),
        ):
            ours = train(model, cls(model.parameters(), **options), split=False)
            assert_close(ours, expected, rtol=0, atol=1e-3 if "state_bits" in options else 1e-6)


def adafactor_reduces_across_shards():
    from adamite.transformers import Adafactor as Squeezed

    mesh = init_device_mesh("cpu", (WORLD,))
    plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
    for ours, theirs in ((Adafactor, torch.optim.Adafactor), (Squeezed, Squeezed)):
        plain = network(torch.float64)
        expected = train(plain, theirs(plain.parameters()), split=False)
        for model in (
            sharded(network(torch.float64)),
            parallelize_module(network(torch.float64), mesh, plan),
        ):
            assert_close(train(model, ours(model.parameters()), split=False), expected)


def relatives_cover_all_shards():
    mesh, plan = init_device_mesh("cpu", (WORLD,)), {"0": ColwiseParallel(), "2": RowwiseParallel()}
    makers = [
        lambda model: Prodigy(model.parameters(), d0=1e-3, max_grad_norm=0.5),
        lambda model: ScheduleFreeAdamW(model.parameters(), **OPTIONS),
        lambda model: Muon(muon_groups(model, output=(), eps=1e-3), 0.01, max_grad_norm=0.5),
    ]
    for make in makers:
        results = []
        for place in (lambda x: x, sharded, lambda x: parallelize_module(x, mesh, plan)):
            opt = make(model := place(network(torch.float64)))
            train(model, opt, range(3), split=False)
            getattr(opt, "eval", list)()
            middle = weights(model)
            getattr(opt, "train", list)()
            results.append([middle, train(model, opt, range(3, 5), split=False)])
        assert_close(results[1:], results[:1] * 2)


def relatives_resume_on_shards():
    makers = {
        "prodigy": lambda model: Prodigy(model.parameters(), d0=1e-3, slice_p=11, state_bits=8),
        "free": lambda model: ScheduleFreeAdamW(model.parameters(), state_bits=8),
        "muon": lambda model: Muon(muon_groups(model), state_bits=8),
    }
    for name, make in makers.items():
        models = [sharded(network(torch.bfloat16)) for _ in range(2)]
        opts, folder = [*map(make, models)], FOLDER / f"{name}-{WORLD}"
        train(models[0], opts[0], range(2))
        saved, empty = (
            dict(zip("mo", get_state_dict(*x), strict=True)) for x in zip(models, opts, strict=True)
        )
        dcp.save(saved, checkpoint_id=folder)
        dcp.load(empty, checkpoint_id=folder)
        set_state_dict(models[1], opts[1], model_state_dict=empty["m"], optim_state_dict=empty["o"])
        assert_same(*(train(*x, range(2, 4)) for x in zip(models, opts, strict=True)))


def prodigy_sums_over_fsdp1():
    plain = network(torch.float64)
    model = FullyShardedDataParallel(network(torch.float64), device_id=torch.device("cpu"))
    opts = [Prodigy(each.parameters()) for each in (plain, model)]
    for each, opt in zip((plain, model), opts, strict=True):
        train(each, opt, [0] * 10, split=False)
    assert opts[1].found_lr == pytest.approx(opts[0].found_lr, rel=1e-6)
    assert opts[1].found_lr > 2e-6


def a_stage_takes_one_all_reduce():
    model = sharded(network())
    opt = Lamb(model.parameters(), max_grad_norm=1.0)
    backward(model, 0)
    with mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as all_reduce:
        opt.step()
    assert all_reduce.call_count == 2


def lamb_steps_in_backward_on_shards():
    models = [sharded(network()) for _ in range(2)]
    opts = [Lamb(model.parameters(), **OPTIONS) for model in models]
    opts[0].step_in_backward()
    assert_close(*map(train, models, opts))


def tensor_parallel():
    plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
    model = parallelize_module(network(), init_device_mesh("cpu", (WORLD,)), plan)
    check_clipped_training(model, split=False)


def partial_gradients_are_reduced():
    mesh = init_device_mesh("cpu", (WORLD,))
    for placement in (Replicate(), Shard(0)):
        parameter = nn.Parameter(distribute_tensor(torch.zeros(4), mesh, [placement]))
        opt = SGD([parameter], lr=1.0, skip_nonfinite=True)
        for _ in range(3):
            parameter.grad = DTensor.from_local(torch.ones(4), mesh, [Partial()])
            opt.step()
        assert whole(parameter).tolist() == [-3 * WORLD] * 4
        assert opt.grad_norm == pytest.approx(2 * WORLD)


def _build(storage):
    dtype, options = STORAGE[storage]
    model = network(dtype)
    model.unused = nn.Parameter(torch.ones(5, dtype=dtype))
    make = Adafactor if storage == "factored" else partial(AdamW, **OPTIONS)
    return sharded(model), make(model.parameters(), **options)


def _save(model, opt, name):
    dcp.save(
        dict(zip(("model", "opt"), get_state_dict(model, opt), strict=True)),
        checkpoint_id=FOLDER / name,
    )


def _load(model, opt, name):
    state = dict(zip(("model", "opt"), get_state_dict(model, opt), strict=True))
    dcp.load(state, checkpoint_id=FOLDER / name)
    set_state_dict(model, opt, model_state_dict=state["model"], optim_state_dict=state["opt"])


def _whole_state(opt):
    entries = (opt.state[p] for p in opt.param_groups[0]["params"][1:])
    return [whole(v) for entry in entries for _, v in sorted(entry.items()) if torch.is_tensor(v)]


def save():
    """Also records the state when saved, and the weights that the run went on to."""
    for storage in STORAGE:
        model, opt = _build(storage)
        train(model, opt)
        _save(model, opt, storage)
        record = WORLD, _whole_state(opt), train(model, opt, range(4, 8))
        if RANK == 0:
            torch.save(record, FOLDER / f"{storage}.pt")
    dist.barrier()


def resume():
    limits = {"32": 1e-6, "16": 1e-3, "8": 1e-2, "4": 0.1, "factored": 1e-3}
    for storage in STORAGE:
        world, state, expected = torch.load(FOLDER / f"{storage}.pt")
        model, opt = _build(storage)
        _load(model, opt, storage)
        assert_same(_whole_state(opt), state)
        ours = train(model, opt, range(4, 8))
        if world == WORLD:
            assert_same(ours, expected)
        flat = [torch.cat([x.flatten() for x in side]).double() for side in (ours, expected)]
        assert relative_error(*flat) < limits[storage]


def _released(folder=None):
    """One sharded layer with every kind of state. With a folder, it saves a release's file."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(256, 16), nn.Tanh(), nn.Linear(16, 1)).bfloat16()
    opt = AdamW(sharded(model).parameters(), amsgrad=True, **OPTIONS, **STORAGE["8"][1])
    if folder:
        train(model, opt)
        _save(model, opt, folder)
    return model, opt


def a_version_1_checkpoint_loads():
    resumed, unbroken = _released(), _released()
    start = weights(unbroken[0])[0].double()
    _load(*resumed, Path(__file__).with_name("checkpoints") / "v1-sharded")
    ours, expected = train(*resumed, range(4, 8)), train(*unbroken, range(8))
    assert relative_error(ours[0] - start, expected[0] - start) < 0.03
    assert resumed[1].state[resumed[0][0].weight]["step"] == 8


def a_stock_checkpoint_loads():
    models = [sharded(network()) for _ in range(2)]
    theirs = torch.optim.AdamW(models[0].parameters(), **OPTIONS)
    train(models[0], theirs)
    _save(models[0], theirs, f"stock{WORLD}")
    ours = AdamW(models[1].parameters())
    _load(models[1], ours, f"stock{WORLD}")
    assert_close(train(models[1], ours), train(models[0], theirs))
    ours.param_groups[0].update(state_bits=8, max_grad_norm=100.0)
    assert_close(train(models[1], ours), train(models[0], theirs), rtol=0, atol=3e-3)


def die_in_mid_run():
    model, opt = _build("8")
    train(model, opt)
    _save(model, opt, "8")
    train(model, opt, range(4, 6))
    if RANK == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    train(model, opt, range(6, 8))


if __name__ == "__main__":
    torch.set_num_threads(1)
    store = dist.FileStore(os.environ["STORE"], WORLD)
    dist.init_process_group(
        "gloo", store=store, rank=RANK, world_size=WORLD, timeout=timedelta(seconds=60)
    )
    for scenario in sys.argv[4:]:
        if scenario == "public_attributes":  # for the scenarios that follow
            type(HOST).struct_layout = lambda _: None
        else:
            globals()[scenario]()
        print("passed", scenario, flush=True)
    dist.barrier()
