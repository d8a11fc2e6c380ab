"""Who writes a save, who mirrors it, and how often a lone replica takes a snapshot."""

import math
from collections import Counter

import pytest

from seawall.protocol.snapshots import Peer
from seawall.reliability.intervals import PRIOR_MTBF_SECONDS
from seawall.training.membership.group import RankInfo
from seawall.training.saving import writers
from seawall.training.saving.pace import SnapshotPace


@pytest.mark.parametrize(
    ("ranks", "leaving", "expected"),
    [
        pytest.param(range(4), (), [0, 1, 2, 3], id="one replica"),
        pytest.param(range(12), (), [0, 5, 10, 3], id="three take turns"),
        pytest.param(range(12), (6,), [0, 9, 2, 11], id="one that will break writes nothing"),
        pytest.param(range(8), (0, 7), [0, 5, 2, 7], id="unless all will"),
        pytest.param([4, 5, 6, 7], (), [4, 5, 6, 7], id="one sync group"),
    ],
)
def test_each_share_has_one_writer_that_holds_it(ranks, leaving, expected):
    assert writers.of_sharded(ranks, 4, leaving) == expected


def test_only_whole_replicas_can_write_a_save_by_themselves():
    assert writers.whole_replicas({7, 1, 2, 6, 3}, 2) == (2, 3, 6, 7)


def members(nodes):
    """Each letter is a pod of two ranks on that node."""
    pods = [RankInfo(f"w{n}", node, Peer("", n, "")) for n, node in enumerate(nodes)]
    return [pod for pod in pods for _ in range(2)]


@pytest.mark.parametrize("nodes", ["ab", "abc", "aabbcc", "abab"])
def test_mirrors_are_on_another_node_and_spread_evenly(nodes):
    ranks = members(nodes)
    mirrors = [writers.mirror_for(rank, ranks, ()) for rank in range(len(ranks))]
    assert all(nodes[mirror.port] != member.node for member, mirror in zip(ranks, mirrors, strict=True))
    assert set(Counter(mirrors).values()) == {2}


@pytest.mark.parametrize(
    ("nodes", "leaving", "pod"),
    [("abc", (2, 3), 2), ("aa", (), 1), ("aab", (4, 5), 1), ("a", (), None), ("ab", (2, 3), None)],
)
def test_a_mirror_is_a_pod_that_stays(nodes, leaving, pod):
    mirror = writers.mirror_for(0, members(nodes), leaving)
    assert (mirror and mirror.port) == pod


@pytest.mark.parametrize(
    ("stalls", "mtbf_seconds", "seconds"),
    [
        pytest.param([9.0], PRIOR_MTBF_SECONDS, 1, id="the first ones measure the cost"),
        pytest.param([9.0, 4.0, 0.1], PRIOR_MTBF_SECONDS, 5, id="a fiftieth of the time"),
        pytest.param([0.1, 0.4, 0.4, 0.4], PRIOR_MTBF_SECONDS, 20, id="it follows the cost"),
        pytest.param([0.5] * 3, 100, 9.5, id="frequent failures shorten it"),
        pytest.param([0.001] * 3, PRIOR_MTBF_SECONDS, 1, id="a second at least"),
    ],
)
def test_the_interval_tunes_itself(stalls, mtbf_seconds, seconds):
    pace = SnapshotPace(None, now=0)
    for stall in stalls:
        pace.note_stall(stall)
    assert pace.interval_seconds(mtbf_seconds, lone=True) == pytest.approx(seconds)
    assert pace.interval_seconds(mtbf_seconds, lone=False) == math.inf


@pytest.mark.parametrize(("fixed_seconds", "due"), [(None, False), (1, True)])
def test_only_an_interval_that_tunes_itself_begins_after_the_mirrors(fixed_seconds, due):
    pace = SnapshotPace(fixed_seconds, now=0)
    pace.note_mirroring(5)
    assert pace.is_due(5.5, PRIOR_MTBF_SECONDS, lone=True) == due
