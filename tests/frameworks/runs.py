"""Jobs that run a script under `observed.py`, and what they saw."""

import contextlib
import dataclasses
import itertools
import sys
from collections import defaultdict

import pytest
from safetensors.torch import load_file

from tests.support.crew import Crew, fork_server
from tests.support.journal import Journal

PRELOADED = ("seawall.huggingface", "peft", "seawall.lightning", "sklearn.datasets")
NO_RETRIES = {"max_restarts": 0, "backoff_limit": 0, "worker_timeout_seconds": 30}
SECONDS = 150
SAVE_EVERY_STEP = ("make_a_save_due", "stepped", {"always": True, "quiet": True})  # given a short interval


def observed(script, *arguments):
    return [sys.executable, "-m", "tests.frameworks.observed", str(script), *map(str, arguments)]


@pytest.fixture(scope="session")
def frameworks_server(tmp_path_factory):
    """One import of the frameworks serves every process of every job."""
    with fork_server(tmp_path_factory.mktemp("frameworks"), *PRELOADED) as address:
        yield address


@pytest.fixture
def run(tmp_path, frameworks_server):
    """`run(command, **rules)` starts a job in a directory of its own, with `traps` armed."""
    numbers = itertools.count(1)
    with contextlib.ExitStack() as stack:

        def start(command, *, traps=(), **settings):
            directory = tmp_path / f"job{next(numbers)}"
            for action, at, where in traps:
                Journal(directory).arm(action, at, **where)
            return stack.enter_context(Crew(directory, frameworks_server, command, **NO_RETRIES | settings))

        yield start


def hold(step):
    """A trap that keeps the leader in that step, before its vote, for a `held` block."""
    return "wait", "stepped", {"step": step, "rank": 0, "flag": f"after-{step}"}


@contextlib.contextmanager
def held(job, step):
    job.until(lambda: job.journal.entries("trap", action="wait", step=step), f"step {step}", SECONDS)
    yield
    job.journal.set(f"after-{step}")


def await_roster(job, workers):
    job.until(lambda: len(_state(job).lineup.ranks) == workers, f"a roster of {workers}", SECONDS)


def set_min_workers(job, workers):
    job.rules = dataclasses.replace(job.rules, min_workers=workers)
    job.until(lambda: _state(job).rules.min_workers == workers, "the new minimum")


def _state(job):
    return job._coordinator._runners["job"].machine.job


def committed(job, step):
    def done():
        return job.report.record.commit and job.report.record.commit.step == step

    job.until(done, f"the checkpoint of step {step}", SECONDS)


def succeeds(job):
    assert job.outcome(SECONDS).succeeded, job.describe()
    return job


def batches(job):
    """Step -> the samples of all ranks, for each time that the step was finished."""
    rows, found = defaultdict(list), defaultdict(list)
    for each in job.journal.entries("samples"):
        rows[each["pid"], each["step"]] += each["rows"]
    attempts = defaultdict(lambda: defaultdict(list))
    for each in job.journal.entries("step"):
        attempts[each["step"], each["size"]][each["rank"]].append(rows[each["pid"], each["step"]])
    for (step, size), ranks in attempts.items():
        if len(ranks) == size:
            for shares in zip(*(ranks[rank] for rank in range(size)), strict=False):
                found[step].append(list(itertools.chain(*shares)))
    return found


def assert_same_steps(job, reference):
    wanted = {step: attempts[0] for step, attempts in batches(reference).items()}
    seen = batches(job)
    assert seen.keys() == wanted.keys()
    for step, attempts in seen.items():
        assert attempts == [wanted[step]] * len(attempts), f"step {step}"
    rates = {each["step"]: each["rate"] for each in reference.journal.entries("step")}
    assert {(each["step"], each["rate"]) for each in job.journal.entries("step")} == set(rates.items())


def distance(job, reference, name, *, ignoring=()):
    mine, theirs = (load_file(each.directory / "output" / name) for each in (job, reference))
    assert mine.keys() == theirs.keys()
    return max(float((mine[key] - theirs[key]).abs().max()) for key in mine if not key.endswith(ignoring))
