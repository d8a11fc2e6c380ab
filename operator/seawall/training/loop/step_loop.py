"""A training step from top to bottom. `job.steps`, a script's own loop and the adapters all run this one.

    enter()                    join the roster, and get the job's state
    while begin_step():        vote between steps, and then check, save, regroup or end as the tally says
        backward(fn)           compute this rank's share, sum the gradients, vote, and retry or commit
        ...                    the script's optimizer steps
        end_step()             count the step
    close()

Every vote goes through `Membership.agree`, which regroups after a loss. So nothing here handles a failure.
With `one_vote`, the gradient's tally also says whether the vote between steps can be left out.
"""

import contextlib
import functools
import math
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from seawall.protocol.control import EventReport, Stage
from seawall.training.data import subsets
from seawall.training.data.seeds import reseed
from seawall.training.errors import Diverged
from seawall.training.health.verifier import Verifier
from seawall.training.logs import log
from seawall.training.loop.backward import Backward
from seawall.training.loop.boundary import BoundaryBallot, StepBoundary, decide
from seawall.training.loop.calls import Call, GradientBallot, Request
from seawall.training.membership.group import Group
from seawall.training.membership.membership import BETWEEN_STEPS, Membership, StateSource
from seawall.training.output.leader import LeaderOutput
from seawall.training.saving.heal import Healer
from seawall.training.saving.saver import Save, Saver
from seawall.training.state.local import LocalState
from seawall.training.state.untracked import UntrackedWatch
from seawall.training.sync.strategy import Strategy
from seawall.training.tables.server import ParameterServer


@dataclass
class StepLoop:
    """`assembly.py` makes its parts."""

    membership: Membership
    state: LocalState
    source: StateSource
    sync: Strategy
    gradients: (
        Backward[Any] | None
    )  # None in a loop of the script's own, which runs its backward passes itself
    tables: ParameterServer | None  # None unless the model has a ShardedEmbedding
    boundary: StepBoundary
    verifier: Verifier
    saver: Saver
    output: LeaderOutput
    healer: Healer
    untracked: UntrackedWatch
    update_status: Callable[..., None]
    report: Callable[[EventReport], None]

    def __post_init__(self) -> None:
        self._meter, self._device = self.membership.meter, self.membership.device
        self._stepped = False  # A step has ended that no vote has followed yet.
        self._suspect = False  # A loss or a gradient has not been finite since the last vote between steps.
        self.active = False  # The loop has been entered, and not yet closed.
        self.stop_wanted = False  # A job that stops stays stopped when it is resumed.
        self.end_wanted = False  # A job that ends at a limit goes on if it is resumed with a higher one.
        self.one_vote = False  # After `backward`, the script asks to stop or save on all ranks or on none.
        self._save_wanted = False  # The script has asked for a save in this step.
        self._quiet_at: int | None = None  # the position just after a tally in which no rank had business
        self._at_rest_in: tuple[int, int] | None = None  # the group of the last vote, unless a save followed

    def enter(self, total_steps: int | None) -> None:
        self.membership.enter(self.source, self.sync, total_steps)
        self.active = True
        if self.state.order:
            start = replace(self.state.position, step=0, epoch=0, epoch_start=0, stopped=False)
            self.update_status(data=start)

    def begin_step(self) -> bool:
        """Returns when the next step may start, or with False when the ranks are released from the loop."""
        if self._may_skip_vote:
            self.output.after_vote(changing=False, restarting=False, finished=False)
        elif (self._at_end or self.sync.votes_after(self.state.step)) and not self._vote_between_steps():
            return False
        self._quiet_at, self._save_wanted = None, False
        self._meter.begin_step(self.membership.current.number)
        self.state.save_request.begin_step()
        if self.gradients:
            self.gradients.begin_step()
        if self.tables:
            self.tables.begin_step()
        return True

    def backward(self, request: Request) -> tuple[float, float, dict[str, float]]:
        """Leaves the global batch's gradient in `.grad`. Returns its loss, norm and recorded means."""
        gradients, membership = self.gradients, self.membership
        assert gradients is not None
        call = gradients.begin_call(request)
        self.sync.before_backward(call.parameters)
        what = gradients.describe(call)
        while True:
            tally = membership.agree(what, functools.partial(self._attempt, call), in_sync_group=True)
            if (reason := gradients.reason_to_retry(call, tally, membership.current)) is None:
                break
            log.warning("Retrying step %d, since %s.", call.step, reason)
        self._meter.loss, grad_norm = gradients.commit(call, tally, membership.current)
        self._suspect |= tally.not_finite
        self._quiet_at = membership.position.votes if tally.quiet == tally.voters else None
        reseed("body", gradients.batches.order.seed, call.step, call.index + 1, device=self._device)
        return self._meter.loss, grad_norm, tally.means()

    def _attempt(self, call: Call, group: Group) -> GradientBallot:
        assert self.gradients is not None
        ballot = self.gradients.attempt(call, group)
        if self.one_vote and self.sync.exact and not self.tables and self._at_rest_in == group.key:
            ballot.quiet = int(not (self._script_asks or self.boundary.has_business(group, call.step)))
        return ballot

    @property
    def _script_asks(self) -> bool:
        return self.stop_wanted or self.end_wanted or self._save_wanted

    @property
    def _may_skip_vote(self) -> bool:
        """All ranks answer alike, even one whose tally was relayed, so no news of the agent's counts here.

        Any other vote since the gradient's, such as an evaluation's, has moved the position on.
        """
        quiet = self._quiet_at == self.membership.position.votes
        return quiet and not (self._script_asks or self._suspect or self._at_end)

    def ask_for_save(self, tags: tuple[str, ...]) -> None:
        self._save_wanted = True
        self.state.save_request.ask(tags)

    def note_loss(self, loss: float | None, samples: int) -> None:
        """Takes the place of `backward` for a script that has computed the gradient by itself."""
        self._meter.loss, self._meter.samples = math.nan if loss is None else float(loss), samples
        self._suspect |= loss is not None and not math.isfinite(self._meter.loss)

    def end_step(self) -> None:
        if self.tables:
            self.tables.end_step()
        if self.gradients:
            self.gradients.idle.end_step()
        self.untracked.after_step()
        self.state.step += 1
        self.sync.after_step(self.state.step)
        self._meter.end_step(self.state.step, self.membership.current.number)
        self.boundary.note_step()
        self._stepped = True

    def _vote_between_steps(self) -> bool:
        """Returns whether another step follows. A new roster votes again before it takes one."""
        membership, state, boundary = self.membership, self.state, self.boundary
        regroups, has_store = membership.replica.regroups, self.saver.has_store
        while True:
            tally = membership.agree(BETWEEN_STEPS, self._ballot)
            self._stepped = self._suspect = False
            self._follow(tally)
            finished = state.stopped or tally.end or self._at_end
            decision = decide(tally, finished=finished, has_store=has_store, regroups=regroups)
            boundary.follow(tally)

            halting, restarting = decision.halting, decision.restarting
            if not (halting or decision.changing) and boundary.requests.holds_back(tally, finished=finished):
                boundary.requests.wait_a_while()
                continue
            save = self.saver.decide(tally, halting=halting, finished=finished, restarting=restarting)
            with contextlib.ExitStack() as stack:
                if save or finished:
                    stack.enter_context(self.sync.averaged("an average of the replicas", for_good=finished))
                self._check_and_save(tally, save, finished=finished)
            self.output.after_vote(changing=decision.changing, restarting=restarting, finished=finished)
            if self.tables:
                ends = halting or decision.changing
                self.tables.partitions.between_steps(roster_ends=ends, unsettled=tally.rows_to_move)

            if restarting:
                boundary.restart()
            if finished and not (regroups and decision.changing):
                if boundary.await_release(tally.roster):
                    return False
            elif halting or decision.changing or tally.must_compile:
                if tally.must_compile and membership.current.rank in membership.current.uncompiled:
                    self._leave_to_compile()
                boundary.await_roster(tally, decision)
            elif save and save.awaited:
                continue
            else:
                self._at_rest_in = None if save else tally.group
                return True
            if membership.group is None or membership.group.number == tally.roster:
                membership.regroup(between_steps=True)

    def _follow(self, tally: BoundaryBallot) -> None:
        subsets.check_alike(tally.data, self.state.data, "the loop")
        self.sync.follow(tally, self.state.step)
        self.state.stopped |= tally.stop
        if self.gradients and (idle := tally.idle.get(self.gradients.stage)):
            self.gradients.idle.adopt(idle)

    @property
    def _at_end(self) -> bool:
        return self.gradients is not None and self.gradients.batches.ends_after(self.state.step)

    def _ballot(self, group: Group) -> BoundaryBallot:
        ballot = self.boundary.ballot(group, checks_due=self._stepped and self.sync.exact)
        ballot.stop, ballot.end = self.stop_wanted, self.end_wanted
        ballot.compare |= self._suspect
        ballot.must_compile = self._stepped and group.rank in group.uncompiled
        if self.tables:  # A joiner that is about to leave and compile must not take any rows with it.
            ballot.rows_to_move = self.tables.partitions.unsettled and not group.uncompiled
            ballot.paused |= not self.tables.partitions.has_room
        if self.gradients and self._at_rest_in != group.key and (idle := self.gradients.idle.describe()):
            ballot.idle = {self.gradients.stage: idle}
        self.sync.fill(ballot, self.state.step)
        if ballot.next_vote and (milestone := self.boundary.requests.next_milestone):
            ballot.next_vote = min(ballot.next_vote, milestone)
        return ballot

    def _check_and_save(self, tally: BoundaryBallot, save: Save | None, *, finished: bool) -> None:
        """State that differs between ranks, or is not finite, is never saved."""
        gradients, audit = self.gradients, tally.audit or (save and tally.audits_saves == tally.voters)
        if audit and gradients and gradients.calls and not self.membership.lockstep:
            self.verifier.audit(functools.partial(gradients.dry_run, gradients.calls[-1]))
        if not (save or finished or tally.compare):
            return
        started, check = time.monotonic(), self.verifier.verify()
        if check.not_finite:
            self.output.sync_and_wait()
            self.boundary.await_upload()
            self.membership.barrier("the end of a diverged job")
            raise Diverged(
                f"The weights are not finite after step {self.state.step}. Lower the learning rate, clip "
                "the gradient, or skip the update when the loss is not finite."
            )
        if save:
            self.output.sync(hurried=tally.noticed > 0)
            self.saver.save(save, self.membership.current, check, self.membership.position.votes)
            self._meter.stalled(time.monotonic() - started)

    def _leave_to_compile(self) -> None:
        """A joiner has seen the step's loss functions. It compiles them outside the roster, and rejoins."""
        gradients, group = self.gradients, self.membership.current
        assert gradients is not None
        log.info("Leaving the roster to compile the model, so that the other ranks need not wait for that.")
        self.membership.close_group()
        self.membership.discard_state(stage=Stage.LOADING)
        self._meter.worked()
        gradients.close()  # A dry run makes gradients of its own, and the device may have room for one set.
        for parameter in self.state.tracked.parameters():
            parameter.grad = None
        for call in gradients.calls:
            gradients.dry_run(call, group.replicas * group.slots_per_replica)
        self.healer.may_leave_to_compile = False
        self.update_status(stage=Stage.READY)

    def leave_early(self, *, stepped: bool) -> None:
        """The script has left the loop. No vote is held, since after an exception nobody else would come."""
        try:
            if self.active and self.tables:
                self.tables.end_step()
            if self.active:
                self.boundary.leave_without_vote(stepped=stepped)
        except Exception:  # It must not hide an exception of the script's. Unsaved, the job does not succeed.
            log.exception("The state with which the script left the loop could not be saved.")

    def close(self, *, released: bool) -> None:
        if not (released or self.sync.exact) and self.membership.rank == 0 and self.membership.size > 1:
            message = (
                "The loop was left by `break` or an exception, so each group keeps its own weights. "
                "To end early with their average, call job.stop()."
            )
            self.report(EventReport("WeightsNotAveraged", message, warning=True))
        self.active = False
        self.untracked.close()
        if self.tables:
            self.tables.leave_loop()
        self.update_status(stage=Stage.RELEASED if released else Stage.LEFT)
        self.membership.close_group()
        if self.gradients:
            self.gradients.close()
            self.gradients.batches.close()
