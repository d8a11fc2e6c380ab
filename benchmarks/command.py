"""What the benchmarks' command lines have in common."""

import argparse
import contextlib
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from benchmarks.crew import Stalled
from seawall.kube.rest import RequestError
from seawall.sandbox.errors import SandboxError


def some_of(known: Sequence[str]) -> Callable[[str], list[str]]:
    """Returns the type of an option that lists names with commas between."""

    def parse(text: str) -> list[str]:
        if unknown := set(text.split(",")) - set(known):
            raise argparse.ArgumentTypeError(
                f"there is no {min(unknown)!r}. Choose from: {', '.join(known)}."
            )
        return [name for name in known if name in text.split(",")]

    return parse


def parser(
    module: str, description: str | None, results: Path, sections: Sequence[str], extra: Sequence[str] = ()
) -> argparse.ArgumentParser:
    """The sections in `extra` run only when they are named."""
    made, known = argparse.ArgumentParser(f"python -m {module}", description=description), [*sections, *extra]
    names = f"sections, with commas between: {', '.join(known)}"
    made.add_argument("--only", type=some_of(known), default=list(sections), help=names)
    made.add_argument("--output", type=Path, default=results, help="another file leaves the docs alone")
    made.add_argument("--keep-logs", action="store_true")
    return made


@contextlib.contextmanager
def workspace(options: argparse.Namespace) -> Iterator[Path]:
    """Yields a directory for sockets, checkpoints and logs. It stays if the run fails."""
    directory = Path(tempfile.mkdtemp(prefix="seawall-bench-"))
    try:
        yield directory
    except (Stalled, RequestError, SandboxError) as error:
        sys.exit(f"{error} The logs are in {directory}, and finished trials in {options.output}.")
    if options.keep_logs:
        print(f"The logs are in {directory}.")
    else:
        shutil.rmtree(directory)
