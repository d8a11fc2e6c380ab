"""Workers come and go, and the model is the one that a plain loop trains."""

import sys

import pytest

from seawall.coordinator.report import Activity, Standing
from seawall.protocol.terms import Action, Cause
from tests.support.crew import NO_RETRIES, script

LOOP = script(pause=0.01)


def pids(job, size):
    last = job.trains(size)["step"] - 1
    return {each["pod"]: each["pid"] for each in job.journal.entries("step", step=last)}


def assert_no_step_redone(job):
    steps = [(each["pid"], each["step"]) for each in job.journal.entries("step")]
    assert len(steps) == len(set(steps))
    assert all(incident.lost_steps == 0 for incident in job.incidents.values())
    assert not job.announced("StateLost")


def test_an_undisturbed_job_matches_the_plain_loop(crew):
    job = crew(script(steps=30), min_workers=4)
    result = job.result()
    assert result["steps"] == job.report.record.step == 30
    job.assert_exact(result)
    assert job.causes == []
    assert len(job.journal.entries("end")) == 4


def test_leader_lost(crew):
    job = crew(LOOP, min_workers=2, **NO_RETRIES)
    before = pids(job, 4)
    job.wanted = 0
    for size in (3, 2):
        leader = job.active[0]
        job.kill(leader)
        after = pids(job, size)
        assert leader not in after
        assert after.items() <= before.items()
    job.assert_exact(job.finish())
    assert [(each.cause, each.action) for each in job.incidents.values()] == [
        (Cause.NODE_LOST, Action.REGROUP)
    ] * 2
    assert_no_step_redone(job)


def test_sums_that_bypass_the_ring_give_all_ranks_the_same_bits_through_a_loss(crew):
    job = crew(script(pause=0.01, direct_bytes=1 << 20), min_workers=2, checksum_every_steps=1, **NO_RETRIES)
    job.trains(4)
    job.wanted = 0
    job.journal.arm("die", "bucket sent", rank=1)
    job.trains(3)
    job.assert_exact(job.finish())
    assert job.causes == [Cause.NODE_LOST]
    assert_no_step_redone(job)


def test_a_notice_costs_no_step_and_is_saved(crew):
    job = crew(LOOP, min_workers=2, checkpoint={"interval_seconds": 3600}, **NO_RETRIES)
    before = pids(job, 4)
    leaver = job.active[1]
    job.notice(leaver)
    job.until(
        lambda: job.pods[leaver].poll() == 0 and job.report.record.commit, "the leaver's exit and a save"
    )
    after = pids(job, 4)
    assert len(after.items() & before.items()) == 3
    job.assert_exact(job.finish())
    assert job.causes == [Cause.PREEMPTED]
    assert_no_step_redone(job)


def test_a_notice_that_comes_after_the_leavers_vote_is_saved(crew):
    """The leaver has voted, so its peer's ballot is the first to tell of the change."""
    crew.journal.arm("wait", "stepped", step=5, rank=0, flag="go")
    crew.journal.arm("wait", "before the vote on the end of a step", step=5, rank=1, flag="go")
    job = crew(LOOP, min_workers=2, max_workers=2, checkpoint={"interval_seconds": 3600}, **NO_RETRIES)
    job.until(lambda: len(job.journal.entries("trap")) == 2 and len(job.active) == 2, "both pauses")
    job.go_on_without_replacements()
    job.notice(job.active[1])
    job.until(lambda: len(job.active) == 1, "a new roster")
    job.journal.set("go")
    job.trains(1)
    assert job.until(lambda: job.report.record.commit, "a save", 20).step == 5
    job.assert_exact(job.finish())


def relieve_rank_1_in_step_5(crew):
    """Both ranks know of the roster without it by the time that they vote."""
    crew.journal.arm("wait", "stepped", step=5, rank=1, flag="go")
    job = crew(LOOP, min_workers=2, max_workers=2, checkpoint={"interval_seconds": 3600}, **NO_RETRIES)
    job.until(lambda: job.journal.entries("trap") and len(job.active) == 2, "the pause")
    job.go_on_without_replacements()
    stayer, leaver = job.active
    job.notice(leaver)
    job.until(lambda: len(job.active) == 1, "a new roster")
    return job, stayer, leaver


def test_the_others_train_on_while_the_leaver_writes_the_save_for_its_notice(crew):
    job, stayer, leaver = relieve_rank_1_in_step_5(crew)
    job.journal.arm("wait", "before a save", pod=leaver, flag="save")
    job.journal.set("go")
    job.trains(1)
    assert not job.report.record.commit
    job.journal.set("save")
    assert job.until(lambda: job.report.record.commit, "a save").step == 5
    assert ["Took a snapshot" in job.log(pod) for pod in (stayer, leaver)] == [False, True]
    job.assert_exact(job.finish())


def test_a_save_that_was_left_to_a_leaver_is_made_again_before_the_others_leave(crew):
    job, stayer, leaver = relieve_rank_1_in_step_5(crew)
    job.journal.arm("hang", "before a save", pod=leaver)
    job.journal.arm("wait", "connected", pod=stayer, flag="noticed")
    job.journal.set("go")
    job.until(lambda: len(job.journal.entries("trap")) == 3, "the hang and the new group")
    job.notice(stayer)
    job.until(lambda: len(job.causes) == 2, "the second notice")
    job.journal.set("noticed")
    assert job.until(lambda: job.report.record.commit, "a save").step == job.journal.last_step() == 5


@pytest.mark.long
def test_a_save_that_a_leaver_never_finishes_is_made_by_the_others(crew):
    job, stayer, leaver = relieve_rank_1_in_step_5(crew)
    job.journal.arm("hang", "before a save", pod=leaver)
    job.journal.set("go")
    assert job.until(lambda: job.report.record.commit, "a save").step > 5
    assert "a writer of the last save may have been lost" in job.log(stayer)
    job.assert_exact(job.finish())


def test_a_notice_to_all_at_once_loses_no_step(crew):
    job = crew(LOOP, min_workers=2, checkpoint={"interval_seconds": 3600}, **NO_RETRIES)
    job.trains(4)
    job.notice(*job.active)
    job.until(lambda: job.announced("Resumed"), "the resume")
    job.trains(4)
    job.assert_exact(job.finish())
    assert job.causes == [Cause.PREEMPTED] * 4
    assert_no_step_redone(job)


def test_the_last_holder_hands_over_to_its_replacement_when_there_is_no_store(crew):
    job = crew(LOOP, max_workers=1, **NO_RETRIES)
    first = job.trains(1)["pod"]
    job.notice(first)
    job.until(lambda: job.pods[first].poll() == 0, "the leaver's exit")
    assert job.trains(1)["pod"] != first
    job.assert_exact(job.finish())
    assert_no_step_redone(job)


def test_a_frozen_worker_that_thaws_changes_nothing_and_rejoins(crew):
    job = crew(LOOP, min_workers=2, worker_timeout_seconds=2, **NO_RETRIES)
    job.trains(4)
    job.wanted, victim = 0, job.active[2]
    job.freeze(victim)
    job.trains(3)
    assert job.workers(Standing.LOST) == [victim]
    job.thaw(victim)
    assert victim in pids(job, 4)
    job.assert_exact(job.finish())
    assert [(each.cause, each.node, each.lost_steps) for each in job.incidents.values()] == [
        (Cause.NODE_LOST, victim, 0)
    ]


def test_below_min(crew):
    job = crew(LOOP, min_workers=2, max_workers=2, checkpoint={"interval_seconds": 3600}, **NO_RETRIES)
    before = pids(job, 2)
    job.wanted, (survivor, leaver) = 0, job.active
    job.notice(leaver)
    job.until(lambda: job.report.activity is Activity.WAITING and job.report.record.commit, "a saved pause")
    assert "Waiting for capacity: 1 of at least 2" in job.report.waiting_for
    job.until(lambda: job.report.record.commit.step == job.journal.last_step(), "the last step to be saved")
    job.wanted = 2
    assert pids(job, 2)[survivor] == before[survivor]
    job.assert_exact(job.finish())
    assert not job.journal.entries("step", size=1)
    assert not job.announced("Resumed")


def test_losing_every_worker_resumes_from_the_store_at_another_size(crew):
    job = crew(LOOP, min_workers=2, checkpoint={"interval_seconds": 0.5}, **NO_RETRIES)
    job.trains(4)
    job.until(lambda: job.report.record.commit, "a checkpoint")
    job.wanted = 3
    job.kill(*job.active)
    job.until(lambda: job.announced("Resumed"), "the resume")
    job.trains(3)
    job.assert_exact(job.finish())
    (incident,) = job.report.incidents
    assert (incident.cause, incident.action, incident.node) == (Cause.NODE_LOST, Action.RESUME, None)


def test_losing_every_worker_without_a_checkpoint_starts_over_and_says_so(crew):
    job = crew(LOOP, min_workers=2, max_workers=2)
    job.until(lambda: job.report and job.report.record.step >= 5, "some steps")
    job.kill(*job.active)
    job.until(lambda: job.announced("StateLost"), "the new start")
    job.trains(2)
    job.assert_exact(job.finish())
    assert sum(each.lost_steps for each in job.incidents.values()) >= 5


def test_a_spare_fills_a_loss_and_the_remainder_of_a_multiple_waits(crew):
    job = crew(LOOP, min_workers=2, multiple_of=2)
    job.wanted = 5
    job.trains(4)
    (spare,) = job.until(lambda: job.workers(Standing.SPARE), "a spare")
    job.wanted = 0
    job.kill(job.active[1])
    job.until(lambda: job.journal.entries("step", pod=spare), "the spare's first step")
    job.kill(job.active[0])
    job.trains(2)
    assert len(job.workers(Standing.SPARE)) == 1
    job.assert_exact(job.finish())
    # Only a step that was in flight is ever finished by three.
    assert len({each["step"] for each in job.journal.entries("step", size=3)}) <= 2


def test_one_process_of_a_pod_restarts_alone_from_its_neighbour(crew):
    crew.journal.arm("crash", "loss", step=10, rank=0)
    job = crew(LOOP, max_workers=1, pod={"processes": 3})
    job.until(lambda: len(job.journal.entries("start")) == 4, "a restart")
    job.trains(3)
    job.assert_exact(job.finish())
    assert [(each.cause, each.action) for each in job.incidents.values()] == [(Cause.CRASH, Action.RESTART)]
    assert_no_step_redone(job)


def test_training_and_saving_need_no_coordinator(crew):
    job = crew(LOOP, min_workers=2, checkpoint={"interval_seconds": 0.3}, **NO_RETRIES)
    before = pids(job, 4)
    roster = job.report.record.roster
    job.stop_coordinator()

    def manifests():
        return set((job.directory / "store").glob("manifests/*.json"))

    known = manifests()
    job.until(lambda: len(manifests() - known) >= 2, "saves without a coordinator")
    job.start_coordinator()
    step = job.journal.last_step()
    job.until(lambda: job.report.record.step > step, "the new coordinator to see progress")
    assert (pids(job, 4), job.report.record.roster, job.causes) == (before, roster, [])

    job.stop_coordinator()
    job.kill(job.active[3])
    job.start_coordinator()
    job.until(lambda: job.causes, "the loss to be judged")
    job.trains(4)
    assert job.report.record.roster > 200_000
    job.assert_exact(job.finish())
    assert_no_step_redone(job)


ODD_JOINER = """
import os, seawall, torch
from tests.support import model as problem
from tests.support.traps import Traps
job, model, data = seawall.join(), problem.network(), problem.dataset()
if os.environ["SEAWALL_POD_NAME"] == "w2":
    data = torch.utils.data.Subset(data, range(len(data) - 1))
if os.environ["SEAWALL_POD_NAME"] == "w3":
    model.extra = torch.nn.Linear(1, 1)
traps = Traps(job, model)
job.track(model=model)
for step in job.steps(data, batch_size=problem.BATCH, max_steps=10**9):
    step.backward(lambda batch: problem.loss_of(model, batch))
    traps.journal.write("step", step=step.number, rank=job.rank, size=job.world_size)
"""


def test_joiners_with_other_data_or_another_model_are_replaced_and_the_job_trains_on(crew):
    job = crew([sys.executable, "-c", ODD_JOINER], max_workers=1, **NO_RETRIES)
    leader = job.trains(1)
    job.resize(2)
    job.until(lambda: job.active == ["w1", "w4"], "a joiner that fits")
    assert job.trains(2)["pid"] == leader["pid"]
    data, weights = job.incidents.values()
    assert [(each.node, each.lost_steps) for each in (data, weights)] == [("w2", 0), ("w3", 0)]
    assert "data is not that of the job's other workers" in data.message
    assert "extra" in weights.message
