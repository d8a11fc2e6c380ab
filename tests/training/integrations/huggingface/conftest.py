import contextlib
import functools
import json
import os
import sys

import pytest

from seawall.training import job as library
from tests.support.crew import Crew, fork_server
from tests.support.journal import Journal
from tests.training.integrations.huggingface import cases, problem
from tests.training.integrations.huggingface.outcome import outcome_of

OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_DATASETS_DISABLE_PROGRESS_BARS": "1", "TRL_EXPERIMENTAL_SILENCE": "1"}
PRELOADED = ("seawall.huggingface", "peft", "datasets", "trl.trainer.sft_trainer")
PRELOADED += tuple(f"transformers.models.{name}.modeling_{name}" for name in ("llama", "bert", "mixtral"))
NO_RETRIES = {"max_restarts": 0, "backoff_limit": 0, "worker_timeout_seconds": 30}


@pytest.fixture(scope="session")
def shared(tmp_path_factory):
    return tmp_path_factory.mktemp("published")


@pytest.fixture(scope="session")
def stock(tmp_path_factory, shared):
    """`stock(case, **settings)` is what the stock framework comes to in one process."""

    @functools.cache
    def run(name, **overrides):
        trainer = cases.build(name, problem.Kit(True, tmp_path_factory.mktemp("stock"), shared, overrides))
        trainer.train()
        return outcome_of(trainer)

    return run


@pytest.fixture
def kit(tmp_path, shared, monkeypatch):
    """For Seawall's classes in this process, with a job of their own."""
    monkeypatch.setattr(library, "_joined", [])
    yield problem.Kit(False, tmp_path / "out", shared)
    for job in library._joined:
        job._close(os.getpid())


@pytest.fixture(scope="session")
def huggingface_server(tmp_path_factory):
    """One import of the frameworks serves every process of every job."""
    with fork_server(tmp_path_factory.mktemp("fork"), *PRELOADED, quick_exit=True) as address:
        yield address


@pytest.fixture
def run(tmp_path, huggingface_server, shared):
    """`run(case or command, traps=..., options=..., **rules)` starts a job."""
    with contextlib.ExitStack() as stack:

        def start(what, *, traps=(), options=(), directory=tmp_path, env=(), **settings):
            for action, at, where in traps:
                Journal(directory).arm(action, at, **where)
            if isinstance(what, str):
                options = json.dumps({"shared": str(shared), **dict(options)})
                what = [sys.executable, "-m", "tests.training.integrations.huggingface.train", what, options]
            crew = Crew(directory, huggingface_server, what, env=OFFLINE | dict(env), **NO_RETRIES | settings)
            return stack.enter_context(crew)

        yield start
