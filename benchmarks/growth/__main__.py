"""The CPU time and the peak memory of ten times the parameters, the entries of job.state, or the jobs."""

import argparse
import json
import resource
import statistics
from collections.abc import Iterator
from pathlib import Path

import torch

from benchmarks import report
from benchmarks.growth import jobs, meter, state
from benchmarks.recovery import conditions
from benchmarks.targets import Verdict, duration
from seawall.training import torch_compat

RESULTS = report.RECOVERY.with_name("growth.json")
WORK = {"parameters": state.parameters, "entries": state.entries, "jobs": jobs.jobs}
SIZES = {"parameters": 20_000, "entries": 100_000, "jobs": 200}
MOST_TIMES = 12
_HEADER = ("Of", "Measure", "A tenth", "All", "Ratio")


def measure(name: str, size: int, trials: int) -> report.Results:
    """The two sizes take turns."""
    samples: dict[str, dict[str, list[float]]] = {}
    for _ in range(trials):
        for which, count in (("tenth", size // 10), ("all", size)):
            for figure, value in meter.trial(WORK[name], count).items():
                samples.setdefault(figure, {}).setdefault(which, []).append(round(value, 5))
    samples[meter.MEMORY] = samples.pop(meter.MEMORY)
    return {"size": size, "trials": trials, "samples": samples}


def medians(section: report.Results) -> Iterator[tuple[str, float, float]]:
    for figure, samples in section["samples"].items():
        yield figure, statistics.median(samples["tenth"]), statistics.median(samples["all"])


def rows(results: report.Results) -> Iterator[tuple[str, ...]]:
    for name, section in results["sections"].items():
        title = f"{section['size']:,} {name}, {section['trials']} trials"
        for figure, tenth, whole in medians(section):
            show = (lambda size: f"{size / 1e6:.1f} MB") if figure == meter.MEMORY else duration
            yield title, figure, show(tenth), show(whole), f"{whole / tenth:.1f}"
            title = ""


def verdicts(results: report.Results) -> Iterator[Verdict]:
    for name, section in results["sections"].items():
        *times, memory = (whole / tenth for _, tenth, whole in medians(section))
        for what, ratio in (("CPU time, in the worst phase", max(times)), ("peak memory", memory)):
            title = f"Ten times the {name}: {what}"
            yield Verdict(title, f"{ratio:.1f}", f"at most {MOST_TIMES}", ratio <= MOST_TIMES)


def read_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.growth", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=WORK, default=WORK, help="others keep their results")
    for name, size in SIZES.items():
        parser.add_argument(f"--{name}", type=int, default=size, help="the larger of the two sizes")
    parser.add_argument("--trials", type=int, default=10)
    parser.add_argument("--output", type=Path, default=RESULTS, help="another file leaves the docs alone")
    options = parser.parse_args()
    if options.trials < 1 or min(getattr(options, name) for name in SIZES) < 100:
        parser.error("--trials must be at least 1, and each size at least 100.")
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    if most < (needed := 2 * options.jobs * jobs.WORKERS + 100):
        parser.error(f"So many jobs need {needed} open files, and `ulimit -Hn` is {most}. Choose fewer.")
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    return options


def main() -> None:
    options = read_options()
    torch.set_num_threads(1)  # Threads that spin between two operations would count as work.
    torch_compat.import_compiler()
    results, taken = report.read(options.output) or {"sections": {}}, conditions()
    for name in options.only:
        print(f"Measuring the {name}.", flush=True)
        results["sections"][name] = taken | measure(name, getattr(options, name), options.trials)
        options.output.parent.mkdir(parents=True, exist_ok=True)
        options.output.write_text(json.dumps(results, indent=2) + "\n")
    parts = [*report.runs(results), report.table(_HEADER, rows(results))]
    print("", *parts, report.judged(verdicts(results)), sep="\n\n")
    if options.output == RESULTS:
        report.PAGE.write_text(report.fill(report.PAGE.read_text(), "growth figures", parts))


if __name__ == "__main__":
    main()
