"""How a loop ends: a job succeeds only with its last state and its output in the store."""

import sys

import pytest
import torch

from seawall.checkpoint.format import keys
from seawall.protocol.terms import Cause
from tests.support import model
from tests.support.crew import NO_RETRIES, script

TWO = {"min_workers": 2, "max_workers": 2}
SMALL = """
import os, sys, seawall, torch
from tests.support.journal import Journal
job = seawall.join()
model, journal = torch.nn.Linear(1, 1), Journal()
job.track(model=model)
for step in job.steps(range(8), batch_size=4, max_steps=6):
    step.backward(lambda batch: model.weight.sum())
    journal.write("step", step=step.number, rank=job.rank, size=job.world_size)
    {in_loop}
{after}
"""


def small(in_loop="", after=""):
    return [sys.executable, "-c", SMALL.format(in_loop=in_loop, after=after)]


def saved_steps(job):
    names = (
        f"{keys.MANIFESTS}/{each.name}" for each in (job.directory / "store" / keys.MANIFESTS).glob("*.json")
    )
    return sorted(keys.parse_manifest(name).save.step for name in names)


@pytest.mark.parametrize("wrapper", [None, "fsdp"])
def test_a_break_on_all_ranks_leaves_a_checkpoint_that_stays_stopped(crew, wrapper):
    job = crew(script(break_at=6, wrapper=wrapper), checkpoint={}, **TWO, **NO_RETRIES)
    job.assert_exact(job.result())
    assert (job.report.record.step, job.report.record.commit.step, saved_steps(job)) == (6, 6, [6])
    job.close()
    again = crew(script(), checkpoint={}, max_workers=1, **NO_RETRIES)
    result = again.result()
    again.assert_exact(result)
    assert result["steps"] == again.journal.last_step() == 6
    assert "ended this run at step 6" in again.announced("StaysStopped")[0]


def test_an_exception_on_all_ranks_leaves_no_checkpoint_of_its_step(crew):
    job = crew(small("if step.number == 3: raise ValueError('a bug')"), checkpoint={}, **TWO, **NO_RETRIES)
    assert (job.outcome().reason, job.causes, saved_steps(job)) == ("Crash", [Cause.CRASH], [])
    assert "a bug" in job.outcome().message


def test_a_break_is_not_committed_while_the_code_after_it_fails(crew):
    job = crew(
        small("if step.number == 3: break", "assert not job.is_leader"), checkpoint={}, **TWO, **NO_RETRIES
    )
    assert (job.outcome().reason, saved_steps(job)) == ("Crash", [])


@pytest.mark.parametrize(
    ("how", "in_place"), [("break", True), ("sys.exit(0)", True), ("os._exit(0)", True), ("break", False)]
)
def test_a_leader_that_leaves_alone_has_crashed(crew, how, in_place):
    command = small(f"if step.number == 3 and job.is_leader: {how}")
    command[2] = command[2].replace("join()", f"join(in_place={in_place})")
    job = crew(command, checkpoint={}, **TWO, **NO_RETRIES)
    assert (job.outcome().reason, job.causes) == ("Crash", [Cause.CRASH]), job.describe()
    assert "job.stop()" in job.outcome().message


def test_the_others_finish_the_job_that_a_leader_has_left(crew):
    crew.journal.arm("exit", "stepped", step=4, rank=0)
    job = crew(script(steps=12), checkpoint={}, **TWO)
    job.assert_exact(job.result())
    assert (job.causes, saved_steps(job)[-1]) == ([Cause.CRASH], 12)


def test_a_script_that_joins_and_never_ends_a_loop_does_not_succeed(crew):
    job = crew([sys.executable, "-c", "import seawall; seawall.join()"], max_workers=1, **NO_RETRIES)
    assert "before its loop had ended" in job.outcome().message


def test_a_script_that_imports_the_library_and_never_joins_does_not_succeed(crew):
    job = crew([sys.executable, "-c", "import seawall"], checkpoint={}, **TWO)
    outcome = job.outcome()
    assert (outcome.succeeded, outcome.reason, job.causes) == (False, "Misuse", [])
    assert "without joining the job" in outcome.message


def test_code_after_the_loop_that_keeps_failing_saves_the_last_step_once(crew):
    command = small("__import__('time').sleep(0.1)", "raise ValueError")
    job = crew(command, checkpoint={"interval_seconds": 0.01}, max_workers=1, backoff_limit=0)
    assert (job.outcome().succeeded, len(job.causes)) == (False, 4)
    assert len(saved_steps(job)) == len(set(saved_steps(job))) == 3


@pytest.mark.parametrize("ending", [{"steps": 6}, {"break_at": 6}])
def test_the_job_waits_for_a_store_that_is_down_at_the_last_step(crew, tmp_path, ending):
    crew.journal.arm("wait", "body", step=6, rank=0, flag="down")
    job = crew(script(**ending), checkpoint={}, hang_timeout_seconds=1, **TWO, **NO_RETRIES)
    job.until(lambda: job.journal.entries("trap"), "the last step")
    (tmp_path / "store").rename(tmp_path / "away")
    job.journal.set("down")
    job.until(lambda: job.report.saves_failing, "the reason")
    since = job.report.record.accounted_until
    job.until(lambda: job.report.record.accounted_until > since + 3, "three hang timeouts")
    assert job.report.waiting_for in ("Writing the final checkpoint.", "Storing the script's results.")
    (tmp_path / "away").rename(tmp_path / "store")
    job.assert_exact(job.result())
    assert saved_steps(job) == [6]


def test_a_step_that_the_script_or_a_scaler_skips_is_no_divergence(new_job):
    job, network, optimizer = new_job()
    job.track(scaler=(scaler := torch.amp.GradScaler("cpu")))
    for step in job.steps(model.dataset(), batch_size=64, max_steps=4):
        factor = float("nan") if step.number in (2, 3) else 1.0
        step.backward(lambda batch, factor=factor: model.loss_of(network, batch) * factor, scaler=scaler)
        scaler.step(optimizer)
        scaler.update()
    assert (step.number, all(each.isfinite().all() for each in network.parameters())) == (4, True)


def test_weights_that_are_not_finite_at_a_break_are_no_success(crew):
    job = crew(small("model.weight.data.fill_(float('nan')); break"), checkpoint={}, **TWO, **NO_RETRIES)
    assert (job.outcome().reason, saved_steps(job)) == ("Diverged", [])


@pytest.mark.parametrize(
    ("after", "steps"),
    [
        pytest.param("(job.output_dir / 'model').touch()", 0, id="seen in the script"),
        pytest.param("open(os.environ['SEAWALL_OUTPUT_DIR'] + '/model', 'w')", 0, id="by the variable"),
        pytest.param("getattr(job, 'output' + '_dir')", 6, id="seen when it is used"),
        pytest.param("open(os.environ['SEAWALL_OUTPUT' + '_DIR'] + '/model', 'w')", 6, id="seen at the end"),
    ],
)
def test_output_that_nothing_would_keep_is_refused(crew, after, steps):
    job = crew(small(after=after), max_workers=1)
    assert (job.outcome().succeeded, job.causes, job.journal.last_step()) == (False, [], steps)
    assert "Set spec.checkpoint, or set SEAWALL_OUTPUT_DIR" in job.outcome().message


def test_output_on_a_volume_of_the_users_needs_no_store(crew, tmp_path):
    env = {"SEAWALL_OUTPUT_DIR": tmp_path / "volume"}
    job = crew(small(after="(job.output_dir / 'model').touch()"), max_workers=1, env=env)
    assert (job.outcome().succeeded, (tmp_path / "volume" / "model").exists()) == (True, True)


def test_an_output_file_that_cannot_be_stored_is_no_success(crew):
    job = crew(small(after=r"(job.output_dir / 'a\nb').touch()"), max_workers=1, checkpoint={})
    assert (job.outcome().reason, job.causes) == ("OutputNotStored", [])
    assert r"'a\nb' has a control character" in job.outcome().message


def test_a_store_that_has_lost_the_recorded_checkpoint_is_no_fresh_start(crew, tmp_path):
    job = crew(script(pause=0.02), checkpoint={"interval_seconds": 0.1}, max_workers=1)
    job.until(lambda: job.report and job.report.record.commit, "a checkpoint")
    job.freeze("w1")
    (tmp_path / "store").rename(tmp_path / "lost")
    job.kill("w1")
    assert job.outcome().reason == "CheckpointMissing"
    assert not job.journal.entries("step", pod="w2")


@pytest.mark.parametrize("method", ["state_dict", "load_state_dict"])
def test_a_hang_in_a_save_or_a_load_is_ended(crew, method):
    hangs = f"""
class Stuck:
    def state_dict(self): return {{}}
    def load_state_dict(self, state): pass
    def {method}(self, *_):
        while journal.entries("step"): __import__("time").sleep(1)
        return {{}}
job.track(stuck=Stuck())
"""
    command = small(after="os.abort()")
    command[2] = command[2].replace("job.track(model=model)", f"job.track(model=model){hangs}")
    limits = {"hang_timeout_seconds": 2, "startup_timeout_seconds": 4, "worker_timeout_seconds": 2}
    job = crew(command, checkpoint={}, max_workers=1, **limits)
    job.until(lambda: Cause.HANG in job.causes, "the hang")
    assert (
        f"in {method}" in next(each for each in job.incidents.values() if each.cause is Cause.HANG).evidence
    )


def test_a_crash_in_the_loss_function_shows_the_scripts_frames_and_few_of_the_librarys(crew):
    job = crew(small("step.backward(lambda batch: 1 / 0)"), max_workers=1, **NO_RETRIES)
    assert not job.outcome().succeeded
    frames = [line for line in job.incidents[1].evidence.splitlines() if line.startswith("  File ")]
    first = next(number for number, line in enumerate(frames) if "<string>" in line)
    assert [line.rpartition(" ")[2] for line in frames[first:]] == [
        "<module>",
        "backward",
        "_run",
        "<lambda>",
    ]
