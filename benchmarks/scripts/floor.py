"""What bare gloo takes for the work that any recovery or join has to do: `floor ADDRESS WIDTH`."""

import itertools
import time

import torch
import torch.distributed as dist

from benchmarks.scripts.pacer import Pacer
from benchmarks.scripts.workload import FlatGradient, Workload


def main(address: str, width: str) -> None:
    dist.init_process_group("gloo")
    rank, size = dist.get_rank(), dist.get_world_size()
    store = dist.group.WORLD.get_group_store()
    work = Workload(int(width))
    gradient = FlatGradient(work.model)
    state = torch.ones(3 * sum(each.numel() for each in work.model.parameters()))  # weights and two moments
    pacer = Pacer(address)

    def step(group: dist.ProcessGroup | dist.ProcessGroupGloo) -> None:
        work.optimizer.zero_grad()
        (work.loss(work.share(0, rank, group.size())) / group.size()).backward()
        group.allreduce([gradient.gather()]).wait()
        work.optimizer.step()

    def regroup(trial: int) -> object:
        if rank == size - 1:
            return None
        group = dist.ProcessGroupGloo(dist.PrefixStore(f"trial {trial}", store), rank, size - 1)
        step(group)
        return group

    def send(_: int) -> object:
        return dist.send(state, 1) if rank == 0 else dist.recv(state, 0) if rank == 1 else None

    tasks = {"regroup": regroup, "broadcast": lambda _: dist.broadcast(state, 0), "send": send}
    for trial in itertools.count():
        step(dist.group.WORLD)
        for name, task in tasks.items():
            dist.barrier()
            started = time.monotonic()
            kept = task(trial)  # closing a group is not part of the work
            pacer.report("span", name=name, started=started, ended=time.monotonic())
            dist.barrier()
            del kept
        pacer.park()
