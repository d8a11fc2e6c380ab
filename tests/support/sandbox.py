"""Fixtures for the sandbox's real servers. Each starts on first use and serves all tests that need it."""

import contextlib

import pytest

from seawall.sandbox.cluster import Sandbox
from seawall.sandbox.servers.store import Store


@pytest.fixture(scope="session")
def s3(tmp_path_factory):
    """An S3 server with the bucket `checkpoints`.

    `s3.env` holds the AWS_* settings. `s3.stop()` and `s3.start()` keep the port, keys and objects.
    """
    store = Store(tmp_path_factory.mktemp("s3"))
    try:
        store.start()
        yield store
    finally:
        store.stop()


@pytest.fixture(scope="session")
def sandboxes():
    """Those that are up, by the name of their fixture."""
    running = {}
    yield running
    _stop(running)


@pytest.fixture(autouse=True)
def no_idle_sandbox(request, sandboxes):
    """An idle control plane still takes CPU time. The tests that need one come first, and then it ends."""
    if not request.node.get_closest_marker("sandbox"):
        assert not {"sandbox", "control_plane"} & set(request.fixturenames), "Mark the test `sandbox`."
        _stop(sandboxes)


def _stop(running):
    with contextlib.ExitStack() as stack:
        while running:
            stack.push(running.popitem()[1])


@pytest.fixture(scope="module")
def control_plane(sandboxes, tmp_path_factory):
    """A `Sandbox` with Seawall's CRD and RBAC, but with no operator, nodes or store.

    `control_plane.kubeconfig` is the administrator's. Pods stay as the test leaves them.
    """
    if "control_plane" not in sandboxes:
        started = Sandbox(tmp_path_factory.mktemp("control-plane")).up(0, operator=False, store=False)
        sandboxes["control_plane"] = started.__enter__()
    return sandboxes["control_plane"]


@pytest.fixture(scope="module")
def sandbox(request, sandboxes, tmp_path_factory):
    """A whole `Sandbox` with five nodes, each with two devices to claim. Pods run in the repository's root.

    The nodes 1, 3 and 5 are in `zone-1`, and 2 and 4 in `zone-2`.
    """
    if "sandbox" not in sandboxes:
        with contextlib.chdir(request.config.rootpath):
            started = Sandbox(tmp_path_factory.mktemp("sandbox")).up(5, zones=2, devices=2)
        sandboxes["sandbox"] = started.__enter__()
    return sandboxes["sandbox"]


@pytest.fixture
def clean_sandbox(sandbox):
    """The same sandbox, with every fault undone and no job or pod, before the test and after it."""
    sandbox.reset()
    yield sandbox
    sandbox.reset()
