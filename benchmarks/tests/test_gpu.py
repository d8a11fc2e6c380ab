import itertools

import pytest

from benchmarks.gpu import suite, timings
from benchmarks.measures import Finish

JUNIT = """<testsuites><testsuite>
<testcase classname="tests.gpu.test_chaos" name="a">
  <properties><property name="Chaos" value="25 faults"/></properties>
</testcase>
<testcase classname="tests.gpu.test_chaos" name="b"><failure/></testcase>
<testcase classname="tests.gpu.test_sync" name="c"><skipped/></testcase>
<testcase classname="" name="tests.gpu.test_lightning"><error message="collection failure"/></testcase>
</testsuite></testsuites>"""


def test_a_module_that_cannot_be_imported_counts_as_failed():
    assert suite.summary(JUNIT) == {
        "outcomes": {
            "test_chaos": {"passed": 1, "failed": 1},
            "test_lightning": {"failed": 1},
            "test_sync": {"skipped": 1},
        },
        "figures": {"Chaos": "25 faults"},
    }


def test_a_save_costs_its_stall_and_the_steps_that_it_slows():
    ends = list(itertools.accumulate([0, 5, 2, 1, 1, 1, 3, 1, 1]))
    finishes = [Finish(step, at, 0, 1) for step, at in enumerate(ends)]
    assert timings.lost_to_saves(finishes, [0.1, 10.1, 15.1]) == pytest.approx([5, 2])
