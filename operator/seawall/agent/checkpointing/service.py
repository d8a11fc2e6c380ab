"""Answers the requests of all of a pod's trainers to save and to load. Start reading here."""

import functools
import hashlib
import logging
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from seawall.agent.checkpointing.loading import loads, sources
from seawall.agent.checkpointing.loading.sources import Tiers
from seawall.agent.checkpointing.output.final import upload_final
from seawall.agent.checkpointing.output.restore import OutputPlace
from seawall.agent.checkpointing.output.sync import OutputSync
from seawall.agent.checkpointing.ownership import JobStage, StoreOwnership, job_stage
from seawall.agent.checkpointing.saving.commits import Committer
from seawall.agent.checkpointing.saving.uploads import Upload
from seawall.agent.checkpointing.status import Refused, SaveStatus
from seawall.agent.checkpointing.tiers import peers
from seawall.agent.checkpointing.tiers.cache import NodeCache
from seawall.agent.checkpointing.tiers.memory import NoRoom, SharedMemory
from seawall.agent.checkpointing.tiers.peers import PeerServer
from seawall.agent.checkpointing.tiers.snapshots import Snapshot, SnapshotPool, TransferQueue
from seawall.checkpoint.format.manifest import NewerFormat
from seawall.checkpoint.ownership import Superseded
from seawall.checkpoint.stores.base import Store
from seawall.checkpoint.stores.concurrency import BackgroundTasks
from seawall.protocol import snapshots as messages
from seawall.protocol.control import PodAssignment
from seawall.protocol.output import AwaitHandover, OutputRequest
from seawall.protocol.saves import SaveState
from seawall.protocol.settings import PodSettings
from seawall.protocol.snapshots import Peer, Refusal, RequestRefused

log = logging.getLogger(__name__)

_NO_ROOM_FOR_SNAPSHOTS = (
    "A memory snapshot was skipped for lack of room, so a lost worker may cost more steps. Raise the "
    "trainer's memory limit, and the sizeLimit of /dev/shm if it has one."
)


class CheckpointService:
    def __init__(
        self,
        settings: PodSettings,
        *,
        host: str,
        shm_dir: Path,
        cache_dir: Path | None,
        secret: Mapping[str, str],
        on_change: Callable[[], None],
        memory_limit_bytes: int | None = None,
        output_place: OutputPlace | None = None,
    ) -> None:
        self._status = status = SaveStatus(on_change)
        self._job_uid = settings.job_uid
        self._held: messages.AwaitCommit | None = None
        self._came_late = False  # The job has trained without this pod.
        self._has_saved = False
        self._mirrors_work = True
        memory = SharedMemory(shm_dir, memory_limit_bytes)
        self._pool = SnapshotPool(memory)
        self._server = PeerServer(host, self._pool, memory, self._claim_nonce)
        self._uploads = TransferQueue(self._note_uploads, self._failed)
        self._mirrors = TransferQueue(lambda busy: status.update(mirroring=busy), self._failed)
        self._ownership: StoreOwnership | None = None
        self._committer: Committer | None = None
        cache = None
        if (checkpoint := settings.checkpoint) is not None:
            cache = NodeCache(cache_dir, settings.job_namespace, checkpoint.uri) if cache_dir else None
            self._ownership = StoreOwnership(settings, checkpoint, secret, status)
            self._committer = Committer(self._ownership, status, cache)
        self._scratch = output_place.scratch if output_place else None
        self.output: OutputSync | None = None
        if self._ownership and output_place:
            grace = settings.grace_seconds
            self.output = OutputSync(output_place, self._ownership, status, self._failed, grace_seconds=grace)
            self._server.handlers[AwaitHandover] = self.output.await_handover
        self._loads = loads.Loads(Tiers(self._server, cache, self._ownership, status), memory)
        self._tasks = BackgroundTasks(self._failed)
        self.peer = self._server.peer

    @property
    def state(self) -> SaveState:
        return self._status.state

    async def start(self) -> None:
        """Returns at once. `state.opened` or `state.fatal` follows."""
        await self._server.start()
        if self._ownership is None or self._committer is None:
            self._status.update(opened=True)
        else:
            self._tasks.spawn(self._ownership.open())
            self._tasks.spawn(self._committer.run())

    def observe(self, assignment: PodAssignment) -> None:
        """Takes note of how the job stands. Call it before `start`, and with each new assignment."""
        if self._ownership is None or self._committer is None:
            return
        self._committer.prunes = assignment.settings.prunes
        stage = job_stage(assignment)
        self._ownership.observe(stage)
        others_train = stage is JobStage.TRAINING
        self._came_late |= others_train and not (assignment.roster and assignment.roster.ranks)
        self._status.set_expendable(others_train and self._came_late and not self._has_saved)

    async def handle(self, request: object) -> object:
        """Answers a trainer. A failure is a RequestRefused reply."""
        try:
            return await self._answer(request)
        except Refused as error:
            return RequestRefused(error.reason, str(error))
        except NoRoom as error:
            return RequestRefused(Refusal.FAILED, str(error))
        except Exception as error:
            return RequestRefused(Refusal.FAILED, self._failed(error))

    def check_peers(self, others: Sequence[Peer]) -> None:
        """Sets `state.fatal` soon if the URI is a directory that one of `others` does not share."""
        if self._ownership is not None:
            self._tasks.spawn(self._ownership.check_shared([peer for peer in others if peer != self.peer]))

    async def drain(self) -> None:
        """Returns when uploads and mirrors are done, and any commit that this pod can make is made."""
        waits = [self._uploads.idle, self._mirrors.idle, *([self._committer.idle] if self._committer else [])]
        waits += [self.output.idle] if self.output else []
        while (pending := [wait for wait in waits if not wait.is_set()]) and not self._status.error:
            await pending[0].wait()

    @property
    def script_seed(self) -> int:
        """Read it once the store is opened. All pods find the same, since every checkpoint records it."""
        inherited = self.state.inherited
        if inherited and inherited.script_seed is not None:
            return inherited.script_seed
        return int.from_bytes(hashlib.sha256(self._job_uid.encode()).digest()[:7])

    def commit_held(self) -> messages.SaveId:
        """Lets the save that was last held back become a checkpoint."""
        assert self._held is not None
        self._tasks.spawn(self._await_commit(self._held))
        return self._held.save

    def has_committed(self, save: messages.SaveId) -> bool:
        return self._committer is not None and self._committer.covers(save)

    async def opened_store(self) -> Store:
        """Waits until the job owns its store. Raises Refused if it never will."""
        assert self._ownership is not None
        await self._ownership.opened()
        return self._ownership.store

    async def upload_output(self, directory: Path) -> list[str]:
        """Copies the files to `state.output_uri`, however long the store is down.

        Returns what keeps any file from being stored. Raises OSError.
        """
        if (ownership := self._ownership) is None:
            return []
        try:
            await ownership.opened()
            if self.output:
                await self.output.finish_restore()
            await self._status.retry(ownership.renew)
            owner = ownership.claim.owner
            return await upload_final(directory, ownership.store, owner, self._status, self._scratch)
        except (Refused, Superseded, NewerFormat) as error:
            raise OSError(self._failed(error)) from None

    async def close(self) -> None:
        """Abandons whatever is in flight and frees the shared memory."""
        await self._uploads.drop()
        await self._mirrors.drop()
        await self._tasks.cancel()
        if self.output:
            await self.output.close()
        await self._loads.close()
        await self._server.close()
        await self._pool.close()

    async def _answer(self, request: object) -> object:
        match request:
            case messages.ReserveSlot():
                return await self._reserve(request)
            case messages.SnapshotWritten():
                self._accept(request)
            case messages.AwaitCommit():
                self._tasks.spawn(self._await_commit(request))
            case messages.LocateSource():
                source, reason = await self._locate(request)
                log.info("Chose %s to restore, since %s.", source.name if source else "nothing", reason)
                return messages.SourceLocated(source)
            case _ if isinstance(request, OutputRequest) and self.output:
                return await self.output.handle(request)
            case _ if isinstance(request, loads.LoadRequest):
                return await self._loads.handle(request)
            case _:
                name = type(request).__name__
                raise Refused(Refusal.FAILED, f"The agent does not know the request {name}.")
        return messages.RequestDone()

    async def _reserve(self, request: messages.ReserveSlot) -> messages.SlotReserved:
        wanted = request.save, request.size_bytes, request.writer, request.pid
        try:
            slot = await self._pool.reserve(*wanted)
        except NoRoom as error:
            if request.optional:
                log.info("Skipped the snapshot of step %d. %s", request.save.step, error)
                self._status.warn(_NO_ROOM_FOR_SNAPSHOTS)
                raise Refused(Refusal.BUSY, str(error)) from None
            sending = any(one.pins and one.save < request.save for one in self._pool.snapshots)
            if sending and not request.urgent:
                self._status.warn(f"A save was skipped while the one before was on its way. {error}")
                raise Refused(Refusal.BUSY, str(error)) from None
            for step in {one.save.step for one in self._uploads.kept if one.save.step < request.save.step}:
                self._status.warn(f"The checkpoint of step {step} was to be kept, and is lost. {error}")
            await self._uploads.drop(before=request.save)
            await self._mirrors.drop(before=request.save)
            if not sending:
                await self._server.mirrors.discard(list(self._server.mirrors.snapshots))
            log.warning(
                "Making room for step %d at any cost, since memory is short. %s", request.save.step, error
            )
            slot = await self._pool.reserve(*wanted, required=True)
        return messages.SlotReserved(str(slot.path), self._pool.paths())

    def _accept(self, message: messages.SnapshotWritten) -> None:
        reservation = self._pool.end_reservation(message.path)
        snapshot = Snapshot(reservation.slot, message.save, message, message.offsets, reservation.writer)
        new_roster = all(other.save.roster < message.save.roster for other in self._pool.snapshots)
        self._pool.snapshots.append(snapshot)
        kind = "an urgent save" if message.urgent else "a save" if message.durable else "memory only"
        log.log(
            logging.INFO if message.durable else logging.DEBUG,  # Those for memory come every few seconds.
            f"Took a snapshot of step {message.save.step}, share {message.share}, for {kind}.",
        )
        self._has_saved = True
        self._status.set_expendable(False)
        if message.held:
            self._held = messages.AwaitCommit(message.save, message.shares)
        if message.durable and self._committer is not None:
            upload = Upload(snapshot, self._uploads, self._committer, self.output, message.urgent)
            self._uploads.add(snapshot, upload.run, urgent=message.urgent, kept=snapshot.kept)
        if message.mirror is not None and message.mirror != self.peer:
            mirror = functools.partial(self._mirror, snapshot, message.mirror)
            self._mirrors.add(snapshot, mirror, urgent=message.urgent or new_roster)
        self._tasks.spawn(self._pool.trim())

    def _note_uploads(self, busy: bool) -> None:
        self._status.update(uploading=busy, keeping=bool(self._uploads.kept))

    async def _mirror(self, snapshot: Snapshot, peer: Peer) -> None:
        request = messages.MirrorShare(self.peer, snapshot.save, snapshot.summary.share)
        try:
            await peers.ask(peer, request, messages.RequestDone)  # It answers once it has its own copy.
        except peers.PeerError as error:
            if self._mirrors_work:  # The next snapshots, seconds apart, are likely to meet the same trouble.
                self._status.warn(f"A snapshot was not mirrored to another worker: {error}")
            self._mirrors_work = False
        else:
            self._mirrors_work = True

    async def _await_commit(self, request: messages.AwaitCommit) -> None:
        if self._committer is not None:
            await self._committer.ownership.opened()
            self._committer.expect(request.save, request.shares)

    async def _locate(self, request: messages.LocateSource) -> tuple[messages.Source | None, str]:
        others = [peer for peer in dict.fromkeys(request.peers) if peer != self.peer]
        inventory = {self.peer: self._server.summaries(), **await sources.take_inventory(others)}
        if self._ownership is None or self._committer is None:
            return sources.newest_in_memory(inventory, request.skip), "the job has memory but no store"
        await self._ownership.check_shared(others)
        if self._status.error:
            raise Refused(Refusal.FAILED, self._status.error)
        search = sources.Search(self._ownership, self._status, inventory, request.skip)
        choice = await search.run()
        self._loads.located = search.manifest
        if search.manifest is not None:
            self._committer.learn(search.manifest, even_if_older=bool(request.skip))
        return choice

    async def _claim_nonce(self) -> str:
        return await self._ownership.nonce() if self._ownership else ""

    def _failed(self, error: BaseException) -> str:
        """A job whose checkpointing has stopped working must not train on as if it were being saved."""
        message = str(error)
        if not isinstance(error, Refused | Superseded | NewerFormat):
            log.error("Checkpointing failed", exc_info=error)
            message = f"Checkpointing failed with {type(error).__name__}: {error}"
        self._status.fail(message)
        return message
