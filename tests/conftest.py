import gc
import os

import pytest

# The models are tiny, and an OpenMP thread spins while it waits for one that has no core.
os.environ.setdefault("OMP_NUM_THREADS", "1")

pytest.register_assert_rewrite("tests.jobs.submission")

pytest_plugins = [
    "tests.support.sandbox",
    "tests.support.crew",
    "tests.support.alone",
    "tests.support.runs",
]

# Tests on a sandbox mostly wait for Kubernetes, so two sandboxes serve them side by side.
ON_THE_SECOND_SANDBOX = ("tests/jobs/", "tests/telemetry/")
FORK_SERVERS = ("examples_server", "huggingface_server", "lightning_server")


def pytest_configure(config):
    """xdist would begin with the groups that have most tests, and so end with the slowest single ones."""
    config.option.loadscopereorder = False


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """What is imported stays, so searching it for garbage would only take time."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.enable()


@pytest.fixture(scope="module", autouse=True)
def small_heap():
    """Each job searches the heap for what it does not track, so earlier modules' objects are set aside."""
    gc.collect()
    gc.freeze()


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """In a parallel run, the tests that share something slow to start stay in one process.

    Those on a sandbox take longest, so they go first.
    """
    items.sort(key=lambda item: not item.get_closest_marker("sandbox"))
    for item in items:
        if item.get_closest_marker("sandbox"):
            second = item.nodeid.startswith(ON_THE_SECOND_SANDBOX)
            item.add_marker(pytest.mark.xdist_group("sandbox-2" if second else "sandbox-1"))
        elif servers := [name for name in FORK_SERVERS if name in item.fixturenames]:
            item.add_marker(pytest.mark.xdist_group(servers[0]))
        else:
            item.add_marker(pytest.mark.xdist_group(item.nodeid.partition("::")[0]))
