"""Runs the contenders other than Seawall: DDP, torchrun, torchft and the floor."""

import contextlib
import itertools
import json
import os
import signal
import socket
import subprocess
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import psutil

from benchmarks.crew import PATIENCE_SECONDS, Crew, Stalled, Worker, wait_for_quiet
from benchmarks.environment import ROOT, VARIABLES
from benchmarks.measures import Recovery
from benchmarks.scripts import terms
from benchmarks.scripts.terms import LOOPBACK, WIDTH, WORKERS, Order
from seawall.sandbox import processes

TORCHRUN_FLAGS = (
    f"--nnodes={WORKERS - 1}:{WORKERS}",
    "--nproc-per-node=1",
    "--max-restarts=1000",
    "--monitor-interval=0.05",
    "--rdzv-backend=c10d",
    "--rdzv-conf=is_host=0,last_call_timeout=1,keep_alive_interval=1,keep_alive_max_attempt=3",
)
TORCHRUN_FORK_FLAGS = ("--run-path", "--start-method=fork")
TORCHRUN_VARIABLES = {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}


def free_port() -> int:
    with socket.create_server((LOOPBACK, 0)) as probe:
        return int(probe.getsockname()[1])


class Zygote:
    """Forks the peers' processes. They all end with it."""

    def __init__(self, python: str | Path, log: Path, *modules: str, **variables: str) -> None:
        with log.open("ab") as errors:
            self._process = subprocess.Popen(
                [python, "-P", ROOT / "benchmarks/scripts/zygote.py", "torch", "torch._dynamo", *modules],
                cwd=ROOT,
                env=os.environ | VARIABLES | variables | {"PYTHONPATH": str(ROOT)},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=errors,
                start_new_session=True,
            )

    def close(self) -> None:
        processes.kill([self._process.pid])
        self._process.communicate()

    def fork(self, script: str, *arguments: object, **variables: object) -> int:
        requests, answers = self._process.stdin, self._process.stdout
        assert requests is not None
        assert answers is not None
        request = [script, [*map(str, arguments)], {name: str(value) for name, value in variables.items()}]
        requests.write(json.dumps(request).encode() + b"\n")
        requests.flush()
        if not (pid := answers.readline()):
            raise Stalled(f"The process that starts {script} has ended.")
        return int(pid)

    def fork_group(self, script: str, *arguments: object, size: int = WORKERS) -> None:
        group = {"MASTER_ADDR": LOOPBACK, "MASTER_PORT": free_port(), "WORLD_SIZE": size}
        for rank in range(size):
            self.fork(script, *arguments, RANK=rank, **group)


class Ddp(Crew):
    script = "ddp"

    def __init__(self, directory: Path, zygote: Zygote, width: int, size: int = WORKERS) -> None:
        super().__init__(f"{self.script}-{width}-{size}", directory)
        self.size = size
        zygote.fork_group(self.script, self.address, width, size=size)
        self.assemble()


class Floor(Crew):
    def __init__(self, directory: Path, zygote: Zygote) -> None:
        super().__init__("floor", directory)
        zygote.fork_group("floor", self.address, WIDTH)
        self.wait_until_parked(WORKERS)
        self.trial()

    def trial(self) -> dict[str, float]:
        """The seconds that each of the script's tasks takes, from its first start to its last end."""
        wait_for_quiet()
        self.spans.clear()
        self.send(Order())
        self.wait_until_parked(WORKERS)
        return {
            name: max(ended for each, _, ended in self.spans if each == name)
            - min(started for each, started, _ in self.spans if each == name)
            for name, _, _ in self.spans
        }


class Torchrun(Crew):
    """An agent for each worker, as on separate machines."""

    interval_steps = 0  # between its saves. 0 leaves that to the script.

    def __init__(self, directory: Path, zygote: Zygote, *, fork: bool) -> None:
        super().__init__("torchrun" if fork else "torchrun-cold", directory)
        self._zygote, port = zygote, free_port()
        zygote.fork("rendezvous", port)
        self._arguments = (
            *TORCHRUN_FLAGS,
            *(TORCHRUN_FORK_FLAGS if fork else ()),
            *(f"--rdzv-endpoint={LOOPBACK}:{port}", f"--rdzv-id={self.name}", f"--local-addr={LOOPBACK}"),
            f"--log-dir={directory / self.name}",
            *self._command(directory),
        )
        self._add_agents(WORKERS)
        self.assemble()

    def _command(self, directory: Path) -> tuple[object, ...]:
        return ROOT / "benchmarks/scripts/ddp.py", self.address, WIDTH, directory / f"{self.name}.pt"

    def send(self, order: Order, workers: list[Worker] | None = None) -> None:
        super().send(replace(order, save_every=self.interval_steps), workers)

    def _add_agents(self, count: int) -> None:
        for _ in range(count):
            self._zygote.fork("agent", *self._arguments, **TORCHRUN_VARIABLES)

    def wait_until_recovered(self, survivors: int) -> None:
        """A rendezvous may close without an agent that is late. The smaller group's step counts too."""

        def recovered() -> bool:
            sizes = [worker.history[-1].size for worker in self.parked if worker.history]
            return bool(sizes) and len(sizes) == sizes[0]

        self.wait(recovered, "recover")

    def kill_worker(self, rank: int, later_steps: int = 0) -> Recovery:
        """Starts a replacement afterwards. `assemble()` waits for it."""
        victim = self.with_rank(rank)
        agent = psutil.Process(victim.pid).ppid()
        recovery = self.strike(
            victim, signal.SIGKILL, survivors=WORKERS - 1, companions=[agent], later_steps=later_steps
        )
        self._add_agents(1)
        return recovery

    def kill_trainer(self, rank: int) -> Recovery:
        recovery = self.strike(self.with_rank(rank), signal.SIGKILL, survivors=WORKERS)
        self.assemble()
        return recovery


class Torchft(Crew):
    replica_ranks = 1
    min_replicas = terms.TORCHFT_LIGHTHOUSE["min_replicas"]

    def __init__(self, directory: Path, zygote: Zygote, width: int) -> None:
        super().__init__(f"torchft-{width}", directory)
        self._zygote, self._width, self._port, self._numbers = zygote, width, free_port(), itertools.count()
        self._replica_of: dict[int, int] = {}  # by pid
        self._lighthouse = psutil.Process(zygote.fork("lighthouse", self._port, self.min_replicas))
        with self._awake():
            self._refill()

    @contextlib.contextmanager
    def _awake(self) -> Iterator[None]:
        """Its heartbeats are frequent enough to cost the others, so it is stopped between its trials."""
        processes.send(self._pids(), signal.SIGCONT)
        time.sleep(2 * terms.TORCHFT_HEARTBEAT_SECONDS)
        yield
        processes.send(self._pids(), signal.SIGSTOP)

    def _pids(self) -> list[int]:
        return [self._lighthouse.pid, *(worker.pid for worker in self.workers)]

    def _refill(self) -> None:
        for _ in range((WORKERS - len(self.workers)) // self.replica_ranks):
            self._add_replica(next(self._numbers))
        self.assemble()

    def _add_replica(self, number: int) -> None:
        arguments = self.address, self._width, f"http://{LOOPBACK}:{self._port}", number
        self._replica_of |= dict.fromkeys(self._fork_replica(*arguments), number)

    def _fork_replica(self, *arguments: object) -> list[int]:
        return [self._zygote.fork("replica", *arguments)]

    def wait_until_parked(self, size: int) -> None:
        """A replica can fail a commit that the others make. It then needs them for one more step."""
        for _ in range(PATIENCE_SECONDS // 2):
            if self.poll(lambda: len(self.parked) == size, 2):
                return
            if len(self.workers) == size and all(worker.admitted for worker in self.workers):
                self.send(Order(until=self.step + 1), self.parked)
        raise Stalled(f"{self.name} did not come to rest with {size} workers.")

    def step_seconds(self, steps: int, *, one_vote: bool = False) -> float:
        with self._awake():
            return super().step_seconds(steps, one_vote=one_vote)

    def kill(self, rank: int) -> Recovery:
        with self._awake():
            members = sorted(self.workers, key=lambda worker: worker.history[-1].rank or 0)
            recovery = self.strike(members[rank], signal.SIGKILL, survivors=WORKERS - 1)
            self._refill()
        return recovery

    def close(self) -> None:
        if self._lighthouse.is_running():
            processes.send(filter(None, self._pids()), signal.SIGKILL)
        super().close()
