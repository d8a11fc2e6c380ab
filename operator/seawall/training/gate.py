"""Between two steps: one vote, and then any check, save, change of roster or end that it calls for.

Every branch here depends only on a tally and on replicated state, so all ranks take the same one, even a
rank that gets the tally relayed in a later roster.
"""

import contextlib
import math
import time
from collections.abc import Callable

from seawall.protocol.control import Finding, Remark, Stage
from seawall.protocol.terms import Action, Cause, Mode
from seawall.training import integrity, stragglers
from seawall.training.backward import Backward
from seawall.training.ballots import Ballot
from seawall.training.feed import Feed
from seawall.training.group import Group
from seawall.training.replica import Replica
from seawall.training.saver import Save, Saver
from seawall.training.sync.strategy import Strategy
from seawall.training.team import BETWEEN_STEPS, Team

# How long a rank on notice trains on while no roster comes to relieve it, as when the operator is down.
UNRELIEVED_SECONDS = 5.0
MIRROR_SECONDS = 120.0


class Gate:
    def __init__(
        self, team: Team, replica: Replica, sync: Strategy, feed: Feed | None, backward: Backward | None
    ) -> None:
        self._team, self._link, self._replica, self._vitals = team, team.link, replica, team.vitals
        self._sync, self._feed, self._backward = sync, feed, backward
        self._saver = Saver(team, replica)
        self._work = [0.0, 0]  # seconds and samples since the last comparison of speeds
        self._fresh = False  # a step has finished that no vote has followed yet
        self.stop_wanted = False
        self.end_wanted = False  # by a script that keeps its own loop

    def step_done(self) -> None:
        replica = self._replica
        replica.step += 1
        self._sync.after_step(replica.step)
        group = self._team.current
        self._vitals.end_step(replica.step, group.number)
        self._link.stand(stepped=group.number)
        self._work[0] += self._vitals.pass_seconds
        self._work[1] += self._vitals.samples
        self._fresh = True

    def open(self) -> bool:
        """Returns when the next step may start, or False when the ranks are released from the loop."""
        if (self._at_end or self._sync.meets_after(self._replica.step)) and not self._meet():
            return False
        self._vitals.begin_step(self._team.current.number)
        return True

    @property
    def _at_end(self) -> bool:
        total = self._feed.total_steps if self._feed else None
        return total is not None and self._replica.step >= total

    def _meet(self) -> bool:
        team, replica = self._team, self._replica
        while True:
            tally = team.agree(BETWEEN_STEPS, self._ballot)
            self._fresh = False
            self._sync.follow(tally, replica.step)
            replica.stopped |= tally.any("stop")
            finished = replica.stopped or tally.any("end") or self._at_end
            changing = tally.highest("roster") > tally.roster
            deserted = tally.total("noticed") == tally.highest("size") and self._saver.has_store
            halting = not finished and (deserted or tally.any("departing") or tally.any("paused"))
            restarting = team.mode is Mode.RESTART and not finished and (changing or halting)
            self._follow_tuning(tally)
            if changing:
                team.wait(lambda: self._link.roster.number >= tally.highest("roster"))  # noqa: B023
            save = self._saver.decide(tally, halting=halting, finished=finished, restarting=restarting)
            with contextlib.ExitStack() as stack:
                if save or finished:
                    stack.enter_context(self._sync.averaged("an average of the replicas", for_good=finished))
                self._check_and_save(tally, save)
            if restarting:
                self._restart()
            if finished and (team.mode is Mode.RESTART or not changing):
                if self._await_release(tally.roster):
                    return False
            elif halting or changing or tally.any("rehearsing"):
                self._await_roster(
                    tally, saved=halting and self._saver.has_store and (deserted or not changing)
                )
            else:
                return True
            if team.group is None or team.group.number == tally.roster:
                team.regroup(between_steps=True)

    def _ballot(self, group: Group) -> Ballot:
        ballot, link, step = Ballot(), self._link, self._replica.step
        tuning = link.situation.orders.tuning
        ballot.bid("roster", link.roster.number)
        ballot.bid("size", group.size)
        ballot.flag("stop", self.stop_wanted)
        ballot.flag("end", self.end_wanted)
        ballot.flag("paused", group.roster.paused)
        if link.noticed_at is not None:
            ballot.flag("noticed")
            # With no store, a newcomer is the state's only hope, so the rank stays for as long as it can.
            unrelieved = self._saver.has_store and time.monotonic() - link.noticed_at > UNRELIEVED_SECONDS
            ballot.flag("departing", unrelieved or self._team.patience_seconds() <= 0)
        if tuning.micro_batch_size:
            ballot.bid("micro-batch", -tuning.micro_batch_size)
        ballot.flag("rehearsing", self._fresh and group.rank in group.cold)
        if self._fresh and self._sync.exact:
            ballot.flag("compare", tuning.checksum_every_steps and step % tuning.checksum_every_steps == 0)
            ballot.flag("audit", tuning.audit_every_steps and step % tuning.audit_every_steps == 0)
            if step % stragglers.SAMPLE_EVERY_STEPS == 0 and self._feed and self._team.mode is Mode.IN_PLACE:
                ballot.tell("work", group.rank, self._work)
                self._work = [0.0, 0]
        self._saver.fill(ballot, group)
        self._sync.fill(ballot, step)
        return ballot

    def _follow_tuning(self, tally: Ballot) -> None:
        feed, group = self._feed, self._team.current
        if feed is None:
            return
        if smallest := tally.highest("micro-batch"):
            feed.micro_batch_size = min(-smallest, feed.micro_batch_size or -smallest)
        work = tally.told("work")
        if len(work) == group.size > 1 and tally.roster == group.number:
            for verdict in feed.balance(group).observe(list(work.values())):
                if group.rank == 0:
                    message = (
                        f"Rank {verdict.rank} takes {verdict.slowdown:.1f} times as long per sample as "
                        "the others, so it gets a smaller share of each batch."
                    )
                    pod = group.colleagues[verdict.rank].pod
                    self._link.send(
                        Finding(Cause.STRAGGLER, Action.REBALANCE, message, pod, cured=verdict.cured)
                    )

    def _check_and_save(self, tally: Ballot, save: Save | None) -> None:
        """State that disagrees between ranks is never saved."""
        team, replica = self._team, self._replica
        if tally.any("audit") and self._backward:
            self._backward.audit()
        if save is None and not tally.any("compare"):
            return

        def attempt(group: Group) -> Ballot:
            ballot, situation = Ballot(), self._link.situation
            if group.size > 1 and self._sync.exact and situation.orders.tuning.checksum_every_steps:
                ballot.tell("checksum", group.rank, integrity.checksum(replica.tracked))
            if save and (replica.sharded or group.rank == 0):
                ballot.flag("not finite", not integrity.is_finite(replica.tracked))
            if situation.noticed or situation.rank is None:
                ballot.tell("leaving", group.rank, self._link.introduction.pod)
            ranks.append(group.rank)
            return ballot

        started, ranks = time.monotonic(), list[int]()
        while True:
            check = team.agree("a comparison of the replicas", attempt)
            checksums = check.told("checksum")
            # The ranks that are outvoted raise and end, and the others then compare again without them.
            if not checksums or integrity.convict(checksums, ranks[-1], replica.step):
                break
        if save and check.any("not finite"):
            self._saver.refuse()
        elif save:
            with self._vitals.busy(math.inf):
                self._saver.save(save, check, team.position.votes)
            self._vitals.stalled(time.monotonic() - started)

    def _restart(self) -> None:
        """The next processes restore from memory, so every share must have reached its mirror."""
        with self._vitals.busy(MIRROR_SECONDS):
            self._link.wait(lambda: not self._link.situation.saves.mirroring, MIRROR_SECONDS)
        self._team.agree("a restart", lambda _: Ballot())
        self._link.leave("the roster has changed")

    def _superseded(self, roster: int) -> Callable[[], bool]:
        return lambda: self._link.roster.number > roster

    def _await_roster(self, tally: Ballot, *, saved: bool) -> None:
        team, link = self._team, self._link
        if tally.any("rehearsing") and team.current.rank in team.current.cold:
            self._rehearse()
        superseded = self._superseded(tally.roster)
        if saved:
            with team.waiting():
                link.wait(lambda: superseded() or link.situation.noticed)
            if link.situation.noticed and (
                tally.total("noticed") == tally.highest("size") or not superseded()
            ):
                link.leave("it is on notice, and the state is saved")
        team.wait(superseded)

    def _rehearse(self) -> None:
        """A joiner has seen the step's loss functions. It compiles them outside the roster, and rejoins."""
        team, backward = self._team, self._backward
        assert backward is not None
        parts = team.current.size
        team.disband()
        team.discard(stage=Stage.LOADING)
        self._vitals.worked()
        for call in backward.calls:
            backward.rehearse(call, parts=parts)
        self._replica.rehearsed = True
        self._link.stand(stage=Stage.READY)

    def _await_release(self, roster: int) -> bool:
        """Ranks stay until all are released, since one that is behind may still need a tally relayed."""
        team, link = self._team, self._link
        in_place = team.mode is Mode.IN_PLACE
        superseded = self._superseded(roster)
        if superseded() and in_place:
            return False
        link.stand(stage=Stage.FINISHED)
        if team.rank == 0:
            self._await_commit(superseded)
        with team.waiting():
            link.wait(lambda: not link.situation.saves.mirroring or superseded(), MIRROR_SECONDS)
        link.stand(finished=roster)
        team.wait(lambda: link.situation.orders.released == roster or superseded())
        if link.situation.orders.released != roster and not in_place:
            self._restart()
        return link.situation.orders.released == roster

    def _await_commit(self, superseded: Callable[[], bool]) -> None:
        link = self._link
        seconds = link.situation.orders.tuning.hang_timeout_seconds

        def failing() -> bool:
            saves = link.situation.saves
            return not saves.uploading or saves.failing is not None

        with self._team.waiting():
            # An upload that is moving gets all the time that it needs.
            while not link.wait(lambda: self._saver.committed or superseded(), seconds):
                if failing():
                    message = (
                        f"The final checkpoint was not stored within {seconds:g} s. The job ends without it."
                    )
                    link.send(Remark("FinalCheckpointMissing", message, warning=True))
                    return
