"""Finds checkpoints in a store, and reads their files with the checksums checked."""

import math
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Mapping

from seawall.checkpoint.format import keys
from seawall.checkpoint.format import manifest as manifests
from seawall.checkpoint.format.checksums import Checksum
from seawall.checkpoint.format.geometry import whole
from seawall.checkpoint.format.keys import CheckpointId
from seawall.checkpoint.format.manifest import Contents, Damaged, DataFile, Manifest, Shards, parse_manifest
from seawall.checkpoint.stores.base import Bytes, Store, Take
from seawall.checkpoint.stores.concurrency import each, in_thread

FILES_AT_ONCE = 4
_INDEXES_AT_ONCE = 16

Sink = Callable[[int, Bytes], object]  # It takes an offset in the file and a piece, in a thread.


async def read(store: Store, key: str) -> bytes:
    """Reads a JSON document. Raises FileNotFoundError, or Damaged as soon as it is too long for one."""
    return bytes(await read_at_most(store, key, manifests.MAX_BYTES))


async def read_at_most(store: Store, key: str, limit_bytes: int) -> bytearray:
    """Raises FileNotFoundError, or Damaged as soon as the object is too long."""
    data = bytearray()

    def take(piece: Bytes) -> None:
        if len(data) + len(piece) > limit_bytes:
            raise Damaged(f"{key} is over the limit of {limit_bytes:,} bytes")
        data.extend(piece)

    await store.stream(key, take)
    return data


async def committed(store: Store) -> list[CheckpointId]:
    """Returns the checkpoints that have a manifest, newest first. `history` tells which are abandoned."""
    return sorted(filter(None, map(keys.parse_manifest, await store.sizes(keys.MANIFESTS))), reverse=True)


async def read_manifest(store: Store, checkpoint: CheckpointId) -> Manifest:
    """Raises Damaged or NewerFormat."""
    try:
        data = await read(store, keys.manifest(checkpoint))
    except FileNotFoundError:
        raise Damaged(f"{keys.manifest(checkpoint)} is missing") from None
    return await in_thread(parse_manifest, data, checkpoint)


async def last_committed(store: Store) -> str | None:
    """Returns the name in the `latest` object, a stand-in if that is damaged, or None if it is missing."""
    try:
        name = (await read(store, keys.LATEST)).decode(errors="replace").strip()
    except FileNotFoundError:
        return None
    except Damaged:
        name = ""
    return name if keys.parse_name(name) else "a checkpoint"


async def data_sizes(store: Store, files: tuple[DataFile, ...]) -> dict[str, int]:
    return await _sizes_beside(store, (file.key for file in files))


async def _sizes_beside(store: Store, some_keys: Iterable[str]) -> dict[str, int]:
    prefixes = {key.rpartition("/")[0] for key in some_keys}
    listings = await each(prefixes, store.sizes, at_once=FILES_AT_ONCE)
    return {key: size for listing in listings for key, size in listing.items()}


def missing_file(files: tuple[DataFile, ...], sizes: dict[str, int]) -> str | None:
    """Returns what a listing shows to be wrong with `files`, if anything."""
    return _shortfall({file.key: file.size_bytes for file in files}, sizes)


def _shortfall(expected: Mapping[str, int], sizes: Mapping[str, int]) -> str | None:
    for key, size_bytes in expected.items():
        if key not in sizes:
            return f"{key} is missing"
        if sizes[key] != size_bytes:
            return f"{key} has {sizes[key]} bytes instead of {size_bytes}"
    return None


async def require(store: Store, expected: Mapping[str, int]) -> None:
    """Raises Damaged unless the store has each of these keys, with that size."""
    if problem := _shortfall(expected, await _sizes_beside(store, expected)):
        raise Damaged(problem)


async def read_index(store: Store, shards: Shards, share: int) -> tuple[DataFile, ...]:
    """Returns one share's files of sharded tensors. Raises Damaged or NewerFormat."""
    key = keys.shard_index(shards.saved_as, share)
    try:
        return await in_thread(manifests.parse_index, await read(store, key), key)
    except FileNotFoundError:
        raise Damaged(f"{key} is missing") from None


async def every_file(store: Store, contents: Contents) -> AsyncIterator[tuple[DataFile, ...]]:
    """Yields all data files of a checkpoint, those of a few shares at a time.

    Raises Damaged, at the latest when the last files have been taken, unless they make up its tensors.
    """
    yield contents.files
    if (shards := contents.shards) is None:
        return
    sharded = {tensor.name: tensor for tensor in contents.tensors if tensor.sharding is not None}
    kinds = {(one.sharding, one.shape) for one in sharded.values() if one.sharding is not None}
    holders = {
        share for cut, shape in kinds for share in contents.shardings[cut].holders(shape, whole(shape))
    }
    ordered, elements = sorted(holders), Counter[str]()
    for start in range(0, len(ordered), _INDEXES_AT_ONCE):
        some = ordered[start : start + _INDEXES_AT_ONCE]
        indexes = await each(some, lambda share: read_index(store, shards, share), at_once=len(some))
        files = tuple(file for index in indexes for file in index)
        elements.update(await in_thread(manifests.count_elements, sharded, files))
        yield files
    for tensor in sharded.values():
        if elements[tensor.name] != math.prod(tensor.shape):
            raise Damaged(f"its chunks do not add up to {tensor.name!r}")


async def read_whole(store: Store, checkpoint: CheckpointId) -> Manifest:
    """Reads a manifest, and requires its data files to be there, with their sizes."""
    manifest = await read_manifest(store, checkpoint)
    if problem := await find_missing(store, manifest.contents):
        raise Damaged(problem)
    return manifest


async def find_missing(store: Store, contents: Contents) -> str | None:
    """Returns what a few listings show to be wrong with a checkpoint's files, if anything."""
    try:
        async for files in every_file(store, contents):
            await require(store, {file.key: file.size_bytes for file in files})
            if not await lacks_shards(store, contents.shards):
                break  # The indexes are read only to say which file it is.
    except Damaged as error:
        return str(error)
    return None


async def lacks_shards(store: Store, shards: Shards | None) -> bool:
    """Takes one listing. A job with more shards than one holds finds a gap only when a rank asks for it."""
    if shards is None or shards.shares > keys.GROUP_SHARES:
        return False
    sizes = await store.sizes(f"{keys.shard_group(0)}/{shards.saved_as}")
    return sum(size for key, size in sizes.items() if keys.is_shard_data(key)) != shards.own_bytes


async def download(store: Store, file: DataFile, sink: Sink | None) -> None:
    await receive(file, lambda take: store.stream(file.key, take), sink)


async def receive(file: DataFile, stream: Callable[[Take], Awaitable[None]], sink: Sink | None) -> None:
    """Passes a file to `sink` as it arrives. Raises Damaged, after which what `sink` got is worthless."""
    name = file.key or f"file {file.number} of share {file.share}"
    checksum, size = Checksum.like(file.checksum), 0

    def take(piece: Bytes) -> None:
        nonlocal size
        if size + len(piece) > file.size_bytes:
            raise Damaged(f"{name} is longer than its {file.size_bytes} bytes")
        checksum.update(piece)
        if sink is not None:
            sink(size, piece)
        size += len(piece)

    try:
        await stream(take)
    except FileNotFoundError:
        raise Damaged(f"{name} is missing") from None
    if size != file.size_bytes:
        raise Damaged(f"{name} has {size} bytes instead of {file.size_bytes}")
    if str(checksum) != file.checksum:
        raise Damaged(f"{name} does not match its checksum")


async def verify(store: Store, checkpoint: CheckpointId) -> Manifest:
    """Reads every byte of a checkpoint. Raises Damaged or NewerFormat."""
    manifest = await read_manifest(store, checkpoint)
    async for files in every_file(store, manifest.contents):
        await each(files, lambda file: download(store, file, None), at_once=FILES_AT_ONCE)
    return manifest
