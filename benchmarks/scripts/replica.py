"""One torchft replica: `replica ADDRESS WIDTH LIGHTHOUSE NUMBER`."""

from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
import torchft
from torchft.checkpointing.pg_transport import PGTransport

from benchmarks.scripts import terms
from benchmarks.scripts.pacer import Pacer
from benchmarks.scripts.terms import LOOPBACK, WORKERS
from benchmarks.scripts.workload import FlatGradient, Workload, loopback_store

PATIENCE = timedelta(seconds=60)  # for the waits that a recovery does not go through


def start_manager(
    state: tuple[Callable[[], Any], Callable[[Any], None]],
    store_port: int,
    lighthouse: str,
    number: int,
    *,
    rank: int = 0,
    ranks: int = 1,
) -> torchft.Manager:
    """`state` gets and sets what a heal copies. The replica has `ranks` processes."""
    server = torchft.manager.ManagerServer  # it has no setting for the address that it listens on
    torchft.manager.ManagerServer = lambda **options: server(**options | {"bind": f"{LOOPBACK}:0"})
    group = torchft.ProcessGroupGloo(timeout=timedelta(seconds=terms.TORCHFT_COLLECTIVE_SECONDS))
    return torchft.Manager(
        pg=group,
        state_dict=state[0],
        load_state_dict=state[1],
        min_replica_size=WORKERS // ranks - 1,
        replica_id=f"replica_{number:04d}",
        rank=rank,
        world_size=ranks,
        hostname=LOOPBACK,
        store_addr=LOOPBACK,
        store_port=store_port,
        lighthouse_addr=lighthouse,
        heartbeat_interval=timedelta(seconds=terms.TORCHFT_HEARTBEAT_SECONDS),
        timeout=PATIENCE,
        quorum_timeout=PATIENCE,
        checkpoint_transport=PGTransport(group, timedelta(seconds=5), torch.device("cpu")),
        init_sync=False,
    )


def main(address: str, width: str, lighthouse: str, number: str) -> None:
    work, store = Workload(int(width)), loopback_store()
    gradient = FlatGradient(work.model)
    pacer = Pacer(address, export=work.export)
    manager = start_manager((work.state_dict, work.load_state_dict), store.port, lighthouse, int(number))
    while True:
        step = manager.current_step() + 1
        manager.start_quorum()
        work.optimizer.zero_grad()
        # The quorum overlaps the forward pass, so a replica's share cannot depend on it.
        loss = work.loss(work.share(step, int(number) % WORKERS, WORKERS))
        pacer.fault_point(step)
        size = manager.num_participants()
        (loss / size).backward()
        manager.allreduce(gradient.gather(), reduce_op=dist.ReduceOp.SUM).wait()
        if manager.should_commit():
            work.optimizer.step()
            pacer.finished(manager.current_step(), rank=manager.participating_rank(), size=size)
