"""Runs the contenders that shard the model, and the job whose screen is timed."""

import math
import signal
import statistics
from pathlib import Path

from benchmarks import jobs, peers
from benchmarks.crew import WARM_STEPS, Stalled
from benchmarks.environment import ROOT
from benchmarks.measures import Recovery
from benchmarks.scripts.terms import REPLICA_RANKS, WORKERS, Order
from seawall.kube.rest import Object
from seawall.reliability import intervals

SAVING_SCRIPT = ROOT / "benchmarks/scripts/sharded/saving.py"
TORCHRUN_MTBF_SECONDS = 60
TUNING_SNAPSHOTS = 3  # Until a process has taken as many, its interval is the shortest.
MOST_STEPS_BETWEEN_SNAPSHOTS = 512


def mates_of(rank: int) -> list[int]:
    first = rank - rank % REPLICA_RANKS
    return [each for each in range(first, first + REPLICA_RANKS) if each != rank]


class ShardedJob(jobs.ElasticJob):
    script = "sharded.elastic"
    survivors = WORKERS - REPLICA_RANKS

    def _spec(self) -> dict[str, Object]:
        spec = super()._spec()
        return spec | {"workers": spec["workers"] | {"perReplica": REPLICA_RANKS}}

    def heal(self) -> list[int]:
        """Replaces the lost replica, and returns the peak memory of each of its ranks meanwhile."""
        self.start_pods()
        joiners = [worker for worker in self.workers if not worker.admitted]
        self.assemble()
        return [worker.figures["healing"] for worker in joiners]


class LoneJob(jobs.ElasticJob):
    """One replica of all workers. Its intervals and timeouts are the defaults."""

    script = "sharded.elastic"
    interval_steps = 0

    def _spec(self) -> dict[str, Object]:
        spec = super()._spec()
        del spec["checkpoint"]["intervalSeconds"]
        return spec | {"recovery": {"maxRestarts": 1000}}

    def refill(self) -> None:
        """The job grows by a restart between two steps, so it has to train while the new pod comes."""
        self._for_newcomers = Order(size=WORKERS, count=1)
        self.send(self._for_newcomers)
        self.start_pods()
        self._for_newcomers = None

    def _train(self, steps: int) -> list[int]:
        """Returns the steps at which the present processes have taken snapshots."""
        self.send(Order(until=self.step + steps))
        self.wait_until_parked(WORKERS)
        return self.with_rank(0).figures["snapshots"]

    def settle(self) -> None:
        """Trains until the snapshots' interval has tuned itself. The first call also observes it."""
        last = self.step + MOST_STEPS_BETWEEN_SNAPSHOTS * TUNING_SNAPSHOTS
        while len(self._train(2)) < TUNING_SNAPSHOTS:
            if self.step > last:
                raise Stalled(f"{self.name} takes no snapshots.")
        steps = 16
        while not self.interval_steps:
            if (steps := 2 * steps) > 2 * MOST_STEPS_BETWEEN_SNAPSHOTS:
                raise Stalled(f"{self.name} has stopped taking snapshots.")
            first = self.step + 1
            if len(taken := [each for each in self._train(steps) if each >= first]) > 1:
                self.interval_steps = taken[-1] - taken[-2]

    def kill_at(self, rank: int, phase: float) -> Recovery:
        """`phase` is from 0 to 1. A snapshot is overdue after the wait, so an interval begins at once."""
        return self.lose(rank, signal.SIGKILL, int(phase * self.interval_steps))


class ScreenedJob(jobs.ElasticJob):
    script = "sharded.screened"

    def cpu_seconds(self, steps: int) -> tuple[float, float]:
        """Returns the CPU time of the screen and of the whole step, for one worker and one step."""

        def totals() -> list[float]:
            return [sum(worker.figures[name] for worker in self.workers) for name in ("screen", "all")]

        before = totals()
        self.send(Order(until=self.step + steps, batched=True))
        self.wait_until_parked(WORKERS)
        screen, whole = ((new - old) / steps / WORKERS for new, old in zip(totals(), before, strict=True))
        return screen, whole


class Hsdp(peers.Ddp):
    script = "sharded.hsdp"


class ShardedTorchft(peers.Torchft):
    replica_ranks = REPLICA_RANKS
    min_replicas = WORKERS // REPLICA_RANKS - 1

    def _fork_replica(self, *arguments: object) -> list[int]:
        port = peers.free_port()
        return [self._zygote.fork("sharded.replica", *arguments, rank, port) for rank in range(REPLICA_RANKS)]

    def kill(self, rank: int) -> Recovery:
        """The victim's mates die with it, which spares torchft the wait for a launcher to end them."""
        with self._awake():
            self.assemble()  # One replica is a quorum, and may be the first to wake.
            victim, mates = self.with_rank(rank), [self.with_rank(each) for each in mates_of(rank)]
            survivors, companions = WORKERS - REPLICA_RANKS, [mate.pid for mate in mates]
            recovery = self.strike(victim, signal.SIGKILL, survivors=survivors, companions=companions)
            self.wait(lambda: len(self.workers) == survivors, "end the replica that it lost")
            self._refill()
        return recovery


class SavingTorchrun(peers.Torchrun):
    """FSDP2 over all workers, with `dcp.async_save`."""

    def __init__(self, directory: Path, zygote: peers.Zygote, width: int) -> None:
        self._width = width
        super().__init__(directory, zygote, fork=True)

    def _command(self, directory: Path) -> tuple[object, ...]:
        return SAVING_SCRIPT, self.address, self._width, directory / "dcp"

    def tune(self) -> None:
        """Takes the interval that wastes least by Daly's formula, given the measured stall of a save."""
        step_seconds, self.interval_steps = self.step_seconds(4), 2
        self.step_seconds(8)
        stall = statistics.median(ended - started for _, started, ended in self.spans)
        seconds = intervals.daly_higher_order(stall, TORCHRUN_MTBF_SECONDS)
        self.interval_steps = max(1, math.floor(seconds / step_seconds))

    def kill_at(self, rank: int, phase: float) -> Recovery:
        """`phase` is from 0 to 1, and says how far into an interval the kill falls."""
        earliest = self.step + WARM_STEPS + 1
        return self.kill_worker(rank, (int(phase * self.interval_steps) - earliest) % self.interval_steps)
