"""A transformer in bfloat16, under Seawall or DDP: `gpu seawall|ddp|regrouping ADDRESS [DIRECTORY]`.

Given a directory, the DDP script saves there with `dcp.async_save`.
"""

import itertools
import math
import os
import sys
import time
from collections.abc import Sequence

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import TensorDataset

from benchmarks.gpu import terms
from benchmarks.scripts.pacer import Pacer


class Workload:
    def __init__(self, device: torch.device) -> None:
        torch.manual_seed(0)
        layer = nn.TransformerEncoderLayer(terms.WIDTH, 8, 4 * terms.WIDTH, 0.0, batch_first=True)
        self.model = nn.Sequential(
            nn.Embedding(terms.VOCABULARY, terms.WIDTH),
            nn.TransformerEncoder(layer, terms.LAYERS),
            nn.Linear(terms.WIDTH, terms.VOCABULARY),
        ).to(device)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=1e-4, fused=True)
        self.tokens = torch.randint(terms.VOCABULARY, (100 * terms.BATCH_SIZE, terms.SEQUENCE))
        self._device = device

    def loss(self, tokens: Tensor, wrapper: nn.Module | None = None) -> Tensor:
        with torch.autocast(self._device.type, torch.bfloat16):
            logits = (wrapper or self.model)(tokens)
            return nn.functional.cross_entropy(logits.flatten(0, 1), tokens.roll(-1, 1).flatten())

    def wrapped(self, group: dist.ProcessGroup | None = None) -> DistributedDataParallel:
        return DistributedDataParallel(
            self.model, process_group=group, gradient_as_bucket_view=True, init_sync=False
        )

    def step(self, number: int, wrapper: DistributedDataParallel) -> None:
        group = wrapper.process_group
        share = self.tokens.split(terms.BATCH_SIZE)[number % 100].tensor_split(group.size())[group.rank()]
        self.optimizer.zero_grad()
        self.loss(share.pin_memory().to(self._device, non_blocking=True), wrapper).backward()
        self.optimizer.step()


def stamp(pacer: Pacer, step: int, rank: int, size: int) -> None:
    """In a timed run of steps the host may be ahead of the GPU, except at the run's two ends."""
    order = pacer.order
    if not order.batched or order.until in (step, step + terms.TIMED_STEPS):
        torch.cuda.synchronize()
    pacer.finished(step, rank=rank, size=size)


def note_save(pacer: Pacer) -> None:
    pacer.report("span", name="save", started=time.monotonic(), ended=math.inf)


def under_seawall(address: str) -> None:
    import seawall
    from seawall.training import failpoints

    job = seawall.join()
    work = Workload(job.device)
    job.track(model=work.model, optimizer=work.optimizer)
    pacer = Pacer(address, idle=lambda: job.busy(3600))
    failpoints.listeners.append(lambda point: note_save(pacer) if point == "before a save" else None)

    def loss_fn(batch: Sequence[Tensor]) -> Tensor:
        loss = work.loss(batch[0])
        pacer.fault_point(step.number)
        return loss

    for step in job.steps(TensorDataset(work.tokens), batch_size=terms.BATCH_SIZE, max_steps=10**9):
        step.backward(loss_fn)
        work.optimizer.step()
        stamp(pacer, step.number, job.rank, job.world_size)


def start_ddp() -> Workload:
    dist.init_process_group("cpu:gloo,cuda:nccl")
    return Workload(torch.device("cuda", 0))


def under_ddp(address: str, directory: str | None = None) -> None:
    work = start_ddp()
    model, pacer = work.wrapped(), Pacer(address)
    due, saving = time.monotonic(), None
    for step in itertools.count(1):
        work.step(step, model)
        stamp(pacer, step, dist.get_rank(), dist.get_world_size())
        if directory and time.monotonic() > due and (saving is None or saving.done()):
            note_save(pacer)
            due = time.monotonic() + terms.SAVE_SECONDS
            state = {"model": work.model.state_dict(), "optimizer": work.optimizer.state_dict()}
            saving = dcp.async_save(state, checkpoint_id=directory)


def regrouping(address: str) -> None:
    """What is left of a recovery for processes that already know of the loss: a new group, and a step."""
    work, pacer = start_ddp(), Pacer(address)
    for trial in itertools.count():
        dist.barrier(dist.new_group(backend="gloo"))
        started = time.monotonic()
        group = dist.new_group(backend="nccl")
        work.step(trial, work.wrapped(group))
        torch.cuda.synchronize()
        pacer.report("span", name="regroup", started=started, ended=time.monotonic())
        dist.destroy_process_group(group)
        pacer.park()


def main(contender: str, *arguments: str) -> None:
    os.environ["BENCH_POD"] = os.environ.get("SEAWALL_POD_NAME", "")
    {"seawall": under_seawall, "ddp": under_ddp, "regrouping": regrouping}[contender](*arguments)


if __name__ == "__main__":
    main(*sys.argv[1:])
