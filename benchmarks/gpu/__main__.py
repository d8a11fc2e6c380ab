"""Tests and times Seawall on this machine's GPUs, and updates docs/gpu.md: `python -m benchmarks.gpu`."""

import argparse
import datetime
import json
import os
import shutil
import sys
import tempfile
import time
from pathlib import Path

import torch

from benchmarks import report
from benchmarks.crew import Stalled
from benchmarks.gpu import figures, suite, timings

RESULTS = report.RECOVERY.with_name("gpu.json")
FEWEST_WORKERS = 3  # so that those who survive a loss still need NCCL


def conditions(started: float) -> str:
    nccl = ".".join(map(str, torch.cuda.nccl.version()))
    return (
        f"Run on {datetime.date.today()} with {torch.cuda.device_count()} x {torch.cuda.get_device_name()}, "
        f"{os.cpu_count()} cores, torch {torch.__version__} and NCCL {nccl}, "
        f"in {time.monotonic() - started:.0f} s."
    )


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--only", choices=("tests", "timings"))
    parser.add_argument("--trials", type=int, default=10)
    options = parser.parse_args()
    if not torch.cuda.is_available():
        sys.exit(f"torch {torch.__version__} sees no GPU. Run this on a machine with one, and a CUDA build.")
    directory, results = Path(tempfile.mkdtemp(prefix="seawall-gpu-")), report.read(RESULTS)
    print(f"The logs are in {directory} until all has passed.", flush=True)

    def keep(name: str, found: report.Results, started: float) -> None:
        results[name] = found | {"conditions": conditions(started)}
        RESULTS.write_text(json.dumps(results, indent=2) + "\n")
        figures.publish(results)
        print("", *figures.parts(results)[name], sep="\n\n", flush=True)

    if options.only != "timings":
        started = time.monotonic()
        keep("tests", suite.run(directory), started)
    if options.only != "tests":
        started, workers = time.monotonic(), max(FEWEST_WORKERS, torch.cuda.device_count())
        try:
            samples = timings.measure(directory, workers, options.trials)
        except Stalled as error:
            sys.exit(str(error))
        keep("timings", {"workers": workers, "samples": samples}, started)
    if options.only != "timings" and any("failed" in each for each in results["tests"]["outcomes"].values()):
        sys.exit("Some tests failed.")
    shutil.rmtree(directory)


if __name__ == "__main__":
    main()
