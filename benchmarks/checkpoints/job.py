"""Seawall's side: a trainer's state, and the two pods that save and restore it."""

import contextlib
import itertools
import secrets
import threading
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import psutil
import torch

from benchmarks.checkpoints.agent import Agent, AwaitStored, Drain
from benchmarks.checkpoints.timing import settle, timed, wake_free_memory
from seawall.protocol.snapshots import DataPosition
from seawall.sandbox.servers.store import BUCKET, Store
from seawall.training.health import integrity
from seawall.training.saving.snapshots.checkpoints import Checkpoints
from seawall.training.state.tracked import Tracked

MB = 1_000_000
LAYERS = 48


class Job:
    """A model and its Adam moments, of about `size_bytes` in all. Its measures return seconds."""

    def __init__(self, size_bytes: int, store: Store) -> None:
        width = round((size_bytes / 12 / LAYERS) ** 0.5)
        self._model = torch.nn.Sequential(*(torch.nn.Linear(width, width) for _ in range(LAYERS)))
        self._optimizer = torch.optim.AdamW(self._model.parameters())
        for parameter in self._model.parameters():
            parameter.grad = parameter.detach()  # any will do, and this one takes no memory
        self._optimizer.step()
        self._optimizer.zero_grad()
        self._tracked = Tracked()
        self._tracked.add("model", self._model)
        self._tracked.add("optimizer", self._optimizer)
        self.size_bytes = 3 * sum(parameter.nbytes for parameter in self._model.parameters())
        uri = f"s3://{BUCKET}/{secrets.token_hex(8)}"  # or it would resume an earlier job of its size
        self._saver, self._restorer = Agent(uri, store.env), Agent(uri, store.env)
        self._saving = Checkpoints(self._saver.request, self._tracked)
        self._restoring = Checkpoints(self._restorer.request, self._tracked)
        self._steps = itertools.count(1)

    def warm_up(self) -> float:
        """Makes both slots of shared memory, and returns the stall of the first save."""
        for agent in (self._saver, self._restorer):
            agent.request(Drain())
            settle(agent.process)
        wake_free_memory(self.size_bytes)
        first = self.stall()
        self.stall()
        return first

    def state(self) -> dict[str, Any]:
        return {"model": self._model.state_dict(), "optimizer": self._optimizer.state_dict()}

    def stall(self, *, check: bool = True) -> float:
        """What a worker does for a save: it checks that the weights are finite, and copies its state."""

        def save() -> None:
            assert not check or integrity.is_finite(self._tracked)
            self._save(durable=False)

        seconds = timed(save)
        settle(self._saver.process)
        return seconds

    def replica_checksum(self) -> float:
        return timed(lambda: integrity.checksum(self._tracked))

    def upload(self) -> float:
        """From the end of the stall to the commit."""
        step = self._save(durable=True)
        seconds = timed(lambda: self._saver.request(AwaitStored(step)))
        self._saver.request(Drain())
        return seconds

    def restore(self, *, from_memory: bool = False) -> float:
        """From the search to the loaded model and optimizer."""
        checkpoints = self._saving if from_memory else self._restoring

        def restore() -> None:
            source = checkpoints.locate([])
            assert source is not None
            assert source.tier == ("memory" if from_memory else "store")
            checkpoints.load(source)

        expected = integrity.checksum(self._tracked)
        self._optimizer.state.clear()  # as in a new process
        with torch.no_grad():
            for parameter in self._model.parameters():
                parameter.zero_()
        seconds = timed(restore)
        assert integrity.checksum(self._tracked) == expected, "the restored state is not the saved one"
        return seconds

    @contextlib.contextmanager
    def peak_memory(self) -> Iterator[dict[str, float]]:
        """Samples private memory (the trainer's beyond its state) and shared memory, in MB."""
        peaks: dict[str, float] = defaultdict(float)
        trainer, done = psutil.Process(), threading.Event()
        start = _private_bytes(trainer)

        def sample() -> None:
            while not done.wait(0.02):
                now = {
                    "agent_mb": max(_private_bytes(each.process) for each in (self._saver, self._restorer)),
                    "snapshots_mb": _shared_bytes(self._saver),
                    "restore_window_mb": _shared_bytes(self._restorer),
                    "trainer_extra_mb": _private_bytes(trainer) - start,
                }
                peaks.update({name: max(peaks[name], value / MB) for name, value in now.items()})

        sampler = threading.Thread(target=sample)
        sampler.start()
        try:
            yield peaks
        finally:
            done.set()
            sampler.join()

    def close(self) -> None:
        self._saver.close()
        self._restorer.close()

    def _save(self, *, durable: bool) -> int:
        step = next(self._steps)
        options: dict[str, Any] = {"share": 0, "shares": 1, "urgent": False, "mirror": None}
        self._saving.save(roster=1, sequence=step, position=DataPosition(step), durable=durable, **options)
        return step


def _private_bytes(process: psutil.Process) -> int:
    info = process.memory_info()
    return int(info.rss - info.shared)


def _shared_bytes(agent: Agent) -> int:
    with contextlib.suppress(FileNotFoundError):
        return sum(path.stat().st_size for path in agent.shm_dir.iterdir())
    return 0
