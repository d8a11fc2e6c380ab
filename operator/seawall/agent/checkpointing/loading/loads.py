"""Hands a trainer the files of a source, through a window of a few files in shared memory."""

import asyncio
import itertools
import logging
from collections.abc import Sequence

from seawall.agent.checkpointing.loading.sources import SourceReader, Tiers
from seawall.agent.checkpointing.status import Refused
from seawall.agent.checkpointing.tiers.memory import NoRoom, SharedMemory, Slot
from seawall.checkpoint.catalog import FILES_AT_ONCE
from seawall.checkpoint.format.manifest import Contents, Damaged, DataFile, Manifest, count_elements
from seawall.checkpoint.stores.concurrency import cancel, each, in_thread, in_thread_to_the_end
from seawall.protocol import snapshots as messages
from seawall.protocol import wire
from seawall.protocol.snapshots import FileFetched, Refusal, Source

LoadRequest = (
    messages.BeginLoad | messages.ListShardFiles | messages.FetchFiles | messages.TakeFile | messages.EndLoad
)

log = logging.getLogger(__name__)

_WINDOW_FILES = FILES_AT_ONCE + 1  # The trainer reads one file while the others are on their way.
_ABANDONED_SECONDS = 300


class Load:
    """One trainer's load. Its methods raise Damaged or NoRoom."""

    _contents: Contents  # `begin` sets it.

    def __init__(self, source: Source, tiers: Tiers, memory: SharedMemory) -> None:
        self.source = source
        self.reader = SourceReader(source, tiers)
        self._memory = memory
        self._files: tuple[DataFile, ...] = ()
        self._window: list[Slot] = []
        self._window_files = _WINDOW_FILES
        self._growing = asyncio.Lock()
        self._free: asyncio.Queue[Slot] = asyncio.Queue()
        self._ready: asyncio.Queue[tuple[FileFetched, Slot | None] | Exception] = asyncio.Queue()
        self._in_use: Slot | None = None
        self._fetching: list[asyncio.Task[None]] = []

    async def begin(self, located: Manifest | None) -> str:
        """Returns the source's contents as JSON. `located` is the manifest that a search has just read."""
        if located and self.source.tier == "store" and self.source.name == str(located.id):
            contents = located.contents
        else:
            contents = await self.reader.contents()
        self._contents = contents
        self._files = contents.files
        return await in_thread(wire.to_json, contents)

    async def list_shard_files(self, shares: Sequence[int]) -> str:
        """Returns those shares' files of sharded tensors as JSON. They can be fetched from now on."""
        contents = self._contents
        indexes = await each(shares, lambda share: self.reader.shard_files(contents, share), at_once=16)
        files = tuple(file for index in indexes for file in index)
        await in_thread(count_elements, {tensor.name: tensor for tensor in contents.tensors}, files)
        self._files += files
        return await in_thread(wire.to_json, files)

    def fetch(self, indices: Sequence[int]) -> None:
        self._fetching.append(asyncio.create_task(self._fetch_all(indices)))

    async def take(self) -> FileFetched:
        if self._in_use is not None:
            self._free.put_nowait(self._in_use)
            self._in_use = None
        ready = await self._ready.get()
        if isinstance(ready, Exception):
            raise ready
        fetched, self._in_use = ready
        return fetched

    async def end(self) -> None:
        await cancel(self._fetching)
        self.reader.release()
        while self._window:
            await in_thread(self._window.pop().free)

    async def _fetch_all(self, indices: Sequence[int]) -> None:
        async def fetch(index: int) -> None:
            if place := await self.reader.in_place(self._files[index]):
                self._ready.put_nowait((FileFetched(index, str(place[0].path), place[1]), None))
                return
            slot = await self._free_slot(largest)
            await self.reader.fetch(self._files[index], slot)
            self._ready.put_nowait((FileFetched(index, str(slot.path), 0), slot))

        try:
            largest = max((self._files[index].size_bytes for index in indices), default=0)
            await each(indices, fetch, at_once=FILES_AT_ONCE)
        except Exception as error:  # It is the answer to the trainer's next request.
            self._ready.put_nowait(error)

    async def _free_slot(self, size_bytes: int) -> Slot:
        def grow() -> Slot:
            self._window.append(self._memory.allocate(size_bytes, required=not self._window))
            return self._window[-1]

        async with self._growing:
            if self._free.empty() and len(self._window) < self._window_files:
                try:
                    return await in_thread_to_the_end(grow)
                except NoRoom:
                    if not self._window:
                        raise
                    self._window_files = len(self._window)
        return await self._free.get()


class Loads:
    """Answers the trainers' requests to load, and cleans up after a trainer that dies halfway."""

    def __init__(self, tiers: Tiers, memory: SharedMemory) -> None:
        self._tiers = tiers
        self._memory = memory
        self.located: Manifest | None = None  # A search leaves it here for the load that follows.
        self._numbers = itertools.count(1)
        self._open: dict[int, Load] = {}
        self._timers: dict[int, asyncio.Task[None]] = {}

    async def handle(self, request: LoadRequest) -> object:
        if isinstance(request, messages.BeginLoad):
            number = next(self._numbers)
            self._open[number] = Load(request.source, self._tiers, self._memory)
        else:
            number = request.load
        load = self._open.get(number)
        if load is None:
            if isinstance(request, messages.EndLoad):
                return messages.RequestDone()
            raise Refused(Refusal.FAILED, f"The trainer left a load idle for over {_ABANDONED_SECONDS} s.")
        if timer := self._timers.pop(number, None):
            await cancel([timer])
        try:
            reply = await self._answer(number, load, request)
        except BaseException as error:
            await self._end(number)
            if isinstance(error, Damaged):
                raise Refused(Refusal.CORRUPT, self._report(load.source, str(error))) from None
            raise
        if number in self._open:
            self._timers[number] = asyncio.create_task(self._expire(number))
        return reply

    async def close(self) -> None:
        await cancel(self._timers.values())
        for number in list(self._open):
            await self._end(number)

    async def _answer(self, number: int, load: Load, request: LoadRequest) -> object:
        match request:
            case messages.BeginLoad():
                located, self.located = self.located, None
                return messages.LoadBegun(number, await load.begin(located))
            case messages.ListShardFiles():
                return messages.ShardFilesListed(await load.list_shard_files(request.shares))
            case messages.FetchFiles():
                load.fetch(request.files)
            case messages.TakeFile():
                return await load.take()
            case messages.EndLoad():
                await self._end(number)
                if request.damage:
                    self._report(load.source, request.damage)
                if request.loaded:
                    log.info("Restored %s. Files by origin: %s.", load.source.name, dict(load.reader.origins))
                if request.loaded and load.source.holders:
                    # Shares of later saves that never became whole must not push the restored one out.
                    for pool in self._tiers.server.pools:
                        await pool.discard([one for one in pool.snapshots if one.save > load.source.save])
        return messages.RequestDone()

    def _report(self, source: Source, damage: str) -> str:
        what = "memory snapshot" if source.tier == "memory" else "corrupt checkpoint"
        message = f"Skipped the {what} of step {source.position.step}: {damage}."
        self._tiers.status.warn(message)
        return message

    async def _expire(self, number: int) -> None:
        await asyncio.sleep(_ABANDONED_SECONDS)
        await self._end(number)
        self._timers.pop(number, None)

    async def _end(self, number: int) -> None:
        if load := self._open.pop(number, None):
            await load.end()
