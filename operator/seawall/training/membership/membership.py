"""The step protocol: every shared action ends in a vote, and a regroup settles who has passed which.

The rules that the comments cite by number are those of docs/architecture.md.
"""

import json
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import NoReturn, Protocol

from seawall.protocol.control import Restored, Roster, Stage
from seawall.protocol.local import TrainerAssignment
from seawall.training import failpoints
from seawall.training.comm.ballots import AnyRank, Ballot, Gather, Max, MaxByKey
from seawall.training.comm.process_group import Transport
from seawall.training.comm.votes import NO_VOTE, B
from seawall.training.errors import Interrupted
from seawall.training.logs import log
from seawall.training.membership.agent_client import AgentClient
from seawall.training.membership.group import Group, RankInfo
from seawall.training.membership.interim import InterimGroups
from seawall.training.membership.locality import find_locality
from seawall.training.membership.mates import Mates
from seawall.training.membership.positions import Claim, Position
from seawall.training.mesh.shape import Dimensions, Place

BETWEEN_STEPS = "the end of a step"


@dataclass(frozen=True)
class StateSource:
    """How the job's state reaches a member. All members of a group call the last three together."""

    steps_done: Callable[[], int]
    restore: Callable[[Group], Restored | None]  # Nobody holds the state. None: this rank still does not.
    heal: Callable[[Group, list[int]], str | None]  # Those ranks hold it. A joiner gets its donor's pod.
    locate_rows: Callable[[Group], None]  # It comes last, and finds the partitions of any sharded tables.


class Topology(Protocol):
    """What a regroup needs of a sync strategy. `Strategy` describes these."""

    by: str | None

    @property
    def exact(self) -> bool: ...

    def sync_group(self, group: Group, rank: int) -> Sequence[int]: ...

    def connect(self, group: Group) -> None: ...


@dataclass
class _RollCall(Ballot):
    members: Gather[RankInfo] = field(default_factory=dict)
    settled: Max[tuple[int, int] | None] = None  # the latest group in which a holder compared positions


@dataclass
class _Positions(Ballot):
    """Only the ranks that hold the state fill it in."""

    holders: Gather[int] = field(default_factory=dict)  # their positions
    in_step: AnyRank = False
    step: Max[int] = 0
    claim: Max[Claim | None] = None
    sync_group_claims: MaxByKey[Claim] = field(default_factory=dict)  # by the sync group's first rank


class Membership:
    """Keeps this process in the job's current roster, and holds the votes that outlive a roster."""

    _source: StateSource  # `enter` sets these two.
    _topology: Topology

    def __init__(self, agent: AgentClient, mesh: Dimensions | None, transport: Transport) -> None:
        self._agent, self._transport, info, replica = agent, transport, agent.info, agent.info.layout
        self.replica, self.meter, self.device = replica, transport.meter, transport.device
        self.mesh, self.mates = mesh, Mates()
        self.lockstep = replica.lockstep or mesh is not None  # The script has collectives of its own.
        self.regroups = replica.regroups and agent.supervised  # Outside a pod nobody issues a new roster.
        self.group: Group | None = None
        self.rank, self.size = _provisional_rank(agent)
        self.holds_state = False
        self.position = Position()
        self._sync_position = Position()  # in the votes that its sync group holds alone
        self._me = RankInfo(info.pod, info.node, info.peer, info.node)
        self._tried = 0  # the latest roster that this rank has tried to form
        self._settled = (0, 0)  # the key of the latest group in which it compared positions
        self._valid_in: set[tuple[int, int]] = set()  # groups since then that found its state to be the job's
        self._relayed: str | None = None  # a tally that this rank had missed
        self.on_settled: list[Callable[[Group], None]] = []  # called once a new group holds the state
        # These follow, before the script goes on. They are told whether an action was attempted in between.
        self.before_script: list[Callable[[bool], None]] = []
        agent.listeners.append(self._on_assignment)
        can_save = replica.regroups and info.settings.checkpoint is not None
        self._interim = InterimGroups(agent, lambda: self.group) if can_save else None

    @property
    def current(self) -> Group:
        assert self.group is not None
        return self.group

    def enter(self, source: StateSource, topology: Topology, total_steps: int | None) -> None:
        """Asks for a rank, and returns with the job's state."""
        self._source, self._topology = source, topology
        self._me = replace(self._me, locality=find_locality(self._agent, topology.by, self.wait))
        self._agent.update_status(stage=Stage.READY, total_steps=total_steps)
        if self.replica.regroups:
            self.regroup(between_steps=True)
            return
        try:  # Its one group was connected at `join()`, since the script's process group needed the ranks.
            with self.meter.waiting():
                self._settle(self.current, between_steps=True)
        except Interrupted as error:
            self.give_up(self.current, error)
        self._return_to_script(attempted=False)

    def agree(self, what: str, attempt: Callable[[Group], B], *, in_sync_group: bool = False) -> B:
        """Runs `attempt`, in as many groups as it takes, until the vote on its ballot has passed.

        `what` names the action in errors and must be the same on all ranks. When this returns the tally, the
        last call of `attempt` on this rank is the one that the tally counts.
        """
        first = self.current.key
        tally = self._agree(what, attempt, in_sync_group=in_sync_group)
        if self.current.key != first:
            self._return_to_script(attempted=True)
        return tally

    def _agree(self, what: str, attempt: Callable[[Group], B], *, in_sync_group: bool) -> B:
        in_sync_group = in_sync_group and not self._topology.exact
        position = self._sync_position if in_sync_group else self.position
        while True:
            group = self.current
            try:
                if not self.mates.exist:  # Its mates may be in their passes already, and need it there.
                    group.check()
                topic, position.entered = f"{position.votes} {what}", False
                group.announce(topic, self._source.steps_done(), in_sync_group=in_sync_group)
                ballot = attempt(group)
                failpoints.reach(f"before the vote on {what}")
                position.entered = True
                tally = group.vote(topic, ballot, in_sync_group=in_sync_group)
            except Interrupted as error:
                self.give_up(group, error)
            else:
                position.advance(tally)
                failpoints.reach(f"after the vote on {what}")
                return tally
            self._regroup(between_steps=what == BETWEEN_STEPS)
            if self._relayed is not None:  # By rule 3 this rank has cast a ballot in that very vote.
                log.info("The vote on %s had passed on another rank, so its tally is used here too.", what)
                tally, self._relayed = type(ballot)().merge(json.loads(self._relayed)), None
                failpoints.reach("relayed")
                return tally
            log.info("No rank had passed the vote on %s, so it is done again.", what)

    def barrier(self, what: str) -> None:
        self.agree(what, lambda _: Ballot())

    def try_once(self, action: Callable[[Group], None]) -> None:
        """Runs an action that no vote follows, and that may therefore succeed on some ranks only."""
        group = self.current
        try:
            group.check()
            group.announce(NO_VOTE, self._source.steps_done())
            action(group)
        except Interrupted as error:
            self.give_up(group, error)
        else:
            return
        self.regroup(between_steps=False)  # In the handler, the traceback would keep the action's tensors.

    def give_up(self, group: Group, error: Interrupted) -> None:
        """Asks for a new roster, since the collective may have failed though nobody died (rule 8)."""
        # The agent reads the end of the log to explain a later crash, so torch's own words stay out of it.
        log.warning("Giving up roster %d: %s.", group.number, str(error).partition(": ")[0])
        self._agent.update_status(broken=group.number, error=str(error)[:500])
        if not self.regroups:
            self._await_restart(str(error))

    def _await_restart(self, why: str) -> NoReturn:
        """The process stays until the coordinator has found the cause, for which it may be asked."""
        agent = self._agent
        self.close_group()
        if agent.supervised:
            with self.meter.waiting():
                agent.wait(lambda: agent.assignment.noticed or agent.roster.number > self._tried)
        agent.leave(why)

    def close_group(self) -> None:
        group, self.group = self.group, None
        if group and not group.close():
            self._agent.leave("the process group's abort hangs")

    def wait(self, condition: Callable[[], object]) -> None:
        """Waits on the coordinator. A rank on notice gives up in time to finish its uploads."""
        agent = self._agent
        with self.meter.waiting():
            agent.wait(lambda: condition() or agent.noticed_at)
            if not condition() and not agent.wait(condition, agent.seconds_left() if self.holds_state else 0):
                agent.leave("its notice has run out")

    def discard_state(self, *, stage: Stage = Stage.READY) -> None:
        self.holds_state, self._relayed = False, None
        self._agent.update_status(holds_state=False, leader=False, stage=stage)

    def regroup(self, *, between_steps: bool) -> None:
        """Returns as a member of a newer roster, holding the state."""
        self._regroup(between_steps=between_steps)
        self._return_to_script(attempted=False)

    def _return_to_script(self, *, attempted: bool) -> None:
        with self.meter.waiting():
            for listener in self.before_script:
                listener(attempted)

    def _regroup(self, *, between_steps: bool) -> None:
        while True:
            if self.group:
                self.group.abandon()
            self.close_group()
            group = self.next_group(between_steps=between_steps)
            try:
                with self.meter.waiting():
                    group.connect()
                    self._settle(group, between_steps=between_steps and self._relayed is None)
                return
            except Interrupted as error:
                self.give_up(group, error)

    def next_group(self, *, between_steps: bool) -> Group:
        """Waits for a group that this process has not tried yet, and that its mates enter too."""
        while highest := self.mates.compare((group := self._offered_group(between_steps)).key):
            self.wait(lambda: self._agent.roster.number >= highest[0])
        if not group.interim:
            self._tried = group.number
        if self.mesh:
            width = self.replica.size or group.size
            group.divide(Place.fitted(self.mesh, width, group.rank % width), self.mates)
        self.group = group
        self._on_assignment(self._agent.assignment)
        return group

    def _offered_group(self, between_steps: bool) -> Group:
        """Waits for a rank in a new roster, or in an interim group."""
        agent = self._agent

        def offer() -> tuple[Roster, int] | None:
            roster, rank = (assignment := agent.assignment).pod.roster, assignment.rank
            return (roster, rank) if roster and rank is not None and roster.number > self._tried else None

        group = None
        if self._interim and self.holds_state:
            with self.meter.waiting():
                group = self._interim.form_unless(
                    lambda: agent.roster.number > self._tried or self._must_discard, self._transport
                )
        while group is None:
            self.wait(lambda: offer() or self._must_discard)
            if self._must_discard:
                self._fall_behind(between_steps=between_steps)
            elif offered := offer():
                group = Group(*offered, self._transport, agent)
        return group

    def _on_assignment(self, assignment: TrainerAssignment) -> None:
        group, roster = self.group, assignment.pod.roster
        if group and roster and (group.number < roster.interrupts_below or self._must_discard):
            group.interrupt()

    @property
    def _must_discard(self) -> bool:
        return self.holds_state and self._agent.id in self._agent.assignment.pod.discard

    def _fall_behind(self, *, between_steps: bool) -> None:
        """The job went on without this rank, whose state may have the same step and other bits (rule 5)."""
        # The loop's body cannot be unwound, and mates would hear of it at different moments.
        if not between_steps or self._agent.assignment.noticed or self.mates.exist:
            self._agent.leave("the job has gone on without it")
        log.warning("Discarding this rank's state, since the job has gone on without it.")
        self.discard_state()

    def _settle(self, group: Group, *, between_steps: bool) -> None:
        """Brings all members of a new group to one position and one state."""
        agent, topology, held = self._agent, self._topology, self.holds_state
        failpoints.reach("connected")
        mine = _RollCall(members={group.rank: self._me}, settled=self._settled if held else None)
        roll = group.vote("0 the roll call", mine)
        group.set_members(list(roll.members.values()))
        self._log_roster(group)
        if self._interim:
            self._interim.remember(group)
        if roll.settled is None:
            self._restore(group)
        elif held and roll.settled not in self._valid_in:
            self._fall_behind(between_steps=between_steps)
        if self.holds_state:
            self._valid_in.add(group.key)
            agent.update_status(holds_state=True)

        failpoints.reach("before comparing positions")
        sync_group = topology.sync_group(group, group.rank)
        holders, claims = self._compare_positions(group, sync_group, between_steps)
        if self.holds_state:
            self._catch_up(claims)
            self._settled, self._valid_in = group.key, {group.key}

        failpoints.reach("before forming the process group")
        if not topology.exact:
            group.form_sync_group(sync_group)
        topology.connect(group)
        donor = self._source.heal(group, holders) if len(holders) < group.size else None
        self._source.locate_rows(group)
        if self.mates.exist:  # Mates leave a regroup together, and hold the state only if all shards came.
            group.vote("0 the end of a regroup", Ballot())
        if len(holders) < group.size:
            if donor and agent.supervised:
                log.info("Starting from step %d, with a copy from %s.", self._source.steps_done(), donor)
            for position, claim in claims.items():
                position.adopt(claim)
            self.holds_state, self._settled, self._valid_in = True, group.key, {group.key}
        self.rank, self.size = group.rank, group.size
        self.meter.page.roster, self.meter.page.worked_at = group.number, time.monotonic()
        agent.update_status(holds_state=True, settled=group.number, leader=group.rank == 0)
        for listener in self.on_settled:
            listener(group)

    def _log_roster(self, group: Group) -> None:
        if not self._agent.supervised:
            return
        if group.interim:
            why = "the survivors met by themselves to save, since no coordinator answered"
        elif not self.holds_state:
            why = "this process is joining"
        else:
            urgent = self._settled[0] < group.roster.interrupts_below
            why = "the last one lost a member or a collective" if urgent else "the change was planned"
        log.info(
            "Roster %d has this process as rank %d of %d: %s.", group.number, group.rank, group.size, why
        )

    def _restore(self, group: Group) -> None:
        """Nobody holds the state, so it comes from a checkpoint or from the script (rule 4)."""
        restored = self._source.restore(group)
        self.holds_state, self._settled = restored is not None, group.key
        self.position.adopt(Claim())
        if restored is None or not self._agent.supervised:
            return
        if restored.step and not restored.source:
            self._agent.leave("the job starts over, and its model is no longer the initial one")
        origin = f"from {restored.source}" if restored.source else "with no checkpoint"
        log.info("Starting from step %d, %s.", restored.step, origin)
        if group.rank == 0:
            self._agent.update_status(restored=restored)

    def _compare_positions(
        self, group: Group, sync_group: Sequence[int], between_steps: bool
    ) -> tuple[list[int], dict[Position, Claim]]:
        """Returns the ranks that hold the state, and how far the furthest of them is."""
        votes_apart, ballot = len(sync_group) > 1 and not self._topology.exact, _Positions()
        if self.holds_state:
            ballot.holders, ballot.in_step = {group.rank: self.position.votes}, not between_steps
            ballot.step, ballot.claim = self._source.steps_done(), self.position.claim()
            ballot.sync_group_claims = {sync_group[0]: self._sync_position.claim()} if votes_apart else {}
        tally = group.vote("0 the comparison of positions", ballot)
        holders, group.furthest_step = tally.holders, tally.step
        if len(holders) < group.size and (tally.in_step or len(set(holders.values())) > 1):
            log.info("The joiners must wait, since state moves only between steps and one is in flight.")
            self._agent.update_status(crowded=group.number)  # The holders get a roster of their own (rule 6).
            self.wait(lambda: group.interrupted or group.interim)
            group.check()
        claims = {self.position: tally.claim or Claim()}
        if votes_apart:  # A sync group of joiners alone starts counting from nothing.
            claims[self._sync_position] = tally.sync_group_claims.get(sync_group[0], Claim())
        return list(holders), claims

    def _catch_up(self, claims: dict[Position, Claim]) -> None:
        for position, claim in claims.items():
            if not position.can_reach(claim):
                self._agent.leave("it is behind by a vote that it never entered")
            if claim.votes > position.votes:  # It keeps the tally, since it may have to relay next (rule 2).
                position.advance(claim.tally)
                self._relayed = claim.tally


def _provisional_rank(agent: AgentClient) -> tuple[int, int]:
    """Returns a rank and a world size for the time before the first roster. Only one process gets rank 0."""
    info, pod = agent.info, agent.assignment.pod
    if not agent.supervised:
        return agent.assignment.rank or 0, agent.roster.world_size
    workers = max(pod.max_workers, pod.index + 1)
    return pod.index * info.local_world_size + info.local_rank, workers * info.local_world_size
