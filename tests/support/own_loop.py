"""A DDP script that keeps its own loop, with `restore`, `step_done` and `finish`."""

import itertools

import torch
from torch import nn

import seawall
from tests.support import model as problem
from tests.support.journal import Journal

job, journal = seawall.join(in_place=False), Journal()
plain = problem.network().to(job.device)
model = nn.parallel.DistributedDataParallel(plain)
optimizer, schedule = problem.optimizer_and_schedule(model)
job.track(model=model, optimizer=optimizer, schedule=schedule)
journal.write("start")

for step in itertools.count(job.restore() + 1):
    problem.ddp_step(model, optimizer, schedule, step)
    journal.write("step", step=step, rank=job.rank, size=job.world_size)
    if journal.is_set("stop"):
        job.stop()
    if not job.step_done():
        break

job.finish()
if job.is_leader:
    torch.save({"weights": plain.state_dict(), "steps": step}, journal.directory / "result.pt")
journal.write("end")
