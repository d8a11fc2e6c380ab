"""The order of play: which contenders a section needs, and how they take turns."""

import contextlib
import functools
import signal
import statistics
import sys
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Protocol, TypeVar

from benchmarks import jobs, peers
from benchmarks.crew import Crew
from benchmarks.environment import peers_python
from benchmarks.measures import Recovery
from benchmarks.scripts.terms import SHORT_WIDTH, WIDTH, WORKERS
from seawall.sandbox.cluster import Sandbox

STEPS_PER_TURN = {"step": 4, "short": 20}
TURNS_PER_TRIAL = 4


class Closable(Protocol):
    def close(self) -> None: ...


C = TypeVar("C", bound=Closable)


def healthy_steps(turns: Mapping[str, Callable[[int], float]], steps: int, trial: int) -> dict[str, float]:
    """A machine's speed drifts within seconds, so one trial has several short turns, there and back."""
    names, seconds = deque(turns), defaultdict(list)
    names.rotate(trial)
    for _ in range(TURNS_PER_TRIAL):
        for name in names:
            seconds[name].append(turns[name](steps))
        names.reverse()
    return {name: statistics.mean(each) for name, each in seconds.items()}


class Trials:
    """Starts each contender when it is first needed, and keeps it until `stack` closes."""

    def __init__(
        self, sections: Collection[str], directory: Path, sandbox: Sandbox, stack: contextlib.ExitStack
    ) -> None:
        self.samples: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
        self._sections, self._directory, self._sandbox, self._stack = sections, directory, sandbox, stack
        self._fork_server = directory / "fork.sock"

    def _keep(self, contender: C) -> C:
        self._stack.callback(contender.close)
        return contender

    @functools.cached_property
    def _zygote(self) -> peers.Zygote:
        python, modules = (
            (peers_python(), ["torchft"]) if needs_torchft(self._sections) else (sys.executable, [])
        )
        return self._keep(peers.Zygote(python, self._directory / "peers.log", *modules))

    @functools.cached_property
    def _warm_fork_server(self) -> Path:
        self._keep(jobs.ForkServer(self._fork_server, self._directory / "fork-server.log"))
        return self._fork_server

    @functools.cached_property
    def _seawall(self) -> jobs.ElasticJob:
        return self._keep(jobs.ElasticJob(self._directory, self._sandbox, self._warm_fork_server, WIDTH))

    @functools.cached_property
    def _torchft(self) -> peers.Torchft:
        return self._keep(peers.Torchft(self._directory, self._zygote, WIDTH))

    @functools.cached_property
    def _floor(self) -> peers.Floor:
        return self._keep(peers.Floor(self._directory, self._zygote))

    @functools.cached_property
    def _plain(self) -> jobs.PlainJob:
        return self._keep(jobs.PlainJob(self._directory, self._sandbox))

    @functools.cached_property
    def _torchrun(self) -> peers.Torchrun:
        return self._keep(peers.Torchrun(self._directory, self._zygote, fork=True))

    @functools.cached_property
    def _cold_torchrun(self) -> peers.Torchrun:
        return self._keep(peers.Torchrun(self._directory, self._zygote, fork=False))

    def run(self, trials: int, after_each: Callable[[str, int], None]) -> None:
        if needs_torchft(self._sections):
            _ = self._zygote  # it imports while Seawall's first pods start
        for section in STEPS_PER_TURN:
            if section in self._sections:
                self._healthy_steps(section, trials, after_each)
        for trial in range(trials if set(self._sections) - set(STEPS_PER_TURN) else 0):
            self._seawall_faults(trial)
            self._other_faults(trial)
            after_each("faults", trial)

    def _healthy_steps(self, section: str, trials: int, after_each: Callable[[str, int], None]) -> None:
        directory = self._directory
        with contextlib.ExitStack() as stack:

            def briefly(crew: Crew) -> Crew:
                return stack.enter_context(contextlib.closing(crew))

            crews: dict[str, Crew]
            if section == "step":
                crews = {"seawall": self._seawall, "torchft": self._torchft}
                crews["ddp"] = briefly(peers.Ddp(directory, self._zygote, WIDTH))
            else:
                job = jobs.ElasticJob(directory, self._sandbox, self._warm_fork_server, SHORT_WIDTH)
                crews = {"seawall": briefly(job)}
                crews["torchft"] = briefly(peers.Torchft(directory, self._zygote, SHORT_WIDTH))
                crews["ddp"] = briefly(peers.Ddp(directory, self._zygote, SHORT_WIDTH))
            turns = {name: crew.step_seconds for name, crew in crews.items()}
            turns["seawall, one vote"] = functools.partial(turns["seawall"], one_vote=True)
            for trial in range(trials):
                for name, seconds in healthy_steps(turns, STEPS_PER_TURN[section], trial).items():
                    self.samples[section][name].append(seconds)
                after_each(section, trial)

    def _note(self, section: str, name: str, recovery: Recovery, rank: int | None = None) -> None:
        if section in self._sections:
            samples = self.samples[section]
            samples[name].append(recovery.seconds)
            samples[f"{name}, steps lost"].append(recovery.lost_steps)
            if rank is not None:
                samples[f"{name}, {'other ranks' if rank else 'rank 0'}"].append(recovery.seconds)

    def _seawall_faults(self, trial: int) -> None:
        """The join after the trial's first loss is timed. The last loss may leave the job a worker short."""
        wanted, join = self._sections, "join" in self._sections

        def refill() -> None:
            nonlocal join
            if join:
                self.samples["join"]["seawall"].append(self._seawall.join()[0])
            else:
                self._seawall.refill()
            join = False

        ranks = (0, 1 + trial % (WORKERS - 1))
        for rank in (ranks[::-1] if trial % 2 else ranks) if "kill" in wanted else ():
            self._note("kill", "seawall", self._seawall.lose(rank, signal.SIGKILL), rank)
            refill()
        if "frozen" in wanted:
            self._note("frozen", "seawall", self._seawall.lose(trial % WORKERS, signal.SIGSTOP))
            self.samples["frozen"]["timeout"].append(jobs.WORKER_TIMEOUT_SECONDS)
            refill()
        if "notice" in wanted or join:
            pause, ordinary = self._seawall.preempt(trial % WORKERS)
            if "notice" in wanted:
                self.samples["notice"]["seawall"].append(pause)
                self.samples["notice"]["one step"].append(ordinary)
            if join or "kill" not in wanted:
                refill()

    def _other_faults(self, trial: int) -> None:
        wanted, rank = set(self._sections), 0 if trial % 2 else 1 + trial // 2 % (WORKERS - 1)
        if "kill" in wanted:
            self._note("kill", "torchft", self._torchft.kill(rank), rank)
        if wanted & {"kill", "join"}:
            floor = self._floor.trial()
            for section, name, task in (
                ("kill", "floor", "regroup"),
                ("join", "broadcast", "broadcast"),
                ("join", "send", "send"),
            ):
                if section in wanted:
                    self.samples[section][name].append(floor[task])
        if "kill" in wanted:
            self._note("kill", "torchrun", self._torchrun.kill_worker(rank), rank)
            self._seawall.refill()  # nothing is timed now, and torchrun's rendezvous mostly sleeps
            self._torchrun.assemble()
        if "plain" in wanted:
            self._note("plain", "torchrun", self._torchrun.kill_trainer(rank))
            self._note("plain", "seawall", self._plain.kill_trainer(rank))
        if "cold" in wanted:
            self._note("cold", "worker", self._cold_torchrun.kill_worker(rank))
            self._cold_torchrun.assemble()
            self._note("cold", "trainer", self._cold_torchrun.kill_trainer(rank))


def needs_torchft(sections: Collection[str]) -> bool:
    return bool({"kill", "step", "short"} & set(sections))
