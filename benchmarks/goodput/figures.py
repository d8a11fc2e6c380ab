"""Rewrites the goodput tables and chart from saved results: `python -m benchmarks.goodput.figures`."""

import statistics
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from benchmarks import report
from benchmarks.environment import ROOT
from benchmarks.goodput import chart
from benchmarks.goodput.accounting import Round, goodput, goodput_in_steps
from benchmarks.measures import quartiles
from benchmarks.scripts.terms import WORKERS
from benchmarks.targets import Verdict, duration

RESULTS = report.RECOVERY.with_name("goodput.json")
CHART = report.CHART.with_name("goodput.svg")
NAMES = {"seawall": "Seawall", "torchft": "torchft", "torchrun": "torchrun"}
MODELS = {"replicated": ("Replicated model", "DDP"), "sharded": ("Two FSDP2 replicas", "HSDP")}
TARGET = 0.95


def _sections(results: report.Results) -> Iterator[tuple[str, str, report.Results, dict[str, list[Round]]]]:
    """Yields a model's title, the name of its stock job, its section, and its contenders' rounds."""
    for model, (title, stock) in MODELS.items():
        if section := results["sections"].get(model):
            played = (name for name in NAMES if name in section["rounds"])
            yield title, stock, section, {n: [Round(**each) for each in section["rounds"][n]] for n in played}


def _each_round(rounds: list[Round]) -> list[float]:
    return [goodput([each]) for each in rounds]


def _end(section: report.Results, name: str) -> tuple[str, str]:
    """Returns the step at which the job ended, and its distance from the undisturbed model."""
    if not (end := section["ends"].get(name)):
        return "", ""
    distance = end["distance"]
    return f"{end['step']:,}", f"{distance:.2g}" if distance >= 0.01 else f"{distance:.0e}".replace("-0", "-")


def _goodput_rows(results: report.Results) -> Iterator[tuple[str, ...]]:
    for title, stock, section, contenders in _sections(results):
        for name, rounds in contenders.items():
            shares = _each_round(rounds)
            low, median, high = quartiles(shares)
            spread = f"{median:.1%}", f"{low:.1%} to {high:.1%}", f"{min(shares):.1%} to {max(shares):.1%}"
            yield (
                title,
                NAMES[name],
                f"{goodput(rounds):.1%}",
                *spread,
                str(len(rounds)),
                *_end(section, name),
            )
            title = ""
        if "stock" in section["ends"]:
            yield title, f"{stock}, undisturbed", *[""] * 5, *_end(section, "stock")


def _time_rows(results: report.Results) -> Iterator[tuple[str, ...]]:
    median = statistics.median
    for title, _, _, contenders in _sections(results):
        for name, rounds in contenders.items():
            ratios = [
                each.healthy_step_seconds / each.stock_step_seconds
                for each in rounds
                if each.healthy_step_seconds
            ]
            kill, back = (
                median(each.kill_seconds for each in rounds),
                median(each.return_seconds for each in rounds),
            )
            yield (
                title,
                NAMES[name],
                duration(kill),
                duration(back),
                f"{median(ratios):.2f}" if ratios else "",
            )
            title = ""


def _notes(results: report.Results) -> Iterator[str]:
    for title, stock, section, contenders in _sections(results):
        sentences = []
        if rounds := [each for rounds in contenders.values() for each in rounds]:
            full = duration(statistics.median(each.stock_step_seconds for each in rounds))
            short = duration(statistics.median(each.stock_short_step_seconds for each in rounds))
            sentences.append(
                f"A stock step took {full} with {WORKERS} workers and {short} with {section['short_size']}."
            )
        if "torchrun" in contenders:
            sentences.append(f"torchrun saved every {section['torchrun_interval_steps']} steps.")
        if "torchft" in contenders:
            share = goodput_in_steps(contenders["torchft"])
            sentences.append(f"If its smaller batches counted as whole, torchft would have {share:.1%}.")
        for name, count in Counter(section["stalls"]).items():
            sentences.append(
                f"**{NAMES.get(name, stock)} stalled in {count} more of the rounds, which are left out.**"
            )
        yield f"- {title}: {' '.join(sentences)}"


def parts(results: report.Results) -> list[str]:
    goodputs = ("Goodput", "Median round", "Quartiles", "Range", "Kills", "Last step", "Distance")
    times = ("Kill to the next step", "Return to a step of all", "Healthy step / stock")
    return [
        *report.runs(results),
        report.table(("Model", "Contender", *goodputs), _goodput_rows(results)),
        report.table(("Model", "Contender", *times), _time_rows(results)),
        "\n".join(_notes(results)),
    ]


def verdicts(results: report.Results) -> Iterator[Verdict]:
    for title, _, _, contenders in _sections(results):
        shares = {name: goodput(rounds) for name, rounds in contenders.items()}
        if (ours := shares.pop("seawall", None)) is not None:
            yield Verdict(f"{title}: goodput", f"{ours:.1%}", f"at least {TARGET:.0%}", ours >= TARGET)
            for name, theirs in shares.items():
                yield Verdict(
                    f"{title}: Seawall / {NAMES[name]}", f"{ours / theirs:.2f}", "over 1", ours > theirs
                )


def publish(results: report.Results, *, page: Path = report.PAGE, image: Path = CHART) -> None:
    groups = {
        title: [
            chart.Bar(
                NAMES[name], name == "seawall", goodput(rounds), _each_round(rounds), _end(section, name)[1]
            )
            for name, rounds in contenders.items()
        ]
        for title, _, section, contenders in _sections(results)
    }
    machine = next(iter(results["sections"].values()))["machine"].partition(" (")[0]
    chart.draw(groups, f"{WORKERS} workers on {machine}, gloo over loopback.", image)
    picture = f"![Goodput while workers are killed and return](images/{image.name})"
    page.write_text(report.fill(page.read_text(), "goodput figures", [picture, *parts(results)]))


def main() -> None:
    if not (results := report.read(RESULTS)):
        raise SystemExit(f"There is no {RESULTS.relative_to(ROOT)}. Run python -m benchmarks.goodput first.")
    publish(results)
    print(f"\nUpdated {report.PAGE.relative_to(ROOT)}.")


if __name__ == "__main__":
    main()
