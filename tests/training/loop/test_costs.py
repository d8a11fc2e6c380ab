"""What a healthy step costs, in lines of Python and in bytes."""

import json
import sys

import pytest
import torch
from torch import nn

import seawall
from tests.support.crew import NO_RETRIES


def lines_of_a_step(new_job, parameters, *, chosen, **settings):
    """Counts those of the library in the last of six steps, from its `backward` to the next step's body."""
    weights, lines = nn.ParameterList(torch.ones(2) for _ in range(parameters)), []
    job, _, _ = new_job(weights)
    listed = list(weights)

    def trace(frame, event, _):
        if frame.f_code.co_filename.startswith(seawall.__path__[0]):
            lines.append(event)
            return trace
        return None

    previous = sys.gettrace()
    for step in job.steps(range(8), batch_size=4, max_steps=7, **settings):
        sys.settrace(trace if step.number == 6 else previous)
        step.backward(lambda _: torch.stack(listed).sum(), params=listed[1:] if chosen else None)
    return len(lines)


@pytest.mark.parametrize("settings", [{"chosen": False}, {"chosen": True, "micro_batch_size": 2}])
def test_a_step_runs_no_more_python_for_more_parameters(new_job, settings):
    assert lines_of_a_step(new_job, 1000, **settings) == lines_of_a_step(new_job, 10, **settings) > 100


WITH_AN_AVERAGE = """
import copy, json, sys, time, seawall, torch
from tests.support.traps import Traps
mesh = json.loads(sys.argv[1])
job = seawall.join(mesh=mesh)
torch.manual_seed(0)
model = torch.nn.ModuleDict({name: torch.nn.Linear(32, 32, bias=False) for name in ("body", "rare", "other")})
average, model = copy.deepcopy(model).double(), model.double()
for layer in (*model.values(), *average.values()) if mesh else ():
    torch.distributed.fsdp.fully_shard(layer, mesh=job.mesh)
job.track(model=model, average=average, optimizer=torch.optim.SGD(model.parameters()))
journal, data = Traps(job, model).journal, torch.ones(4, 32, dtype=torch.float64)
journal.write("start")
for step in job.steps(data, batch_size=4):
    names = job.state.get("names", ["body"])
    before = job.meter.page.cross_group_bytes
    step.backward(lambda batch: sum(model[name](batch).mean() for name in names))
    for name, layer in model.items():
        gradient = layer.weight.grad
        gradient = gradient.to_local() if mesh and gradient is not None else gradient
        assert (gradient == 1 / 32).all() if name in names else gradient is None
    sent, attempts = job.meter.page.cross_group_bytes - before, step.gradients.calls[0].attempts
    journal.write("step", step=step.number, rank=job.rank, size=job.world_size, sent=sent, attempts=attempts)
    if job.world_size == 3 * (2 if mesh else 1):
        job.state["left"] = job.state.get("left", 4) - 1
        job.state["names"] = [["body"], ["body"], ["other"], ["body", "rare"]][job.state["left"]]
        if not job.state["left"]:
            job.stop()
    time.sleep(0.01)
"""


@pytest.mark.parametrize("mesh", [None, pytest.param({"dp": 2}, marks=pytest.mark.long)], ids=str)
def test_an_unfrozen_average_is_not_sent_and_a_late_starter_costs_one_retry(crew, mesh):
    """Of six equal layers one is used at first. A third replica joins, and then two more layers wake."""
    width = 2 if mesh else 1
    sizes = {"min_workers": 2 * width, "max_workers": 2 * width, "per_replica": width if mesh else None}
    job = crew([sys.executable, "-c", WITH_AN_AVERAGE, json.dumps(mesh)], **sizes, **NO_RETRIES)
    job.trains(2 * width)
    job.resize(3 * width)
    assert job.outcome().succeeded, job.describe()
    layer = 32 * 32 * 8 // width
    two, three = (job.journal.entries("step", rank=0, size=count * width) for count in (2, 3))
    assert [each["sent"] // layer for each in two[:3]] == [6, 1, 1]
    per_peer = [(each["sent"] // (2 * layer), each["attempts"]) for each in three]
    assert per_peer == [(1, 1), (1 + 3, 2), (3, 1), (3, 1)]
