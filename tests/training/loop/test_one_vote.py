"""With `one_vote`, the vote between steps is held only where some rank has business for it."""

import itertools
import sys

import pytest

from seawall.protocol.terms import Cause
from tests.support import chaos, model, replica_chaos, replicas
from tests.support.crew import NO_RETRIES, script

THREE = {"min_workers": 3, "max_workers": 3, **NO_RETRIES}


def one_vote(**options):
    return script(loop={"one_vote": True}, **options)


def votes_in_each_step(new_job, body=lambda *_: None, **settings):
    """A step's count includes the vote that precedes it."""
    job, network, _ = new_job()
    positions = [0]
    for step in job.steps(model.dataset(), batch_size=8, max_steps=6, **settings):
        step.backward(lambda batch: model.loss_of(network, batch))
        positions.append(job.loop.membership.position.votes)
        body(job, step)
    return [after - before for before, after in itertools.pairwise(positions)]


def test_a_healthy_step_has_two_votes_by_default_and_one_on_request(new_job):
    assert votes_in_each_step(new_job) == [2] * 6
    assert votes_in_each_step(new_job, one_vote=True) == [2, 1, 1, 1, 1, 1]


def test_a_step_that_evaluates_keeps_its_second_vote_and_a_stop_ends_its_own_step(new_job):
    def body(job, step):
        if step.number == 2:
            job.evaluate(range(4), lambda _: 0.0)
        if step.number == 4:
            job.stop()

    assert votes_in_each_step(new_job, body, one_vote=True) == [2, 1, 3, 1]


def test_checksums_and_saves_fall_on_their_steps_and_a_relayed_tally_skips_the_vote_too(crew):
    """At step 13 one survivor has gone on to the next step, while the other has missed the tally."""
    crew.journal.arm("delay", "before the vote on a comparison of the replicas", rank=1, always=True)
    crew.journal.arm("delay", "before a save", rank=1, always=True)
    crew.journal.arm("delay", "relayed", always=True)
    crew.journal.arm("ask_for_save", "body", step=3, rank=2)
    crew.journal.arm("ask_for_save", "stepped", step=9, always=True, quiet=True)
    crew.journal.arm("die_after_first_child", "backward vote", step=13, rank=0)
    crew.journal.arm("stop", "body", step=15, rank=1)
    job = crew(
        one_vote(note_weights=True), checksum_every_steps=6, checkpoint={"interval_seconds": 3600}, **THREE
    )
    job.assert_exact(result := job.result())

    def steps_at(point):
        """The first whole step after the loss saves too, if the lost rank was still uploading."""
        return sorted({each["step"] for each in job.journal.entries("trap", at=point)} - {14})

    assert result["steps"] == 15
    assert steps_at("before a save") == [3, 9, 15]
    assert steps_at("before the vote on a comparison of the replicas") == [3, 6, 9, 12, 15]
    assert steps_at("relayed") == [13]
    votes = {each["step"]: each["votes"] for each in job.journal.entries("weights")}
    assert [votes[step + 1] - votes[step] for step in (1, 2, 7, 13)] == [1] * 4


def test_a_joiner_and_a_notice_still_get_their_vote(crew):
    job = crew(one_vote(pause=0.01), max_workers=2, checksum_every_steps=0, checkpoint={}, **NO_RETRIES)
    job.trains(2)
    job.resize(3)
    job.trains(3)
    job.wanted = 0
    job.notice(job.active[0])
    job.trains(2)
    job.until(lambda: job.report.record.commit, "the notice's save")
    job.journal.arm("stop", "body")
    job.assert_exact(job.result())
    assert job.causes == [Cause.PREEMPTED]


STOPS_ALONE = """
import sys, seawall
from tests.support import model as problem
job, model = seawall.join(), problem.network()
job.track(model=model)
for step in job.steps(problem.dataset(), batch_size=8, max_steps=300, one_vote=True):
    step.backward(lambda batch: problem.loss_of(model, batch))
    if step.number == 3 and job.rank == int(sys.argv[1]):
        job.stop()
"""


@pytest.mark.parametrize("rank", [0, pytest.param(2, marks=pytest.mark.long)])
def test_a_broken_promise_fails_the_job_and_never_stops_it_at_another_step(crew, rank):
    outcome = crew([sys.executable, "-c", STOPS_ALONE, str(rank)], **THREE).outcome()
    assert (outcome.succeeded, outcome.reason) == (False, "Misuse")
    assert "Every rank must make the same calls" in outcome.message
    assert "With one_vote=True" in outcome.message


@pytest.mark.long
def test_chaos_ends_with_the_right_model(crew):
    rules = chaos.RULES | {"checksum_every_steps": 7}
    job = crew(one_vote(pause=0.02, alone_bytes=1000, direct_bytes=4000, unused=True), **rules)
    chaos.Chaos(job, seed=4).run(50)
    job.journal.arm("stop", "body")
    result = job.result()
    del result["weights"]["unused"]
    job.assert_exact(result)


@pytest.mark.long
def test_chaos_among_sharded_replicas_redoes_no_step(crew):
    command = replicas.sharded("fsdp", fused=True, pause=0.2, no_pause_at_size=6, loop={"one_vote": True})
    rules = replica_chaos.RULES | {"checksum_every_steps": 7, "checkpoint": {"interval_seconds": 3}}
    job = crew(command, **replicas.sizes("fsdp", replica_chaos.REPLICAS), **rules)
    faults = replica_chaos.ReplicaChaos(job, 6, "fsdp")
    faults.count = 100
    for fault in (*["interrupt in a tally"] * 4, "die in a tally", "notice", "die", "interrupt"):
        faults.strike(fault)
    job.journal.arm("stop", "body")
    replicas.assert_exact(job.result())
    assert replica_chaos.redone_steps(job) == []
