"""Draws each contender's goodput, beside its distance from the undisturbed model."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from benchmarks.chart import INK, PEER, SEAWALL, save
from benchmarks.goodput.accounting import ABSENCE_SECONDS, ROUND_SECONDS


class Bar(NamedTuple):
    label: str
    ours: bool
    goodput: float
    rounds: Sequence[float]
    distance: str


def draw(groups: Mapping[str, Sequence[Bar]], caption: str, file: Path) -> None:
    """The background is opaque, so that the chart reads on a dark page too."""
    rows = sum(len(bars) + 1.3 for bars in groups.values())
    figure = Figure(figsize=(8, 1.4 + 0.3 * rows), layout="constrained", facecolor="white")
    figure.get_layout_engine().set(w_pad=0.2, h_pad=0.1)
    axes, row = figure.subplots(), 0.0
    beside = {"xycoords": ("axes fraction", "data"), "va": "center", "color": INK}
    axes.annotate("Distance from the\nundisturbed model", (1.16, -0.1), ha="center", size=9, **beside)
    for title, bars in groups.items():
        axes.annotate(title, (-0.015, row), ha="right", weight="bold", **beside)
        for bar in bars:
            row, weight = row + 1, "bold" if bar.ours else "normal"
            axes.annotate(bar.label, (-0.015, row), ha="right", weight=weight, **beside)
            axes.barh(row, bar.goodput, height=0.74, color=SEAWALL if bar.ours else PEER)
            below_the_text = [row + 0.36] * len(bar.rounds)
            axes.plot(bar.rounds, below_the_text, "o", ms=3.5, mfc=INK, mec="white", mew=0.5)
            axes.text(
                0.015,
                row,
                f"{bar.goodput:.1%}",
                va="center",
                color="white" if bar.ours else INK,
                weight="bold",
            )
            axes.annotate(bar.distance, (1.16, row), ha="center", weight=weight, **beside)
        row += 1.3
    most = max([1, *(share for bars in groups.values() for bar in bars for share in bar.rounds)])
    axes.axvline(1, color=INK, linewidth=0.8, linestyle=":")
    axes.set(xlim=(0, most * 1.02), ylim=(row - 0.6, -0.6), yticks=[])
    axes.xaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    meaning = "Samples trained and kept, over what the live workers could do with stock PyTorch."
    axes.set_xlabel(f"{meaning}\nBars are whole runs, dots are rounds. {caption}", color=INK, size=9)
    axes.spines[["top", "right"]].set_visible(False)
    heading = (
        f"Goodput while a worker is killed every {ROUND_SECONDS} s and returns {ABSENCE_SECONDS} s later"
    )
    figure.suptitle(heading, color=INK, weight="bold")
    save(figure, file)
