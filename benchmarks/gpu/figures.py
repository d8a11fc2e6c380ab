"""Turns the results into the tables of docs/gpu.md."""

import statistics

from benchmarks import report, targets
from benchmarks.environment import ROOT
from benchmarks.report import Results

PAGE = ROOT / "docs" / "gpu.md"
OUTCOMES = ("passed", "failed", "skipped")


def of_tests(tests: Results) -> list[str]:
    rows = (
        (f"`{module}.py`", *(str(counts.get(each, 0)) for each in OUTCOMES))
        for module, counts in tests["outcomes"].items()
    )
    return [
        tests["conditions"],
        report.table(("Tests", *map(str.capitalize, OUTCOMES)), rows),
        report.table(("Check", "Result"), tests["figures"].items()),
    ]


def of_timings(timings: Results) -> list[str]:
    samples, workers = timings["samples"], timings["workers"]
    titles = {
        "alone": ("Healthy step of one worker", "DDP"),
        "step": (f"Healthy step of {workers} workers", "DDP"),
        "kill": (f"One of {workers} killed, to the next finished step", "DDP in a new group"),
        "save": ("Training time lost to a save", "DDP with dcp.async_save"),
    }
    measures = {
        title: (("Seawall", section, "seawall"), (peer, section, "ddp"))
        for section, (title, peer) in titles.items()
    }
    ratios = []
    for section, (title, peer) in titles.items():
        ours, theirs = (statistics.median(samples[section][name]) for name in ("seawall", "ddp"))
        ratios.append((f"{title}: Seawall / {peer}", f"{ours / theirs:.2f}"))
    return [
        timings["conditions"],
        report.table(report.FIGURES_HEADER, targets.figures(samples, measures)),
        report.comparisons(ratios),
    ]


def parts(results: Results) -> dict[str, list[str]]:
    sections = (("tests", of_tests), ("timings", of_timings))
    return {name: tables(results[name]) for name, tables in sections if name in results}


def publish(results: Results) -> None:
    text = PAGE.read_text()
    for name, tables in parts(results).items():
        text = report.fill(text, name, tables)
    PAGE.write_text(text)
