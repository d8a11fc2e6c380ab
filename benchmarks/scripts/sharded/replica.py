"""One rank of a torchft replica under FSDP2: `replica ADDRESS WIDTH LIGHTHOUSE NUMBER RANK STORE_PORT`."""

import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor

from benchmarks.scripts.pacer import Pacer
from benchmarks.scripts.replica import start_manager
from benchmarks.scripts.sharded.workload import sharded_workload
from benchmarks.scripts.terms import LOOPBACK, REPLICA_RANKS, WORKERS
from benchmarks.scripts.workload import Workload, loopback_store


def local_state(work: Workload) -> list[Tensor]:
    """Returns this rank's shards of the weights and of Adam's state."""
    work.allocate_moments()
    parameters = list(work.model.parameters())
    tensors = [*parameters, *(each for state in work.optimizer.state.values() for each in state.values())]
    return [each.detach().to_local() if isinstance(each, DTensor) else each for each in tensors]


def main(address: str, width: str, *words: str) -> None:
    lighthouse, (number, rank, port) = words[0], map(int, words[1:])
    store = dist.TCPStore(LOOPBACK, port) if rank else loopback_store(port)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=REPLICA_RANKS)
    work = sharded_workload(int(width), init_device_mesh("cpu", (REPLICA_RANKS,)))
    shards, pacer = local_state(work), Pacer(address, export=work.export)

    def load(copies: list[Tensor]) -> None:
        for shard, copy in zip(shards, copies, strict=True):
            shard.copy_(copy)

    manager = start_manager((lambda: shards, load), port, lighthouse, number, rank=rank, ranks=REPLICA_RANKS)
    for module in work.model.modules():
        if isinstance(module, FSDPModule):
            module.set_all_reduce_hook(lambda gradient: manager.allreduce(gradient).wait())
    while True:
        step = manager.current_step() + 1
        manager.start_quorum()
        work.optimizer.zero_grad()
        # The quorum overlaps the forward pass, so a replica's share cannot depend on it.
        loss = work.loss(work.share(step, (number * REPLICA_RANKS + rank) % WORKERS, WORKERS))
        pacer.fault_point(step)
        loss.backward()
        if manager.should_commit():
            work.optimizer.step()
            replica, size = manager.participating_rank(), manager.num_participants() * REPLICA_RANKS
            place = None if replica is None else replica * REPLICA_RANKS + rank
            pacer.finished(manager.current_step(), rank=place, size=size)
