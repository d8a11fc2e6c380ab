import itertools
import math
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from seawall.reliability import intervals, planning, traces
from seawall.reliability.ledger import Use
from seawall.reliability.simulator import Job, Strategy, compare, simulate

HOUR = 3600
FREE = Job(4, 4, save_seconds=0, restart_seconds=0, detection_seconds=0, regroup_seconds=0)
SMALL = Job(
    1, 2, save_seconds=10, restart_seconds=60, detection_seconds=5, regroup_seconds=2, interval_seconds=500
)


def failures(mtbf, *, count=5000, nodes=4, replace_seconds=0):
    return traces.at_random(
        nodes, node_mtbf_seconds=mtbf * nodes, replace_seconds=replace_seconds, seconds=mtbf * count, seed=1
    )


@pytest.mark.parametrize("interval", [600, 1138, 2400])
def test_rare_failures_waste_what_young_says(interval):
    job = replace(FREE, save_seconds=30, interval_seconds=interval)
    result = simulate(Strategy.CHECKPOINT_RESTART, job, failures(6 * HOUR))
    assert 1 - result.goodput == pytest.approx(intervals.waste(30, 6 * HOUR, interval), rel=0.07)


@pytest.mark.parametrize("strategy", [Strategy.CHECKPOINT_RESTART, Strategy.ELASTIC_RESTART])
@pytest.mark.parametrize(("save", "mtbf", "restart", "interval"), [(60, HOUR, 60, 663), (60, 600, 120, 300)])
def test_at_any_rate_goodput_is_the_exact_form(strategy, save, mtbf, restart, interval):
    job = replace(FREE, save_seconds=save, restart_seconds=restart, interval_seconds=interval)
    result = simulate(strategy, job, failures(mtbf))
    assert result.goodput == pytest.approx(planning.goodput(save, mtbf, restart, interval), abs=0.01)


def test_regrouping_costs_only_its_pauses():
    result = simulate(
        Strategy.SEAWALL, replace(FREE, regroup_seconds=20, detection_seconds=10), failures(300)
    )
    assert result.goodput == pytest.approx(math.exp(-30 / 300), abs=0.005)
    assert result.rollbacks == result.seconds[Use.REDONE_WORK] == 0


@pytest.mark.parametrize(("nodes", "chance"), [(10, 0.095618), (100, 0.633968), (1000, 0.999957)])
def test_the_share_of_hours_with_a_failure(nodes, chance):
    hours, node_mtbf = 100_000 // nodes * 4, planning.mtbf_of_chance(0.01, HOUR)
    trace = traces.at_random(
        nodes, node_mtbf_seconds=node_mtbf, replace_seconds=0, seconds=hours * HOUR, seed=1
    )
    struck = {change.seconds // HOUR for change in trace.changes if change.removed}
    assert len(struck) / hours == pytest.approx(chance, abs=3 * math.sqrt(chance * (1 - chance) / hours))


@pytest.mark.parametrize("spares", [0, 1, 2])
def test_spares_cover_what_the_planner_says(spares):
    trace = failures(1000, nodes=4 + spares, replace_seconds=600)
    waiting = simulate(Strategy.CHECKPOINT_RESTART, FREE, trace).seconds[Use.WAITING_FOR_CAPACITY]
    expected = planning.time_at_full_size(4, spares, 1000 * (4 + spares), 600)
    assert 1 - waiting / trace.seconds == pytest.approx(expected, abs=0.01)


@pytest.mark.parametrize(
    ("strategy", "work", "seconds"),
    [
        (
            Strategy.CHECKPOINT_RESTART,
            2 * 540,
            {"redone_work": 230, "waiting_for_capacity": 95, "recovery": 60},
        ),
        (Strategy.ELASTIC_RESTART, 2 * 500 + 35 + 2 * 30, {"redone_work": 230, "recovery": 120}),
        (Strategy.SEAWALL, 2 * 730 + 153 + 2 * 38, {"redone_work": 0, "recovery": 4}),
    ],
)
def test_one_loss_and_one_return_worked_by_hand(strategy, work, seconds):
    trace = traces.parse("0,add,a\n0,add,b\n800000,remove,b\n900000,add,c").lasting(1000)
    result = simulate(strategy, SMALL, trace)
    assert result.work == pytest.approx(work)
    assert {use: result.seconds[use] for use in seconds} == pytest.approx(seconds)


def test_seawall_goes_back_to_its_checkpoint_when_no_worker_survives():
    trace = traces.parse("0,add,a\n800000,remove,a\n800000,add,b").lasting(1000)
    result = simulate(Strategy.SEAWALL, SMALL, trace)
    assert (result.rollbacks, result.seconds[Use.REDONE_WORK], result.work) == (1, 230, 500 + 135)


@settings(derandomize=True, deadline=None, max_examples=50)
@given(
    st.integers(1, 6),
    st.lists(st.sampled_from([0, 0.1, 7, 300]), min_size=5, max_size=5),
    st.sampled_from([None, 0.3, 100]),
    st.integers(),
)
def test_every_second_is_counted_and_no_work_is_invented(fewest, costs, interval, seed):
    trace = traces.at_random(6, node_mtbf_seconds=900, replace_seconds=costs[0], seconds=HOUR, seed=seed)
    sizes = [*trace.sizes(), (HOUR, 0)]
    offered = sum(size * (end - start) for (start, size), (end, _) in itertools.pairwise(sizes))
    for result in compare(Job(fewest, 6, *costs[1:], interval), trace):
        assert sum(result.seconds.values()) == pytest.approx(HOUR)
        assert 0 <= result.work <= offered + 1e-6
