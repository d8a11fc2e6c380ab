"""Goodput while a worker is killed every 15 s and returns 5 s later, for Seawall, torchft and torchrun."""

import contextlib
import json
import os
import subprocess
import sys
import time
import traceback
from collections import Counter
from collections.abc import Callable
from pathlib import Path

from benchmarks import command, report
from benchmarks.environment import ROOT, peers_python
from benchmarks.goodput import figures
from benchmarks.goodput.accounting import ROUND_SECONDS, goodput
from benchmarks.goodput.rounds import MODELS, Match
from benchmarks.recovery import conditions
from benchmarks.scripts.terms import WIDTH
from benchmarks.sharded.trials import phases

SECONDS = 300
MOST_STALLS = 2  # after which a contender plays no more

Exports = dict[str, tuple[int, list[Path]]]


def contest(
    model: str,
    names: list[str],
    count: int,
    directory: Path,
    section: report.Results,
    save: Callable[[], None],
) -> Exports:
    """Plays `count` rounds into `section`. A stall is recorded, and the rest are played with new jobs."""
    python = peers_python() if "torchft" in names else sys.executable
    left, stalls, started = dict(enumerate(phases(count))), Counter[str | None](), time.monotonic()
    while left and names and stalls[None] < MOST_STALLS:
        (place := directory / f"{model}-{stalls.total()}").mkdir()
        with contextlib.ExitStack() as stack:
            match = Match(MODELS[model], place, python, stack)
            try:
                match.start(names)
                section["short_size"] = match.short.size
                if "torchrun" in names:
                    section["torchrun_interval_steps"] = match.crews["torchrun"].interval_steps
                for played in match.rounds(dict(left)):
                    del left[number := min(left)]
                    for name, (turn, settled) in played.items():
                        rounded = {key: each and round(each, 4) for key, each in settled._asdict().items()}
                        section["rounds"].setdefault(name, []).append(rounded)
                        (place / f"{name}-{number + 1}.json").write_text(json.dumps(turn._asdict()))
                    save()
                    shares = ", ".join(f"{name} {goodput([each]):.1%}" for name, (_, each) in played.items())
                    seconds = time.monotonic() - started
                    print(f"{seconds:5.0f} s  {model}: round {number + 1} of {count}: {shares}", flush=True)
                return match.export()
            except Exception:  # Whatever it is, it must not cost the rest of so long a run.
                print(f"{traceback.format_exc()}The logs are in {place}.", file=sys.stderr, flush=True)
                section["stalls"].append(match.busy_with or "stock")
                save()
                stalls[match.busy_with] += 1
                names = [name for name in names if stalls[name] < MOST_STALLS]
    return {}


def distances(files: dict[Path, int]) -> dict[Path, float]:
    """One plain process trains to the highest of the files' steps, and meets each on its way."""
    done = subprocess.run(
        [sys.executable, "-m", "benchmarks.scripts.reference", str(WIDTH)],
        input=json.dumps({str(file): step for file, step in files.items()}).encode(),
        cwd=ROOT,
        env={name: value for name, value in os.environ.items() if name != "OMP_NUM_THREADS"},
        stdout=subprocess.PIPE,
        check=True,
    )
    return {Path(file): distance for file, distance in json.loads(done.stdout).items()}


def measure(models: list[str], names: list[str], count: int, directory: Path, output: Path) -> None:
    """Saves after every round. A model that this run leaves out keeps its earlier results."""
    results, taken, exports = report.read(output) or {"sections": {}}, conditions(), {}
    for model in models:
        section = results["sections"][model] = taken | {"rounds": {}, "stalls": [], "ends": {}}
        exports[model] = contest(
            model, names, count, directory, section, lambda: report.write(results, output)
        )
    ends = [(model, name, *each) for model in models for name, each in exports[model].items()]
    print("Training the undisturbed model", flush=True)
    found = distances({file: step for _, _, step, files in ends for file in files})
    for model, name, step, files in ends:
        results["sections"][model]["ends"][name] = {"step": step, "distance": max(map(found.get, files))}
    report.write(results, output)


def main() -> None:
    names = list(figures.NAMES)
    parser = command.parser("benchmarks.goodput", __doc__, figures.RESULTS, list(MODELS))
    parser.add_argument("--seconds", type=int, default=SECONDS, help="for each contender and each model")
    parser.add_argument("--contenders", type=command.some_of(names), default=names, help=", ".join(names))
    options = parser.parse_args()
    count, rest = divmod(options.seconds, ROUND_SECONDS)
    if count < 1 or rest:
        parser.error(f"--seconds must be a positive multiple of {ROUND_SECONDS}, the length of a round.")
    if options.contenders != names and options.output == figures.RESULTS:
        parser.error("The docs compare all contenders. For some of them, name a file with --output.")
    with command.workspace(options) as directory:
        measure(options.only, options.contenders, count, directory, options.output)
        results = report.read(options.output)
        options.keep_logs |= any(results["sections"][model]["stalls"] for model in options.only)
    print("", *figures.parts(results), report.judged(figures.verdicts(results)), sep="\n\n")
    if options.output == figures.RESULTS:
        figures.main()


if __name__ == "__main__":
    main()
