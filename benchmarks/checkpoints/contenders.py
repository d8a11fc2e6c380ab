"""What Seawall is measured beside. Each contender does its work once and returns the seconds that count."""

import asyncio
import contextlib
import functools
import os
import shutil
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from pathlib import Path
from typing import Any

import obstore
import torch
import torch.distributed.checkpoint as dcp
from obstore.store import S3Store
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions

from benchmarks.checkpoints.job import Job
from benchmarks.checkpoints.timing import timed
from seawall.checkpoint.stores.concurrency import each
from seawall.sandbox.servers.store import BUCKET, Store
from seawall.training.saving.snapshots.plan import FILE_BYTES

Contenders = dict[str, Callable[[], float]]


def stalls(job: Job, scratch: Path) -> Contenders:
    source, target = (torch.ones(job.size_bytes, dtype=torch.uint8) for _ in range(2))
    stager = DefaultStager(
        StagingOptions(
            use_pinned_memory=False,
            use_shared_memory=False,
            use_async_staging=False,
            use_non_blocking_copy=False,
        )
    )
    path = scratch / "saved"

    def on_disk(save: Callable[..., object], *arguments: Any, **options: Any) -> float:
        returned: list[object] = []
        seconds = timed(lambda: returned.append(save(job.state(), *arguments, **options)))
        if isinstance(returned[0], Future):
            returned[0].result()
        shutil.rmtree(path) if path.is_dir() else path.unlink()
        return seconds

    in_background = functools.partial(on_disk, dcp.async_save, checkpoint_id=path)
    in_background(async_stager=stager)  # its first save makes the buffers
    return {
        "memory copy": lambda: timed(lambda: target.copy_(source)),
        "seawall": job.stall,
        "seawall, without the check for NaN": lambda: job.stall(check=False),
        "seawall, the checksum that replicas add": job.replica_checksum,
        "dcp.async_save": in_background,
        "dcp.async_save, keeping its buffers": lambda: in_background(async_stager=stager),
        "dcp.save": lambda: on_disk(dcp.save, checkpoint_id=path),
        "torch.save": lambda: on_disk(torch.save, path),
    }


def transfers(job: Job, store: Store) -> Contenders:
    """The raw store is obstore moving as many bytes between memory and the server, checking nothing."""
    client = S3Store(
        BUCKET,
        access_key_id=store.env["AWS_ACCESS_KEY_ID"],
        secret_access_key=store.env["AWS_SECRET_ACCESS_KEY"],
        endpoint=store.env["AWS_ENDPOINT_URL"],
        client_options={"allow_http": True, "timeout": "10m"},
    )
    data = memoryview(os.urandom(job.size_bytes))

    def in_parallel(request: Callable[[int], Awaitable[object]]) -> float:
        kept: list[object] = []

        async def run() -> None:
            kept.extend(await each(range(0, len(data), FILE_BYTES), request, at_once=4))

        with contextlib.closing(asyncio.new_event_loop()) as loop:
            return timed(lambda: loop.run_until_complete(run()))

    async def put(start: int) -> object:
        return await obstore.put_async(
            client, f"raw/{start}", data[start : start + FILE_BYTES], use_multipart=False
        )

    async def get(start: int) -> object:
        return await (await obstore.get_async(client, f"raw/{start}")).bytes_async()

    return {
        "raw upload, one object": lambda: timed(lambda: obstore.put(client, "raw/whole", data)),
        "raw upload, four objects at once": lambda: in_parallel(put),
        "seawall upload": job.upload,
        "raw download, one object": lambda: timed(lambda: obstore.get(client, "raw/whole").bytes()),
        "raw download, four objects at once": lambda: in_parallel(get),
        "seawall restore": job.restore,
        "seawall restore from memory": lambda: job.restore(from_memory=True),
    }
