"""Times Seawall's Trainer against the stock one under DDP, and its recovery against that of `job.steps`.

All four train the workload of `benchmarks.recovery`, and take turns within one run.
"""

import argparse
import contextlib
import importlib.metadata
import json
import shutil
import signal
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from benchmarks import jobs, peers, report
from benchmarks.crew import Crew, Stalled
from benchmarks.recovery import conditions
from benchmarks.scripts.terms import WIDTH, WORKERS
from benchmarks.targets import Verdict, duration
from benchmarks.trials import STEPS_PER_TURN
from seawall.agent.pod import FORK_SERVER
from seawall.kube.rest import RequestError
from seawall.sandbox.cluster import Sandbox
from seawall.sandbox.errors import SandboxError

RESULTS = report.RECOVERY.with_name("frameworks.json")
# No trial of a section begins later than this many seconds into the run, which so ends within five minutes.
LAST_START_SECONDS = {"step": 140, "kill": 255}
STEP_TRIALS_PER_KILL = 2  # a healthy step is quicker to time, and its target is tighter
# A section's title, the series that is judged, the one that it is divided by, and the target for that ratio.
COMPARISONS = {
    "step": ("Healthy step", "Trainer", "stock Trainer under DDP", 1.03),
    "kill": ("Worker killed, to the next finished step", "Trainer", "job.steps", 1.5),
}

Samples = dict[str, dict[str, list[float]]]


class TrainerJob(jobs.ElasticJob):
    """With the settings of the job that it is compared with, and another script."""

    def __init__(self, directory: Path, sandbox: Sandbox, fork_server: Path) -> None:
        jobs.Job.__init__(self, "trainer", directory, sandbox)
        checkpoint = {
            "uri": f"s3://checkpoints/{self.name}",
            "secretName": "checkpoint-store",
            "intervalSeconds": jobs.CHECKPOINT_INTERVAL_SECONDS,
        }
        words, variables = (
            ["benchmarks.scripts.trainer", self.address, str(WIDTH)],
            {FORK_SERVER: str(fork_server)},
        )
        workers = {"min": WORKERS - 1, "max": WORKERS}
        sandbox.apply(jobs.manifest(self.name, words, variables, workers=workers, checkpoint=checkpoint))
        self.refill()


def in_turns(contenders: dict[str, Any], trials: int, deadline: float) -> Iterator[tuple[int, str, Any]]:
    """Each goes first in every other trial. There is one trial at least."""
    turns = list(contenders.items())
    for trial in range(trials):
        if trial and time.monotonic() > deadline:
            return
        for name, contender in turns[:: -1 if trial % 2 else 1]:
            yield trial, name, contender


def measure(trials: int, directory: Path) -> Samples:
    samples: Samples = {section: defaultdict(list) for section in COMPARISONS}
    deadlines = {section: time.monotonic() + seconds for section, seconds in LAST_START_SECONDS.items()}
    with contextlib.ExitStack() as stack:

        def keep(contender: Any) -> Any:
            stack.callback(contender.close)
            return contender

        zygote = keep(peers.Zygote(sys.executable, directory / "peers.log", "transformers.trainer"))
        sandbox = stack.enter_context(Sandbox(directory / "sandbox")).up(nodes=jobs.NODES)
        jobs.yield_control_plane(sandbox)
        keep(jobs.ForkServer(fork_server := directory / "fork.sock", directory / "fork-server.log"))
        trainer = keep(TrainerJob(directory, sandbox, fork_server))
        with contextlib.closing(Crew("stock", directory)) as stock:
            zygote.fork_group("stock_trainer", stock.address, WIDTH)
            stock.assemble()
            crews = dict(zip(COMPARISONS["step"][1:3], (trainer, stock), strict=True))
            for _, name, crew in in_turns(crews, trials * STEP_TRIALS_PER_KILL, deadlines["step"]):
                samples["step"][name].append(crew.step_seconds(2 * STEPS_PER_TURN["step"]))
        loop = keep(jobs.ElasticJob(directory, sandbox, fork_server, WIDTH))
        elastic = dict(zip(COMPARISONS["kill"][1:3], (trainer, loop), strict=True))
        for trial, name, job in in_turns(elastic, trials, deadlines["kill"]):
            if trial:
                job.refill()
            recovery = job.lose(trial % WORKERS, signal.SIGKILL)
            samples["kill"][name].append(recovery.seconds)
            samples["kill"][f"{name}, steps lost"].append(recovery.lost_steps)
    return samples


def ratios(samples: Samples) -> dict[str, float]:
    """Of the medians."""
    return {
        section: statistics.median(samples[section][ours]) / statistics.median(samples[section][theirs])
        for section, (_, ours, theirs, _) in COMPARISONS.items()
    }


def table(samples: Samples) -> str:
    rows = []
    for section, ratio in ratios(samples).items():
        title, ours, theirs, _ = COMPARISONS[section]
        mine, other = (duration(statistics.median(samples[section][name])) for name in (ours, theirs))
        rows.append((title, mine, f"{other} ({theirs})", str(len(samples[section][ours])), f"{ratio:.3f}"))
    return report.table(("Measure", "Trainer", "Compared with", "Trials", "Ratio"), rows)


def verdicts(samples: Samples) -> Iterator[Verdict]:
    for section, ratio in ratios(samples).items():
        title, _, _, most = COMPARISONS[section]
        yield Verdict(title, f"{ratio:.3f}", f"at most {most}", ratio <= most)


def publish(results: report.Results) -> None:
    setting = "Measured on {date} with {machine}, transformers {transformers}.".format(**results)
    parts = [setting, table(results["samples"])]
    report.PAGE.write_text(report.fill(report.PAGE.read_text(), "framework figures", parts))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.frameworks", description=__doc__)
    parser.add_argument("--trials", type=int, default=10, help="fewer are run if time runs out")
    parser.add_argument("--output", type=Path, default=RESULTS)
    options = parser.parse_args()
    if options.trials < 1:
        parser.error("--trials must be at least 1.")
    results = conditions() | {"transformers": importlib.metadata.version("transformers")}
    directory = Path(tempfile.mkdtemp(prefix="seawall-bench-"))
    try:
        samples = measure(options.trials, directory)
    except (Stalled, RequestError, SandboxError) as error:
        sys.exit(f"{error} The logs are in {directory}.")
    shutil.rmtree(directory)
    options.output.parent.mkdir(parents=True, exist_ok=True)
    options.output.write_text(
        json.dumps(results | {"ratios": ratios(samples), "samples": samples}, indent=2) + "\n"
    )
    print(table(samples), report.judged(verdicts(samples)), sep="\n\n")
    if options.output == RESULTS:
        publish(report.read(RESULTS))


if __name__ == "__main__":
    main()
