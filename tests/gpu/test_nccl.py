"""What only a GPU can show. Workers share one device, which NCCL allows as each claims another host."""

import json
import sys

import pytest
import torch

from seawall.protocol.terms import Action, Backend, Cause
from tests.support.crew import script

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="torch sees no CUDA device"),
]

ON_GPU = {"pod": {"gpus": 1}, "max_restarts": 0, "backoff_limit": 0}


def mixed_precision(**options):
    return [sys.executable, "-m", "tests.support.gpu_train", json.dumps(options)]


def assert_survivors_kept_their_processes(job):
    pods = [each["pod"] for each in job.journal.entries("start")]
    assert len(pods) == len(set(pods))


@pytest.mark.parametrize("backend", [Backend.NCCL, Backend.GLOO])
def test_a_kill_a_freeze_a_notice_and_joins_end_with_the_plain_loops_model(crew, backend):
    settings = ON_GPU | {"pod": {"gpus": 1, "backend": backend}}
    job = crew(script(), min_workers=1, max_workers=3, worker_timeout_seconds=3, checkpoint={}, **settings)
    for action, point, rank in (("die", "forward", 0), ("freeze", "bucket sent", 1), ("notice", "body", 2)):
        job.trains(3)
        known = len(job.causes)
        job.journal.arm(action, point, rank=rank)
        job.until(lambda: len(job.causes) > known and job.incidents[known + 1].recovery_seconds, action)  # noqa: B023
        print(backend, action, job.incidents[known + 1].recovery_seconds)
    job.trains(3)
    result = job.finish()
    job.assert_exact(result)
    assert all(each.is_cuda for each in result["weights"].values())
    assert_survivors_kept_their_processes(job)


@pytest.mark.parametrize("point", ["before forming the process group", "donating", "receiving"])
def test_a_death_while_a_communicator_forms_or_state_moves(crew, point):
    job = crew(script(), min_workers=2, max_workers=2, **ON_GPU)
    job.trains(2)
    job.journal.arm("die", point)
    job.resize(3)
    job.until(lambda: job.causes, "the death")
    job.trains(3)
    job.assert_exact(job.finish())
    assert_survivors_kept_their_processes(job)


def test_a_real_cuda_oom_halves_the_micro_batch_without_a_new_communicator(crew):
    crew.journal.arm("out_of_memory", "gradient", rank=1, above=8, always=True, quiet=True)
    job = crew(script(steps=8, trap_gradients=True), min_workers=2, max_workers=2, **ON_GPU)
    job.assert_exact(job.result())
    assert [(each.cause, each.action) for each in job.incidents.values()] == [
        (Cause.DEVICE_OOM, Action.SHRINK_MICRO_BATCH)
    ]
    assert job.report.record.roster == 1


@pytest.mark.parametrize("compiled", [False, True])
def test_mixed_precision_keeps_replicas_equal_with_one_synchronisation_a_step(crew, compiled):
    job = crew(
        mixed_precision(compile=compiled),
        min_workers=1,
        max_workers=3,
        checksum_every_steps=1,
        checkpoint={"interval_seconds": 1},
        **ON_GPU,
    )
    job.until(lambda: job.journal.entries("step", size=3), "the first step", seconds=180)
    job.trains(3, steps=25)
    for _ in range(2):
        job.journal.arm("die", "bucket sent", rank=2)
        job.trains(2, steps=1)
        job.trains(3, steps=10)
    survivor = job.active[0]
    job.finish()
    steps = job.journal.entries("step", pod=survivor)
    assert job.causes == [Cause.NODE_LOST] * 2
    assert steps[-1]["backend"] == "Nccl"
    assert steps[-1]["loss"] < steps[0]["loss"]
    assert min(each["scale"] for each in steps) < 2.0**33
    assert [each["syncs"] for each in steps[-5:]] == [1] * 5
    assert {each["graphs"] for each in steps[1:]} == {int(compiled)}
    assert steps[-1]["memory"] <= 1.05 * steps[20]["memory"]


def test_fsdp2_on_nccl_restarts_at_another_size(crew):
    job = crew(
        script(wrapper="fsdp"),
        min_workers=2,
        max_workers=3,
        checkpoint={"snapshot_interval_seconds": 0.1},
        **ON_GPU,
    )
    job.trains(3, steps=10)
    job.wanted = 0
    job.kill(job.active[1])
    job.trains(2)
    job.assert_exact(job.finish())
    assert job.causes == [Cause.NODE_LOST]


def test_a_hang_names_its_rank_and_prints_the_flight_recorder(crew):
    crew.journal.arm("hang", "loss", step=5, rank=1)
    job = crew(
        script(steps=8), min_workers=2, max_workers=2, hang_timeout_seconds=8, **ON_GPU | {"max_restarts": 1}
    )
    job.assert_exact(job.result())
    stuck = job.journal.entries("trap")[0]["pod"]
    assert [(each.cause, each.node) for each in job.incidents.values()] == [(Cause.HANG, stuck)]
    assert "NCCL collective" in job.log(stuck)
