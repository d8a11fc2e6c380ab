"""The order of play: which contenders a section needs, and how they take turns."""

import contextlib
import random
import signal
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from pathlib import Path

from benchmarks import jobs, peers
from benchmarks.measures import Recovery
from benchmarks.scripts.terms import WORKERS
from benchmarks.sharded import contenders
from benchmarks.trials import STEPS_PER_TURN, C, healthy_steps
from seawall.sandbox.cluster import Sandbox

SEED = 0
SCREEN_STEPS = {"layers": 3, "gpt": 10}


def phases(count: int) -> list[float]:
    """Returns seeded moments from 0 to 1, one in each equal part, so that a few trials cover an interval."""
    chance = random.Random(SEED)
    return chance.sample([(part + chance.random()) / count for part in range(count)], count)


class Trials:
    def __init__(
        self,
        directory: Path,
        sandbox: Sandbox,
        fork_server: Path,
        zygote: peers.Zygote,
        width: int,
        turns: Callable[[str], Iterator[int]],
    ) -> None:
        """`turns` yields the numbers of a section's trials."""
        self.samples: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
        self._job, self._peer = (directory, sandbox, fork_server), (directory, zygote, width)
        self._width, self._turns, self._stack = width, turns, contextlib.ExitStack()

    def _keep(self, contender: C) -> C:
        self._stack.callback(contender.close)
        return contender

    def run(self, sections: Collection[str], count: int) -> None:
        for model in SCREEN_STEPS if "screen" in sections else ():
            with self._stack:
                self._screen(model)
        if {"step", "kill", "memory"} & set(sections):
            with self._stack:
                self._replicas(sections)
        if "lone" in sections:
            with self._stack:
                self._lone(phases(count))

    def _screen(self, model: str) -> None:
        job = self._keep(contenders.ScreenedJob(*self._job, 0 if model == "gpt" else self._width, "screened"))
        job.cpu_seconds(SCREEN_STEPS[model])  # The first steps also page their memory in.
        for _ in self._turns("screen"):
            screen, step = job.cpu_seconds(SCREEN_STEPS[model])
            self.samples["screen"][f"{model}, screen"].append(screen)
            self.samples["screen"][f"{model}, step"].append(step)

    def _replicas(self, sections: Collection[str]) -> None:
        job = self._keep(contenders.ShardedJob(*self._job, self._width, "sharded"))
        if "memory" in sections:
            job.step_seconds(4)
            self.samples["memory"]["training"] += [worker.figures["training"] for worker in job.workers]
        if "step" in sections:
            with contextlib.closing(contenders.Hsdp(*self._peer)) as hsdp:
                for trial in self._turns("step"):
                    turns = {"seawall": job.step_seconds, "hsdp": hsdp.step_seconds}
                    for name, seconds in healthy_steps(turns, STEPS_PER_TURN["step"], trial).items():
                        self.samples["step"][name].append(seconds)
        if "kill" in sections:
            replicated = self._keep(jobs.ElasticJob(*self._job, self._width))
            torchft = self._keep(contenders.ShardedTorchft(*self._peer))
        for trial in self._turns("kill") if {"kill", "memory"} & set(sections) else ():
            recovery = job.lose(trial % WORKERS, signal.SIGKILL)
            if "kill" in sections:
                self._note("kill", "seawall", recovery)
            healing = job.heal()
            if "memory" in sections:
                self.samples["memory"]["healing"] += healing
            if "kill" in sections:
                whole = job.lose(trial % WORKERS, signal.SIGKILL, mates=contenders.mates_of(trial % WORKERS))
                self._note("kill", "seawall, with its mate", whole)
                job.heal()
                self._note("kill", "replicated", replicated.lose(trial % WORKERS, signal.SIGKILL))
                replicated.refill()
                self._note("kill", "torchft", torchft.kill(trial % WORKERS))

    def _lone(self, moments: list[float]) -> None:
        job = self._keep(contenders.LoneJob(*self._job, self._width, "lone"))
        job.settle()
        torchrun = self._keep(contenders.SavingTorchrun(*self._peer))
        torchrun.tune()
        samples, crews = self.samples["lone"], {"seawall": job, "torchrun": torchrun}
        for name, crew in crews.items():
            samples[f"{name}, interval"].append(crew.interval_steps)
        for trial in self._turns("lone"):
            if trial:  # Nothing is timed now, and torchrun's rendezvous mostly sleeps.
                job.refill()
                job.settle()
                torchrun.assemble()
            for name, crew in crews.items():
                self._note("lone", name, crew.kill_at(trial % WORKERS, moments[trial]))
                samples[f"{name}, caught up"].append(crew.seconds_to_catch_up())

    def _note(self, section: str, name: str, recovery: Recovery) -> None:
        self.samples[section][name].append(recovery.seconds)
        self.samples[section][f"{name}, steps lost"].append(recovery.lost_steps)
