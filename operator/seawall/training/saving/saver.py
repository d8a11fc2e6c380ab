"""Decides when the state needs saving, and who writes which share of it.

The ranks that stay write a save, with one exception. That for a notice is left to the ranks that the next
roster leaves out, if they have the time: they hold the same state and have nothing else to do, so the others
train on at once. If it does not reach the store, the others make it again.
"""

import contextlib
import logging
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from seawall.protocol.local import TrainerAssignment
from seawall.protocol.output import AwaitHandover
from seawall.protocol.settings import CheckpointSettings
from seawall.protocol.snapshots import Peer
from seawall.reliability.intervals import FIRST_SAVE_SECONDS, PRIOR_MTBF_SECONDS
from seawall.training import failpoints
from seawall.training.comm.ballots import AnyRank, Gather, Max, Sum
from seawall.training.errors import Interrupted
from seawall.training.health import integrity
from seawall.training.health.verifier import ChecksumBallot
from seawall.training.logs import log
from seawall.training.membership import peers
from seawall.training.membership.group import Group
from seawall.training.progress import ProgressMeter
from seawall.training.saving import writers as choose
from seawall.training.saving.pace import SnapshotPace
from seawall.training.saving.requested import RequestBallot
from seawall.training.saving.snapshots.checkpoints import Checkpoints
from seawall.training.state.local import LocalState

UPLOAD_BYTES_PER_SECOND = 100e6  # It is assumed of a pod that leaves, and a slower one costs a second save.
LEAVERS_MARGIN_SECONDS = 10.0  # beyond twice the expected time, after which their save counts as lost


@dataclass
class SaveBallot(RequestBallot):
    """The saver's part of the vote between steps. Only the leader fills in the last six fields."""

    noticed: Sum[int] = 0  # how many ranks are on notice
    save_for_notice: AnyRank = False
    free_to_write: Gather[float] = field(default_factory=dict)  # leavers, and the seconds they would take
    uploading: AnyRank = False
    mirroring: AnyRank = False
    stall_seconds: Max[float] = 0.0  # of the save that followed the last such vote
    saved_step: Max[int] = 0
    saved_stopped: AnyRank = False
    maybe_skipped: AnyRank = False  # Any but a final save is skipped while shared memory is full.
    left_to_leavers: AnyRank = False  # The latest save is theirs, and is not in the store yet.
    upload_due: AnyRank = False
    snapshot_due: AnyRank = False


@dataclass(frozen=True)
class Leavers:
    """Ranks that write a save while the others go on."""

    group: tuple[int, int]  # its key
    ranks: tuple[int, ...]
    seconds: float  # that they are given


@dataclass(frozen=True)
class Save:
    reason: str
    durable: bool = False  # It goes to the store, and not only into memory.
    urgent: bool = False  # No step will follow it, so an older upload gives way to it.
    final: bool = False
    awaited: bool = False  # It was asked for, and the next step begins once it is in the store.
    leavers: Leavers | None = None


@dataclass(frozen=True)
class _Upload:
    group: tuple[int, int]  # its key
    final: bool
    step: int
    stopped: bool
    pods: frozenset[str]  # its writers
    awaited: bool
    due_at: float | None  # It is set if the writers have left the roster on purpose.


@dataclass
class Saver:
    """Every rank keeps track of the saves, so that any can take over. Only the leader's view counts."""

    state: LocalState
    checkpoints: Checkpoints | None  # None outside a pod
    settings: CheckpointSettings | None  # None for a job without a store
    assignment: Callable[[], TrainerAssignment]
    sync_group: Callable[[Group, int], Sequence[int]]
    meter: ProgressMeter
    restarts: bool  # No process outlives a roster, and one replica spans the job.
    grace_seconds: float
    # Given the ranks that leave, it deals out the sharded tables' rows, and returns the ranks that get some.
    divide_tables: Callable[[set[int]], set[int]] | None = None

    def __post_init__(self) -> None:
        self.has_store = self.settings is not None
        self._upload: _Upload | None = None  # the latest durable save
        self._commit_before: object = None
        self._uploaded_at = time.monotonic()
        fixed_seconds = self.settings.snapshot_interval_seconds if self.settings else None
        self._pace = SnapshotPace(fixed_seconds, self._uploaded_at)
        self._stalled = False  # The other ranks have yet to hear what the latest save cost this one.
        self._replica_size = 1
        self._mirrors: dict[object, Peer | None] = {}
        self._saved_for_notice = False
        self._noticed_in = 0  # the latest roster in which a rank on notice has voted

    @property
    def committed(self) -> bool:
        """Whether the latest durable save is in the store."""
        upload, commit = self._upload, self.assignment().saves.commit
        if upload is None:
            return True
        if commit is None or commit == self._commit_before:
            return False
        return (commit.roster, commit.step) >= (upload.group[0], upload.step)

    @property
    def rejected(self) -> bool:
        """Whether the latest durable save has turned out not to be whole."""
        return self._upload is not None and self.assignment().saves.rejected >= self._upload.group[0]

    def fill(self, ballot: SaveBallot, group: Group) -> None:
        assignment, upload = self.assignment(), self._upload
        ballot.uploading, ballot.mirroring = assignment.saves.uploading, assignment.saves.mirroring
        ballot.stall_seconds, self._stalled = self.meter.page.stall_seconds if self._stalled else 0.0, False
        self._replica_size = group.size if self.restarts else group.place.size
        if group.size > self._replica_size > 1 and not self.has_store:
            self.state.has_save = False  # A snapshot from the time with one replica only grows older now.
        # A leaver that voted before its notice came gets no further vote, so whoever knows speaks for it.
        roster = assignment.pod.roster
        unheard = roster is not None and roster.relieves and self._noticed_in < group.number < roster.number
        ballot.save_for_notice = unheard or (assignment.noticed and not self._saved_for_notice)
        if roster and roster.relieves and not roster.paused and assignment.rank is None:
            ballot.free_to_write = self._offer_to_write(group)
        if group.rank or not self.checkpoints:
            return
        now, interval = time.monotonic(), assignment.pod.settings.interval_seconds or FIRST_SAVE_SECONDS
        saved = (upload.step, upload.stopped) if upload else self.state.stored
        ballot.saved_step, ballot.saved_stopped = saved or (0, False)
        if upload and not self.committed:
            interrupted = bool(group.interim) or upload.group[0] < group.roster.interrupts_below
            if upload.due_at is None:
                gone = not upload.pods <= {each.pod for each in group.members}
            else:
                gone, ballot.left_to_leavers = now > upload.due_at, True
            ballot.writer_lost = upload.group != group.key and (interrupted or gone)
            ballot.maybe_skipped = not upload.final
            ballot.awaiting = upload.awaited and upload.step == self.state.step and not self.rejected
        # Before its first save a process goes by the job's, or one that restarts often would never save.
        commit = None if upload else assignment.saves.commit
        unsaved_seconds = time.time() - commit.committed_at if commit else now - self._uploaded_at
        wanted = ballot.saved_step < assignment.pod.settings.save_step <= self.state.step
        ballot.upload_due = wanted or unsaved_seconds >= interval
        mtbf_seconds = assignment.pod.settings.mtbf_seconds or PRIOR_MTBF_SECONDS
        ballot.snapshot_due = self._pace.is_due(now, mtbf_seconds, lone=self._is_lone(group.size))

    def _offer_to_write(self, group: Group) -> dict[int, float]:
        """A leaver offers if it holds all that its share needs, and a third of its notice is enough."""
        tracked, alike = self.state.tracked, self.sync_group(group, group.rank)
        if self.restarts or self.divide_tables or tracked.directories() or len(alike) < group.size:
            return {}
        shares = sum(each.pod == group.pod for each in group.members) if self.state.sharded else 1
        size_bytes = shares * sum(each.nbytes for each in integrity.replicated(tracked, shards=True))
        seconds = size_bytes / UPLOAD_BYTES_PER_SECOND
        return {group.rank: seconds} if seconds <= self.grace_seconds / 3 else {}

    def _is_lone(self, ranks: int) -> bool:
        """A replica with no other to heal it keeps snapshots, and mirrors them in another pod's memory."""
        return self.restarts or ranks == self._replica_size > 1

    def decide(self, tally: SaveBallot, *, halting: bool, finished: bool, restarting: bool) -> Save | None:
        """Gives the same answer on all ranks, since that depends only on the tally and replicated state."""
        awaited = self.has_store and (tally.asked or (tally.awaiting and tally.writer_lost))
        if not self.checkpoints or (self.state.step == 0 and not awaited):
            return None
        self._saved_for_notice |= tally.save_for_notice and self.assignment().noticed
        if tally.stall_seconds:
            self._pace.note_stall(tally.stall_seconds)
        if tally.mirroring:
            self._pace.note_mirroring(time.monotonic())
        if tally.noticed:
            self._noticed_in = tally.roster
        unsaved = (tally.saved_step, tally.saved_stopped) != (self.state.step, self.state.stopped)
        unsaved |= awaited or tally.writer_lost or tally.left_to_leavers or (finished and tally.maybe_skipped)
        reasons = {
            "training has ended": finished,
            "the job is about to pause or to lose its workers": halting,
            "the processes are about to restart": restarting,
            "a worker is on notice": tally.save_for_notice,
            "a writer of the last save may have been lost": tally.writer_lost,
            "a checkpoint of this step was asked for": awaited,
            "a checkpoint is due": tally.upload_due and not (tally.uploading or tally.mirroring),
        }
        reason = next((text for text, holds in reasons.items() if holds), "")
        if self.has_store and unsaved and reason:
            urgent = halting or finished
            can_leave = tally.save_for_notice and not (urgent or restarting or awaited or tally.writer_lost)
            leavers = self._choose_leavers(tally) if can_leave else None
            return Save(reason, durable=True, urgent=urgent, final=finished, awaited=awaited, leavers=leavers)
        ending = finished or (self._is_lone(tally.voters) and (halting or tally.save_for_notice))
        if restarting or (ending and not self.has_store):
            return Save(reason, final=finished)
        return Save("", final=finished) if tally.snapshot_due and not tally.mirroring else None

    def _choose_leavers(self, tally: SaveBallot) -> Leavers | None:
        if not (ranks := choose.whole_replicas(tally.free_to_write, self._replica_size)):
            return None
        return Leavers(tally.group, ranks, LEAVERS_MARGIN_SECONDS + 2 * max(tally.free_to_write.values()))

    def save(self, save: Save, group: Group, check: ChecksumBallot, votes: int) -> None:
        """`check` is the tally that found the replicas equal, and `votes` is this rank's position."""
        assert self.checkpoints is not None
        state, now, leaving = self.state, time.monotonic(), set(check.leaving)
        leavers = save.leavers if save.leavers and save.leavers.group == group.key else None
        spared = set(range(group.size)).difference(leavers.ranks) if leavers else leaving
        writers = self._prepare_writers(group, spared)
        self._pace.note_save(now)
        self._stalled = state.has_save = True
        if save.durable:
            self._uploaded_at, self._commit_before = now, self.assignment().saves.commit
            pods = frozenset(group.members[rank].pod for rank in writers)
            rest = pods, save.awaited, now + leavers.seconds if leavers else None
            self._upload = _Upload(check.group, save.final, state.step, state.stopped, *rest)
            state.save_request.pending = False
        if check.group != group.key:
            return  # The shares were for a group that is gone. The next vote will ask for the save again.
        share, shares = writers.index(group.rank) if group.rank in writers else None, len(writers)
        # No worker has room for all of a sharded table, so a snapshot of one is mirrored too.
        mirrored = self._is_lone(group.size) or bool(self.divide_tables and not save.durable)
        if save.final and not save.durable and not mirrored:
            # With no store, each replica keeps all of it, to take over if the leader is lost after the loop.
            is_first_of_pod = group.rank == group.members.index(group.members[group.rank])
            share, shares = group.place.rank if state.sharded or is_first_of_pod else None, group.place.size
        level = logging.INFO if save.reason else logging.DEBUG  # Periodic snapshots can follow every step.
        where, why = "the store" if save.durable else "memory", save.reason or "a snapshot is due"
        log.log(level, "Saving step %d to %s, since %s.", state.step, where, why)
        failpoints.reach("before a save")
        if leavers and share is not None:
            self._await_output(group)
        self.checkpoints.save(
            roster=group.number,
            sequence=_sequence(group, votes),
            position=state.save_request.marked(replace(state.position, halted=save.urgent)),
            share=share,
            shares=shares,
            durable=save.durable,
            urgent=save.urgent or save.awaited,
            mirror=self._mirror(group, leaving) if mirrored else None,
            optional=not (save.reason or save.durable),
        )
        failpoints.reach("after a save")

    def _await_output(self, group: Group) -> None:
        """A leader that writes no share has no receipt to hold back until its files are in the store."""
        sync = AwaitHandover(group.number, self.state.step)
        with contextlib.suppress(Interrupted):  # Steps matter more than files.
            peers.ask(group.members[0].agent, sync, timeout_seconds=self.grace_seconds / 3)

    def _mirror(self, group: Group, leaving: set[int]) -> Peer | None:
        """Choosing takes a look at every member, so it is not done for each snapshot."""
        if (key := (group.key, frozenset(leaving))) not in self._mirrors:
            self._mirrors = {key: choose.mirror_for(group.rank, group.members, leaving)}
        return self._mirrors[key]

    def save_on_leaving(self, group: Group, votes: int, await_room: Callable[[], object]) -> None:
        """Saves a loop that was left with no vote. The save is held back until all are known to have left."""
        if not (self.checkpoints and self.has_store and self.state.step):
            return
        log.info("Saving step %d to the store, in case all ranks have left the loop there.", self.state.step)
        writers = self._prepare_writers(group, set())
        while not self.checkpoints.save(
            roster=group.number,
            sequence=_sequence(group, votes + 1),
            position=self.state.save_request.marked(self.state.position),
            share=writers.index(group.rank) if group.rank in writers else None,
            shares=len(writers),
            durable=True,
            urgent=False,  # After an exception it is worthless, and must not displace a good one.
            mirror=None,
            held=True,
        ):
            with self.meter.waiting():
                await_room()

    def _prepare_writers(self, group: Group, leaving: set[int]) -> list[int]:
        if directories := self.state.tracked.directories():
            # Before this process's first step they are the restored ones, perhaps not even loaded yet.
            for directory in directories if self.meter.page.steps_here else ():
                directory.refresh()
                self.meter.worked()
            return [0]  # Only the leader has the files.
        if self.state.sharded and self.restarts:
            return list(range(group.size))
        if self.divide_tables:
            return sorted(self.divide_tables(leaving))
        # Only the ranks of one sync group hold the same optimizer state.
        alike = self.sync_group(group, next((rank for rank in range(group.size) if rank not in leaving), 0))
        if self.state.sharded:
            return choose.of_sharded(alike, group.place.size, leaving)
        return choose.of_replicated(alike, leaving)


def _sequence(group: Group, votes: int) -> int:
    """Interim groups of one roster can each save the same step, and their shares must not mix."""
    return group.interim << 32 | votes
