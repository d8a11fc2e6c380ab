"""The output as it was at each save (docs/checkpoint-format.md).

A file is a row of *pieces*, and an *index* lists all files. A piece is sent once, and later indexes name it
again. No index is written while nothing changes, so the output of a checkpoint is the newest index that is
not newer than it. A manifest therefore says nothing of the output, and damage to one spares the other.
"""

import contextlib
import logging
import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace

from seawall.checkpoint import catalog
from seawall.checkpoint.format import keys
from seawall.checkpoint.format.checksums import SHA256, Checksum
from seawall.checkpoint.format.keys import CheckpointId
from seawall.checkpoint.format.manifest import Damaged, seal, unseal
from seawall.checkpoint.stores.base import PARTIAL, Bytes, Store
from seawall.checkpoint.stores.concurrency import each, in_thread
from seawall.protocol.snapshots import SaveId

PREFIX = "synced"
PIECE_BYTES = 16 << 20  # A piece goes in one request, so a killed upload leaves nothing behind.

log = logging.getLogger(__name__)

_INDEX = "index.json"
_KEY = re.compile(rf"{PREFIX}/([^/]+)/({re.escape(_INDEX)}|[0-9a-f]{{64}})({PARTIAL})?")


@dataclass(frozen=True)
class Piece:
    sha256: str
    size_bytes: int
    key: str = ""  # It is empty until the piece is in the store.


@dataclass(frozen=True)
class File:
    name: str  # This is its path below the output directory.
    pieces: tuple[Piece, ...]
    executable: bool = False
    modified_ns: int = 0  # Trainer, for one, tells its oldest checkpoint by the time.

    @property
    def size_bytes(self) -> int:
        return sum(piece.size_bytes for piece in self.pieces)


@dataclass(frozen=True)
class Index:
    id: CheckpointId
    files: tuple[File, ...]


def index_id(owner: int, roster: int, step: int) -> CheckpointId:
    """Sorts before any checkpoint of that roster and step, and after all earlier ones."""
    return CheckpointId(owner, SaveId(roster, step, 0))


def digest(data: Bytes) -> str:
    return str(Checksum(SHA256).update(data)).partition(":")[2]


def piece_key(writer: CheckpointId, sha256: str) -> str:
    return f"{PREFIX}/{writer}/{sha256}"


def _index_key(index: CheckpointId) -> str:
    return f"{PREFIX}/{index}/{_INDEX}"


def _writer(key: str) -> CheckpointId | None:
    match = _KEY.fullmatch(key)
    return keys.parse_name(match[1]) if match else None


def indexes_among(listing: Iterable[str]) -> list[CheckpointId]:
    """Returns the indexes in a listing of `PREFIX`, newest first."""
    found = (writer for key in listing if (writer := _writer(key)) and key == _index_key(writer))
    return sorted(found, reverse=True)


def candidates(indexes: Iterable[CheckpointId], checkpoint: CheckpointId) -> list[CheckpointId]:
    """Returns the indexes that can stand for `checkpoint`, best first.

    One of a later step is left out even if it is older, since the job has gone back from there.
    """
    fitting = (one for one in indexes if one <= checkpoint and one.save.step <= checkpoint.save.step)
    return sorted(fitting, reverse=True)


async def write_index(store: Store, index: Index) -> None:
    await store.write(_index_key(index.id), await in_thread(seal, index))


async def read_index(store: Store, name: CheckpointId) -> Index:
    """Raises Damaged or NewerFormat. No name in the result leads out of the directory that it is put in."""
    key = _index_key(name)
    try:
        index = await in_thread(unseal, Index, await catalog.read(store, key), key)
    except FileNotFoundError:
        raise Damaged(f"{key} is missing") from None
    for file in index.files:
        if "\0" in file.name or not {"", ".", ".."}.isdisjoint(file.name.split("/")):
            raise Damaged(f"{key} has the name {file.name[:200]!r}, which is no path within a directory")
        if file.modified_ns not in range(2**63):
            raise Damaged(f"{key} has a time that cannot be")
        for piece in file.pieces:
            named = _writer(piece.key) and piece.key.endswith(f"/{piece.sha256}")
            if not (named and len(piece.sha256) == 64 and 0 < piece.size_bytes <= PIECE_BYTES):
                raise Damaged(f"{key} refers to {piece.key[:200]!r}, which is no piece of a file")
    return replace(index, id=name)


async def first_readable(store: Store, names: Iterable[CheckpointId]) -> Index | None:
    for name in names:
        try:
            return await read_index(store, name)
        except Damaged as error:
            log.warning("Skipped the output of step %d: %s.", name.save.step, error)
    return None


async def index_of(store: Store, checkpoint: CheckpointId) -> Index | None:
    """Returns the output as it was at `checkpoint`, or None if there was none."""
    return await first_readable(store, candidates(indexes_among(await store.sizes(PREFIX)), checkpoint))


async def read_piece(store: Store, piece: Piece) -> bytearray:
    """Raises Damaged."""
    try:
        data = await catalog.read_at_most(store, piece.key, piece.size_bytes)
    except FileNotFoundError:
        raise Damaged(f"{piece.key} is missing") from None
    if await in_thread(digest, data) != piece.sha256:
        raise Damaged(f"{piece.key} does not match its checksum")
    return data


async def carry(source: Store, checkpoint: CheckpointId, target: Store, successor: CheckpointId) -> None:
    """Makes the output of `checkpoint` that of `successor`, as a rollback and a fork must.

    Call it before the successor's manifest is written; it may be repeated. Another store gets copies of the
    pieces, without any file that is damaged. Raises NewerFormat or StoreError.
    """
    name = index_id(successor.owner, successor.save.roster, successor.save.step)
    index = await index_of(source, checkpoint)
    present = await target.sizes(PREFIX)

    async def copy_piece(piece: Piece) -> Piece:
        key = piece_key(name, piece.sha256)
        if key not in present:
            await target.write(key, await read_piece(source, piece))
        return replace(piece, key=key)

    async def copy(file: File) -> File | None:
        try:
            return replace(file, pieces=tuple(await each(file.pieces, copy_piece, at_once=2)))
        except Damaged as error:
            log.warning("The output file %r was not copied: %s.", file.name, error)
            return None

    files = index.files if index else ()
    if source.uri != target.uri:
        files = tuple(filter(None, await each(files, copy, at_once=catalog.FILES_AT_ONCE)))
    if files or present:  # An empty index hides those of the steps that the job goes back from.
        await write_index(target, Index(name, files))


def needed_indexes(indexes: Collection[CheckpointId], kept: Collection[CheckpointId]) -> set[CheckpointId]:
    """Returns the index of each kept checkpoint, the newest, and those that a checkpoint may yet need."""
    needed = {one for one in indexes if not kept or one > max(kept) or one == max(indexes)}
    return needed.union(*(candidates(indexes, checkpoint)[:1] for checkpoint in kept))


async def prune(store: Store) -> None:
    """Deletes the output that no remaining checkpoint needs. Raises NewerFormat or StoreError."""
    listing = await store.sizes(PREFIX)
    if not (indexes := indexes_among(listing)):
        return
    needed = needed_indexes(indexes, await catalog.committed(store))
    await store.delete([_index_key(one) for one in indexes if one not in needed])  # None outlives its pieces.
    named = {_index_key(one) for one in indexes}

    async def note(name: CheckpointId) -> None:
        with contextlib.suppress(Damaged):
            index = await read_index(store, name)
            named.update(piece.key for file in index.files for piece in file.pieces)

    await each(needed, note, at_once=catalog.FILES_AT_ONCE)
    # Pieces that are not older than the newest index belong to a sync that may still be on its way.
    spent = [key for key in listing if key not in named and (writer := _writer(key)) and writer < indexes[0]]
    await store.delete(spent)
