"""Rewrites docs/benchmarks.md's figures and chart from saved results: `python -m benchmarks.report`."""

import json
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from benchmarks import chart, targets
from benchmarks.environment import ROOT
from benchmarks.scripts.terms import WORKERS
from benchmarks.targets import Samples, duration

RECOVERY = ROOT / "benchmarks" / "results" / "recovery.json"
CHECKPOINTS = RECOVERY.with_name("checkpoints.json")
PAGE = ROOT / "docs" / "benchmarks.md"
CHART = ROOT / "docs" / "images" / "recovery.svg"
BUSY_PERCENT = 20
FIGURES_HEADER = ("Measure", "Contender", "Median", "Quartiles", "Range", "Trials")

Results = dict[str, Any]


def read(file: Path) -> Results:
    return json.loads(file.read_text()) if file.exists() else {}


def write(results: Results, file: Path) -> None:
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(json.dumps(results, indent=2) + "\n")


def samples_of(results: Results) -> Samples:
    return {name: section["samples"] for name, section in results["sections"].items()}


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Markdown, padded so that it reads in a terminal too."""
    lines = [header, *rows]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)


def comparisons(verdicts: Iterable[Sequence[Any]]) -> str:
    """The table for the docs, which give figures and no targets."""
    return table(("Comparison", "Measured"), (each[:2] for each in verdicts))


def judged(verdicts: Iterable[Sequence[Any]]) -> str:
    """The table for the terminal. A verdict has a title, a figure, a target and whether that is met."""
    words = {True: "met", False: "MISSED", None: ""}
    return table(
        ("Comparison", "Measured", "Target", "Verdict"), ((*row, words[met]) for *row, met in verdicts)
    )


def runs(results: Results) -> list[str]:
    """Says when and where the sections were measured."""
    found: dict[str, list[str]] = {}
    for name, section in results["sections"].items():
        busy = section["busy_percent_before"]
        warning = f" **The machine was {busy:.0f}% busy beforehand.**" if busy > BUSY_PERCENT else ""
        found.setdefault(f"Measured on {section['date']} with {section['machine']}.{warning}", []).append(
            name
        )
    return [text if len(found) == 1 else f"{', '.join(names)}: {text}" for text, names in found.items()]


def recovery_figures(results: Results) -> list[str]:
    samples = samples_of(results)
    return [
        *runs(results),
        table(FIGURES_HEADER, targets.figures(samples)),
        comparisons(targets.verdicts(samples)),
    ]


def checkpoint_figures(results: Results) -> list[str]:
    comparison = results["comparison"]
    size_mb = comparison["size_mb"]
    stalls = comparison["stall_seconds"] | {"seawall, first save": comparison["first_stall_seconds"]}
    transfers = comparison["transfer_seconds"].items()
    parts = [
        f"{size_mb:.0f} MB of state, medians of {results['rounds']} rounds, with {results['machine']}.",
        table(("Save", "Training stalls for"), ((name, duration(each)) for name, each in stalls.items())),
        table(
            ("Transfer", "Time", "Rate"),
            ((name, duration(each), f"{size_mb / each:.0f} MB/s") for name, each in transfers),
        ),
        comparisons(targets.of_checkpoints(comparison)),
    ]
    if scaling := results["scaling"]:
        header = [name.rpartition("_")[0].replace("_", " ").capitalize() for name in scaling[0]]
        rows = (
            [
                duration(value) if name.endswith("seconds") else f"{value:.0f} MB"
                for name, value in row.items()
            ]
            for row in scaling
        )
        parts += ["By size, with the peak memory of each part:", table(header, rows)]
    return parts


def fill(page: str, name: str, parts: Iterable[str]) -> str:
    begin, end = f"<!-- begin {name} -->", f"<!-- end {name} -->"
    before, _, rest = page.partition(begin)
    _, found, after = rest.partition(end)
    if not found:
        raise ValueError(f"{PAGE.name} has no place for the {name}. Put back the lines {begin} and {end}.")
    return "\n\n".join((before + begin, *parts, end + after))


def show(results: Results) -> None:
    print("", *recovery_figures(results)[:-1], judged(targets.verdicts(samples_of(results))), sep="\n\n")


def publish(recovery: Results, checkpoints: Results, *, page: Path = PAGE, image: Path = CHART) -> None:
    text = page.read_text()
    if recovery:
        parts = recovery_figures(recovery)
        machine = next(iter(recovery["sections"].values()))["machine"]
        caption = f"{WORKERS} workers on {machine.partition(' (')[0]}, gloo over loopback."
        if chart.draw(samples_of(recovery), caption, image):
            parts.insert(0, f"![Seconds from a fault to the next finished step](images/{image.name})")
        text = fill(text, "recovery figures", parts)
        text = fill(text, "settings", [table(("Part", "Settings"), recovery["settings"].items())])
    if checkpoints:
        text = fill(text, "checkpoint figures", checkpoint_figures(checkpoints))
    page.write_text(text)


def main() -> None:
    publish(read(RECOVERY), read(CHECKPOINTS))
    print(f"\nUpdated {PAGE.relative_to(ROOT)}.")


if __name__ == "__main__":
    main()
