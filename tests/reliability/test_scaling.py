import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from seawall.reliability import scaling, traces
from seawall.reliability.traces import Change, Trace

EIGHT = Trace(
    (
        Change(0, added=tuple(range(8))),
        Change(10, removed=(0,)),
        Change(20, removed=(7, 6, 5)),
        Change(30, added=(8, 9)),
    ),
    40,
)
random_traces = st.builds(
    traces.at_random,
    st.integers(1, 12),
    node_mtbf_seconds=st.just(300),
    replace_seconds=st.sampled_from([0, 50, 1000]),
    seconds=st.just(1000),
    seed=st.integers(),
)
seeded = settings(derandomize=True, deadline=None, max_examples=40)


def size_at(trace, seconds):
    return [size for at, size in trace.sizes() if at <= seconds][-1]


def test_a_window_begins_with_the_nodes_of_its_moment():
    assert scaling.window(EIGHT, 10, 25) == Trace(
        (Change(0, added=(1, 2, 3, 4, 5, 6, 7)), Change(10, removed=(7, 6, 5))), 15
    )
    assert scaling.window(EIGHT, 0, 40) == EIGHT


def test_stretching_moves_only_the_times():
    short = scaling.stretched(EIGHT, 4)
    assert (list(short.sizes()), short.seconds) == ([(0, 8), (1, 7), (2, 4), (3, 6)], 4)


def test_on_half_the_nodes_a_small_loss_vanishes_and_the_youngest_still_go():
    assert scaling.resized(EIGHT, 4) == Trace(
        (Change(0, added=(0, 1, 2, 3)), Change(20, removed=(3, 2)), Change(30, added=(4,))), 40
    )


@pytest.mark.parametrize("nodes", [4, 16, 32])
def test_nodes_that_are_replaced_at_once_fail_as_often_at_any_size(nodes):
    trace = traces.at_random(16, node_mtbf_seconds=100, replace_seconds=0, seconds=2000, seed=1)
    assert scaling.resized(trace, nodes).removals == pytest.approx(trace.removals * nodes / 16, abs=0.5)


@seeded
@given(random_traces)
def test_at_its_own_size_a_trace_is_unchanged(trace):
    assert scaling.resized(trace, trace.peak) == trace


@seeded
@given(random_traces, st.integers(1, 30))
def test_a_resized_trace_follows_the_sizes_and_removes_only_nodes_that_it_has(trace, nodes):
    resized, present = scaling.resized(trace, nodes), set()
    assert resized.peak == nodes
    for seconds, size in trace.sizes():
        assert size_at(resized, seconds) == pytest.approx(size * nodes / trace.peak, abs=0.5)
    for change in resized.changes:
        assert present >= set(change.removed)
        present = present - set(change.removed) | set(change.added)
