import pytest

from benchmarks import report
from benchmarks.goodput import accounting, figures
from benchmarks.goodput.accounting import Round, Stock, Turn
from benchmarks.measures import Finish
from benchmarks.scripts.terms import BATCH_SIZE

SLOWER_WITH_THREE, FASTER_WITH_THREE = Stock(full=1, short=1.25), Stock(full=1, short=0.5)


def stretch(first_step, first_at, count, seconds, size):
    """Steps at an even pace, as each of `size` workers reports them."""
    return [
        Finish(first_step + n, first_at + n * seconds, r, size) for n in range(count) for r in range(size)
    ]


def turn(*stretches):
    """It begins when step 10 ends at 0 s. A worker is killed at 2 s, and returns at 7 s."""
    finishes = [each for arguments in ((10, 0, 3, 1, 4), *stretches) for each in stretch(*arguments)]
    return Turn(finishes, finishes[0], finishes[-1], killed_at=2, returned_at=7)


def settle(played, stock=SLOWER_WITH_THREE, drops=False):
    return accounting.settle(played, stock, stock, drops=drops)


FLAWLESS = turn((13, 3.25, 4, 1.25, 3), (17, 8, 8, 1, 4))


@pytest.mark.parametrize(
    ("played", "drops", "expected"),
    [
        pytest.param(FLAWLESS, False, 1, id="the stock pace at each size is all there is"),
        pytest.param(FLAWLESS, True, 13 / 14, id="dropped shares are not trained"),
        pytest.param(turn((13, 4.5, 3, 1.25, 3), (16, 9, 7, 1, 4)), False, 12 / 14, id="pauses"),
        pytest.param(turn((12, 9, 7, 1, 4)), False, 8 / 14, id="a step that is done twice counts once"),
        pytest.param(turn((8, 9, 7, 1, 4)), False, 4 / 14, id="so does one of an earlier round"),
    ],
)
def test_goodput(played, drops, expected):
    assert accounting.goodput([settle(played, drops=drops)]) == pytest.approx(expected)


def test_a_late_return_does_not_pay_where_fewer_workers_are_faster():
    late = turn((13, 2.5, 20, 0.5, 3), (33, 13, 3, 1, 4))
    assert accounting.goodput([settle(late, FASTER_WITH_THREE)]) == pytest.approx(1)


def test_a_late_return_costs_where_fewer_workers_are_slower():
    late = turn((13, 3.25, 8, 1.25, 3), (21, 13, 3, 1, 4))
    assert accounting.goodput([settle(late)]) == pytest.approx(13 / 14)


def test_a_turn_is_held_against_the_stock_steps_on_both_sides():
    settled = accounting.settle(FLAWLESS, Stock(0.5, 1), Stock(1.5, 1.5), drops=False)
    assert settled == Round(15, 14, 14 * BATCH_SIZE, 14 * BATCH_SIZE, 1.25, 1, 1, *SLOWER_WITH_THREE)


def test_a_step_that_the_victim_had_finished_is_no_recovery():
    assert settle(turn((13, 2.1, 1, 1, 4), (14, 5, 1, 1, 3), (15, 15, 1, 1, 4))).kill_seconds == 3


def test_rounds_weigh_by_their_capacity():
    flawless = settle(FLAWLESS)
    idle = flawless._replace(samples=0, capacity=3 * flawless.capacity)
    assert accounting.goodput([flawless, idle]) == 0.25


def test_publishing_fills_the_page_and_can_be_repeated(tmp_path):
    page, image = tmp_path / "page.md", tmp_path / "chart.svg"
    page.write_text(report.PAGE.read_text())
    section = {
        "machine": "2 cores",
        "date": "2000-01-01",
        "busy_percent_before": 0,
        "short_size": 3,
        "stalls": ["torchft"],
        "rounds": {
            name: [settle(FLAWLESS, drops=name != "seawall")._asdict()] for name in ("seawall", "torchft")
        },
        "ends": {"seawall": {"step": 2400, "distance": 4.2e-7}, "stock": {"step": 9, "distance": 0.081}},
    }
    results = {"sections": {"replicated": section}}
    figures.publish(results, page=page, image=image)
    text, drawing = page.read_text(), image.read_bytes()
    for expected in ("| 92.9% ", "| 2,400 ", "| 4e-7 ", "| 0.081 ", "would have 100.0%", "torchft stalled"):
        assert expected in text
    assert [(each.measured, each.met) for each in figures.verdicts(results)] == [
        ("100.0%", True),
        ("1.08", True),
    ]
    figures.publish(results, page=page, image=image)
    assert (page.read_text(), image.read_bytes()) == (text, drawing)
