"""Each rule of the step protocol (docs/architecture.md), with its case forced at a named failpoint."""

import pytest

from seawall.coordinator.report import Standing
from seawall.protocol.terms import Action, Cause
from tests.support import model
from tests.support.crew import script

LOOP = script(pause=0.01)
AT_ONCE = {"min_workers": 3, "max_workers": 3, "max_restarts": 0, "backoff_limit": 0}


def relays(job):
    return [each for each in job.journal.entries("trap") if each["at"] == "relayed"]


def note_relays(journal):
    journal.arm("delay", "relayed", always=True)


def assert_each_body_ran_once(job):
    steps = [(each["pid"], each["step"]) for each in job.journal.entries("step")]
    assert len(steps) == len(set(steps))


def test_rule_1_no_rank_passes_before_all_hold_the_gradient(crew):
    """A rank dies with its buckets summed but its vote not cast, so nobody may use them."""
    note_relays(crew.journal)
    crew.journal.arm("die", "backward vote", step=5, rank=2)
    job = crew(script(steps=10), **AT_ONCE)
    job.assert_exact(job.result())
    assert [each["size"] for each in job.journal.entries("step", step=5)] == [2, 2]
    assert not relays(job)


@pytest.mark.parametrize("vote", ["backward", "retry"])
def test_rules_2_and_3_a_rank_that_missed_the_tally_gets_it_relayed(crew, vote):
    """The root tells one child and dies. A relayed retry is redone, and a relayed result is used."""
    note_relays(crew.journal)
    if vote == "retry":
        crew.journal.arm("out_of_memory", "loss", step=5, rank=1)
    crew.journal.arm("die_after_first_child", "backward vote", step=5, rank=0)
    job = crew(script(steps=10), **AT_ONCE)
    job.assert_exact(job.result())
    assert [each["step"] for each in relays(job)] == [5]
    assert_each_body_ran_once(job)


def test_rule_2_a_rank_that_got_a_relay_can_relay_it_on(crew):
    note_relays(crew.journal)
    crew.journal.arm("die_after_first_child", "backward vote", step=5, rank=0)
    crew.journal.arm("die_after_first_child", "before comparing positions", step=5, rank=1)
    job = crew(script(steps=10), **AT_ONCE | {"min_workers": 4, "max_workers": 4})
    job.assert_exact(job.result())
    assert len(relays(job)) == 2


def test_rule_3_buffers_follow_the_leaders_through_a_relay_and_roll_back_in_a_redo(crew):
    crew.journal.arm("die_after_first_child", "backward vote", step=3, rank=0)
    crew.journal.arm("interrupt", "backward vote", step=6, rank=1)
    job = crew(script(steps=10, noisy=True, note_buffers=True), **AT_ONCE)
    assert job.result()["weights"]["1.num_batches_tracked"] == 10
    for step in range(1, 11):
        assert len({each["sum"] for each in job.journal.entries("buffers", step=step)}) == 1


def test_rule_4_a_new_process_holds_no_state_even_at_step_0(crew):
    """All but the seeding rank begin with other weights."""
    crew.journal.arm("scramble", "loaded", pod="w2")
    crew.journal.arm("scramble", "loaded", pod="w3")
    crew.journal.arm("wait", "loaded", pod="w2", flag="go")
    crew.journal.arm("wait", "loaded", pod="w3", flag="go")
    crew.journal.arm("wait", "body", step=1, flag="go")
    job = crew(LOOP, max_workers=3)
    job.until(lambda: job.journal.entries("trap", at="body"), "the first step to begin")
    job.journal.set("go")
    job.trains(3)
    job.assert_exact(job.finish())


def test_rule_5_a_rank_that_was_left_out_discards_its_state(crew):
    """The root passes a vote alone and freezes. The others redo that step, with other bits."""
    crew.journal.arm("wait", "body", step=5, rank=0, flag="go")
    crew.journal.arm("freeze_before_first_child", "backward vote", step=5, rank=0)
    job = crew(LOOP, **AT_ONCE | {"worker_timeout_seconds": 2, "checksum_every_steps": 1})
    job.until(lambda: job.journal.entries("trap", at="body"), "the pause")
    job.go_on_without_replacements()
    job.journal.set("go")
    (frozen,) = job.until(lambda: job.workers(Standing.LOST), "the loss")
    job.trains(2)
    job.thaw(frozen)
    job.trains(3)
    job.assert_exact(job.finish())
    assert job.causes == [Cause.NODE_LOST]
    assert [each["size"] for each in job.journal.entries("step", step=5)] == [2, 2, 3]


def test_rule_6_state_moves_only_between_steps(crew):
    """A roster with a joiner is pending when a collective fails, so the holders meet the joiner mid-step."""
    crew.journal.arm("wait", "body", step=5, rank=1, flag="go")
    crew.journal.arm("interrupt", "backward vote", step=5, rank=1)
    job = crew(LOOP, max_workers=2, min_workers=2)
    job.until(lambda: job.journal.entries("trap", at="body"), "the pause")
    job.resize(3)
    job.until(lambda: len(job.active) == 3, "the joiner's roster")
    job.journal.set("go")
    job.trains(3)
    job.assert_exact(job.finish())
    assert [each["size"] for each in job.journal.entries("step", step=5)] == [2, 2]


@pytest.mark.parametrize(
    ("point", "rank", "size"),
    [
        pytest.param("donating", 0, 3, id="the first donor of stripes"),
        pytest.param("donating", 1, 3, id="a helper"),
        ("receiving", None, 4),
        ("before forming the process group", 1, 4),
    ],
)
def test_rule_6_a_joiner_loads_only_a_complete_copy(crew, point, rank, size):
    job = crew(LOOP, max_workers=2, min_workers=1)
    job.trains(2)
    job.journal.arm("die", point, **({} if rank is None else {"rank": rank}))
    job.resize(size)
    job.until(lambda: job.causes, "the death")
    job.trains(size)
    job.assert_exact(job.finish())
    assert not job.announced("StateLost")


def test_rule_6_a_broadcast_that_is_cut_short_is_not_loaded(crew):
    """Two joiners outnumber their donor, who has no helper while the replicas are not compared."""
    job = crew(LOOP, max_workers=1, checksum_every_steps=0, pod={"processes": 2})
    job.trains(2)
    job.journal.arm("interrupt", "donating")
    job.resize(2)
    job.trains(4)
    job.assert_exact(job.finish())
    assert [each["at"] for each in job.journal.entries("trap")] == ["donating"]


def test_rule_7_ranks_stay_until_all_are_released(crew):
    """The root dies as the last vote passes. The one that is behind needs the other to be there still."""
    note_relays(crew.journal)
    crew.journal.arm("die_after_first_child", "before the vote on the end of a step", step=6, rank=0)
    job = crew(script(steps=6), **AT_ONCE)
    job.assert_exact(job.result())
    assert len(relays(job)) == 1


def test_rule_8_a_failed_collective_gets_a_new_roster_though_nobody_died(crew):
    crew.journal.arm("interrupt", "bucket sent", step=4, rank=1)
    job = crew(script(steps=10), **AT_ONCE)
    job.assert_exact(job.result())
    assert (job.causes, job.report.record.roster, len(job.journal.entries("start"))) == ([], 2, 3)


def test_rule_8_a_planned_regroup_compares_positions_too(crew):
    note_relays(crew.journal)
    crew.journal.arm("wait", "body", step=5, rank=0, flag="go")
    crew.journal.arm("interrupt_after_first_child", "before the vote on the end of a step", step=5, rank=0)
    job = crew(LOOP, **AT_ONCE)
    job.until(lambda: job.journal.entries("trap", at="body"), "the pause")
    job.resize(4)
    job.until(lambda: len(job.active) == 4, "the joiner's roster")
    job.journal.set("go")
    job.trains(4)
    job.assert_exact(job.finish())
    assert relays(job)


def test_rule_9_a_gradient_that_comes_after_its_bucket_has_left(crew):
    job = crew(script(steps=6, reentrant=True, alone_bytes=500), **AT_ONCE)
    job.assert_exact(job.result())
    assert (
        max(each["calls"] for each in job.journal.entries("step")) == 7
    )  # one retry, and no overlap after it


@pytest.mark.parametrize("point", ["loss", "gradient"])
def test_rule_10_a_rank_that_runs_out_of_memory_still_sends_its_buckets(crew, point):
    crew.journal.arm("out_of_memory", point, rank=1, above=3, always=True, quiet=True)
    job = crew(script(steps=10, trap_gradients=True, alone_bytes=1000), **AT_ONCE)
    job.assert_exact(job.result())
    assert job.report.record.roster == 1
    assert job.report.record.micro_batch_size == 2
    assert {(each.cause, each.action) for each in job.incidents.values()} == {
        (Cause.DEVICE_OOM, Action.SHRINK_MICRO_BATCH)
    }


def test_rule_10_empty_shares_and_unused_parameters(crew):
    job = crew(script(steps=10, unused=True, alone_bytes=1000, loop={"group_size": 20}), **AT_ONCE)
    result = job.result()
    assert job.journal.entries("step", rank=2)[-1]["calls"] == 0
    assert result["weights"].pop("unused").tolist() == [
        1.0
    ]  # weight decay would move it, given a zero gradient
    assert model.distance(result["weights"], model.reference(10)) < model.TOLERANCE


def test_rule_11_the_leaders_code_can_be_skipped_and_the_model_is_still_right(crew):
    crew.journal.arm("die", "passed backward vote", step=5, rank=0)
    job = crew(script(steps=10), **AT_ONCE)
    job.assert_exact(job.result())
    assert not job.journal.entries("step", step=5, rank=0)
    assert len(job.journal.entries("step", step=5)) == 2
