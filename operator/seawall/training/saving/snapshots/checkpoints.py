"""Saves and loads a trainer's tracked state through its agent. Nothing here is a collective."""

import json
import os
import secrets
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from seawall.checkpoint.format.manifest import Contents, Damaged, DataFile
from seawall.checkpoint.garbage import collection_paused
from seawall.protocol import snapshots as messages
from seawall.protocol import wire
from seawall.protocol.snapshots import DataPosition, Peer, Refusal, RequestRefused, SaveId, Source
from seawall.training.errors import CheckpointCorrupt, CheckpointMissing, SeawallError
from seawall.training.saving import starting
from seawall.training.saving.snapshots.memory import Mapped
from seawall.training.saving.snapshots.reader import Reader
from seawall.training.saving.snapshots.writer import Writer
from seawall.training.state.stages.selection import Claims
from seawall.training.state.tracked import Tracked

T = TypeVar("T")

_ERRORS = {Refusal.CORRUPT: CheckpointCorrupt, Refusal.MISSING: CheckpointMissing}


@dataclass(frozen=True)
class Fetched:
    """This rank's part of a source, whole and in its present sharding. No tracked object has it yet."""

    state: Any
    claims: Claims
    tracked: Tracked

    def load(self, taken: int | None = None) -> None:
        """The stages of a pipeline give the union of their `claims.taken`. Raises CheckpointMismatch."""
        self.claims.require_all(self.claims.taken if taken is None else taken)
        self.tracked.load_state_dict(self.state, adopt=True)


class Checkpoints:
    def __init__(
        self, request: Callable[[object], object], tracked: Tracked, stage: int | None = None
    ) -> None:
        """`request` sends a message to the agent's checkpoint service and blocks for the reply.

        In a pipeline, `stage` is the first rank of the replica that is in the same stage as this one.
        """
        self._request = request
        self._tracked = tracked
        self._stage = stage
        self._writer = Writer(tracked, stage)
        self._name = secrets.token_hex(8)

    @collection_paused()
    def save(
        self,
        *,
        roster: int,
        sequence: int,
        position: DataPosition,
        share: int | None,
        shares: int,
        durable: bool,
        urgent: bool,
        mirror: Peer | None,
        held: bool = False,
        optional: bool = False,
    ) -> bool:
        """Copies this rank's share into shared memory; the agent does the rest.

        Every rank calls it at the same step, with the same `sequence`. Values that are not tensors, and all
        of job.state, are taken from share 0. If shared memory has no room until an upload ends, a save that
        is not `urgent` is skipped with a warning, and False is returned. So is an `optional` one that
        the memory limit leaves no room for. Raises Unstorable, or SeawallError if there is never room.

        Of sharded state, rank k of a replica writes share k.
        """
        save = SaveId(roster, position.step, sequence)
        if share is None:
            if durable and not held:
                self._ask(messages.AwaitCommit(save, shares), messages.RequestDone)
            return True
        if not 0 <= share < shares:
            raise ValueError(f"there is no share {share} among {shares}")
        draft = self._writer.draft(share, shares)
        plan = draft.prepared.plan
        wanted = messages.ReserveSlot(save, plan.size_bytes, self._name, os.getpid(), urgent, optional)
        reply = self._request(wanted)
        if isinstance(reply, RequestRefused) and reply.reason is Refusal.BUSY:
            return False
        slot = _expect(reply, messages.SlotReserved)
        self._writer.write(draft, slot.path, slot.live_paths)
        written = messages.SnapshotWritten(
            path=slot.path,
            save=save,
            share=share,
            shares=shares,
            position=position,
            layout=plan.layout,
            files=draft.prepared.files_json,
            offsets=tuple(file.offset for file in plan.files),
            tensors=draft.prepared.tensors_json,
            state=draft.state_json,
            durable=durable,
            urgent=urgent,
            mirror=mirror,
            held=held,
            stage=self._stage or 0,
            shardings=draft.prepared.shardings_json,
            listed=draft.prepared.listed,
        )
        self._ask(written, messages.RequestDone)
        return True

    def locate(self, peers: Sequence[Peer], *, skip: Sequence[str] = ()) -> Source | None:
        """Returns the newest complete copy in the memory of `peers` or in the store. One rank calls it.

        None means that there is no checkpoint; a store that is down is waited for. Raises CheckpointCorrupt
        if there are only damaged or skipped ones, CheckpointMissing, or SeawallError.
        """
        return self._ask(messages.LocateSource(tuple(peers), tuple(skip)), messages.SourceLocated).source

    def load(self, source: Source) -> None:
        """Loads `source` into the tracked objects, where no other rank has a say in that."""
        self.fetch(source).load()

    @collection_paused()
    def fetch(self, source: Source) -> Fetched:
        """Touches no tracked object. Raises CheckpointCorrupt or CheckpointMismatch."""
        tracked = starting.only(self._tracked, source.objects) if source.objects else self._tracked
        begun = self._ask(messages.BeginLoad(source), messages.LoadBegun)
        try:
            reader = self._gather(begun, tracked)
            fetched = Fetched(reader.state(), reader.claims, tracked)
        except Damaged as error:
            self._request(messages.EndLoad(begun.load, loaded=False, damage=str(error)))
            raise CheckpointCorrupt(f"The checkpoint {source.name} is damaged: {error}.") from None
        except SeawallError:
            self._request(messages.EndLoad(begun.load, loaded=False))
            raise
        self._ask(messages.EndLoad(begun.load, loaded=True), messages.RequestDone)
        return fetched

    def _gather(self, begun: messages.LoadBegun, tracked: Tracked) -> Reader:
        contents = wire.from_plain(Contents, json.loads(begun.contents))
        reader, files = Reader(contents, tracked, one_stage=self._stage is not None), contents.files
        if shares := reader.shares():
            listed = self._ask(messages.ListShardFiles(begun.load, shares), messages.ShardFilesListed)
            files += tuple(wire.from_plain(DataFile, file) for file in json.loads(listed.files))
        needed = reader.needed(files)
        self._ask(messages.FetchFiles(begun.load, needed), messages.RequestDone)
        slots: dict[str, Mapped] = {}
        for _ in needed:
            fetched = self._ask(messages.TakeFile(begun.load), messages.FileFetched)
            if fetched.path not in slots:
                slots[fetched.path] = Mapped(fetched.path, lasting=False)
            reader.take(files[fetched.index], slots[fetched.path], fetched.offset)
        return reader

    def _ask(self, request: object, kind: type[T]) -> T:
        return _expect(self._request(request), kind)


def _expect(reply: object, kind: type[T]) -> T:
    if isinstance(reply, RequestRefused):
        raise _ERRORS.get(reply.reason, SeawallError)(reply.message)
    if not isinstance(reply, kind):
        raise wire.ProtocolError(f"expected {kind.__name__} from the agent, got {type(reply).__name__}")
    return reply
