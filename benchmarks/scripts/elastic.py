"""Seawall's library: `elastic ADDRESS WIDTH [in-order]`."""

import sys
from collections.abc import Sequence

from torch import Tensor

import seawall
from benchmarks.scripts.pacer import Pacer
from benchmarks.scripts.terms import BATCH_SIZE, IN_ORDER
from benchmarks.scripts.workload import Workload


def main(address: str, width: str, *flags: str) -> None:
    job = seawall.join()
    work = Workload(int(width))
    job.track(model=work.model, optimizer=work.optimizer)
    pacer = Pacer(address, idle=lambda: job.busy(3600), export=work.export)

    def loss_fn(batch: Sequence[Tensor]) -> Tensor:
        loss = work.loss(batch)
        pacer.fault_point(step.number)
        return loss

    for step in job.steps(
        work.dataset, batch_size=BATCH_SIZE, max_steps=10**9, shuffle=IN_ORDER not in flags
    ):
        job.loop.one_vote = pacer.order.one_vote  # so that the same processes are timed both ways
        step.backward(loss_fn)
        work.optimizer.step()
        pacer.finished(step.number, rank=job.rank, size=job.world_size)


if __name__ == "__main__":
    main(*sys.argv[1:])
