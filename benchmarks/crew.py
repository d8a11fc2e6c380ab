"""The harness's end of the scripts' lines, and the trials that are the same for every contender."""

import contextlib
import json
import selectors
import signal
import socket
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import psutil

from benchmarks import measures
from benchmarks.measures import Fault, Finish, Recovery
from benchmarks.scripts.terms import WORKERS, Order

PATIENCE_SECONDS = 180
WARM_STEPS = 2  # after a sleep, before anything counts


class Stalled(Exception):
    """A contender did not do what was asked of it."""


@dataclass(eq=False)
class Worker:
    connection: socket.socket
    pid: int = 0
    pod: str = ""
    node: str = ""
    parked: bool = False
    admitted: bool = False
    history: list[Finish] = field(default_factory=list)
    figures: dict[str, Any] = field(default_factory=dict)  # what its script had measured when it last parked
    unread: bytes = b""


def wait_for_quiet() -> None:
    """Lets the aftermath of one trial end before the next. On a busy machine it gives up after a second."""
    for _ in range(20):
        if psutil.cpu_percent(0.05) * (psutil.cpu_count() or 1) < 50:
            return


class Crew:
    """The processes of one contender."""

    size = WORKERS  # when none is lost

    def __init__(self, name: str, directory: Path) -> None:
        self.name, self.address = name, str(directory / f"{name}.sock")
        self.workers: list[Worker] = []
        self.finishes: list[Finish] = []  # also those of workers that have gone
        self.spans: list[tuple[str, float, float]] = []
        self._fault: Fault | None = None
        self._for_newcomers: Order | None = None
        self._listener = socket.create_server(self.address, family=socket.AF_UNIX)
        self._selector = selectors.DefaultSelector()
        self._selector.register(self._listener, selectors.EVENT_READ)

    def close(self) -> None:
        """The scripts end when their lines do."""
        for each in (self._selector, self._listener, *(worker.connection for worker in self.workers)):
            each.close()

    @property
    def step(self) -> int:
        return max((worker.history[-1].step for worker in self.workers if worker.history), default=0)

    @property
    def parked(self) -> list[Worker]:
        return [worker for worker in self.workers if worker.parked]

    @property
    def members(self) -> list[Worker]:
        """Those that have had an order, unlike a replacement that is held back."""
        return [worker for worker in self.workers if worker.admitted]

    def with_rank(self, rank: int) -> Worker:
        return next(worker for worker in self.members if worker.history[-1].rank == rank)

    def histories(self, since_step: int = 0) -> list[list[Finish]]:
        return [[each for each in worker.history if each.step >= since_step] for worker in self.workers]

    def poll(self, condition: Callable[[], object], seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        while not condition():
            if time.monotonic() > deadline:
                return False
            for key, _ in self._selector.select(deadline - time.monotonic()):
                if key.data:
                    self._read(key.data)
                else:
                    self.workers.append(worker := Worker(self._listener.accept()[0]))
                    self._selector.register(worker.connection, selectors.EVENT_READ, worker)
        return True

    def wait(self, condition: Callable[[], object], what: str) -> None:
        if not self.poll(condition, PATIENCE_SECONDS):
            raise Stalled(f"{self.name} did not {what} within {PATIENCE_SECONDS} s.")

    def wait_until_parked(self, size: int) -> None:
        self.wait(lambda: len(self.parked) == size, f"come to rest with {size} workers")

    def wait_until_recovered(self, survivors: int) -> None:
        self.wait_until_parked(survivors)

    def _read(self, worker: Worker) -> None:
        data = b""
        with contextlib.suppress(ConnectionError):
            data = worker.connection.recv(1 << 16)
        if not data:
            self.drop(worker)
        *lines, worker.unread = (worker.unread + data).split(b"\n")
        for report in map(json.loads, lines):
            match report.pop("kind"):
                case "hello":
                    worker.pid, worker.pod, worker.node = report["pid"], report["pod"], report["node"]
                case "step":
                    worker.history.append(finish := Finish(**report))
                    self.finishes.append(finish)
                case "fault":
                    self._fault = Fault(**report)
                case "span":
                    self.spans.append((report["name"], report["started"], report["ended"]))
                case "parked" if self._for_newcomers and not worker.admitted:
                    self.send(self._for_newcomers, [worker])
                case "parked":
                    worker.parked, worker.figures = True, report["figures"]

    def drop(self, worker: Worker) -> None:
        if worker in self.workers:
            self._selector.unregister(worker.connection)
            worker.connection.close()
            self.workers.remove(worker)

    def send(self, order: Order, workers: list[Worker] | None = None) -> None:
        for worker in self.workers if workers is None else workers:
            worker.parked, worker.admitted = False, True
            with contextlib.suppress(ConnectionError):  # it has just died, which the next read shows
                worker.connection.sendall(json.dumps(asdict(order)).encode() + b"\n")

    def assemble(self) -> None:
        """Waits for a full set of processes, and trains until all of them take part."""
        self.wait_until_parked(self.size)
        self.send(Order(size=self.size, count=1))
        self.wait_until_parked(self.size)

    def export(self, directory: Path) -> list[Path]:
        """Has each member write its weights, and returns the files of those that are at the latest step."""
        files = {worker: directory / f"{self.name}-{worker.pid}.weights" for worker in self.members}
        for worker, file in files.items():
            self.send(Order(export=str(file)), [worker])
        self.wait(lambda: all(worker.parked for worker in files), "write its weights")
        return [file for worker, file in files.items() if worker.history[-1].step == self.step]

    def step_seconds(self, steps: int, *, one_vote: bool = False) -> float:
        wait_for_quiet()
        first, size = self.step + WARM_STEPS, len(self.workers)
        self.send(Order(until=first + steps, batched=True, one_vote=one_vote))
        self.wait_until_parked(size)
        return measures.step_seconds(self.histories(first))

    def strike(
        self,
        victim: Worker,
        number: signal.Signals,
        *,
        survivors: int,
        companions: list[int] | None = None,
        later_steps: int = 0,
    ) -> Recovery:
        """Has `victim` signal itself in mid-step. Processes that start meanwhile go straight to work."""
        wait_for_quiet()
        step = self.step + WARM_STEPS + 1 + later_steps
        self._fault, self._for_newcomers = None, (order := Order(until=step))
        self.send(order, [worker for worker in self.workers if worker is not victim])
        self.send(replace(order, fault_step=step, signal=number, companions=companions or []), [victim])
        self.wait(lambda: self._fault, "reach the fault")
        self.wait_until_recovered(survivors)
        self._for_newcomers = None
        assert self._fault is not None
        return measures.recovery(self._fault, [worker.history for worker in self.parked])

    def seconds_to_catch_up(self) -> float:
        """From the last strike until the step that it interrupted had finished."""
        assert self._fault is not None
        return measures.catching_up(self._fault, [worker.history for worker in self.parked])

    def resize(self, workers: list[Worker], size: int, cause: Callable[[Order], None]) -> tuple[float, float]:
        """Calls `cause` while `workers` train. Returns the extra pause, and an ordinary step afterwards."""
        wait_for_quiet()
        first, order = self.step + 1, Order(size=size, count=measures.STEPS_AROUND_A_CHANGE)
        self.send(order, workers)
        self.wait(lambda: self.step >= first, "train")
        cause(order)
        self.wait(lambda: len(self.parked) == len(self.workers) == size, f"change to {size} workers")
        around = self.histories(first)
        ordinary = self.step_seconds(4)
        return measures.extra_pause(around, size=size, ordinary_seconds=ordinary), ordinary
