import contextlib
import itertools
import json
import logging
import sys

import pytest
import torch

from seawall.training import job as library
from seawall.training.loop.step_loop import StepLoop
from seawall.training.state import codec
from tests.support.crew import Crew, fork_server
from tests.support.journal import Journal
from tests.training.integrations.lightning.alone import forget_job


@pytest.fixture(autouse=True)
def in_double_precision(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(library, "_joined", [])
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(logging.getLogger("lightning.pytorch"), "level", logging.ERROR)
    before, threads = torch.get_default_dtype(), torch.get_num_threads()
    torch.set_num_threads(1)
    torch.set_default_dtype(torch.float64)
    yield
    forget_job()
    torch.set_default_dtype(before)
    torch.set_num_threads(threads)


@pytest.fixture
def saves(monkeypatch):
    """After each step, the state as a checkpoint holds it, and whether the job has been stopped."""
    found, end_step = {}, StepLoop.end_step

    def save(loop):
        end_step(loop)
        tree, tensors = codec.encode(loop.state.tracked.state_dict())
        copy = json.dumps(tree), [each.clone() for each in tensors]
        found.setdefault(loop.state.step, (copy, loop.stop_wanted))

    monkeypatch.setattr(StepLoop, "end_step", save)
    return found


@pytest.fixture(scope="session")
def lightning_server(tmp_path_factory):
    """One import of Lightning serves every process of every job."""
    with fork_server(tmp_path_factory.mktemp("lightning"), "seawall.lightning", quick_exit=True) as address:
        yield address


@pytest.fixture
def start(tmp_path, lightning_server):
    """`start(case, traps, **rules)` runs `script.py` as a job, in a directory of its own."""
    numbers = itertools.count(1)
    with contextlib.ExitStack() as stack:

        def start(case, traps=(), *, script=None, command=None, **rules):
            directory = tmp_path / f"job{next(numbers)}"
            for action, at, where in traps:
                Journal(directory).arm(action, at, **where)
            options = json.dumps({"case": case, **(script or {})})
            command = command or [
                sys.executable,
                "-m",
                "tests.training.integrations.lightning.script",
                options,
            ]
            rules = {"max_restarts": 0, "backoff_limit": 0, "worker_timeout_seconds": 30} | rules
            return stack.enter_context(Crew(directory, lightning_server, command, **rules))

        yield start
