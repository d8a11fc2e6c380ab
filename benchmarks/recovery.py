"""What faults and healthy steps cost, for Seawall and its peers: `python -m benchmarks.recovery`."""

import contextlib
import datetime
import importlib.metadata
import platform
import time
from pathlib import Path
from typing import Any

import psutil

from benchmarks import command, jobs, peers, report
from benchmarks.environment import PINS, peers_python
from benchmarks.scripts import terms
from benchmarks.trials import Trials, needs_torchft
from seawall.sandbox.cluster import Sandbox

SECTIONS = ("kill", "frozen", "step", "short", "notice", "join", "plain")
EXTRA_SECTIONS = ("cold",)


def settings() -> dict[str, str]:
    def pairs(values: dict[str, Any]) -> list[str]:
        return [f"{name}={value}" for name, value in values.items()]

    torchft = next(line for line in PINS.read_text().splitlines() if line.startswith("torchft"))
    words = {
        "Model": [
            f"{terms.LAYERS} x Linear({terms.WIDTH}, {terms.WIDTH})",
            "Adam",
            f"global batch {terms.BATCH_SIZE}",
            f"{terms.WORKERS} workers of one thread",
            f"width {terms.SHORT_WIDTH} for the short step",
        ],
        "Seawall": [
            f"workerTimeoutSeconds={jobs.WORKER_TIMEOUT_SECONDS}",
            f"checkpoint.intervalSeconds={jobs.CHECKPOINT_INTERVAL_SECONDS}",
            "retry budgets of 1000",
        ],
        "DDP": ["gradient_as_bucket_view=True", "init_sync=False"],
        "torchrun": [
            *peers.TORCHRUN_FLAGS,
            *peers.TORCHRUN_FORK_FLAGS,
            *pairs(peers.TORCHRUN_VARIABLES),
            f"a local checkpoint every {terms.CHECKPOINT_EVERY_STEPS} steps",
        ],
        "torchft": [
            torchft,
            *pairs(terms.TORCHFT_LIGHTHOUSE),
            f"heartbeat_interval={terms.TORCHFT_HEARTBEAT_SECONDS} s",
            f"ProcessGroupGloo(timeout={terms.TORCHFT_COLLECTIVE_SECONDS} s)",
            "use_async_quorum=True",
            "PGTransport",
        ],
    }
    return {name: ", ".join(each) for name, each in words.items()}


def conditions() -> dict[str, Any]:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    models = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    machine = (
        f"{psutil.cpu_count()} cores ({next(models, platform.machine())}), "
        f"{psutil.virtual_memory().total / 2**30:.0f} GiB, Python {platform.python_version()}, "
        f"torch {importlib.metadata.version('torch')}"
    )
    date = datetime.date.today().isoformat()
    return {"machine": machine, "date": date, "busy_percent_before": psutil.cpu_percent(1)}


def measure(sections: list[str], count: int, directory: Path, output: Path) -> None:
    """Saves after every trial. Sections that this run leaves out keep their earlier results."""
    results = report.read(output) or {"sections": {}}
    results["settings"], taken, started = settings(), conditions(), time.monotonic()
    for name, text in results["settings"].items():
        print(f"{name}: {text}")
    with contextlib.ExitStack() as stack:
        sandbox = stack.enter_context(Sandbox(directory / "sandbox")).up(nodes=jobs.NODES)
        jobs.yield_control_plane(sandbox)
        trials = Trials(sections, directory, sandbox, stack)

        def save(phase: str, trial: int) -> None:
            for name, samples in trials.samples.items():
                rounded = {series: [round(each, 6) for each in values] for series, values in samples.items()}
                results["sections"][name] = taken | {"samples": rounded}
            report.write(results, output)
            print(f"{time.monotonic() - started:5.0f} s  {phase}: trial {trial + 1} of {count}", flush=True)

        trials.run(count, save)


def main() -> None:
    parser = command.parser("benchmarks.recovery", __doc__, report.RECOVERY, SECTIONS, EXTRA_SECTIONS)
    parser.add_argument("--trials", type=int, default=10)
    options = parser.parse_args()
    if options.trials < 1:
        parser.error("--trials must be at least 1.")
    if needs_torchft(options.only):
        peers_python()
    with command.workspace(options) as directory:
        measure(options.only, options.trials, directory, options.output)
    report.show(report.read(options.output))
    if options.output == report.RECOVERY:
        report.main()


if __name__ == "__main__":
    main()
