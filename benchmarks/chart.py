"""Draws the time from a fault to the next finished step."""

import statistics
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

from benchmarks.targets import Samples, duration

SEAWALL, PEER, INK = "#1668b3", "#a5adb7", "#1f2933"

# A group's title, and its bars as (label, section, series).
GROUPS = {
    "Worker killed": (
        ("Seawall", "kill", "seawall"),
        ("torchft, tuned", "kill", "torchft"),
        ("torchrun, tuned", "kill", "torchrun"),
        ("torchrun, without forking", "cold", "worker"),
        ("Floor: a new group and a step", "kill", "floor"),
    ),
    "Worker frozen": (("Seawall, timeout of {timeout:g} s", "frozen", "seawall"),),
    "Plain script, trainer killed": (
        ("Seawall", "plain", "seawall"),
        ("torchrun, tuned", "plain", "torchrun"),
        ("torchrun, without forking", "cold", "trainer"),
    ),
}


def draw(samples: Samples, caption: str, file: Path) -> bool:
    """Returns whether there was anything to draw."""
    groups = {title: [bar for bar in bars if bar[1] in samples] for title, bars in GROUPS.items()}
    groups = {title: bars for title, bars in groups.items() if bars}
    if not groups:
        return False
    rows = sum(len(bars) + 1.3 for bars in groups.values())
    figure = Figure(figsize=(8, 1.1 + 0.27 * rows), layout="constrained")
    axes, row = figure.subplots(), 0.0
    longest = max(max(samples[section][series]) for bars in groups.values() for _, section, series in bars)
    beside = {"xycoords": ("axes fraction", "data"), "ha": "right", "va": "center", "color": INK}
    for title, bars in groups.items():
        axes.annotate(title, (-0.015, row), weight="bold", **beside)
        for label, section, series in bars:
            values, row = samples[section][series], row + 1
            median, timeout = statistics.median(values), samples[section].get("timeout", [0])[0]
            axes.annotate(label.format(timeout=timeout), (-0.015, row), **beside)
            axes.barh(row, median, height=0.72, color=SEAWALL if series == "seawall" else PEER)
            axes.hlines(row, min(values), max(values), color=INK, linewidth=0.9)
            weight = "bold" if series == "seawall" else "normal"
            axes.text(
                max(values) + longest * 0.012, row, duration(median), va="center", color=INK, weight=weight
            )
        row += 1.3
    axes.set(xlim=(0, longest * 1.12), ylim=(row - 0.6, -0.6), yticks=[])
    axes.set_xlabel(f"Seconds. Bars are medians, lines are ranges.\n{caption}", color=INK, size=9)
    axes.spines[["top", "right"]].set_visible(False)
    figure.suptitle("From the fault to the next finished step", color=INK, weight="bold")
    save(figure, file)
    return True


def save(figure: Figure, file: Path) -> None:
    file.parent.mkdir(parents=True, exist_ok=True)
    with matplotlib.rc_context({"svg.hashsalt": "seawall"}):  # the same figures give the same file
        figure.savefig(file, metadata={"Date": None})
