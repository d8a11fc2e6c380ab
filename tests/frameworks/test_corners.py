"""Resumes that the frameworks would get wrong by themselves, streams, and refusals."""

import json

import pytest

from seawall.coordinator.report import Standing
from tests.frameworks.runs import (
    SAVE_EVERY_STEP,
    SECONDS,
    assert_same_steps,
    batches,
    committed,
    distance,
    held,
    hold,
    observed,
    succeeds,
)
from tests.support.crew import Crew

both = pytest.mark.parametrize("framework", ["huggingface", "lightning"])


def corners(framework, **options):
    return observed("tests/frameworks/corners.py", framework, json.dumps(options))


def validations(job):
    return {(each["step"], each["logged_at"]) for each in job.journal.entries("validation")}


@both
@pytest.mark.long
@pytest.mark.timeout(900)
def test_a_finished_job_takes_no_step_and_goes_on_when_given_more(run, tmp_path, framework):
    store = {"uri": f"file://{tmp_path}/store"}
    reference = succeeds(run(corners(framework, steps=40, stop_at=22), max_workers=1))
    assert max(batches(reference)) == 22

    # The first roster has three workers, which cannot share the batch. Step 8 is inside the second epoch.
    first = run(corners(framework, steps=8), checkpoint=store, min_workers=2, max_workers=3)
    assert {each["size"] for each in succeeds(first).journal.entries("step")} == {2}
    assert first.causes == []
    again = succeeds(run(corners(framework, steps=8), checkpoint=store, max_workers=1))
    assert not again.journal.entries("step")
    assert distance(again, first, "model.safetensors") == 0

    other = run(corners(framework, steps=40, samples=51), checkpoint=store, max_workers=1).outcome(SECONDS)
    assert (other.reason, "was 50 and is now 51" in other.message) == ("CheckpointMismatch", True)

    command, pods = corners(framework, steps=40, stop_at=22), {"processes": 2}
    more = succeeds(run(command, checkpoint=store, pod=pods, min_workers=2, max_workers=2))
    assert batches(first) | batches(more) == batches(reference)
    assert validations(first) | validations(more) == validations(reference)
    assert not succeeds(run(command, checkpoint=store, max_workers=1)).journal.entries("step")
    assert distance(more, reference, "model.safetensors") < 1e-6


@both
@pytest.mark.long
@pytest.mark.timeout(900)
@pytest.mark.parametrize("stream", [False, True])
def test_a_resume_in_mid_epoch_keeps_validation_and_plateau_schedules(run, framework, stream):
    command = corners(framework, steps=20, stream=stream)
    reference = succeeds(run(command, max_workers=1))
    saves = {"interval_seconds": 0.01}
    job = run(command, traps=[SAVE_EVERY_STEP, hold(11)], checkpoint=saves, min_workers=2, max_workers=2)
    with held(job, 11):
        committed(job, 10)
        job.kill(*job.active)
    assert_same_steps(succeeds(job), reference)
    assert validations(job) == validations(reference)
    assert distance(job, reference, "model.safetensors") < 1e-6


@pytest.mark.long
@pytest.mark.timeout(900)
def test_a_pods_own_fork_server_preloads_the_framework(tmp_path):
    (tmp_path / "train.py").write_text(
        "import sys\nassert 'lightning.pytorch' in sys.modules\nimport seawall.lightning\n"
    )
    command = [observed("")[0], str(tmp_path / "train.py")]
    with Crew(tmp_path, "", command, max_workers=1, max_restarts=0, backoff_limit=0) as job:
        succeeds(job)


def test_status_says_when_no_size_keeps_the_batch(run):
    job = run(corners("lightning", steps=1), min_workers=3, max_workers=3)
    job.until(
        lambda: job.report and "global batch of 8" in (job.report.waiting_for or ""), "the message", SECONDS
    )
    assert (len(job.workers(Standing.SPARE)), job.causes, job.journal.entries("step")) == (3, [], [])


@pytest.mark.parametrize(
    ("framework", "extra", "fix"),
    [
        ("huggingface", {"auto_find_batch_size": True}, "Lower per_device_train_batch_size"),
        ("lightning", {"limit_train_batches": 1}, "Subset"),
    ],
)
def test_an_option_that_depends_on_the_size_fails_the_job_with_the_fix(run, framework, extra, fix):
    outcome = run(corners(framework, steps=1, extra=extra), max_workers=1).outcome(SECONDS)
    assert (outcome.succeeded, outcome.reason, fix in outcome.message) == (False, "Misuse", True)
