"""What a checkpoint costs: `python -m benchmarks.checkpoints`.

A trainer (this process), a real agent's vault (another) and a real S3 server (a third) share the machine.
Contenders take turns, so that noise hits them alike, and each figure is a median.
"""

import argparse
import asyncio
import contextlib
import itertools
import json
import multiprocessing
import os
import platform
import shutil
import signal
import statistics
import tempfile
import threading
import time
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import obstore
import psutil
from obstore.store import S3Store

from seawall.agent.vault import Vault
from seawall.checkpoint.concurrency import each
from seawall.protocol import wire
from seawall.protocol.settings import CheckpointSettings, PodSettings
from seawall.protocol.snapshots import DataPosition
from seawall.sandbox.store import BUCKET, Store

RESULTS = Path(__file__).parent / "results" / "checkpoints.json"
MB = 1_000_000
LAYERS = 48
RAW_OBJECT_BYTES = 32 << 20

Contenders = dict[str, Callable[[], float]]


def run_agent(connection: Connection, uri: str, env: dict[str, str], shm_dir: Path) -> None:
    """Answers frames as an agent does. The frames `commit STEP` and `drain` are its own."""

    async def serve() -> None:
        changed, readable = asyncio.Event(), asyncio.Event()
        settings = PodSettings("bench", "default", "uid", checkpoint=CheckpointSettings(uri, keep=1))
        vault = Vault(
            settings, host="127.0.0.1", shm_dir=shm_dir, cache_dir=None, store_env=env, on_change=changed.set
        )
        await vault.start()
        asyncio.get_running_loop().add_reader(connection.fileno(), readable.set)
        while True:
            while not connection.poll():
                readable.clear()
                await readable.wait()
            frame = connection.recv_bytes()
            if frame == b"drain":
                await vault.drain()
            elif frame.startswith(b"commit "):
                while not (vault.state.commit and vault.state.commit.step == int(frame[7:])):
                    assert not vault.state.fatal, vault.state.fatal
                    changed.clear()
                    await changed.wait()
            else:
                frame = wire.encode(await vault.handle(wire.decode(frame[4:])))
            connection.send_bytes(frame)

    asyncio.run(serve())


class Agent:
    def __init__(self, uri: str, env: dict[str, str]) -> None:
        self.shm_dir = Path(tempfile.mkdtemp(dir="/dev/shm", prefix="seawall-bench-"))
        self._connection, theirs = multiprocessing.Pipe()
        context = multiprocessing.get_context("spawn")
        self.process = context.Process(target=run_agent, args=(theirs, uri, env, self.shm_dir), daemon=True)
        self.process.start()
        theirs.close()
        self.ask(b"drain")

    def ask(self, frame: bytes) -> bytes:
        self._connection.send_bytes(frame)
        return self._connection.recv_bytes()

    def request(self, message: object) -> object:
        return wire.decode(self.ask(wire.encode(message))[4:])

    def close(self) -> None:
        self.process.kill()
        self.process.join()
        shutil.rmtree(self.shm_dir)


def timed(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    kept = work()  # freeing it is not part of the work
    seconds = time.perf_counter() - started
    del kept
    return seconds


def settle(process_id: int | None) -> None:
    """Waits until a process has stopped using the CPU, so that its work is not charged to the next."""
    process, before = psutil.Process(process_id), None
    while (now := sum(process.cpu_times()[:2])) != before:
        before = now
        time.sleep(0.05)


class Job:
    """A model and its Adam moments, of about `size_bytes` in all, with two pods: one saves, one restores."""

    def __init__(self, size_bytes: int, store: Store) -> None:
        import torch  # not at the top, since agents import this module and have no torch

        from seawall.training.checkpoints import Checkpoints
        from seawall.training.tracked import Tracked

        width = round((size_bytes / 12 / LAYERS) ** 0.5)
        model = torch.nn.Sequential(*(torch.nn.Linear(width, width) for _ in range(LAYERS)))
        optimizer = torch.optim.AdamW(model.parameters())
        for parameter in model.parameters():
            parameter.grad = torch.rand_like(parameter)
        optimizer.step()
        optimizer.zero_grad()
        tracked = Tracked()
        tracked.add("model", model)
        tracked.add("optimizer", optimizer)
        self._optimizer = optimizer
        self.state = lambda: {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
        self.size_bytes = 3 * sum(parameter.nbytes for parameter in model.parameters())
        uri = f"s3://{BUCKET}/{size_bytes}"
        self.saver, self.restorer = Agent(uri, store.env), Agent(uri, store.env)
        self._saving = Checkpoints(self.saver.request, tracked)
        self._restoring = Checkpoints(self.restorer.request, tracked)
        self._steps = itertools.count(1)

    def _save(self, *, durable: bool) -> int:
        step = next(self._steps)
        options: dict[str, Any] = {"share": 0, "shares": 1, "urgent": False, "mirror": None}
        self._saving.save(roster=1, sequence=step, position=DataPosition(step), durable=durable, **options)
        return step

    def stall(self) -> float:
        seconds = timed(lambda: self._save(durable=False))
        settle(self.saver.process.pid)
        return seconds

    def upload(self) -> float:
        """From the end of the stall to the commit."""
        step = self._save(durable=True)
        seconds = timed(lambda: self.saver.ask(b"commit %d" % step))
        self.saver.ask(b"drain")
        return seconds

    def restore(self, *, from_memory: bool = False) -> float:
        """From the search to the loaded model and optimizer."""
        checkpoints = self._saving if from_memory else self._restoring

        def restore() -> None:
            source = checkpoints.locate([])
            assert source is not None
            assert source.tier == ("memory" if from_memory else "store")
            checkpoints.load(source)

        self._optimizer.state.clear()  # as in a new process
        return timed(restore)

    def close(self) -> None:
        self.saver.close()
        self.restorer.close()


def stall_contenders(job: Job, scratch: Path) -> Contenders:
    import torch
    import torch.distributed.checkpoint as dcp

    source, target = (torch.ones(job.size_bytes, dtype=torch.uint8) for _ in range(2))

    def on_disk(save: Callable[[Path], Any]) -> float:
        started = time.perf_counter()
        pending = save(scratch / "saved")
        seconds = time.perf_counter() - started
        if hasattr(pending, "result"):
            pending.result()
        path = scratch / "saved"
        shutil.rmtree(path) if path.is_dir() else path.unlink()
        return seconds

    return {
        "memory copy": lambda: timed(lambda: target.copy_(source)),
        "seawall": job.stall,
        "dcp.async_save": lambda: on_disk(lambda path: dcp.async_save(job.state(), checkpoint_id=path)),
        "dcp.save": lambda: on_disk(lambda path: dcp.save(job.state(), checkpoint_id=path)),
        "torch.save": lambda: on_disk(lambda path: torch.save(job.state(), path)),
    }


def transfer_contenders(job: Job, store: Store) -> Contenders:
    """The raw store is obstore moving as many bytes between memory and the server, checking nothing."""
    client = S3Store(
        BUCKET,
        access_key_id=store.env["AWS_ACCESS_KEY_ID"],
        secret_access_key=store.env["AWS_SECRET_ACCESS_KEY"],
        endpoint=store.env["AWS_ENDPOINT_URL"],
        client_options={"allow_http": True, "timeout": "10m"},
    )
    data = memoryview(os.urandom(job.size_bytes))
    starts = range(0, len(data), RAW_OBJECT_BYTES)

    def four_at_once(request: Callable[[int], Any]) -> float:
        async def run() -> list[object]:
            return await each(starts, request, at_once=4)

        kept: list[object] = []
        loop = asyncio.new_event_loop()
        with contextlib.closing(loop):
            return timed(lambda: kept.append(loop.run_until_complete(run())))

    def put(start: int) -> Any:
        return obstore.put_async(client, f"raw/{start}", data[start : start + RAW_OBJECT_BYTES])

    async def get(start: int) -> object:
        return await (await obstore.get_async(client, f"raw/{start}")).bytes_async()

    return {
        "raw upload, one object": lambda: timed(lambda: obstore.put(client, "raw/whole", data)),
        "raw upload, four objects at once": lambda: four_at_once(put),
        "seawall upload": job.upload,
        "raw download, one object": lambda: timed(lambda: obstore.get(client, "raw/whole").bytes()),
        "raw download, four objects at once": lambda: four_at_once(get),
        "seawall restore": job.restore,
        "seawall restore from memory": lambda: job.restore(from_memory=True),
    }


def medians(contenders: Contenders, rounds: int) -> dict[str, float]:
    seconds = defaultdict(list)
    for _ in range(rounds):
        for name, contender in contenders.items():
            seconds[name].append(contender())
    return {name: statistics.median(values) for name, values in seconds.items()}


@contextlib.contextmanager
def peak_memory(job: Job) -> Iterator[dict[str, float]]:
    """Samples private memory (the trainer's beyond what it began with) and shared memory, in MB."""

    def private(process_id: int | None) -> int:
        info = psutil.Process(process_id).memory_info()
        return int(info.rss - info.shared)

    def shared(agent: Agent) -> int:
        with contextlib.suppress(FileNotFoundError):
            return sum(path.stat().st_size for path in agent.shm_dir.iterdir())
        return 0

    peaks: dict[str, float] = defaultdict(float)
    start, done = private(None), threading.Event()

    def sample() -> None:
        while not done.wait(0.05):
            now = {
                "agent_mb": max(private(agent.process.pid) for agent in (job.saver, job.restorer)),
                "snapshots_mb": shared(job.saver),
                "restore_window_mb": shared(job.restorer),
                "trainer_extra_mb": private(None) - start,
            }
            peaks.update({name: max(peaks[name], value / MB) for name, value in now.items()})

    sampler = threading.Thread(target=sample)
    sampler.start()
    try:
        yield peaks
    finally:
        done.set()
        sampler.join()


def compare(size_mb: int, rounds: int, store: Store, scratch: Path) -> dict[str, Any]:
    with contextlib.closing(Job(size_mb * MB, store)) as job:
        first_stall = job.stall()
        job.stall()  # the second slot is new too
        stalls = medians(stall_contenders(job, scratch), rounds)
        transfers = medians(transfer_contenders(job, store), rounds)

    def best_raw(kind: str) -> float:
        return min(seconds for name, seconds in transfers.items() if name.startswith(f"raw {kind}"))

    return {
        "size_mb": job.size_bytes / MB,
        "first_stall_seconds": first_stall,
        "stall_seconds": stalls,
        "transfer_seconds": transfers,
        "ratios": {
            "stall / memory copy (target: at most 1.3)": stalls["seawall"] / stalls["memory copy"],
            "stall / dcp.async_save (target: at most 0.5)": stalls["seawall"] / stalls["dcp.async_save"],
            "upload rate / best raw (target: at least 0.7)": best_raw("upload") / transfers["seawall upload"],
            "restore rate / best raw (target: at least 0.7)": best_raw("download")
            / transfers["seawall restore"],
        },
    }


def scale(size_mb: int, rounds: int, store: Store) -> dict[str, float]:
    with contextlib.closing(Job(size_mb * MB, store)) as job, peak_memory(job) as peaks:
        job.stall()
        job.stall()
        seconds = medians({"stall": job.stall, "upload": job.upload, "restore": job.restore}, rounds)
    return {"size_mb": job.size_bytes / MB, **{f"{name}_seconds": s for name, s in seconds.items()}, **peaks}


def print_comparison(results: dict[str, Any]) -> None:
    comparison = results["comparison"]
    size_mb = comparison["size_mb"]
    print(f"\n{size_mb:.0f} MB of state, median of {results['rounds']} ({results['machine']})\n")
    for name, seconds in comparison["stall_seconds"].items():
        print(f"  stall: {name:<41}{seconds:8.3f} s")
    print(f"  stall: {'seawall, first save':<41}{comparison['first_stall_seconds']:8.3f} s")
    for name, seconds in comparison["transfer_seconds"].items():
        print(f"  {name:<48}{seconds:8.3f} s{size_mb / seconds:7.0f} MB/s")
    for name, ratio in comparison["ratios"].items():
        print(f"  {name:<48}{ratio:8.2f}")


def print_scaling(rows: list[dict[str, float]]) -> None:
    if rows:
        print("\n" + "".join(f"{name:>19}" for name in rows[0]))
    for row in rows:
        print("".join(f"{value:19.{3 if name.endswith('seconds') else 0}f}" for name, value in row.items()))


def main() -> None:
    import torch

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size-mb", type=int, default=500, help="the size at which to compare")
    parser.add_argument("--scaling-mb", type=int, nargs="*", default=[200, 500, 1000, 2000])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--output", type=Path, default=RESULTS)
    options = parser.parse_args()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the server is stopped
    warnings.filterwarnings("ignore", "torch.distributed is disabled")
    with tempfile.TemporaryDirectory() as scratch:
        store = Store(Path(scratch, "s3"))
        try:
            store.start()
            results: dict[str, Any] = {
                "machine": f"{psutil.cpu_count()} cores, {platform.machine()}, torch {torch.__version__}",
                "load_average_before": os.getloadavg()[0],
                "rounds": options.rounds,
                "comparison": compare(options.size_mb, options.rounds, store, Path(scratch)),
            }
            print_comparison(results)
            results["scaling"] = [scale(size, min(options.rounds, 3), store) for size in options.scaling_mb]
        finally:
            store.stop()
    print_scaling(results["scaling"])
    options.output.parent.mkdir(parents=True, exist_ok=True)
    options.output.write_text(json.dumps(results, indent=2) + "\n")


if __name__ == "__main__":
    main()
