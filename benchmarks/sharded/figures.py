"""Turns the samples into tables, and judges each target."""

import operator
import statistics
from collections.abc import Iterator

from benchmarks import report, targets
from benchmarks.targets import Samples, Verdict

# A measure's title, and its rows as (label, section, series).
MEASURES = {
    "Worker killed, to the next finished step": (
        ("Seawall, sharded", "kill", "seawall"),
        ("Seawall, with the victim's mate killed too", "kill", "seawall, with its mate"),
        ("Seawall, replicated", "kill", "replicated"),
        ("torchft with HSDP", "kill", "torchft"),
    ),
    "Healthy step": (("Seawall", "step", "seawall"), ("HSDP", "step", "hsdp")),
    "Lone replica, to the step that it had reached": (
        ("Seawall", "lone", "seawall, caught up"),
        ("torchrun", "lone", "torchrun, caught up"),
    ),
    "Lone replica, to its first finished step": (
        ("Seawall", "lone", "seawall"),
        ("torchrun", "lone", "torchrun"),
    ),
    "Steps between a lone replica's saves": (
        ("Seawall", "lone", "seawall, interval"),
        ("torchrun", "lone", "torchrun, interval"),
    ),
    "Steps lost": (
        ("Seawall, two replicas", "kill", "seawall, steps lost"),
        ("Seawall, lone replica", "lone", "seawall, steps lost"),
        ("torchrun", "lone", "torchrun, steps lost"),
    ),
    "Peak memory of a rank": (("While it heals", "memory", "healing"), ("In training", "memory", "training")),
    "CPU time of a replicated step": (
        ("The screen", "screen", "layers, screen"),
        ("All of it", "screen", "layers, step"),
        ("The screen, GPT example", "screen", "gpt, screen"),
        ("All of it, GPT example", "screen", "gpt, step"),
    ),
}

# A target's title, its section, the two series whose medians are divided, and the bound on that.
RATIOS = (
    ("Worker killed: sharded / replicated", "kill", "seawall", "replicated", "at most", 2),
    ("Worker killed: torchft / Seawall", "kill", "torchft", "seawall", "at least", 2),
    ("The same with both mates killed", "kill", "torchft", "seawall, with its mate", None, None),
    ("Healthy step: Seawall / HSDP", "step", "seawall", "hsdp", "at most", 1.05),
    ("Lone replica: torchrun / Seawall", "lone", "torchrun, caught up", "seawall, caught up", "at least", 3),
    ("The same if torchrun lost no step", "lone", "torchrun", "seawall, caught up", None, None),
    ("Memory: healing / training", "memory", "healing", "training", "at most", 1),
    ("Screen / step", "screen", "layers, screen", "layers, step", "under", 0.01),
    ("Screen / step, GPT example", "screen", "gpt, screen", "gpt, step", "under", 0.01),
)
_RELATIONS = {"at least": operator.ge, "at most": operator.le, "under": operator.lt}


def verdicts(samples: Samples) -> Iterator[Verdict]:
    for title, section, above, below, relation, bound in RATIOS:
        series = samples.get(section, {})
        if series.get(above) and series.get(below):
            ratio = statistics.median(series[above]) / statistics.median(series[below])
            show = "{:.2%}".format if section == "screen" else "{:.3g}".format
            if relation is None:
                yield Verdict(title, show(ratio), "none", None)
            else:
                yield Verdict(
                    title, show(ratio), f"{relation} {show(bound)}", _RELATIONS[relation](ratio, bound)
                )


def parts(results: report.Results) -> list[str]:
    """Returns the conditions and the table of samples."""
    rows = targets.figures(report.samples_of(results), MEASURES)
    return [*report.runs(results), report.table(report.FIGURES_HEADER, rows)]


def publish(results: report.Results, page: str) -> str:
    comparisons = report.comparisons(verdicts(report.samples_of(results)))
    return report.fill(page, "sharded figures", [*parts(results), comparisons])
