"""Takes a state through the library and two checkpoint services, which run on a thread of this process."""

import asyncio
import contextlib
import json
import tempfile
import threading
from collections.abc import Callable, Coroutine, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import nn

from benchmarks.growth.meter import Meter
from seawall.agent.checkpointing.service import CheckpointService
from seawall.checkpoint.garbage import collection_paused
from seawall.protocol import wire
from seawall.protocol.settings import CheckpointSettings, PodSettings
from seawall.protocol.snapshots import DataPosition
from seawall.training.health import integrity
from seawall.training.saving.snapshots.checkpoints import Checkpoints
from seawall.training.state import codec
from seawall.training.state.hyperparameters import Hyperparameters
from seawall.training.state.sharding import check_storable
from seawall.training.state.tracked import Tracked

PATIENCE_SECONDS = 300


def parameters(count: int, meter: Meter) -> None:
    """Their layers are the children of one module, which is the worst case for torch's own load."""
    _measure(lambda trained: _state(count, 0, trained=trained), meter)


def entries(count: int, meter: Meter) -> None:
    _measure(lambda trained: _state(2, count, trained=trained), meter)


def _state(parameters: int, entries: int, *, trained: bool) -> Tracked:
    model = nn.ModuleList(nn.Linear(2, 2) for _ in range(parameters // 2))
    optimizer, tracked = torch.optim.AdamW(model.parameters()), Tracked()
    tracked.add("model", model)
    tracked.add("optimizer", optimizer)
    if trained:
        for parameter in model.parameters():
            parameter.grad = parameter.detach()
        optimizer.step()
        tracked.state.update({f"sample {number}": [number, number / 2] for number in range(entries)})
    return tracked


def _measure(make: Callable[[bool], Tracked], meter: Meter) -> None:
    trained, resumed, joiner = make(True), make(False), make(False)
    with tempfile.TemporaryDirectory(dir="/dev/shm", prefix="seawall-bench-") as scratch:
        with _Pod.running(Path(scratch)) as pod:
            meter.begin()
            with meter.phase("Tracking"):
                check_storable(trained)
                trained.begin()
                Hyperparameters(trained.reachable())
            with meter.phase("First save, to its commit"):
                _save(Checkpoints(pod.request, trained))
                pod.run(pod.service.drain())
        resumed.begin()
        joiner.begin()
        with _Pod.running(Path(scratch)) as pod, meter.phase("Resume"):
            checkpoints = Checkpoints(pod.request, resumed)
            source = checkpoints.locate([])
            assert source is not None
            checkpoints.load(source)
    with meter.phase("A joiner's copy"), collection_paused():  # as in a heal, but with no network
        tree, tensors = codec.encode(trained.state_dict())
        arrived = json.loads(wire.to_json(tree)), [tensor.clone() for tensor in tensors]
        joiner.load_state_dict(codec.decode(*arrived), adopt=True)
    expected = integrity.checksum(trained), trained.state
    assert all((integrity.checksum(each), each.state) == expected for each in (resumed, joiner))


def _save(checkpoints: Checkpoints) -> None:
    options: dict[str, Any] = {"share": 0, "shares": 1, "durable": True, "urgent": False, "mirror": None}
    checkpoints.save(roster=1, sequence=1, position=DataPosition(1), **options)


class _Pod:
    def __init__(self, scratch: Path, loop: asyncio.AbstractEventLoop) -> None:
        settings = PodSettings(
            "bench", "default", "uid", checkpoint=CheckpointSettings(f"file://{scratch}/s")
        )
        self._loop = loop
        self.service = CheckpointService(
            settings, host="127.0.0.1", shm_dir=scratch, cache_dir=None, secret={}, on_change=lambda: None
        )

    @classmethod
    @contextlib.contextmanager
    def running(cls, scratch: Path) -> Iterator["_Pod"]:
        with contextlib.closing(asyncio.new_event_loop()) as loop:
            pod, thread = cls(scratch, loop), threading.Thread(target=loop.run_forever)
            thread.start()
            try:
                pod.run(pod.service.start())
                pod.run(pod.service.opened_store())
                yield pod
                pod.run(pod.service.close())
            finally:
                loop.call_soon_threadsafe(loop.stop)
                thread.join()

    def run(self, work: Coroutine[Any, Any, object]) -> object:
        return asyncio.run_coroutine_threadsafe(work, self._loop).result(PATIENCE_SECONDS)

    def request(self, message: object) -> object:
        return _through_the_wire(self.run(self.service.handle(_through_the_wire(message))))


def _through_the_wire(message: object) -> object:
    return wire.decode(wire.encode(message)[4:])
