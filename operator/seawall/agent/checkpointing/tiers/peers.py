"""The requests that the agents of one job make of each other, and the server that answers them."""

import asyncio
import contextlib
import functools
import hmac
import itertools
import json
import secrets
import socket
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from typing import Any, TypeVar

from seawall.agent.checkpointing.tiers.memory import NoRoom, SharedMemory
from seawall.agent.checkpointing.tiers.snapshots import Snapshot, SnapshotPool
from seawall.checkpoint import catalog
from seawall.checkpoint.committing.shares import Share
from seawall.checkpoint.format.manifest import Damaged, DataFile
from seawall.checkpoint.stores.base import Bytes, Take
from seawall.checkpoint.stores.concurrency import cancel, each, in_thread, pour
from seawall.protocol import exchange, wire
from seawall.protocol import snapshots as messages
from seawall.protocol.snapshots import Peer, Refusal, RequestRefused, SaveId

T = TypeVar("T")

ANSWER_SECONDS = 5
_PIECE_BYTES = 512 << 10  # A piece is still in the processor's cache when it is checksummed and copied.
_REQUEST_LIMIT_BYTES = 1 << 19  # The members of an interim group take a bit for each rank, as hex digits.
_GREETING_LIMIT_BYTES = 4096
_MOST_VALUES = 1 << 16
_SLOWEST_BYTES_PER_SECOND = 1 << 20
_GONE = RequestRefused(Refusal.MISSING, "its holder no longer has that snapshot")


class PeerError(Exception):
    """The peer is gone, silent, or does not have what was asked for."""


@contextlib.contextmanager
def _translated(peer: Peer) -> Iterator[None]:
    try:
        yield
    except exchange.FAILURES as error:
        raise PeerError(f"{peer.host}:{peer.port} did not answer ({type(error).__name__})") from None


@contextlib.asynccontextmanager
async def _exchange(peer: Peer, request: object) -> AsyncIterator[asyncio.StreamReader]:
    with _translated(peer):
        async with asyncio.timeout(ANSWER_SECONDS):
            reader, writer = await asyncio.open_connection(peer.host, peer.port, limit=_PIECE_BYTES)
        try:
            writer.write(exchange.opening(peer, request))
            yield reader
        finally:
            writer.transport.abort()


async def _reply(reader: asyncio.StreamReader, kind: type[T]) -> T:
    reply: object = messages.PeerWorking()
    while isinstance(reply, messages.PeerWorking):
        async with asyncio.timeout(ANSWER_SECONDS):
            reply = await wire.receive(reader, limit_bytes=wire.LOCAL_LIMIT_BYTES)
    return _expect(reply, kind)


def _expect(reply: object, kind: type[T]) -> T:
    if isinstance(reply, messages.RequestRefused):
        raise PeerError(reply.message)
    if not isinstance(reply, kind):
        raise wire.ProtocolError(type(reply).__name__)
    return reply


async def ask(peer: Peer, request: object, reply: type[T]) -> T:
    """Makes a request that has one reply. Raises PeerError, as do the functions below."""
    async with _exchange(peer, request) as reader:
        return await _reply(reader, reply)


async def list_shares(peer: Peer) -> tuple[messages.ShareSummary, ...]:
    return (await ask(peer, messages.ListShares(), messages.SharesListed)).shares


async def describe(peer: Peer, save: SaveId, share: int) -> Share:
    async with _exchange(peer, messages.DescribeShare(save, share)) as reader:
        text = (await _reply(reader, messages.ShareDescribed)).text
        return await in_thread(lambda: wire.from_plain(Share, json.loads(text)))


async def stream(peer: Peer, save: SaveId, file: DataFile, take: Take) -> None:
    """Each piece is valid only while `take` runs. A stream of asyncio's would copy it three more times."""

    def pieces() -> Iterator[Bytes]:
        buffer = memoryview(bytearray(_PIECE_BYTES))
        request = messages.ReadShareFile(save, file.share, file.number)
        with _translated(peer), exchange.blocking(peer, request, ANSWER_SECONDS) as reader:
            _expect(wire.receive_blocking(reader), messages.RequestDone)
            for start in range(0, file.size_bytes, _PIECE_BYTES):
                piece = buffer[: file.size_bytes - start]
                if reader.readinto(piece) < len(piece):
                    raise EOFError
                yield piece

    await pour(pieces, take)


class PeerServer:
    """Serves a pod's snapshots to the job's other pods, and keeps mirrors of theirs."""

    def __init__(
        self, host: str, own: SnapshotPool, memory: SharedMemory, claim_nonce: Callable[[], Awaitable[str]]
    ) -> None:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        self._socket = socket.create_server((host, 0), family=family)
        self.peer = Peer(host, self._socket.getsockname()[1], secrets.token_urlsafe(18))
        self.mirrors = SnapshotPool(memory)
        self.pools = own, self.mirrors
        self.handlers: dict[type, Callable[[Any], Awaitable[object]]] = {}  # These answer further requests.
        self._claim_nonce = claim_nonce
        self._values: dict[str, str] = {}  # Trainers that have no coordinator meet through these.
        self._server: asyncio.Server | None = None
        self._connections: set[asyncio.Task[None]] = set()

    async def start(self) -> None:
        self._server = await asyncio.start_server(self._accept, sock=self._socket, backlog=1024)

    async def close(self) -> None:
        if self._server is not None:
            self._server.close()
        self._socket.close()
        await cancel(self._connections)
        await self.mirrors.close()

    def find(self, save: SaveId, share: int) -> Snapshot | None:
        held = (one for pool in self.pools for one in pool.snapshots)
        return next((one for one in held if (one.save, one.summary.share) == (save, share)), None)

    def summaries(self) -> tuple[messages.ShareSummary, ...]:
        return tuple(one.summary for pool in self.pools for one in pool.snapshots if not one.held)

    def _accept(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        task = asyncio.create_task(self._serve(reader, writer))
        self._connections.add(task)
        task.add_done_callback(self._connections.discard)

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        try:
            with contextlib.suppress(*exchange.FAILURES):
                async with asyncio.timeout(ANSWER_SECONDS):
                    if not self._admits(await wire.receive(reader, limit_bytes=_GREETING_LIMIT_BYTES)):
                        return
                    request = await wire.receive(reader, limit_bytes=_REQUEST_LIMIT_BYTES)
                if isinstance(request, messages.ReadShareFile):
                    await self._send_file(request, writer)
                else:
                    await self._send_answer(request, writer)
                async with asyncio.timeout(ANSWER_SECONDS):
                    await reader.read(1)  # The other side hangs up when it has everything.
        finally:
            writer.transport.abort()

    def _admits(self, greeting: object) -> bool:
        return isinstance(greeting, messages.PeerGreeting) and hmac.compare_digest(
            greeting.token.encode(errors="replace"), self.peer.token.encode()
        )

    async def _send_answer(self, request: object, writer: asyncio.StreamWriter) -> None:
        answer = asyncio.create_task(self._answer(request))
        try:
            while not (await asyncio.wait([answer], timeout=1))[0]:
                writer.write(wire.encode(messages.PeerWorking()))
                await writer.drain()
            writer.write(wire.encode(answer.result()))
            async with asyncio.timeout(60):
                await writer.drain()
        finally:
            await cancel([answer])

    async def _answer(self, request: object) -> object:
        match request:
            case messages.ListShares():
                return messages.SharesListed(self.summaries())
            case messages.PostValue(key, value):
                if len(self._values) > _MOST_VALUES:
                    del self._values[next(iter(self._values))]
                return messages.ValuesListed({key: self._values.setdefault(key, value)})
            case messages.ListValues(prefix):
                return messages.ValuesListed({k: v for k, v in self._values.items() if k.startswith(prefix)})
            case messages.ShowClaim():
                return messages.ClaimShown(await self._claim_nonce())
            case messages.DescribeShare(save, share) if snapshot := self.find(save, share):
                with snapshot.pinned():
                    return messages.ShareDescribed(await snapshot.as_json())
            case messages.MirrorShare():
                try:
                    await self._copy(request)
                except (PeerError, Damaged, NoRoom) as error:
                    return RequestRefused(Refusal.FAILED, str(error))
                return messages.RequestDone()
            case _ if handler := self.handlers.get(type(request)):
                return await handler(request)
        return _GONE

    async def _send_file(self, request: messages.ReadShareFile, writer: asyncio.StreamWriter) -> None:
        snapshot = self.find(request.save, request.share)
        if snapshot is None or not 0 <= request.number < len(snapshot.offsets):
            writer.write(wire.encode(_GONE))
            return
        with snapshot.pinned(), snapshot.slot.path.open("rb") as slot:
            size = (await snapshot.file(request.number)).size_bytes
            writer.write(wire.encode(messages.RequestDone()))
            async with asyncio.timeout(ANSWER_SECONDS + size / _SLOWEST_BYTES_PER_SECOND):
                offset = snapshot.offsets[request.number]
                await asyncio.get_running_loop().sendfile(writer.transport, slot, offset, size)

    async def _copy(self, request: messages.MirrorShare) -> None:
        if self.find(request.save, request.share):
            return
        share = await describe(request.origin, request.save, request.share)
        files = share.contents.files
        *offsets, size = (0, *itertools.accumulate(file.size_bytes + -file.size_bytes % 64 for file in files))
        slot = await self.mirrors.reserve(request.save, size)

        async def copy_file(file: DataFile) -> None:
            start = offsets[file.number]
            source = functools.partial(stream, request.origin, request.save, file)
            await catalog.receive(file, source, lambda offset, piece: slot.write(start + offset, piece))

        try:
            await each(files, copy_file, at_once=2)
        except BaseException:
            self.mirrors.recycle(slot)
            raise
        finally:
            self.mirrors.end_reservation(str(slot.path))
        self.mirrors.snapshots.append(Snapshot(slot, request.save, share, tuple(offsets), writer=""))
        await self.mirrors.trim()
