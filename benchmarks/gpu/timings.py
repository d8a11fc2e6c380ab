"""A step, a recovery and a save, beside DDP's."""

import contextlib
import itertools
import statistics
import sys
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from benchmarks.crew import Crew
from benchmarks.gpu import terms
from benchmarks.gpu.contenders import Ddp, Seawall
from benchmarks.jobs import ForkServer
from benchmarks.measures import Finish
from benchmarks.peers import Zygote
from benchmarks.scripts.terms import Order

FIRST_SAVES = 2  # They make their buffers, and do not count.

Series = dict[str, list[float]]


def lost_to_saves(finishes: Sequence[Finish], saves: Sequence[float]) -> list[float]:
    """From each save to the next, the time that the steps took beyond as many of their median length."""
    steps = [(after.at, after.at - before.at) for before, after in itertools.pairwise(finishes)]
    spells = ([length for end, length in steps if a < end <= b] for a, b in itertools.pairwise(saves))
    return [sum(lengths) - len(lengths) * statistics.median(lengths) for lengths in spells]


def _steps(crews: dict[str, Crew], trials: int) -> Series:
    series: Series = defaultdict(list)
    for crew in crews.values():
        crew.step_seconds(terms.TIMED_STEPS)
    for _, (name, crew) in itertools.product(range(trials), crews.items()):
        series[name].append(crew.step_seconds(terms.TIMED_STEPS))
    return series


def _regroup(crew: Crew) -> float:
    size, crew.spans = len(crew.workers), []
    crew.send(Order())
    crew.wait_until_parked(size)
    return max(ended for _, _, ended in crew.spans) - min(started for _, started, _ in crew.spans)


def _saves(crew: Crew, trials: int) -> list[float]:
    crew.spans = []
    crew.send(Order(until=sys.maxsize))
    crew.wait(lambda: len(crew.spans) > FIRST_SAVES + trials, "save")
    saves = [started for _, started, _ in crew.spans[FIRST_SAVES:]]
    return lost_to_saves(crew.workers[0].history, saves)


def measure(directory: Path, workers: int, trials: int) -> dict[str, Series]:
    """Returns the samples by section and contender."""
    numbers, samples, server = itertools.count(1), {}, directory / "fork.sock"

    def folder() -> Path:
        (path := directory / str(next(numbers))).mkdir()
        return path

    with (
        contextlib.closing(Zygote(sys.executable, directory / "ddp.log")) as zygote,
        contextlib.closing(ForkServer(server, directory / "fork.log")),
    ):
        for section, size in (("alone", 1), ("step", workers)):
            with (
                contextlib.closing(Seawall(folder(), server, size)) as ours,
                contextlib.closing(Ddp(folder(), zygote, size, "ddp")) as ddp,
            ):
                samples[section] = _steps({"seawall": ours, "ddp": ddp}, trials)
                if size > 1:
                    samples["kill"] = {"seawall": [ours.lose(n % size).seconds for n in range(trials)]}
        with contextlib.closing(Ddp(folder(), zygote, workers - 1, "regrouping")) as floor:
            samples["kill"]["ddp"] = [_regroup(floor) for _ in range(trials + 1)][1:]
        with contextlib.closing(Seawall(folder(), server, 1, terms.SAVE_SECONDS)) as ours:
            samples["save"] = {"seawall": _saves(ours, trials)}
        with contextlib.closing(Ddp(folder(), zygote, 1, "ddp", folder())) as ddp:
            samples["save"]["ddp"] = _saves(ddp, trials)
    return samples
