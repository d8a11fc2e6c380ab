import functools

import pytest

from tests.jobs.submission import Submission


@pytest.fixture
def real_job(clean_sandbox, tmp_path):
    """`real_job(command, **spec).apply()`. Each pod imports torch for itself, as on a cluster."""
    return functools.partial(Submission, clean_sandbox, tmp_path)


@pytest.fixture
def warm_job(real_job, shared_fork_server):
    """Trainers start at once, from one fork server. They die with their pod, but no freeze reaches them."""
    return functools.partial(real_job, fork_server=shared_fork_server)


@pytest.fixture
def plain_job(real_job):
    """For scripts that need no torch."""
    return functools.partial(real_job, fork_server="0", checkpoint=None)
