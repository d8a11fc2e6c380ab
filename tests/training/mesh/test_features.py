"""Sharded replicas have all that a replicated job has."""

import pytest

from seawall.protocol.terms import Action, Cause
from tests.support import model
from tests.support.crew import NO_RETRIES
from tests.support.replicas import assert_exact, distance, replica_crew, sharded, steps_by_process
from tests.training.sync import references

pytestmark = pytest.mark.long

replicas = pytest.fixture(replica_crew, name="replicas")
BOTH_AT_ONCE = {"min_workers": 4, **NO_RETRIES}


def starts(job):
    return len(job.journal.entries("start"))


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("fsdp", {"run_backward": True, "loop": {"micro_batch_size": 1}}),
        ("fsdp", {"fsdp": False, "unused": True, "loop": {"micro_batch_size": 7}}),
        ("fsdp", {"meta": True, "checkpointed": True, "sync": ["Hierarchical", {}]}),
        ("tp", {"sequence_parallel": True}),
    ],
    ids=["idle passes of run_backward", "no wrapper", "meta and checkpointing", "sequence parallelism"],
)
def test_ways_of_building_the_model_keep_it_the_same_through_a_loss(replicas, kind, options):
    replicas.journal.arm("die", "gradient", step=3, rank=0)
    job = replicas(kind, sharded(kind, steps=8, **options), **BOTH_AT_ONCE)
    job.outcome(seconds=240)  # With one sample in each pass, a step takes seconds on a loaded machine.
    result = job.result()
    assert result["weights"].pop("0.unused", 1) == 1, "weight decay would have moved one with a gradient"
    assert_exact(result)
    assert job.causes == [Cause.NODE_LOST]


def test_mixed_precision_differs_from_the_plain_model_by_its_rounding(replicas):
    job = replicas("fsdp", sharded("fsdp", steps=8, mixed=True), **BOTH_AT_ONCE)
    assert 0 < distance(job.result()) < 1e-6


def test_a_loss_in_a_collective_of_the_loops_body_uses_no_retry(replicas):
    replicas.journal.arm("die", "clipping", step=3, rank=3)
    job = replicas("fsdp", sharded("fsdp", steps=6, clip_in_body=True), **BOTH_AT_ONCE)
    assert_exact(job.result())
    assert job.causes == [Cause.NODE_LOST]


@pytest.mark.parametrize("point", ["loss", "gradient"])
def test_when_every_rank_runs_out_of_memory_no_process_restarts(replicas, point):
    replicas.journal.arm("out_of_memory", point, step=3, above=4, always=True)
    job = replicas("fsdp", sharded("fsdp", steps=5), **BOTH_AT_ONCE)
    assert_exact(job.result())
    assert [(each.cause, each.action) for each in job.incidents.values()] == [
        (Cause.DEVICE_OOM, Action.SHRINK_MICRO_BATCH)
    ]
    assert starts(job) == 4


def test_when_one_rank_runs_out_of_memory_only_its_replica_restarts(replicas):
    replicas.journal.arm("out_of_memory", "gradient", step=3, rank=3)
    job = replicas("fsdp", sharded("fsdp", steps=6, note_samples=True), **BOTH_AT_ONCE)
    assert_exact(job.result())
    assert job.causes == [Cause.DEVICE_OOM]
    assert steps_by_process(job)[job.journal.entries("step", rank=0)[0]["pid"]] == [1, 2, 3, 4, 5, 6]
    assert max(len(each["indices"]) for each in job.journal.entries("samples", step=6)) <= 4


def test_a_flipped_bit_in_a_shard_is_found_by_the_other_replicas(replicas):
    replicas.journal.arm("flip_bit", "stepped", step=4, rank=3)
    job = replicas("fsdp", sharded("fsdp", steps=6), count=3, min_workers=6, checksum_every_steps=2)
    assert_exact(job.result())
    (incident,) = job.incidents.values()
    assert (incident.cause, incident.pod) == (Cause.CORRUPTION, job.journal.entries("trap")[0]["pod"])


def test_a_slow_replica_gets_a_smaller_share(replicas):
    for rank, seconds in enumerate((1000, 1000, 3000, 3000)):
        replicas.journal.arm("charge", "loss", rank=rank, seconds_per_sample=seconds, always=True, quiet=True)
    job = replicas("fsdp", sharded("fsdp", steps=20, note_samples=True), **BOTH_AT_ONCE)
    assert_exact(job.result())
    assert [(each.cause, each.pod) for each in job.incidents.values()] == [(Cause.STRAGGLER, None)]
    slow = {each["pid"] for each in job.journal.entries("step") if each["rank"] > 1}
    assert (
        sum(len(each["indices"]) for each in job.journal.entries("samples", step=20) if each["pid"] in slow)
        == 7
    )


def test_a_new_replica_compiles_outside_the_roster(replicas):
    job = replicas("fsdp", sharded("fsdp", compile="eager", pause=0.1), **BOTH_AT_ONCE)
    job.trains(4)
    job.kill(job.active[-1])
    job.until(
        lambda: "Leaving the roster to compile" in job.log("w5" if "w5" in job.pods else "w1"), "it", 180
    )
    job.trains(4)
    assert_exact(job.finish())
    assert job.causes == [Cause.NODE_LOST]


@pytest.mark.parametrize("kind", ["fsdp", "pipeline"])
def test_diloco_between_sharded_replicas_is_that_of_the_plain_reference(replicas, kind):
    script = sharded(kind, steps=10, note_samples=True, sync=["DiLoCo", {"every": 3}])
    job = replicas(kind, script, checkpoint={}, **BOTH_AT_ONCE)
    result = job.result()
    replica_of = {each["pid"]: each["rank"] // 2 for each in job.journal.entries("step")}
    steps = [{0: [set()], 1: [set()]} for _ in range(10)]
    for entry in job.journal.entries("samples"):
        steps[entry["step"] - 1][replica_of[entry["pid"]]][0].update(entry["indices"])
    expected = references.diloco(steps, 3, build=model.deep_network)
    assert model.distance(result["weights"], expected) < model.TOLERANCE


def test_a_new_replica_gets_the_outer_state_of_diloco(replicas):
    replicas.journal.arm("die", "body", step=5, rank=0)
    job = replicas("fsdp", sharded("fsdp", steps=10, sync=["DiLoCo", {"every": 3}]), **BOTH_AT_ONCE)
    job.result()
    job.until(lambda: len(job.journal.entries("end")) == 4, "all ranks' ends")
    assert len({each["sum"] for each in job.journal.entries("end")}) == 1


def test_the_whole_replica_saves_when_no_coordinator_answers_a_loss(replicas):
    job = replicas("fsdp", sharded("fsdp", pause=0.05), checkpoint={}, **BOTH_AT_ONCE)
    job.trains(4)
    victim, _, *survivors = job.active
    job.stop_coordinator()
    job.kill(victim)
    job.until(lambda: any("Committed" in job.log(each) for each in survivors), "the survivors' save")
    job.start_coordinator()
    job.trains(4)
    assert_exact(job.finish())
    assert job.report.record.state_losses == 0


def test_a_replica_may_be_one_process(crew):
    crew.journal.arm("die", "gradient", step=3, rank=0)
    job = crew(sharded(None, mesh={"dp": -1}, steps=6), per_replica=1, max_workers=2, min_workers=2)
    assert_exact(job.result())
