"""The order of play: who trains when, and when a worker is killed and returns."""

import contextlib
import signal
import statistics
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from benchmarks import jobs, measures, peers
from benchmarks.crew import Crew, wait_for_quiet
from benchmarks.goodput import accounting, contenders
from benchmarks.goodput.accounting import ABSENCE_SECONDS, ROUND_SECONDS, Round, Stock, Turn
from benchmarks.goodput.contenders import Contender
from benchmarks.measures import Finish
from benchmarks.scripts.terms import REPLICA_RANKS, WIDTH, WORKERS, Order
from benchmarks.sharded.contenders import Hsdp
from benchmarks.trials import C
from seawall.sandbox import processes
from seawall.sandbox.cluster import Sandbox

EARLIEST_KILL_SECONDS = 0.3  # into a round. The latest is a second later.
STOCK_STEPS = Stock(full=8, short=5)  # in one reading
_STEPS_TO_STOP = 2  # All workers must hear of the last step before one of them has passed it.

# Seawall's library keeps glibc from returning a step's memory to the kernel. These do so for the others.
RETAIN_FREED_MEMORY = {"MALLOC_MMAP_THRESHOLD_": str(31 << 20), "MALLOC_TRIM_THRESHOLD_": str(62 << 20)}


class Model(NamedTuple):
    seawall: type[contenders.Seawall]
    torchft: type[contenders.Torchft]
    torchrun: type[contenders.Torchrun]
    stock: type[peers.Ddp]
    short_sizes: Sequence[int]  # at which the workers that are left could train. The fastest counts.
    modules: Sequence[str] = ()


MODELS = {
    "replicated": Model(
        contenders.Seawall, contenders.Torchft, contenders.Torchrun, peers.Ddp, [WORKERS - 1]
    ),
    "sharded": Model(
        contenders.ShardedSeawall,
        contenders.ShardedTorchft,
        contenders.ShardedTorchrun,
        Hsdp,
        [WORKERS - 1, WORKERS - REPLICA_RANKS],
        ["torch.distributed.fsdp", "torch.distributed.checkpoint.state_dict"],
    ),
}


def play(crew: Contender, kill_seconds: float, step_seconds: float) -> Turn:
    """Trains for a round, and beyond it for as long as not all workers take part again."""

    def finish_of_all(after: float) -> Finish | None:
        lasts = [worker.history[-1] for worker in crew.members if worker.history]
        whole = [each for each in lasts if each.at > after and each.size == WORKERS]
        same = len(whole) == WORKERS and len({each.step for each in whole}) == 1
        return max(whole) if same else None

    def train_until(moment: float) -> float:
        crew.poll(lambda: False, moment - time.monotonic())
        return time.monotonic()

    wait_for_quiet()
    with crew.playing() as victims:
        crew.finishes.clear()
        woken_at = time.monotonic()
        crew.send(Order(open_ended=True), crew.members)
        crew.wait(lambda: finish_of_all(woken_at), "train")
        first = finish_of_all(woken_at)
        assert first is not None
        killed_at = train_until(first.at + kill_seconds)
        processes.send(victims, signal.SIGKILL)
        returned_at = train_until(killed_at + ABSENCE_SECONDS)
        crew.bring_back()
        train_until(first.at + ROUND_SECONDS - (_STEPS_TO_STOP - 0.5) * step_seconds)
        crew.wait(lambda: finish_of_all(returned_at), "take back the worker that returned")
        last_step = crew.step + _STEPS_TO_STOP
        crew.send(Order(until=last_step))
        crew.wait_until_parked(WORKERS)
    last = next(each for each in measures.timeline([crew.finishes]) if each.step == last_step)
    return Turn(list(crew.finishes), first, last, killed_at, returned_at)


class Match:
    """One model's contenders and stock jobs, which run until `stack` closes."""

    def __init__(
        self, model: Model, directory: Path, python: str | Path, stack: contextlib.ExitStack
    ) -> None:
        self.crews: dict[str, Contender] = {}
        self.busy_with: str | None = None  # the contender that a failure would be put down to
        self._model, self._directory, self._python, self._stack = model, directory, python, stack

    def _keep(self, part: C) -> C:
        self._stack.callback(part.close)
        return part

    def start(self, names: Sequence[str]) -> None:
        model, directory = self._model, self._directory
        modules = ["torch.distributed.run", *model.modules, *(["torchft"] if "torchft" in names else [])]
        zygote = self._keep(
            peers.Zygote(self._python, directory / "peers.log", *modules, **RETAIN_FREED_MEMORY)
        )
        for name in names:
            self.busy_with = name
            if name == "seawall":
                self.crews[name] = self._keep(model.seawall(directory, *self._start_cluster(), WIDTH))
            else:
                self.crews[name] = self._keep(getattr(model, name)(directory, zygote, WIDTH))
        self.busy_with = None
        self.full = self._keep(model.stock(directory, zygote, WIDTH))
        self.short = _fastest(
            [self._keep(model.stock(directory, zygote, WIDTH, n)) for n in model.short_sizes]
        )

    def _start_cluster(self) -> tuple[Sandbox, Path]:
        directory = self._directory
        sandbox = self._stack.enter_context(Sandbox(directory / "sandbox")).up(nodes=jobs.NODES)
        jobs.yield_control_plane(sandbox)
        self._keep(jobs.ForkServer(address := directory / "fork.sock", directory / "fork.log"))
        return sandbox, address

    def _read_stock(self) -> Stock:
        self.busy_with = None
        return Stock(self.full.step_seconds(STOCK_STEPS.full), self.short.step_seconds(STOCK_STEPS.short))

    def _prepare(self, names: Sequence[str], number: int) -> None:
        for name in names:
            self.busy_with = name
            self.crews[name].prepare(number % WORKERS)

    def rounds(self, phases: dict[int, float]) -> Iterator[dict[str, tuple[Turn, Round]]]:
        """`phases` has a number from 0 to 1 for each round's number, which places its kill.

        The stock jobs are read before and after Seawall's turn, and so on both sides of the peers' two.
        """
        ours, theirs = ([name for name in self.crews if (name == "seawall") is own] for own in (True, False))
        self._prepare(ours + theirs, min(phases))
        before = self._read_stock()
        for number, phase in phases.items():
            played = {}
            for names in filter(None, (ours, theirs[:: -1 if number % 2 else 1])):
                turns = {}
                for name in names:
                    self.busy_with = name
                    turns[name] = play(self.crews[name], EARLIEST_KILL_SECONDS + phase, before.full)
                self._prepare(names if number + 1 in phases else [], number + 1)
                after = self._read_stock()
                for name, turn in turns.items():
                    played[name] = turn, accounting.settle(turn, before, after, drops=self.crews[name].drops)
                before = after
            yield played

    def export(self) -> dict[str, tuple[int, list[Path]]]:
        """Returns each job's step, and the files that hold its workers' weights."""
        exported = {}
        for name, crew in (self.crews | {"stock": self.full}).items():
            self.busy_with = name if name in self.crews else None
            exported[name] = crew.step, crew.export(self._directory)
        return exported


def _fastest(crews: Sequence[Crew]) -> Crew:
    if len(crews) == 1:
        return crews[0]
    readings = [[crew.step_seconds(STOCK_STEPS.short) for crew in crews] for _ in range(2)]
    seconds = dict(zip(crews, map(statistics.mean, zip(*readings, strict=True)), strict=True))
    return min(crews, key=seconds.__getitem__)
