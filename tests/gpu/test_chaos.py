"""Seeded faults on NCCL, deaths while a communicator connects among them."""

import pytest
import torch

from tests.support import chaos, replica_chaos, replicas
from tests.support.model import TOLERANCE

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="torch sees no CUDA device"),
]

CONNECTING = "the first collective"


def deaths_while_connecting(job):
    return len(job.journal.entries("trap", at=CONNECTING))


def test_a_replicated_job(crew, record_property):
    job = crew(chaos.chaos_script(), pod={"gpus": 1}, **chaos.RULES | {"worker_timeout_seconds": 4})
    faults = chaos.Chaos(job, seed=1)
    faults.in_a_recovery = (*faults.in_a_recovery, CONNECTING)
    faults.run(25)
    faults.in_a_recovery = (CONNECTING,)
    while deaths_while_connecting(job) < 2:
        faults.die_in_a_recovery()
    right, verdict = chaos.judge(job, job.finish(), "allreduce")
    record_property(
        "Chaos, replicated",
        f"{faults.faults.total()} faults, {deaths_while_connecting(job)} of them deaths while a communicator "
        f"connected. {verdict}",
    )
    assert right, verdict


def test_sharded_replicas(crew, record_property):
    job = replica_chaos.start(
        "fsdp", lambda script, pod, **rules: crew(script, pod=pod | {"gpus": 1}, **rules)
    )
    faults = replica_chaos.ReplicaChaos(job, 1, "fsdp")
    faults.run(8)
    distance = replicas.distance(job.finish())
    record_property(
        "Chaos, three FSDP2 replicas",
        f"{faults.faults.total()} faults. Largest difference from the plain loop: {distance:.2g}",
    )
    assert distance < TOLERANCE
    assert not replica_chaos.redone_steps(job)
    assert not job.report.record.state_losses
