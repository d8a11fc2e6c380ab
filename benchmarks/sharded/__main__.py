"""What faults and healthy steps cost a sharded model, and what the screen for wild gradients costs."""

import contextlib
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks import command, jobs, peers, report
from benchmarks.environment import peers_python
from benchmarks.recovery import conditions
from benchmarks.scripts.terms import WIDTH
from benchmarks.sharded import figures
from benchmarks.sharded.trials import Trials
from seawall.sandbox.cluster import Sandbox

RESULTS = report.RECOVERY.with_name("sharded.json")
SECTIONS = ("screen", "step", "kill", "memory", "lone")
TRIALS = 10


def measure(sections: list[str], count: int, width: int, directory: Path, output: Path) -> None:
    """Saves after every trial. Sections that this run leaves out keep their earlier results."""
    python, modules = (peers_python(), ["torchft"]) if "kill" in sections else (sys.executable, [])
    results, started = report.read(output) or {"sections": {}}, time.monotonic()
    taken = conditions() | {"width": width}

    def turns(section: str) -> Iterator[int]:
        for trial in range(count):
            yield trial
            for name, samples in trials.samples.items():
                rounded = {series: [round(each, 7) for each in values] for series, values in samples.items()}
                results["sections"][name] = taken | {"samples": rounded}
            report.write(results, output)
            seconds = time.monotonic() - started
            print(f"{seconds:5.0f} s  {section}: trial {trial + 1} of {count}", flush=True)

    with contextlib.ExitStack() as stack:
        modules += ["torch.distributed.fsdp", "torch.distributed.checkpoint.state_dict"]
        zygote = peers.Zygote(python, directory / "peers.log", *modules)
        stack.callback(zygote.close)
        sandbox = stack.enter_context(Sandbox(directory / "sandbox")).up(nodes=jobs.NODES)
        jobs.yield_control_plane(sandbox)
        stack.callback(jobs.ForkServer(address := directory / "fork.sock", directory / "fork.log").close)
        trials = Trials(directory, sandbox, address, zygote, width, turns)
        trials.run(sections, count)


def main() -> None:
    parser = command.parser("benchmarks.sharded", __doc__, RESULTS, SECTIONS)
    parser.add_argument("--trials", type=int, default=TRIALS)
    parser.add_argument("--width", type=int, default=WIDTH, help="of the model's layers")
    options = parser.parse_args()
    if min(options.trials, options.width) < 1:
        parser.error("--trials and --width must be at least 1.")
    if options.width != WIDTH and options.output == RESULTS:
        parser.error(f"The docs describe a width of {WIDTH}. For another, name a file with --output.")
    with command.workspace(options) as directory:
        measure(options.only, options.trials, options.width, directory, options.output)
    results = report.read(options.output)
    print(
        "", *figures.parts(results), report.judged(figures.verdicts(report.samples_of(results))), sep="\n\n"
    )
    if options.output == RESULTS:
        report.PAGE.write_text(figures.publish(results, report.PAGE.read_text()))


if __name__ == "__main__":
    main()
