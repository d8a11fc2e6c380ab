"""Fixtures for the sandbox's real servers. Each starts on first use and serves the whole test run."""

import pytest

from seawall.sandbox.store import Store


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
