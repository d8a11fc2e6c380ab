"""A wild gradient is computed again before it commits."""

import json
import random
import sys

import pytest

from seawall.protocol import wire
from seawall.protocol.terms import Action, Cause
from seawall.training.health.screen import Screen, ScreenBallot
from tests.support import model, outliers, replicas
from tests.support.crew import NO_RETRIES, script


def run_step(screens, gradient):
    """Plays one step of the protocol. `gradient(worker, share, attempt)` is the norm that a worker finds.

    Returns the norms that were committed, the workers that were blamed, and the number of attempts.
    """
    size, blamed = len(screens), []
    for screen in screens:
        screen.begin_call(0)
    for attempt in range(100):
        tally, norms = ScreenBallot(), {}
        for worker, screen in enumerate(screens):
            ballot, share = ScreenBallot(), (worker + screen.turn((0, 0))) % size
            norms[share] = gradient(worker, share, attempt)
            screen.fill(ballot, norms[share], share, worker, f"w{worker}")
            tally.merge(json.loads(wire.to_json(ballot.to_plain())))
        first, *others = (screen.rule(tally, replicas=size) for screen in screens)
        assert all(each == first for each in others)
        if first is None:
            return [norms[share] for share in range(size)], blamed, attempt + 1
        blamed += {each.rank for each in first.wrong}
    raise AssertionError("the step never ends")


def warmed_up(size):
    screens = [Screen() for _ in range(size)]
    assert run_step(screens, lambda *_: 1.0) == ([1.0] * size, [], 1)
    return screens


@pytest.mark.parametrize("size", [1, 2, 3, 8])
def test_one_wrong_result_is_blamed_on_its_worker_and_never_committed(size):
    for culprit in range(size):
        found = run_step(warmed_up(size), lambda w, _, n, at=(culprit, 0): 1000.0 if (w, n) == at else 1.0)
        assert found[:2] == ([1.0] * size, [culprit])


def test_the_first_step_is_screened_by_the_other_workers():
    screens = [Screen() for _ in range(3)]
    assert run_step(screens, lambda worker, _, n: 1000.0 if (worker, n) == (2, 0) else 1.0)[1] == [2]


@pytest.mark.parametrize("size", [2, 3, 8])
@pytest.mark.parametrize("varies", [False, True])
def test_a_worker_that_is_always_wrong_is_blamed_again_and_nobody_else_is(size, varies):
    found = run_step(warmed_up(size), lambda worker, _, n: 1000.0 * (1 + n * varies) if worker == 1 else 1.0)
    assert set(found[1]) == {1}
    assert len(found[1]) > 1


@pytest.mark.parametrize("size", [1, 2, 3, 8])
def test_an_outlier_in_the_data_is_committed_after_one_more_attempt(size):
    assert run_step(warmed_up(size), lambda _, share, __: 1.0 if share else 1e4) == (
        [1e4, *[1.0] * (size - 1)],
        [],
        2,
    )


def test_a_worker_that_errs_while_it_checks_an_outlier_is_the_one_that_is_blamed():
    def gradient(worker, share, attempt):
        return 1.0 if share else 1e7 if attempt == 1 else 1e4

    assert run_step(warmed_up(3), gradient)[:2] == ([1e4, 1.0, 1.0], [2])


@pytest.mark.parametrize("seed", range(3))
def test_heavy_tails_blame_nobody_cost_few_attempts_and_do_not_hide_a_fault(seed):
    draw, screens, attempts = random.Random(seed), warmed_up(4), 0
    for _ in range(500):
        norms = [draw.lognormvariate(0, 1) * (1000 if draw.random() < 0.005 else 1) for _ in screens]
        committed, blamed, count = run_step(screens, lambda _, share, __, norms=norms: norms[share])
        assert (committed, blamed) == (norms, [])
        attempts += count
    assert attempts < 525
    assert run_step(screens, lambda worker, _, n: 1000.0 if (worker, n) == (1, 0) else 1.0)[1] == [1]


def verdicts(job):
    return [(each.cause, each.pod, each.action) for each in job.incidents.values()]


def test_a_gradient_that_is_1000_times_too_large_leaves_the_plain_weights_and_one_incident(crew):
    crew.journal.arm("skew", "loss", step=4, rank=1, factor=1000)
    job = crew(script(steps=6, note_samples=True), min_workers=3, max_workers=3, **NO_RETRIES)
    job.assert_exact(job.result())
    pod = job.journal.entries("trap")[0]["pod"]
    assert verdicts(job) == [(Cause.CORRUPTION, pod, Action.RETRY)]
    share = job.journal.entries("samples", step=4, pod=pod)[0]["indices"]
    assert len({each["pod"] for each in job.journal.entries("samples", step=4, indices=share)}) == 3


@pytest.mark.long
def test_a_node_whose_gradients_are_always_wild_is_replaced(crew):
    job = crew(script(pause=0.02), min_workers=2, max_workers=3)
    job.trains(3)
    job.journal.arm("skew", "loss", pod=(pod := job.active[1]), factor=1000, always=True, quiet=True)
    job.until(lambda: (Cause.CORRUPTION, pod, Action.REPLACE) in verdicts(job), "a new pod")
    job.trains(3)
    job.assert_exact(job.finish())
    assert {each[:2] for each in verdicts(job)} == {(Cause.CORRUPTION, pod)}


@pytest.mark.long
def test_a_wild_gradient_of_a_sharded_replica_is_computed_again_by_another(crew):
    crew.journal.arm("skew", "loss", step=4, rank=3, factor=1000)
    job = crew(replicas.sharded("fsdp", steps=6), **replicas.sizes("fsdp") | {"min_workers": 4})
    replicas.assert_exact(job.result())
    assert verdicts(job) == [(Cause.CORRUPTION, None, Action.RETRY)]


@pytest.mark.long
@pytest.mark.timeout(1000)
def test_ten_minutes_with_outliers_in_the_data_raise_no_incident(crew):
    job = crew([sys.executable, "-m", "tests.support.outliers", "600"], min_workers=3, max_workers=3)
    assert job.outcome(900).succeeded, job.describe()
    result = job.result()
    assert job.causes == []
    repeats = job.log("w1").count("far larger than is usual")
    distance = model.distance(result["weights"], outliers.reference(result["steps"]))
    print(
        f"{result['steps']} steps, {repeats} retries for a wild gradient, {distance:.1e} from the plain loop"
    )
    assert repeats
    assert distance < model.TOLERANCE
