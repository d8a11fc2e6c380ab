"""A DDP script that knows nothing of Seawall and keeps its own checkpoint."""

import os

import torch
import torch.distributed as dist

from tests.support import model as problem
from tests.support.journal import Journal

journal = Journal()
journal.write(
    "start",
    env={
        key: value for key, value in os.environ.items() if "RANK" in key or "SIZE" in key or "ELASTIC" in key
    },
)
dist.init_process_group("gloo")
plain = problem.network()
optimizer, schedule = problem.optimizer_and_schedule(plain)
parts, path, step = (
    {"model": plain, "optimizer": optimizer, "schedule": schedule},
    journal.directory / "plain.pt",
    0,
)
if path.exists():
    saved = torch.load(path)
    step = saved["step"]
    for name, part in parts.items():
        part.load_state_dict(saved[name])
model = torch.nn.parallel.DistributedDataParallel(plain)

stop = torch.zeros(1)
while not stop:
    step += 1
    problem.ddp_step(model, optimizer, schedule, step)
    journal.write("step", step=step, rank=dist.get_rank(), size=dist.get_world_size())
    if dist.get_rank() == 0:
        torch.save(
            {"step": step} | {name: part.state_dict() for name, part in parts.items()},
            path.with_suffix(".new"),
        )
        path.with_suffix(".new").rename(path)
    for _ in journal.spring("stepped", step=step, rank=dist.get_rank()):
        os.abort()
    dist.all_reduce(stop.fill_(journal.is_set("stop")))
del model  # a gloo group that DDP still holds can deadlock when DDP is freed
dist.destroy_process_group()
