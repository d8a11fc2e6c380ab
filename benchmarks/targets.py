"""Turns samples into the rows of the figures table, and judges each target."""

import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from benchmarks.measures import quartiles

Samples = Mapping[str, Mapping[str, Sequence[float]]]  # by section, then by series

# A measure's title, and its rows as (label, section, series).
MEASURES = {
    "Worker killed, to the next finished step": (
        ("Seawall", "kill", "seawall"),
        ("Seawall, rank 0", "kill", "seawall, rank 0"),
        ("Seawall, other ranks", "kill", "seawall, other ranks"),
        ("torchft", "kill", "torchft"),
        ("torchft, rank 0", "kill", "torchft, rank 0"),
        ("torchft, other ranks", "kill", "torchft, other ranks"),
        ("torchrun", "kill", "torchrun"),
        ("torchrun, rank 0", "kill", "torchrun, rank 0"),
        ("torchrun, other ranks", "kill", "torchrun, other ranks"),
        ("torchrun without forking", "cold", "worker"),
        ("Floor", "kill", "floor"),
    ),
    "Worker frozen, to the next finished step": (("Seawall", "frozen", "seawall"),),
    "Steps lost": (
        ("Seawall, killed", "kill", "seawall, steps lost"),
        ("Seawall, frozen", "frozen", "seawall, steps lost"),
        ("torchft", "kill", "torchft, steps lost"),
        ("torchrun", "kill", "torchrun, steps lost"),
    ),
    "Healthy step": (
        ("Seawall", "step", "seawall"),
        ("Seawall, one vote", "step", "seawall, one vote"),
        ("DDP", "step", "ddp"),
        ("torchft", "step", "torchft"),
    ),
    "Short healthy step": (
        ("Seawall", "short", "seawall"),
        ("Seawall, one vote", "short", "seawall, one vote"),
        ("DDP", "short", "ddp"),
        ("torchft", "short", "torchft"),
    ),
    "Extra pause for a notice": (("Seawall", "notice", "seawall"), ("One step", "notice", "one step")),
    "Extra pause for a join": (
        ("Seawall", "join", "seawall"),
        ("One broadcast of the state", "join", "broadcast"),
        ("One send of it, to one peer", "join", "send"),
    ),
    "Plain script, trainer killed, to the next finished step": (
        ("Seawall", "plain", "seawall"),
        ("torchrun", "plain", "torchrun"),
        ("torchrun without forking", "cold", "trainer"),
    ),
}

# A target's title, its section, the two series whose medians are divided, and the bound on that.
RATIOS = (
    ("Worker killed: torchrun / Seawall", "kill", "torchrun", "seawall", "at least", 20),
    ("Worker killed: torchft / Seawall", "kill", "torchft", "seawall", "at least", 1.5),
    ("Worker killed: Seawall / floor", "kill", "seawall", "floor", "at most", 1.2),
    ("Healthy step: Seawall / DDP", "step", "seawall", "ddp", "at most", 1.02),
    ("Healthy step: Seawall with one vote / DDP", "step", "seawall, one vote", "ddp", "at most", 1.02),
    ("Short healthy step: Seawall / DDP", "short", "seawall", "ddp", "at most", 1.08),
    ("Short healthy step: Seawall with one vote / DDP", "short", "seawall, one vote", "ddp", "at most", 1.08),
    ("Notice: extra pause / one step", "notice", "seawall", "one step", "under", 1),
    ("Join: extra pause / one broadcast", "join", "seawall", "broadcast", "at most", 1.2),
    ("Plain script: torchrun / Seawall", "plain", "torchrun", "seawall", "at least", 4),
)


class Verdict(NamedTuple):
    title: str
    measured: str
    target: str
    met: bool | None  # None where a figure is only shown


def duration(seconds: float) -> str:
    if abs(seconds) >= 1:
        return f"{seconds:.2f} s"
    return f"{seconds * 1000:.{1 if abs(seconds) < 0.1 else 0}f} ms"


def _unit(section: str, series: str) -> Callable[[float], str]:
    if section == "memory":
        return lambda size: f"{size / 1e6:.0f} MB"
    if series.endswith(", screen"):
        return lambda seconds: f"{seconds * 1000:.2f} ms"
    return "{:g}".format if series.endswith(("steps lost", "interval")) else duration


def figures(
    samples: Samples, measures: Mapping[str, Sequence[tuple[str, str, str]]] = MEASURES
) -> Iterator[tuple[str, ...]]:
    """Measure, contender, median, quartiles, range and number of trials."""
    for title, rows in measures.items():
        for label, section, series in rows:
            if values := samples.get(section, {}).get(series):
                show = _unit(section, series)
                low, median, high = map(show, quartiles(values))
                extremes = f"{show(min(values))} to {show(max(values))}"
                yield title, label, median, f"{low} to {high}", extremes, str(len(values))
                title = ""


def verdicts(samples: Samples) -> Iterator[Verdict]:
    median = statistics.median
    for title, section, above, below, relation, bound in RATIOS:
        if above in samples.get(section, ()):
            ratio = median(samples[section][above]) / median(samples[section][below])
            met = {"at least": ratio >= bound, "at most": ratio <= bound, "under": ratio < bound}[relation]
            yield Verdict(title, f"{ratio:.3f}" if ratio < 2 else f"{ratio:.1f}", f"{relation} {bound}", met)
    for title, section, series in (("Worker killed", "kill", "worker"), ("Plain script", "plain", "trainer")):
        if section in samples and "cold" in samples:
            ratio = median(samples["cold"][series]) / median(samples[section]["seawall"])
            yield Verdict(f"{title}: torchrun without forking / Seawall", f"{ratio:.1f}", "none", None)
    if frozen := samples.get("frozen"):
        timeout = median(frozen["timeout"])
        beyond = median(frozen["seawall"]) - timeout
        title = f"Worker frozen: time beyond a workerTimeoutSeconds of {timeout:g}"
        yield Verdict(title, duration(beyond), "within 1 s", abs(beyond) <= 1)
    if lost := [
        n for name in ("kill", "frozen") for n in samples.get(name, {}).get("seawall, steps lost", ())
    ]:
        yield Verdict(f"Steps lost, in all {len(lost)} losses", f"{sum(lost):g}", "0", not any(lost))
    if kill := samples.get("kill"):
        leader, (_, _, others) = median(kill["seawall, rank 0"]), quartiles(kill["seawall, other ranks"])
        target = f"at most {duration(others)}, the other ranks' upper quartile"
        yield Verdict("Rank 0 killed: median", duration(leader), target, leader <= others)


def of_checkpoints(comparison: Mapping[str, Any]) -> Iterator[Verdict]:
    stalls, transfers = comparison["stall_seconds"], comparison["transfer_seconds"]
    for title, ours, theirs, most in (
        ("stall / memory copy", "seawall", "memory copy", 1.2),
        ("the same without the check for NaN", "seawall, without the check for NaN", "memory copy", None),
        ("stall / dcp.async_save", "seawall", "dcp.async_save", 0.5),
    ):
        ratio = stalls[ours] / stalls[theirs]
        yield Verdict(title, f"{ratio:.2f}", f"at most {most}" if most else "none", most and ratio <= most)
    for ours, raw, least in (("upload", "raw upload", 0.7), ("restore", "raw download", 0.75)):
        best = min(seconds for name, seconds in transfers.items() if name.startswith(raw))
        ratio = best / transfers[f"seawall {ours}"]
        yield Verdict(f"{ours} rate / best raw", f"{ratio:.2f}", f"at least {least}", ratio >= least)
