"""The snapshots that a pod holds, which of them may be written over, and which wait to be sent."""

import asyncio
import contextlib
import json
import logging
import os
from collections.abc import Callable, Coroutine, Iterator
from dataclasses import dataclass, replace
from typing import Any

from seawall.agent.checkpointing.tiers.memory import NoRoom, SharedMemory, Slot
from seawall.checkpoint.committing.shares import Share
from seawall.checkpoint.format.checksums import CRC32, SHA256, Checksum
from seawall.checkpoint.format.geometry import Sharding
from seawall.checkpoint.format.manifest import Contents, DataFile
from seawall.checkpoint.format.tensorfile import TensorInfo
from seawall.checkpoint.garbage import collection_paused
from seawall.checkpoint.stores.concurrency import cancel, each, in_thread, in_thread_to_the_end, interrupt
from seawall.protocol import wire
from seawall.protocol.snapshots import SaveId, ShareSummary, SnapshotWritten

Send = Callable[[], Coroutine[Any, Any, None]]

log = logging.getLogger(__name__)

_SAVES_KEPT = 3  # One is being uploaded, one is the newest, and the next save writes over the third.


class Snapshot:
    """One share of one save, in a slot. Pin it while reading, or its slot may be written over.

    It comes from a trainer's message, whose files it checksums in the background, or from a peer's Share.
    """

    def __init__(
        self, slot: Slot, save: SaveId, origin: SnapshotWritten | Share, offsets: tuple[int, ...], writer: str
    ) -> None:
        position = origin.contents.position if isinstance(origin, Share) else origin.position
        listed = origin.for_manifest() is not None if isinstance(origin, Share) else origin.listed
        self.slot = slot
        self.summary = ShareSummary(
            save, origin.share, origin.shares, origin.layout, position, origin.stage, listed
        )
        self.save = save
        self.offsets = offsets
        self.writer = writer
        self.pins = 0
        # A held snapshot may be of a step that an exception cut short, so no load may find it.
        self.held = isinstance(origin, SnapshotWritten) and origin.held
        self.kept = position.kept and isinstance(origin, SnapshotWritten) and origin.durable and not self.held
        self._files: list[asyncio.Future[DataFile]] = [asyncio.Future() for _ in offsets]
        self._json: asyncio.Task[str] | None = None
        self._described = asyncio.create_task(self._describe(origin))

    async def describe(self) -> Share:
        return await asyncio.shield(self._described)

    async def as_json(self) -> str:
        """Every rank of a restarting job may ask for the same share, so the text is made once."""
        self._json = self._json or asyncio.create_task(in_thread(wire.to_json, await self.describe()))
        return await asyncio.shield(self._json)

    async def file(self, number: int) -> DataFile:
        """Returns one file with its checksum, without waiting for the others."""
        either: list[asyncio.Future[Any]] = [self._files[number], self._described]
        await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        if self._files[number].done():
            return self._files[number].result()
        return self._described.result().contents.files[number]

    def view(self, file: DataFile) -> memoryview:
        return self.slot.view(self.offsets[file.number], file.size_bytes)

    @contextlib.contextmanager
    def pinned(self) -> Iterator[None]:
        self.pins += 1
        try:
            yield
        finally:
            self.pins -= 1

    async def stop_checksums(self) -> None:
        await cancel([self._described])

    async def _describe(self, origin: SnapshotWritten | Share) -> Share:
        async def checksum(file: DataFile) -> DataFile:
            value = await in_thread(Checksum(SHA256 if file.frozen else CRC32).update, self.view(file))
            file = replace(file, checksum=str(value))
            self._files[file.number].set_result(file)
            return file

        if isinstance(origin, Share):
            return origin
        contents = await in_thread(_parse, origin)
        files = tuple(await each(contents.files, checksum, at_once=2))
        return Share(origin.share, origin.shares, origin.layout, replace(contents, files=files), origin.stage)


@collection_paused()
def _parse(message: SnapshotWritten) -> Contents:
    files = tuple(wire.from_plain(DataFile, file) for file in json.loads(message.files))
    tensors = tuple(wire.from_plain(TensorInfo, tensor) for tensor in json.loads(message.tensors))
    shardings = tuple(wire.from_plain(Sharding, sharding) for sharding in json.loads(message.shardings))
    return Contents(message.position, json.loads(message.state), tensors, files, shardings)


@dataclass(frozen=True)
class Reservation:
    slot: Slot
    writer: str
    pid: int | None  # It is None where the agent itself writes.


class SnapshotPool:
    def __init__(self, memory: SharedMemory) -> None:
        self._memory = memory
        self.snapshots: list[Snapshot] = []
        self._reserved: dict[str, Reservation] = {}
        self._spare: list[Slot] = []
        self._lock = asyncio.Lock()

    def paths(self) -> tuple[str, ...]:
        return (*self._reserved, *(str(snapshot.slot.path) for snapshot in self.snapshots))

    async def reserve(
        self, save: SaveId, size_bytes: int, writer: str = "", pid: int | None = None, required: bool = False
    ) -> Slot:
        """Finds a slot, and writes over the save before `save` only if memory is short. Raises NoRoom."""
        async with self._lock:
            self._reclaim(writer)
            previous = max((one.save for one in self.snapshots if one.save < save), default=save)
            slot = await self._reuse(previous, size_bytes, writer)
            while slot is None:
                try:
                    only_way = required and not self._unpinned(before=save)
                    slot = await in_thread_to_the_end(self._memory.allocate, size_bytes, required=only_way)
                except NoRoom as error:
                    if not self._unpinned(before=save):
                        raise
                    log.info("Writing step %d over the newest snapshot. %s", save.step, error)
                    slot = await self._reuse(save, size_bytes, writer)
            self._reserved[str(slot.path)] = Reservation(slot, writer, pid)
            return slot

    def end_reservation(self, path: str) -> Reservation:
        return self._reserved.pop(path)

    def recycle(self, slot: Slot) -> None:
        self._spare.append(slot)

    async def trim(self) -> None:
        saves = sorted({snapshot.save for snapshot in self.snapshots})[-_SAVES_KEPT:]
        await self.discard(self._unpinned(before=saves[0]) if saves else [])

    async def discard(self, snapshots: list[Snapshot]) -> None:
        for snapshot in snapshots:
            if snapshot in self.snapshots and not snapshot.pins:
                self.snapshots.remove(snapshot)
                await snapshot.stop_checksums()
                await in_thread(snapshot.slot.free)

    async def close(self) -> None:
        snapshots, self.snapshots = self.snapshots, []
        for snapshot in snapshots:
            await snapshot.stop_checksums()
        slots = [*self._spare, *(snapshot.slot for snapshot in snapshots)]
        slots += (reservation.slot for reservation in self._reserved.values())
        self._spare, self._reserved = [], {}
        for slot in slots:
            await in_thread(slot.free)

    def _unpinned(self, *, before: SaveId) -> list[Snapshot]:
        return [snapshot for snapshot in self.snapshots if snapshot.save < before and not snapshot.pins]

    def _reclaim(self, writer: str) -> None:
        """Takes back the slots of trainers that died, or failed, in the middle of a save."""
        for path, held in list(self._reserved.items()):
            if held.pid is not None and (held.writer == writer or not _alive(held.pid)):
                self._spare.append(self._reserved.pop(path).slot)

    async def _reuse(self, before: SaveId, size_bytes: int, writer: str) -> Slot | None:
        """Empties a slot, and frees it if it is of the wrong size."""
        while self._spare:
            slot = self._spare.pop()
            if slot.suits(size_bytes):
                return slot
            await in_thread(slot.free)
        candidates = self._unpinned(before=before)
        if not candidates:
            return None
        victim = min(candidates, key=lambda snapshot: (snapshot.writer != writer, snapshot.save))
        self.snapshots.remove(victim)
        await victim.stop_checksums()
        if victim.slot.suits(size_bytes):
            return victim.slot
        await in_thread(victim.slot.free)
        return None


def _alive(pid: int) -> bool:
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return False
    except PermissionError:
        pass
    return True


class TransferQueue:
    """Sends one save at a time, and only the newest waits. A snapshot is pinned while it is here.

    A save that is added as `kept` gives way to no newer one, and so none overtakes it.
    """

    def __init__(self, on_busy: Callable[[bool], None], on_error: Callable[[BaseException], object]) -> None:
        self._on_busy = on_busy
        self._on_error = on_error
        self._sending: dict[asyncio.Task[None], Snapshot] = {}
        self._waiting: list[tuple[Snapshot, Send]] = []
        self.kept: set[Snapshot] = set()
        self.idle = asyncio.Event()
        self.idle.set()

    def add(self, snapshot: Snapshot, send: Send, *, urgent: bool, kept: bool = False) -> None:
        snapshot.pins += 1
        self._drop_waiting(snapshot.save)
        urgent = urgent and all(other.save >= snapshot.save for other in self.kept)
        if kept:
            self.kept.add(snapshot)
        if urgent:
            for task, older in self._sending.items():
                if older.save < snapshot.save:
                    log.info("Stopped sending step %d, since an urgent save replaces it.", older.save.step)
                    interrupt(task)
        if urgent or all(other.save >= snapshot.save for other in self._sending.values()):
            self._start(snapshot, send)
        else:
            self._waiting.append((snapshot, send))
        self.idle.clear()
        self._on_busy(True)

    def has_newer_than(self, snapshot: Snapshot) -> bool:
        """Says whether a save waits that can take the place of this one."""
        return snapshot not in self.kept and any(waiting.save > snapshot.save for waiting, _ in self._waiting)

    async def drop(self, *, before: SaveId | None = None) -> None:
        """Gives up on the saves older than `before`, or on all, whether or not they are kept."""
        self.kept = {one for one in self.kept if before is not None and one.save >= before}
        self._drop_waiting(before)
        await cancel(task for task, one in self._sending.items() if before is None or one.save < before)

    def _drop_waiting(self, before: SaveId | None) -> None:
        for entry in list(self._waiting):
            if entry[0] not in self.kept and (before is None or entry[0].save < before):
                log.info("Will not send step %d, which was still waiting.", entry[0].save.step)
                self._waiting.remove(entry)
                entry[0].pins -= 1

    def _start(self, snapshot: Snapshot, send: Send) -> None:
        task = asyncio.create_task(send())
        self._sending[task] = snapshot
        task.add_done_callback(self._finished)

    def _finished(self, task: "asyncio.Task[None]") -> None:
        snapshot = self._sending.pop(task)
        snapshot.pins -= 1
        self.kept.discard(snapshot)
        if not task.cancelled() and (error := task.exception()):
            self._on_error(error)
        if self._waiting and not self._sending:
            oldest = min(waiting.save for waiting, _ in self._waiting)
            for entry in [entry for entry in self._waiting if entry[0].save == oldest]:
                self._waiting.remove(entry)
                self._start(*entry)
        if not self._sending:
            self.idle.set()
        self._on_busy(bool(self._sending))
