"""Uploads the leader's output as plain files, once its script has ended."""

import functools
import re
import tempfile
from pathlib import Path

from seawall.agent.checkpointing.status import SaveStatus
from seawall.checkpoint.catalog import FILES_AT_ONCE
from seawall.checkpoint.format import keys
from seawall.checkpoint.output.listing import list_files
from seawall.checkpoint.stores.base import PARTIAL, Store
from seawall.checkpoint.stores.concurrency import each, in_thread


async def upload_final(
    directory: Path, store: Store, owner: int, status: SaveStatus, scratch: Path | None
) -> list[str]:
    """Returns what keeps any file from being stored. Raises OSError.

    An edit can make a job end twice. What only its earlier ending left is set aside, through `scratch`: it
    must not pass for a result of this one, and may be the only copy.
    """
    place, aside = keys.output(owner), keys.former_output(owner)
    listing = await in_thread(list_files, directory, prefix=(store.uri / place).path)
    if listing.empty:
        status.warn(f"Not uploaded from output_dir, as they are no files: {listing.empty[:5]}.")
    stored = (key.removeprefix(f"{place}/") for key in await status.retry(lambda: store.sizes(place)))
    former = [name for name in stored if name not in listing.files and not re.search(f"{PARTIAL}$", name)]

    for name in former:  # One at a time, so that the pod's disk needs room for only one.
        await status.retry(functools.partial(_move, store, f"{place}/{name}", f"{aside}/{name}", scratch))
    if former:
        status.warn(
            f"The job has ended before, with {len(former)} file(s) that its output now lacks, such as "
            f"{min(former)[:200]!r}. They were moved to {store.uri / aside}."
        )

    async def upload(name: str) -> None:
        await status.retry(lambda: store.write(f"{place}/{name}", listing.files[name]))

    await each(listing.files, upload, at_once=FILES_AT_ONCE)
    return listing.unstorable


async def _move(store: Store, source: str, target: str, scratch: Path | None) -> None:
    if scratch:
        scratch.mkdir(parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile(dir=scratch) as copy:
        try:
            await store.stream(source, copy.write)
        except FileNotFoundError:
            return  # An earlier attempt has moved it.
        copy.flush()
        await store.write(target, Path(copy.name))
    await store.delete([source])
