"""A plain FSDP2 script that saves with `dcp.async_save`: `saving ADDRESS WIDTH DIRECTORY [hsdp]`."""

import itertools
import shutil
import sys
import time
from pathlib import Path
from typing import Any

import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.device_mesh import init_device_mesh

from benchmarks.scripts.pacer import Pacer
from benchmarks.scripts.sharded.workload import replicas_mesh, sharded_workload


def saved_steps(directory: Path) -> list[int]:
    """DCP writes the metadata last, so a checkpoint that has them is complete."""
    return sorted(int(each.parent.name) for each in directory.glob("*/.metadata"))


class Saver:
    """It keeps its staging buffers, and does not wait for the disk."""

    def __init__(self, directory: Path, state: dict[str, Any]) -> None:
        self._directory, self._state = directory, state
        self._group = dist.new_group(backend="gloo")  # Its thread must not share the group of FSDP2.
        self._stager = DefaultStager(StagingOptions(False, False, False, False))
        self._writing: Any = None

    def wait(self) -> None:
        if self._writing:
            self._writing.result()
        for step in saved_steps(self._directory)[:-1] if dist.get_rank() == 0 else ():
            shutil.rmtree(self._directory / str(step))

    def begin(self, step: int) -> None:
        writer = dcp.FileSystemWriter(self._directory / str(step), sync_files=False)
        self._writing = dcp.async_save(
            self._state, storage_writer=writer, process_group=self._group, async_stager=self._stager
        )


def main(address: str, width: str, directory: str, *flags: str) -> None:
    dist.init_process_group("gloo")
    rank, size = dist.get_rank(), dist.get_world_size()
    mesh = replicas_mesh(size) if "hsdp" in flags else init_device_mesh("cpu", (size,))
    work = sharded_workload(int(width), mesh)
    work.allocate_moments()
    # These are the live tensors, so a load fills them in place and one dictionary serves every save.
    state = dict(zip(("model", "optimizer"), get_state_dict(work.model, work.optimizer), strict=True))
    if done := max(saved_steps(Path(directory)), default=0):
        dcp.load(state, checkpoint_id=Path(directory, str(done)))
    saver, pacer = Saver(Path(directory), state), Pacer(address, export=work.export)
    for step in itertools.count(done + 1):
        work.optimizer.zero_grad()
        loss = work.loss(work.share(step, rank, size))
        pacer.fault_point(step)
        loss.backward()
        work.optimizer.step()
        every = pacer.order.save_every
        pacer.finished(step, rank=rank, size=size)
        if every and step % every == 0:
            saver.wait()
            started = time.monotonic()
            saver.begin(step)
            pacer.report("span", name="stall", started=started, ended=time.monotonic())


if __name__ == "__main__":
    main(*sys.argv[1:])
