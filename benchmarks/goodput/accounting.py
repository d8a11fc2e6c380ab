"""From the steps that a contender finished in a round to its goodput. No I/O."""

from collections.abc import Sequence
from typing import NamedTuple

from benchmarks import measures
from benchmarks.measures import Finish
from benchmarks.scripts.terms import BATCH_SIZE, WORKERS

ROUND_SECONDS = 15  # A round has one kill.
ABSENCE_SECONDS = 5


class Turn(NamedTuple):
    """What was seen of one contender in one round. It runs from the end of `first` to that of `last`."""

    finishes: Sequence[Finish]  # of all its workers, those that died included
    first: Finish
    last: Finish
    killed_at: float
    returned_at: float


class Stock(NamedTuple):
    """The seconds that a step takes without fault tolerance."""

    full: float
    short: float  # with one worker fewer


class Round(NamedTuple):
    seconds: float
    steps: int  # that were kept
    samples: float  # in those steps
    capacity: float  # the samples that the live workers could have trained
    kill_seconds: float  # from the kill to the next finished step
    return_seconds: float  # from the return to the first finished step of all workers
    healthy_step_seconds: float | None  # None if the round ended before there was such a step
    stock_step_seconds: float
    stock_short_step_seconds: float


def kept_samples(turn: Turn, *, drops: bool) -> float:
    """A step that was done twice counts once. With `drops`, a lost worker's share of it is not trained."""
    steps = measures.timeline([turn.finishes])
    kept = [each for each in steps if turn.first.step < each.step <= turn.last.step]
    return sum(BATCH_SIZE * (each.size / WORKERS if drops else 1) for each in kept)


def _whole_again(turn: Turn) -> Finish:
    after = (each for each in turn.finishes if each.at > turn.returned_at and each.size == WORKERS)
    return min(after, key=lambda each: each.at)


def capacity(turn: Turn, stock: Stock) -> float:
    """Where workers share cores, fewer can be faster. Leaving the one that returned outside must not pay."""
    whole_at = _whole_again(turn).at
    late = (each.at for each in turn.finishes if turn.returned_at < each.at < whole_at)
    short_until = max(late, default=turn.returned_at) if stock.short < stock.full else turn.returned_at
    short_seconds = short_until - turn.killed_at
    full_seconds = turn.last.at - turn.first.at - short_seconds
    return BATCH_SIZE * (full_seconds / stock.full + short_seconds / stock.short)


def _healthy_step_seconds(turn: Turn) -> float | None:
    settled = _whole_again(turn).step + measures.STEPS_AROUND_A_CHANGE
    steps = [each for each in turn.finishes if each.at > turn.returned_at and each.step >= settled]
    return measures.step_seconds([steps]) if settled < turn.last.step else None


def _kill_seconds(turn: Turn) -> float:
    """A step that the victim had already contributed to may end after the kill, and is no recovery."""
    whole_at = _whole_again(turn).at
    short = (each.at for each in turn.finishes if each.at > turn.killed_at and each.size < WORKERS)
    return min([whole_at, *short]) - turn.killed_at


def settle(turn: Turn, before: Stock, after: Stock, *, drops: bool) -> Round:
    """The machine's speed drifts, so the turn is held against the stock steps on both sides of it."""
    stock = Stock((before.full + after.full) / 2, (before.short + after.short) / 2)
    return Round(
        turn.last.at - turn.first.at,
        turn.last.step - turn.first.step,
        kept_samples(turn, drops=drops),
        capacity(turn, stock),
        _kill_seconds(turn),
        _whole_again(turn).at - turn.returned_at,
        _healthy_step_seconds(turn),
        *stock,
    )


def goodput(rounds: Sequence[Round]) -> float:
    return sum(each.samples for each in rounds) / sum(each.capacity for each in rounds)


def goodput_in_steps(rounds: Sequence[Round]) -> float:
    """As if every step that was kept had trained the whole batch."""
    return goodput([each._replace(samples=each.steps * BATCH_SIZE) for each in rounds])
