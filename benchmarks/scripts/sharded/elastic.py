"""Seawall's library under FSDP2, noting its memory and its snapshots: `elastic ADDRESS WIDTH [in-order]`."""

import sys
from collections.abc import Sequence
from pathlib import Path

from torch import Tensor

import seawall
from benchmarks.scripts.pacer import Pacer
from benchmarks.scripts.sharded.workload import sharded_workload
from benchmarks.scripts.terms import BATCH_SIZE, IN_ORDER
from seawall.training.saving.pace import SnapshotPace


def reset_peak() -> None:
    Path("/proc/self/clear_refs").write_text("5")


def peak_bytes() -> int:
    """Returns the most resident memory since `reset_peak`, without the pages of libraries."""
    lines = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return (int(lines["VmHWM"].split()[0]) - int(lines["RssFile"].split()[0])) << 10


def main(address: str, width: str, *flags: str) -> None:
    job = seawall.join(mesh={"dp": -1})
    reset_peak()
    before_model, healing, snapshots = peak_bytes(), None, []
    work = sharded_workload(int(width), job.mesh["dp"])
    job.track(model=work.model, optimizer=work.optimizer)
    note_stall = SnapshotPace.note_stall

    def note_snapshot(pace: SnapshotPace, seconds: float) -> None:
        snapshots.append(job.loop.state.step)
        note_stall(pace, seconds)

    def figures() -> dict[str, object]:
        return {"healing": healing, "training": peak_bytes() - before_model, "snapshots": snapshots}

    def loss_fn(batch: Sequence[Tensor]) -> Tensor:
        loss = work.loss(batch)
        pacer.fault_point(step.number)
        return loss

    SnapshotPace.note_stall = note_snapshot
    pacer = Pacer(address, idle=lambda: job.busy(3600), figures=figures, export=work.export)
    reset_peak()
    for step in job.steps(
        work.dataset, batch_size=BATCH_SIZE, max_steps=10**9, shuffle=IN_ORDER not in flags
    ):
        if healing is None:
            healing = peak_bytes() - before_model
            reset_peak()
        step.backward(loss_fn)
        work.optimizer.step()
        pacer.finished(step.number, rank=job.rank, size=job.world_size)


if __name__ == "__main__":
    main(*sys.argv[1:])
