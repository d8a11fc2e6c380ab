"""A plain DDP script, which keeps its own checkpoint if given a file: `ddp ADDRESS WIDTH [FILE]`."""

import itertools
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from benchmarks.scripts.pacer import Pacer
from benchmarks.scripts.terms import CHECKPOINT_EVERY_STEPS
from benchmarks.scripts.workload import Workload


def save(work: Workload, step: int, file: Path) -> None:
    if dist.get_rank() == 0:
        torch.save({"step": step, **work.state_dict()}, file.with_suffix(".partial"))
        file.with_suffix(".partial").replace(file)
    dist.barrier()


def main(address: str, width: str, checkpoint: str | None = None) -> None:
    work, done = Workload(int(width)), 0
    if checkpoint and Path(checkpoint).exists():
        state = torch.load(checkpoint, mmap=True)
        work.load_state_dict(state)
        done = state["step"]
    dist.init_process_group("gloo")
    rank, size = dist.get_rank(), dist.get_world_size()
    # All ranks have the same seed or checkpoint, so they need no first broadcast.
    model = DistributedDataParallel(work.model, gradient_as_bucket_view=True, init_sync=False)
    pacer = Pacer(address, export=work.export)
    for step in itertools.count(done + 1):
        work.optimizer.zero_grad()
        loss = work.loss(work.share(step, rank, size), model)
        pacer.fault_point(step)
        loss.backward()
        work.optimizer.step()
        every = pacer.order.save_every or CHECKPOINT_EVERY_STEPS
        pacer.finished(step, rank=rank, size=size)
        if checkpoint and step % every == 0:
            save(work, step, Path(checkpoint))


if __name__ == "__main__":
    main(*sys.argv[1:])
