"""Real ranks over gloo on loopback. ranks.py holds what they check."""

import shutil
import tempfile
from pathlib import Path

import pytest
from forked import Program
from table import LOOPBACK

SCENARIOS = [
    "ddp",
    "ddp_replicas_round_alike",
    "ddp_refuses_stepping_in_backward",
    "zero",
    "fsdp1_refuses_clipping",
    "an_unknown_partitioner_is_refused",
    "marked_tensor_parallel_weights_are_refused",
    "fsdp_refuses_differentiable_steps_before_making_state",
    "fsdp",
    "fsdp_offloaded",
    "fsdp_replicated_and_sharded",
    "fsdp_mixed_precision",
    "fsdp_steps_without_communication",
    "fsdp_skips_on_every_rank",
    "fsdp_steps_in_backward_on_reduced_gradients",
    "fsdp_swaps_the_average_in",
    "tensor_parallel",
    "stages_cover_whole_tensors",
    "adafactor_reduces_across_shards",
    "a_stage_takes_one_all_reduce",
    "lamb_steps_in_backward_on_shards",
    "partial_gradients_are_reduced",
    "a_stock_checkpoint_loads",
    "a_version_1_checkpoint_loads",
]
RELATIVES = ["relatives_cover_all_shards", "relatives_resume_on_shards", "prodigy_sums_over_fsdp1"]


def launch(folder, world, scenarios):
    """Each rank's exit code and output."""
    scratch = Path(tempfile.mkdtemp(dir=folder))
    environment = {"STORE": str(scratch / "store")} | LOOPBACK
    script = Path(__file__).with_name("ranks.py")
    ranks = [
        Program(script, [folder, rank, world, *scenarios], scratch / f"{rank}.log", environment)
        for rank in range(world)
    ]
    try:
        return [rank.result() for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()


def run(folder, world, scenarios):
    results = launch(folder, world, scenarios)
    assert [code for code, _ in results] == [0] * world, "\n".join(log for _, log in results)
    assert all(log.count("passed") == len(scenarios) for _, log in results)


def test_two_ranks_then_three_then_two(tmp_path):
    run(tmp_path, 2, [*SCENARIOS, "save", "resume"])
    run(tmp_path, 3, ["resume", *SCENARIOS, "save", "resume", *RELATIVES])
    run(
        tmp_path, 2, ["resume", "public_attributes", "ddp", "fsdp", "partial_gradients_are_reduced"]
    )


@pytest.mark.whole
def test_a_killed_run_restarts_to_the_same_weights(tmp_path):
    run(tmp_path, 2, ["save"])
    shutil.rmtree(tmp_path / "8")
    survivor, killed = (code for code, _ in launch(tmp_path, 2, ["die_in_mid_run"]))
    assert (survivor != 0, killed) == (True, -9)
    run(tmp_path, 2, ["resume"])


def test_deepspeed(tmp_path):
    scenarios = ["zero_trains_and_resumes", "zero_trains_and_resumes_through_accelerate"]
    run(
        tmp_path,
        2,
        [
            "deepspeed_clips_globally_or_refuses",
            *scenarios,
            "trainer_keeps_our_optimizer_under_zero",
        ],
    )
