"""Gives a slow rank a smaller share of the global batch. All ranks feed it the same tallies, and so agree."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import median

EVEN = 1000
SAMPLE_EVERY_STEPS = 4
WINDOW_SECONDS = 0.5  # of the slowest rank's work, before a comparison is made
WINDOWS_TO_ACT = 3
SLOW = 1.5  # times the others' cost per sample
REPORTED_SLOWDOWN = 2.0
REPORT_AFTER_SECONDS = 5.0
CAUGHT_UP = 1.25
WORTHWHILE_SECONDS = 0.005  # A smaller lag in a step is noise, or overhead that no share removes.


@dataclass(frozen=True)
class Verdict:
    rank: int
    slowdown: float
    cured: bool = False
    is_new: bool = field(default=False, compare=False)  # The rank was not known to be slow.


class Balance:
    def __init__(self, size: int) -> None:
        self.weights = (EVEN,) * size
        self._seconds, self._samples, self._steps = [0.0] * size, [0.0] * size, 0
        self._slowdowns: dict[int, list[float]] = {}  # by rank, in each window in a row at even shares
        self._slow_seconds: dict[int, float] = {}
        self._reported: set[int] = set()

    def observe(self, work: Sequence[tuple[float, float]], steps: int = SAMPLE_EVERY_STEPS) -> list[Verdict]:
        """`work` is each rank's seconds and samples over the last `steps` steps."""
        self._steps += steps
        for rank, (its_seconds, its_samples) in enumerate(work):
            self._seconds[rank] += its_seconds
            self._samples[rank] += its_samples
        if max(self._seconds) < WINDOW_SECONDS:
            return []
        seconds, samples, steps = self._seconds, self._samples, self._steps
        self._seconds, self._samples, self._steps = [0.0] * len(work), [0.0] * len(work), 0
        costs = {rank: seconds[rank] / count for rank, count in enumerate(samples) if count and seconds[rank]}
        if len(costs) < 2:
            return []
        typical = median(sorted(costs.values())[:-1])
        slowdowns = {rank: cost / typical for rank, cost in costs.items()}
        for rank, slowdown in slowdowns.items():
            if self.weights[rank] == EVEN:
                lag = (costs[rank] - typical) * samples[rank] / steps
                slow = slowdown >= SLOW and lag >= WORTHWHILE_SECONDS
                self._slowdowns[rank] = [*self._slowdowns.get(rank, ()), slowdown] if slow else []
        return self._rebalance(slowdowns, max(seconds))

    def _rebalance(self, slowdowns: dict[int, float], window_seconds: float) -> list[Verdict]:
        weights, verdicts = list(self.weights), []
        for rank, slowdown in slowdowns.items():
            history = self._slowdowns.get(rank, [])
            if len(history) < WINDOWS_TO_ACT:
                continue
            # A small share looks slower than it is, through fixed costs. So blame goes by the even shares.
            evidence = min(history)
            if slowdown < CAUGHT_UP:
                weights[rank], self._slowdowns[rank], self._slow_seconds[rank] = EVEN, [], 0
                verdicts += [Verdict(rank, evidence, cured=True)] * (rank in self._reported)
                self._reported.discard(rank)
                continue
            earned = max(EVEN // 20, round(EVEN / slowdown))
            # Halfway there, so that one noisy window does not throw the shares about.
            weights[rank] = earned if weights[rank] == EVEN else (weights[rank] + earned) // 2
            very_slow = slowdown >= REPORTED_SLOWDOWN
            slow_seconds = self._slow_seconds.get(rank, 0) + window_seconds if very_slow else 0
            self._slow_seconds[rank] = slow_seconds % REPORT_AFTER_SECONDS
            if evidence >= REPORTED_SLOWDOWN and slow_seconds >= REPORT_AFTER_SECONDS:
                verdicts.append(Verdict(rank, evidence, is_new=rank not in self._reported))
                self._reported.add(rank)
        self.weights = tuple(weights)
        return verdicts
