"""Works out how to start a trainer from the container's command."""

import ast
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path, PurePath

_PYTHON = re.compile(r"python[0-9.]*")
_LAUNCHER_MODULES = ("torch.distributed.run",)
# torchrun's flags that take no value. Seawall does the rendezvous, so most of the others are dropped.
_SWITCHES = {"--standalone", "--no-python", "--run-path", "--module", "-m", "--virtual-local-rank"}
# Settings that torch reads as it is imported, which a warm process has done before the script sets them.
_EARLY_SETTING = re.compile(
    r"""environ(\[|\.setdefault\()\s*["'](\w+_NUM_THREADS|TORCH(?!_NCCL|_HOME|ELASTIC)\w+|PYTORCH_\w+)["']\s*(\]\s*=[^=]|,)"""
)


class BadCommand(ValueError):
    """The message names the fix."""


@dataclass(frozen=True)
class Command:
    words: tuple[str, ...]  # one trainer process
    processes: int | None = None  # what a launcher's flags ask for

    @property
    def python_arguments(self) -> tuple[str, ...] | None:
        """`SCRIPT ...` or `-m MODULE ...`, if the command is Python with no flag that a fork would lose."""
        if not _PYTHON.fullmatch(PurePath(self.words[0]).name):
            return None
        rest = self.words[2:] if self.words[1:2] == ("-u",) else self.words[1:]
        if rest[:1] in (("-m",), ("-c",)):
            return rest if len(rest) > 1 else None
        return rest if rest and not rest[0].startswith("-") else None


def parse(words: Sequence[str], *, python: str, gpus: int) -> Command:
    """Takes a pasted torchrun command apart, and leaves any other as it is. Raises BadCommand."""
    if not words:
        raise BadCommand("The trainer container has no command. Set one, such as [python, train.py].")
    command = Command(tuple(words))
    arguments = command.python_arguments or ()
    if PurePath(words[0]).name == "torchrun":
        return _without_torchrun(words[1:], python, gpus)
    if arguments[:1] == ("-m",) and arguments[1] in _LAUNCHER_MODULES:
        return _without_torchrun(arguments[2:], words[0], gpus)
    return command


def _without_torchrun(arguments: Sequence[str], python: str, gpus: int) -> Command:
    rest, flags = list(arguments), {}
    while rest and rest[0].startswith("-"):
        name, equals, value = rest.pop(0).partition("=")
        name = name.replace("_", "-")
        flags[name] = value if equals or name in _SWITCHES or not rest else rest.pop(0)
    if not rest:
        raise BadCommand("The torchrun command names no script. Put it after the flags: torchrun train.py.")
    if "--no-python" in flags:
        command = Command(tuple(rest))
    else:
        command = Command((python, *(["-m"] if flags.keys() & {"-m", "--module"} else []), *rest))
    count = flags.get("--nproc-per-node")
    if count is None or count in ("auto", "gpu", "cpu"):
        return replace(command, processes=gpus or None)
    if not (count.isascii() and count.isdigit() and 0 < int(count[:6]) <= 1024):
        raise BadCommand(f"torchrun's --nproc-per-node is {count!r}. Give a number, or remove the flag.")
    return replace(command, processes=int(count))


def read_source(command: Command) -> str:
    """The text of the script that the command runs, or nothing if that cannot be told."""
    match command.python_arguments:
        case ("-c", text, *_):
            return text
        case ("-m", module, *_):
            base = module.replace(".", "/")
            paths = [Path(f"{base}.py"), Path(base, "__main__.py")]
        case (script, *_):
            paths = [Path(script)]
        case _:
            paths = []
    for path in paths:
        try:
            return path.read_text(encoding="utf-8-sig", errors="replace")
        except OSError:
            continue
    return ""


def imports_seawall(source: str) -> bool:
    """Such a script can load before it has a roster. One that imports it elsewhere is found out by join()."""
    try:
        statements = ast.parse(source).body
    except (SyntaxError, ValueError):
        return False
    names = [alias.name for each in statements if isinstance(each, ast.Import) for alias in each.names]
    names += [each.module or "" for each in statements if isinstance(each, ast.ImportFrom)]
    return any(name.partition(".")[0] == "seawall" for name in names)


def can_start_warm(command: Command, source: str) -> bool:
    return command.python_arguments is not None and not _EARLY_SETTING.search(source)
