"""Jobs that run a script under `observed.py`, and what they saw."""

import contextlib
import dataclasses
import itertools
import sys

import pytest
from safetensors.torch import load_file

from tests.support.crew import Crew, fork_server
from tests.support.journal import Journal

DEFAULTS = {"max_restarts": 0, "backoff_limit": 0, "worker_timeout_seconds": 30, "checkpoint": {}}
SECONDS = 150
SAVE_EVERY_STEP = ("make_a_save_due", "stepped", {"always": True, "quiet": True})  # given a short interval


def observed(script, *arguments):
    return [sys.executable, "-m", "tests.support.observed", str(script), *map(str, arguments)]


@pytest.fixture(scope="session")
def examples_server(tmp_path_factory):
    """One import serves every process of every job."""
    with fork_server(tmp_path_factory.mktemp("examples"), "sklearn.datasets", quick_exit=True) as address:
        yield address


@pytest.fixture
def run(tmp_path, examples_server):
    """`run(command, **rules)` starts a job in a directory of its own, with `traps` armed."""
    numbers = itertools.count(1)
    with contextlib.ExitStack() as stack:

        def start(command, *, traps=(), **settings):
            directory = tmp_path / f"job{next(numbers)}"
            for action, at, where in traps:
                Journal(directory).arm(action, at, **where)
            return stack.enter_context(Crew(directory, examples_server, command, **DEFAULTS | settings))

        yield start


def hold(step):
    """A trap that keeps the leader in that step, before its vote, for a `held` block."""
    return "wait", "stepped", {"step": step, "rank": 0, "flag": f"after-{step}"}


@contextlib.contextmanager
def held(job, step, seconds=SECONDS):
    job.until(lambda: job.journal.entries("trap", action="wait", step=step), f"step {step}", seconds)
    yield
    roster = _state(job).roster
    job.journal.set(f"after-{step}", roster=roster.number if roster else 0)


def await_roster(job, workers, seconds=SECONDS):
    job.until(lambda: len(_state(job).roster.ranks) == workers, f"a roster of {workers}", seconds)


def set_min_workers(job, workers):
    job.rules = dataclasses.replace(job.rules, min_workers=workers)
    job.until(lambda: _state(job).rules.min_workers == workers, "the new minimum")


def _state(job):
    return job._coordinator._runners["job"].machine.job


def committed(job, step, seconds=SECONDS):
    def done():
        return job.report.record.commit and job.report.record.commit.step == step

    job.until(done, f"the checkpoint of step {step}", seconds)


def succeeds(job):
    assert job.outcome(SECONDS).succeeded, job.describe()
    return job


def distance(job, reference, name):
    mine, theirs = (load_file(each.directory / "output" / name) for each in (job, reference))
    assert mine.keys() == theirs.keys()
    return max(float((mine[key] - theirs[key]).abs().max()) for key in mine)
