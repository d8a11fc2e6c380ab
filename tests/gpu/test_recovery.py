"""Recovery on a GPU: a death while a communicator forms, and the memory and descriptors that it costs."""

import sys

import psutil
import pytest
import torch

from seawall.protocol.terms import Cause
from tests.support.crew import NO_RETRIES, script

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="torch sees no CUDA device"),
]

ON_GPU = {"pod": {"gpus": 1}, **NO_RETRIES}

NOTES_ITS_PEAK = """
import sys, seawall, torch
from tests.support.traps import Traps
job = seawall.join()
torch.manual_seed(0)
model = torch.nn.Sequential(*(torch.nn.Linear(2048, 2048) for _ in range(16))).to(job.device)
forward = torch.compile(model) if sys.argv[1] == "True" else model
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)
job.track(model=model, optimizer=optimizer)
traps = Traps(job, model)
traps.journal.write("start")
for step in job.steps(torch.utils.data.TensorDataset(torch.randn(96, 2048)), batch_size=12):
    traps.step = step.number
    step.backward(lambda batch: forward(batch[0]).square().mean())
    optimizer.step()
    peak = torch.cuda.max_memory_allocated()
    traps.journal.write("step", step=step.number, rank=job.rank, size=job.world_size, peak=peak)
"""
WEIGHT_BYTES = 16 * 2048 * 2049 * 4


def test_survivors_keep_their_state_when_a_worker_dies_as_their_communicator_connects(crew):
    job = crew(script(), min_workers=2, max_workers=2, **ON_GPU)
    job.trains(2)
    job.journal.arm("die", "the first collective", pod="w3")
    job.resize(3)
    job.until(lambda: job.causes, "the death")
    job.trains(3)
    job.assert_exact(job.finish())
    assert sorted(each["pod"] for each in job.journal.entries("start")) == ["w1", "w2", "w3", "w4"]
    assert [(each.cause, each.lost_steps) for each in job.incidents.values()] == [(Cause.NODE_LOST, 0)]


@pytest.mark.parametrize("compiled", [False, True])
def test_a_join_and_a_redo_need_no_more_device_memory_than_training(crew, compiled):
    job = crew([sys.executable, "-c", NOTES_ITS_PEAK, str(compiled)], min_workers=2, max_workers=2, **ON_GPU)
    job.until(lambda: job.journal.entries("step", size=2), "the first step", seconds=180)
    training = job.trains(2, steps=5)["peak"]
    job.resize(3)
    job.until(lambda: len(job.journal.entries("step", pod="w3")) > 5, "the joiner's steps", seconds=180)
    job.wanted = 0
    job.journal.arm("die", "bucket sent", pod="w2")
    job.until(lambda: job.causes, "the death")
    job.trains(2)
    # The stage that state passes through is an eighth of these weights; any further copy would be whole.
    assert max(each["peak"] for each in job.journal.entries("step")) <= training + WEIGHT_BYTES / 4
    assert job.causes == [Cause.NODE_LOST]


def test_a_survivor_keeps_no_descriptor_or_thread_for_a_dead_peer(crew, record_property):
    job = crew(script(pause=0.02), min_workers=1, max_workers=3, **ON_GPU)
    job.trains(3)
    survivor = psutil.Process(job.processes(job.active[0])[1])

    def lose_a_peer():
        known = len(job.causes)
        job.journal.arm("die", "bucket sent", rank=1)
        job.until(lambda: len(job.causes) > known, "the death")
        job.trains(3, steps=10)
        return survivor.num_fds(), survivor.num_threads()

    counts = [lose_a_peer() for _ in range(8)]
    print(counts)
    # An old communicator is disposed of in the background, so a count can be too high, and never too low.
    early, late = ([min(column) for column in zip(*part, strict=True)] for part in (counts[:3], counts[-3:]))
    record_property(
        "Descriptors and threads of a survivor", f"{early} after the first deaths, {late} after 8"
    )
    assert late[0] <= early[0]
    assert late[1] <= early[1]
