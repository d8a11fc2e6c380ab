"""Runs the script under DDP and under Seawall, with no Kubernetes. Workers take the GPUs in turn."""

import asyncio
import dataclasses
import itertools
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import uuid
from collections.abc import Callable
from pathlib import Path

import torch

from benchmarks.crew import Crew
from benchmarks.environment import ROOT, VARIABLES
from benchmarks.measures import Recovery
from benchmarks.peers import Zygote, free_port
from benchmarks.scripts.terms import LOOPBACK, Order
from seawall.agent.pod import FORK_SERVER
from seawall.coordinator.facts import Ending, Identity, PodFact, Rules
from seawall.coordinator.report import Record
from seawall.coordinator.service import Coordinator
from seawall.protocol import settings, wire
from seawall.protocol.settings import CheckpointSettings, PodSettings
from seawall.protocol.terms import Cause


def gpu_of(place: int, workers: int) -> dict[str, str]:
    """NCCL lets two ranks share a GPU only if they claim to be on different hosts."""
    gpus = torch.cuda.device_count()
    host = {"NCCL_HOSTID": uuid.uuid4().hex} if workers > gpus else {}
    return {"CUDA_VISIBLE_DEVICES": str(place % gpus), "NCCL_SOCKET_IFNAME": "lo", **host}


class Ddp(Crew):
    def __init__(
        self, directory: Path, zygote: Zygote, workers: int, script: str, *arguments: object
    ) -> None:
        super().__init__(script, directory)
        group = {"MASTER_ADDR": LOOPBACK, "MASTER_PORT": free_port(), "WORLD_SIZE": workers}
        for rank in range(workers):
            zygote.fork("gpu", script, self.address, *arguments, RANK=rank, **group, **gpu_of(rank, workers))
        self.wait_until_parked(workers)


class Seawall(Crew):
    """The real coordinator and agents. This class does the controller's part."""

    def __init__(
        self, directory: Path, server: Path, workers: int, save_seconds: float | None = None
    ) -> None:
        super().__init__("seawall", directory)
        self._directory, self._server, self._size = directory, server, workers
        self._rules = Rules(max_workers=workers, max_restarts=1000, interval_seconds=save_seconds)
        store = CheckpointSettings(f"file://{directory}/store", interval_seconds=save_seconds or 1, keep=1)
        self._settings = PodSettings(
            "job", "bench", "uid", checkpoint=store if save_seconds else None, max_workers=workers, gpus=1
        )
        self._agents: dict[str, subprocess.Popen[bytes]] = {}
        self._facts: dict[str, PodFact] = {}
        self._places: dict[str, int] = {}
        self._numbers = itertools.count(1)
        self._shm = Path(tempfile.mkdtemp(prefix="seawall-bench-", dir="/dev/shm"))
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, daemon=True).start()
        asyncio.run_coroutine_threadsafe(self._start_coordinator(), self._loop).result()
        for place in range(workers):
            self._start_pod(place)
        self._take_all_in()

    async def _start_coordinator(self) -> None:
        async def authenticate(token: str) -> Identity:
            return Identity("job", token)

        self._coordinator = Coordinator(authenticate=authenticate, on_change=lambda _: None)
        self._port = await self._coordinator.start(LOOPBACK, 0, None)
        self._coordinator.adopt("job", self._rules, Record())

    def _tell(self, fact: PodFact) -> None:
        self._facts[fact.name] = fact
        facts = list(self._facts.values())
        self._soon(lambda: self._coordinator.update("job", self._rules, facts, roster_ceiling=100_000))

    def _soon(self, call: Callable[[], object]) -> None:
        self._loop.call_soon_threadsafe(call)

    def _start_pod(self, place: int) -> None:
        name = f"w{next(self._numbers)}"
        work, shm = self._directory / name, self._shm / name
        work.mkdir()
        shm.mkdir()
        (work / "token").write_text(name)
        variables = {
            settings.SETTINGS: wire.to_json(self._settings),
            settings.COORDINATOR: f"{LOOPBACK}:{self._port}",
            settings.TOKEN_FILE: str(work / "token"),
            settings.WORK_DIR: str(work),
            settings.SHM_DIR: str(shm),
            settings.POD_NAME: name,
            settings.NODE_NAME: name,
            settings.POD_IP: LOOPBACK,
            FORK_SERVER: str(self._server),
        }
        script = [sys.executable, "-m", "benchmarks.scripts.gpu", "seawall", self.address]
        with (self._directory / f"{name}.log").open("wb") as log:
            self._agents[name] = subprocess.Popen(
                [sys.executable, "-m", "seawall.agent.main", "--", *script],
                cwd=ROOT,
                env=os.environ | VARIABLES | variables | gpu_of(place, self._size),
                stdout=log,
                stderr=log,
            )
        self._places[name] = place
        self._tell(PodFact(name, node=name, running=True))

    def _take_all_in(self) -> None:
        self.wait_until_parked(self._size)
        self.send(Order(size=self._size, count=2))
        self.wait_until_parked(self._size)

    def lose(self, rank: int) -> Recovery:
        """Kills a worker with its agent. The replacement starts once the others have finished a step."""
        victim = self.with_rank(rank)
        agent = self._agents.pop(victim.pod)
        recovery = self.strike(victim, signal.SIGKILL, survivors=self._size - 1, companions=[agent.pid])
        agent.wait()
        self.wait(lambda: victim not in self.workers, "notice the end of the victim")
        ending = Ending(Cause.NODE_LOST, "The benchmark killed it.")
        self._tell(dataclasses.replace(self._facts[victim.pod], ending=ending, running=False))
        self._start_pod(self._places[victim.pod])
        self._take_all_in()
        return recovery

    def close(self) -> None:
        for agent in self._agents.values():
            agent.kill()
            agent.wait()
        for worker in self.workers:
            os.kill(worker.pid, signal.SIGKILL)
        super().close()
        asyncio.run_coroutine_threadsafe(self._coordinator.close(), self._loop).result()
        self._soon(self._loop.stop)
        shutil.rmtree(self._shm, ignore_errors=True)
