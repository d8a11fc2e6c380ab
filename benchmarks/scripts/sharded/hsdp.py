"""Stock HSDP, with no fault tolerance: `hsdp ADDRESS WIDTH`."""

import itertools

import torch.distributed as dist

from benchmarks.scripts.pacer import Pacer
from benchmarks.scripts.sharded.workload import replicas_mesh, sharded_workload


def main(address: str, width: str) -> None:
    dist.init_process_group("gloo")
    rank, size = dist.get_rank(), dist.get_world_size()
    work = sharded_workload(int(width), replicas_mesh(size))
    pacer = Pacer(address, export=work.export)
    for step in itertools.count(1):
        work.optimizer.zero_grad()
        work.loss(work.share(step, rank, size)).backward()
        work.optimizer.step()
        pacer.finished(step, rank=rank, size=size)
