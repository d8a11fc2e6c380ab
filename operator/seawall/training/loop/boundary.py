"""The vote between two steps: what a rank says in it, what its tally calls for, and the waits that follow.

A decision depends only on the tally and on replicated state. So all ranks make the same one, even a rank
that gets the tally relayed in a later roster.
"""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from seawall.protocol.control import IncidentReport, LoopExit, Stage
from seawall.protocol.terms import Action, Cause
from seawall.training.comm.ballots import AnyRank, Gather, Max, MaxByKey, Min, Sum
from seawall.training.errors import Interrupted
from seawall.training.health import integrity, stragglers
from seawall.training.health.verifier import Verifier
from seawall.training.loop.batches import StepBatches
from seawall.training.membership.agent_client import AgentClient
from seawall.training.membership.group import Group
from seawall.training.membership.membership import Membership
from seawall.training.saving.requested import RequestedSaves
from seawall.training.saving.saver import SaveBallot, Saver
from seawall.training.state.local import LocalState
from seawall.training.sync.strategy import SyncBallot

# How long a rank on notice trains on while no roster comes to relieve it, as when the operator is down.
UNRELIEVED_SECONDS = 5.0
MIRROR_SECONDS = 120.0
# These fields of a SaveBallot only describe the saves so far. Any other that is set calls for a vote.
_SAVES_SO_FAR = frozenset({"uploading", "saved_step", "saved_stopped", "maybe_skipped"})


@dataclass
class BoundaryBallot(SaveBallot, SyncBallot):
    latest_roster: Max[int] = 0  # that any rank has heard of
    stop: AnyRank = False  # The script called `job.stop()`.
    end: AnyRank = False  # The script has reached a limit that it counts by itself.
    paused: AnyRank = False
    departing: AnyRank = False  # A rank on notice can wait no longer.
    must_compile: AnyRank = False  # A joiner has seen its first step, and leaves to compile it.
    rows_to_move: AnyRank = False  # Some partition of a sharded table lacks its backup, or has another place.
    compare: AnyRank = False
    audit: AnyRank = False
    audits_saves: Sum[int] = 0
    micro_batch_size: Min[int | None] = None
    data: Max[str] = ""  # describes the dataset, in a process's first votes
    work: Gather[tuple[float, float]] = field(default_factory=dict)  # seconds and samples, for the balance
    work_steps: Max[int] = 0  # that `work` covers
    idle: MaxByKey[str] = field(default_factory=dict)  # each pipeline stage's idle parameters, for joiners


@dataclass(frozen=True)
class Decision:
    finished: bool  # No step is left.
    changing: bool  # A newer roster takes effect here.
    all_leaving: bool  # Every rank is on notice, and the state can go to the store.
    halting: bool  # The ranks save, and begin no further step in this roster.
    restarting: bool  # The processes end here, and new ones restore what these save.


def decide(tally: BoundaryBallot, *, finished: bool, has_store: bool, regroups: bool) -> Decision:
    changing, all_leaving = tally.latest_roster > tally.roster, has_store and tally.noticed == tally.voters
    halting = not finished and (all_leaving or tally.departing or tally.paused)
    restarting = not (regroups or finished) and (changing or halting)
    return Decision(finished, changing, all_leaving, halting, restarting)


@dataclass
class StepBoundary:
    """The loop's side towards the agent: it brings the agent's news into the vote, and waits for answers."""

    agent: AgentClient
    membership: Membership
    state: LocalState
    saver: Saver
    verifier: Verifier
    batches: StepBatches | None

    def __post_init__(self) -> None:
        self._meter, self._replica = self.membership.meter, self.membership.replica
        self.requests = RequestedSaves(self.agent, self.state, lambda: self.saver.committed, self._meter)
        self._work, self._work_steps = (0.0, 0.0), 0  # seconds and samples since speeds were last compared

    def note_step(self) -> None:
        self.requests.note_step()
        self.agent.update_status(stepped=self.membership.current.number)
        self._work = (self._work[0] + self._meter.pass_seconds, self._work[1] + self._meter.samples)
        self._work_steps += 1

    def has_business(self, group: Group, step: int) -> bool:
        """Says, during `step`, whether this rank knows of anything for a vote at its end to decide."""
        agent, state, settings = self.agent, self.state, self.agent.live_settings
        if agent.roster.number > group.number or group.roster.paused or group.uncompiled:
            return True
        if agent.noticed_at is not None or state.save_request.pending or not state.aligned:
            return True
        if 0 < (settings.micro_batch_size or 0) < (state.micro_batch_size or math.inf):
            return True
        periods = [settings.checksum_every_steps, settings.audit_every_steps, settings.keep_every_steps or 0]
        if self._compares_speeds and group.replicas > 1 and self._work[0] >= stragglers.WINDOW_SECONDS:
            periods.append(stragglers.SAMPLE_EVERY_STEPS)
        self.saver.fill(saves := SaveBallot(), group)
        return any(_is_due(step, each) for each in periods) or not saves.to_plain().keys() <= _SAVES_SO_FAR

    @property
    def _compares_speeds(self) -> bool:
        return self.batches is not None and self._replica.regroups

    def ballot(self, group: Group, *, checks_due: bool) -> BoundaryBallot:
        """`checks_due` says that a step has just ended which left the replicas equal."""
        agent, step, settings = self.agent, self.state.step, self.agent.live_settings
        ballot = BoundaryBallot(latest_roster=agent.roster.number, paused=group.roster.paused)
        ballot.micro_batch_size, ballot.compare = settings.micro_batch_size or None, not self.state.aligned
        if agent.noticed_at is not None:
            # With no store, only a newcomer can keep the state, so the rank stays for as long as it can.
            unrelieved = self.saver.has_store and time.monotonic() - agent.noticed_at > UNRELIEVED_SECONDS
            ballot.noticed, ballot.departing = 1, unrelieved or agent.seconds_left() <= 0
        if self._meter.page.steps_here <= 1:  # By then a loop of the script's own has made its loader.
            ballot.data = self.state.data
        if checks_due:
            ballot.compare |= _is_due(step, settings.checksum_every_steps)
            ballot.audit = _is_due(step, settings.audit_every_steps)
            ballot.audits_saves = int(settings.audit_every_steps > 0)
            if _is_due(step, stragglers.SAMPLE_EVERY_STEPS) and self._compares_speeds:
                ballot.work_steps, self._work_steps = self._work_steps, 0
                # A replica's ranks wait for each other in their passes, so the first speaks for them all.
                ballot.work, self._work = {} if group.place.rank else {group.rank: self._work}, (0.0, 0.0)
        self.saver.fill(ballot, group)
        self.requests.fill(ballot, group.rank)
        return ballot

    def follow(self, tally: BoundaryBallot) -> None:
        """Takes up a smaller micro-batch and the ranks' speeds, and waits to hear of a newer roster."""
        group = self.membership.current
        self.requests.follow(tally)
        if smallest := tally.micro_batch_size:
            self.state.micro_batch_size = min(smallest, self.state.micro_batch_size or smallest)
        if self.batches and len(tally.work) == group.replicas > 1 and tally.group == group.key:
            for verdict in self.batches.balance(group).observe(list(tally.work.values()), tally.work_steps):
                # The coordinator follows a slow pod by repeated reports, and has no use for any others.
                if group.rank == 0 and (group.pod_of(verdict.rank) or verdict.is_new):
                    self.agent.report(_straggler_report(verdict, group))
        if tally.latest_roster > tally.roster:
            self.membership.wait(lambda: self.agent.roster.number >= tally.latest_roster)

    def restart(self) -> None:
        """Ends the process. The next ones restore from memory, so every share must reach its mirror first."""
        with self._meter.busy(MIRROR_SECONDS):
            self.agent.wait(lambda: not self.agent.assignment.saves.mirroring, MIRROR_SECONDS)
        self.membership.barrier("a restart")
        self.agent.leave("the roster has changed")

    def await_roster(self, tally: BoundaryBallot, decision: Decision) -> None:
        """Waits for a newer roster. A rank on notice ends here instead, if the state is being saved."""
        agent, superseded = self.agent, self._superseded(tally.roster)
        if decision.halting and self.saver.has_store and (decision.all_leaving or not decision.changing):
            with self._meter.waiting():
                agent.wait(lambda: superseded() or agent.assignment.noticed)
            if agent.assignment.noticed and (decision.all_leaving or not superseded()):
                agent.leave("it is on notice, and the state is saved")
        self.membership.wait(superseded)

    def await_release(self, roster: int) -> bool:
        """Waits until all ranks may leave the loop (rule 7). Returns False if a newer roster comes first."""
        agent, superseded = self.agent, self._superseded(roster)
        if superseded() and self._replica.regroups:
            return False
        agent.update_status(stage=Stage.FINISHED)
        if self.membership.rank or self._await_commit(superseded):
            with self._meter.waiting():
                agent.wait(lambda: not agent.assignment.saves.mirroring or superseded(), MIRROR_SECONDS)
            agent.update_status(finished=roster)
            self.membership.wait(lambda: agent.assignment.pod.released == roster or superseded())
            if agent.assignment.pod.released == roster:
                return True
        if not self._replica.regroups:
            self.restart()
        return False

    def _await_commit(self, superseded: Callable[[], bool]) -> bool:
        """Waits however long the store takes. Returns False if a newer roster has to make the final save."""
        membership, saver = self.membership, self.saver
        with self._meter.waiting():
            self.agent.wait(lambda: saver.committed or saver.rejected or superseded())
        if not (saver.committed or superseded()):
            membership.give_up(membership.current, Interrupted("its final save was not whole"))
            membership.wait(superseded)
        return saver.committed

    def await_upload(self) -> None:
        """Lets the latest save reach the store before the job fails, which would cut it short."""

        def is_over() -> bool:
            failing = self.agent.assignment.saves.failing is not None
            return self.saver.committed or failing or self.membership.current.interrupted

        with self._meter.waiting():
            self.agent.wait(is_over, self.agent.live_settings.hang_timeout_seconds)

    def leave_without_vote(self, *, stepped: bool) -> None:
        """Saves the state with which the script left the loop, and tells the coordinator, which compares."""
        agent, state, group = self.agent, self.state, self.membership.group
        if not (group and agent.supervised) or agent.script_failed:
            return
        state.step, state.stopped, votes = state.step + stepped, True, self.membership.position.votes
        self.requests.note_step()
        left = LoopExit(group.number, group.rank, group.size, state.step, votes)
        agent.update_status(stage=Stage.LEFT, loop_exit=left)
        self.membership.close_group()
        self._meter.worked()
        comparable = self.verifier.compares(group.size) and not state.sharded
        checksum = integrity.checksum(state.tracked) if comparable else None
        left = replace(left, device_kind=self.verifier.device_kind, checksum=checksum)
        if finite := self.verifier.is_finite():
            self.saver.save_on_leaving(group, votes, lambda: agent.wait(self._has_room))
        agent.update_status(loop_exit=replace(left, finite=finite, saved=True))

    def _has_room(self) -> bool:
        saves = self.agent.assignment.saves
        return not (saves.uploading or saves.mirroring)

    def _superseded(self, roster: int) -> Callable[[], bool]:
        return lambda: self.agent.roster.number > roster


def _is_due(step: int, every: int) -> bool:
    return every > 0 and step % every == 0


def _straggler_report(verdict: stragglers.Verdict, group: Group) -> IncidentReport:
    """The verdict is on a replica, in which the slow pod cannot be told from those that wait for it."""
    width, pod = group.place.size, group.pod_of(verdict.rank)
    slow = f"takes {verdict.slowdown:.1f} times as long per sample as the others, so it gets a smaller share"
    news = "has caught up, and gets a full share" if verdict.cured else slow
    text = f"{'Replica' if width > 1 else 'Rank'} {verdict.rank} {news} of each batch."
    return IncidentReport(Cause.STRAGGLER, Action.REBALANCE, text, pod, cured=verdict.cured)
