import pytest

pytest.register_assert_rewrite("tests.jobs.submission")

pytest_plugins = [
    "tests.support.sandbox",
    "tests.support.crew",
    "tests.support.alone",
    "tests.frameworks.runs",
]


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """In a parallel run, the tests that share something slow to start stay in one process."""
    for item in items:
        if item.get_closest_marker("sandbox"):
            item.add_marker(pytest.mark.xdist_group("sandbox"))
        elif "frameworks_server" in item.fixturenames:
            item.add_marker(pytest.mark.xdist_group("frameworks"))
        else:
            item.add_marker(pytest.mark.xdist_group(item.nodeid.partition("::")[0]))
