"""Measures what a checkpoint costs, beside PyTorch's savers and the raw store."""

import argparse
import contextlib
import datetime
import json
import platform
import random
import signal
import statistics
import sys
import tempfile
import time
import warnings
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import psutil
import torch

from benchmarks import report, targets
from benchmarks.checkpoints import contenders
from benchmarks.checkpoints.agent import Stalled
from benchmarks.checkpoints.job import MB, Job
from benchmarks.checkpoints.timing import wake_free_memory
from seawall.sandbox.servers.store import Store

_STARTED = time.monotonic()


def say(text: str) -> None:
    print(f"{time.monotonic() - _STARTED:5.0f} s  {text}", flush=True)


def take_turns(job: Job, turns: contenders.Contenders, rounds: int) -> dict[str, list[float]]:
    """After the first round the order is random, since one contender's aftermath can slow the next."""
    samples, names, chance = defaultdict(list), list(turns), random.Random(0)
    for number in range(1, rounds + 1):
        for name in names if number == 1 else chance.sample(names, len(names)):
            wake_free_memory(job.size_bytes)
            samples[name].append(round(turns[name](), 6))
            say(
                f"{job.size_bytes / MB:.0f} MB, round {number} of {rounds}: {name}, {samples[name][-1]:.3f} s"
            )
    return samples


def medians(samples: Mapping[str, Sequence[float]]) -> dict[str, float]:
    return {name: statistics.median(values) for name, values in samples.items()}


def compare(size_mb: int, rounds: int, store: Store, scratch: Path) -> dict[str, Any]:
    with contextlib.closing(Job(size_mb * MB, store)) as job:
        first_stall = job.warm_up()
        stalls = take_turns(job, contenders.stalls(job, scratch), rounds)
        transfers = take_turns(job, contenders.transfers(job, store), rounds)
    return {
        "size_mb": job.size_bytes / MB,
        "first_stall_seconds": first_stall,
        "stall_seconds": medians(stalls),
        "transfer_seconds": medians(transfers),
        "samples": stalls | transfers,
    }


def scale(size_mb: int, rounds: int, store: Store) -> dict[str, float]:
    with contextlib.closing(Job(size_mb * MB, store)) as job:
        say(f"{job.size_bytes / MB:.0f} MB: warming up, then watching memory for a round")
        job.warm_up()
        turns = {"stall": job.stall, "upload": job.upload, "restore": job.restore}
        with job.peak_memory() as peaks:  # in a round of its own, since sampling takes time
            for turn in turns.values():
                turn()
        seconds = medians(take_turns(job, turns, rounds))
    return {"size_mb": job.size_bytes / MB, **{f"{name}_seconds": s for name, s in seconds.items()}, **peaks}


def measure(options: argparse.Namespace, store: Store, scratch: Path) -> report.Results:
    """Saves as it goes. A part that this run leaves out keeps its earlier results."""
    results = report.read(options.output) if options.only else {}

    def save(**parts: object) -> None:
        results.update(parts)
        options.output.parent.mkdir(parents=True, exist_ok=True)
        options.output.write_text(json.dumps(results, indent=2) + "\n")

    busy_percent = psutil.cpu_percent(1)
    store.start()
    if options.only != "scaling":
        save(
            machine=f"{psutil.cpu_count()} cores, {platform.machine()}, torch {torch.__version__}",
            date=datetime.date.today().isoformat(),
            busy_percent_before=busy_percent,
            rounds=options.rounds,
            comparison=compare(options.size_mb, options.rounds, store, scratch),
            scaling=results.get("scaling", []),
        )
    if options.only != "comparison":
        rows = []
        for size_mb in options.scaling_mb:
            rows.append(scale(size_mb, options.rounds, store))
            save(scaling=rows, busy_percent_before_scaling=busy_percent)
    return results


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.checkpoints", description=__doc__)
    parser.add_argument("--size-mb", type=int, default=500, help="the size at which to compare")
    parser.add_argument("--scaling-mb", type=int, nargs="*", default=[100, 1000])
    parser.add_argument("--rounds", type=int, default=10)
    parser.add_argument("--only", choices=("comparison", "scaling"), help="keep the other part's results")
    parser.add_argument(
        "--output", type=Path, default=report.CHECKPOINTS, help="another file leaves the docs alone"
    )
    options = parser.parse_args()
    if min(options.size_mb, options.rounds, *options.scaling_mb) < 1:
        parser.error("Sizes and --rounds must be at least 1.")
    if options.only == "scaling" and "comparison" not in report.read(options.output):
        parser.error(f"{options.output} has no comparison to add to. Run without --only.")
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the server is stopped
    warnings.filterwarnings("ignore", "torch.distributed is disabled")
    with tempfile.TemporaryDirectory(prefix="seawall-bench-") as scratch:
        store = Store(Path(scratch, "s3"))
        try:
            results = measure(options, store, Path(scratch))
        except Stalled as error:
            sys.exit(str(error))
        finally:
            store.stop()
    verdicts = report.judged(targets.of_checkpoints(results["comparison"]))
    print("", *report.checkpoint_figures(results), verdicts, sep="\n\n")
    if options.output == report.CHECKPOINTS:
        report.publish({}, results)


if __name__ == "__main__":
    main()
