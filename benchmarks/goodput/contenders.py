"""The contenders, each with a worker that can be killed at any moment and one that is ready to return."""

import contextlib
import signal
import statistics
from abc import ABC, abstractmethod
from collections.abc import Iterator
from pathlib import Path

import psutil

from benchmarks import jobs, peers
from benchmarks.crew import Crew, Worker
from benchmarks.goodput.accounting import ROUND_SECONDS
from benchmarks.scripts.terms import IN_ORDER, WORKERS, Order
from benchmarks.sharded import contenders as sharded
from seawall.reliability import intervals
from seawall.sandbox import processes

_NEVER = 10**9


class Contender(Crew, ABC):
    drops = False  # whether a lost worker's share of the batch goes untrained

    @abstractmethod
    def prepare(self, rank: int) -> None:
        """Chooses the next victim, and starts what another machine would. Nothing is timed meanwhile."""

    @abstractmethod
    def playing(self) -> contextlib.AbstractContextManager[list[int]]:
        """Surrounds a turn, and yields the processes that its kill ends."""

    def bring_back(self) -> None:
        self.send(Order(open_ended=True), [worker for worker in self.workers if not worker.admitted])


class Seawall(jobs.ElasticJob, Contender):
    """The worker that returns is a spare, which is held back just before it would ask for a rank."""

    flags = (IN_ORDER,)

    def prepare(self, rank: int) -> None:
        self._victim, spares = self.with_rank(rank), WORKERS - self.survivors
        self.add_spares(spares)
        self.start_pods(WORKERS + spares)

    @contextlib.contextmanager
    def playing(self) -> Iterator[list[int]]:
        yield [*self._silence_kubelet(self._victim), self._victim.pid]
        self._sandbox.kill(self._victim.node)
        self._release(self._victim)


class ShardedSeawall(Seawall, sharded.ShardedJob):
    """A spare replica returns. The victim's mate restarts, and is half of the next one."""


class Torchft(peers.Torchft, Contender):
    drops = True

    def prepare(self, rank: int) -> None:
        """A replica's number decides its share of the batch, and the new one takes over the victim's."""
        members = sorted(self.members, key=lambda worker: worker.history[-1].rank or 0)
        self._victim, replicas = self._replica_of[members[rank].pid], WORKERS // self.replica_ranks
        self._add_replica(next(self._numbers) * replicas + self._victim % replicas)
        self.wait(lambda: len(self.parked) == WORKERS + self.replica_ranks, "start a replica")

    @contextlib.contextmanager
    def playing(self) -> Iterator[list[int]]:
        with self._awake():
            yield [pid for pid, number in self._replica_of.items() if number == self._victim]

    def export(self, directory: Path) -> list[Path]:
        processes.send(self._pids(), signal.SIGCONT)
        return super().export(directory)


class ShardedTorchft(Torchft, sharded.ShardedTorchft):
    """The victim's mate dies with it, which spares torchft the wait for a launcher to end it."""


class Torchrun(peers.Torchrun, Contender):
    """Its agents start the workers anew at each change, so all that can be ready is a warm agent."""

    def __init__(self, directory: Path, zygote: peers.Zygote, width: int) -> None:
        self._width = width
        super().__init__(directory, zygote, fork=True)
        self._tune()

    def _tune(self) -> None:
        """Takes Daly's interval for two restarts in a round. A save costs its background work too."""
        without, saving = [], []
        for _ in range(2):
            self.interval_steps = _NEVER
            without.append(self.step_seconds(8))
            self.interval_steps = 2
            saving.append(self.step_seconds(8))
        step_seconds = statistics.mean(without)
        save_seconds = max(0, statistics.mean(saving) - step_seconds) * self.interval_steps
        seconds = intervals.daly_higher_order(save_seconds, ROUND_SECONDS / 2)
        self.interval_steps = max(self.interval_steps, round(seconds / step_seconds))

    def prepare(self, rank: int) -> None:
        self._victim: Worker = self.with_rank(rank)

    @contextlib.contextmanager
    def playing(self) -> Iterator[list[int]]:
        self._for_newcomers = Order(open_ended=True)
        yield [psutil.Process(self._victim.pid).ppid(), self._victim.pid]
        self._for_newcomers = None

    def bring_back(self) -> None:
        self._add_agents(1)


class ShardedTorchrun(Torchrun):
    """HSDP with four workers and FSDP2 with three, which saves with `dcp.async_save`."""

    def _command(self, directory: Path) -> tuple[object, ...]:
        return sharded.SAVING_SCRIPT, self.address, self._width, directory / "dcp", "hsdp"
