"""Runs the contenders other than Seawall: DDP, torchrun, torchft and the floor."""

import contextlib
import itertools
import json
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import psutil

from benchmarks.crew import PATIENCE_SECONDS, Crew, Stalled, wait_for_quiet
from benchmarks.environment import ROOT, VARIABLES
from benchmarks.measures import Recovery
from benchmarks.scripts import terms
from benchmarks.scripts.terms import LOOPBACK, WIDTH, WORKERS, Order
from seawall.sandbox import processes

TORCHRUN_FLAGS = (
    "--nnodes=1",
    f"--nproc-per-node={WORKERS}",
    "--max-restarts=1000",
    "--monitor-interval=0.01",
    "--rdzv-backend=c10d",
    f"--rdzv-endpoint={LOOPBACK}:0",
    f"--local-addr={LOOPBACK}",
)
TORCHRUN_FORK_FLAGS = ("--run-path", "--start-method=fork")
TORCHRUN_VARIABLES = {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}


def free_port() -> int:
    with socket.create_server((LOOPBACK, 0)) as probe:
        return int(probe.getsockname()[1])


class Program:
    """A process that ends, with all its descendants, on `close()`."""

    def __init__(
        self, words: Sequence[str | Path], log: Path, variables: dict[str, str] | None = None
    ) -> None:
        with log.open("ab") as errors:
            self.process = subprocess.Popen(
                words,
                cwd=ROOT,
                env=os.environ | VARIABLES | {"PYTHONPATH": str(ROOT)} | (variables or {}),
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=errors,
                start_new_session=True,
            )

    def close(self) -> None:
        processes.kill([self.process.pid])
        self.process.communicate()


class Zygote(Program):
    def __init__(self, python: str | Path, log: Path, *modules: str) -> None:
        preloaded = ("torch", "torch._dynamo", *modules)
        super().__init__([python, "-m", "benchmarks.scripts.zygote", *preloaded], log)

    def fork(self, script: str, *arguments: object, **variables: object) -> int:
        requests, answers = self.process.stdin, self.process.stdout
        assert requests is not None
        assert answers is not None
        words = [f"benchmarks.scripts.{script}", *map(str, arguments)]
        requests.write(json.dumps([words, {name: str(v) for name, v in variables.items()}]).encode() + b"\n")
        requests.flush()
        if not (pid := answers.readline()):
            raise Stalled(f"The process that starts {script} has ended.")
        return int(pid)

    def fork_group(self, script: str, *arguments: object) -> None:
        group = {"MASTER_ADDR": LOOPBACK, "MASTER_PORT": free_port(), "WORLD_SIZE": WORKERS}
        for rank in range(WORKERS):
            self.fork(script, *arguments, RANK=rank, **group)


class Ddp(Crew):
    def __init__(self, directory: Path, zygote: Zygote, width: int) -> None:
        super().__init__(f"ddp-{width}", directory)
        zygote.fork_group("ddp", self.address, width)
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
    def __init__(self, directory: Path, *, fork: bool) -> None:
        super().__init__("torchrun" if fork else "torchrun-cold", directory)
        flags = (*TORCHRUN_FLAGS, *(TORCHRUN_FORK_FLAGS if fork else ()))
        script = (ROOT / "benchmarks/scripts/ddp.py", self.address, str(WIDTH), directory / f"{self.name}.pt")
        words = [sys.executable, "-m", "torch.distributed.run", *flags, *script]
        self._agent = Program(words, directory / f"{self.name}.log", TORCHRUN_VARIABLES)

    def kill(self, rank: int) -> Recovery:
        return self.strike(self.with_rank(rank), signal.SIGKILL, survivors=WORKERS)

    def close(self) -> None:
        self._agent.close()
        super().close()


class Torchft(Crew):
    def __init__(self, directory: Path, zygote: Zygote, width: int) -> None:
        super().__init__(f"torchft-{width}", directory)
        self._zygote, self._width, self._port, self._numbers = zygote, width, free_port(), itertools.count()
        self._lighthouse = psutil.Process(zygote.fork("lighthouse", self._port))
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
        for _ in range(WORKERS - len(self.workers)):
            lighthouse = f"http://{LOOPBACK}:{self._port}"
            self._zygote.fork("replica", self.address, self._width, lighthouse, next(self._numbers))
        self.assemble()

    def wait_until_parked(self, size: int) -> None:
        """A replica can fail a commit that the others make. It then needs them for one more step."""
        for _ in range(PATIENCE_SECONDS // 2):
            if self.poll(lambda: len(self.parked) == size, 2):
                return
            if len(self.workers) == size and all(worker.admitted for worker in self.workers):
                self.send(Order(until=self.step + 1), self.parked)
        raise Stalled(f"{self.name} did not come to rest with {size} workers.")

    def step_seconds(self, steps: int) -> float:
        with self._awake():
            return super().step_seconds(steps)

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
