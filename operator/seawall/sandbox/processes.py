"""Process trees, read from /proc. They stand in for the PID namespaces and cgroups that need root."""

import contextlib
import ctypes
import os
import signal
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

_PR_SET_CHILD_SUBREAPER = 36


@dataclass(frozen=True)
class Process:
    pid: int
    parent: int
    started: int  # clock ticks since boot; tells a process from a later one with the same pid
    exited: bool


def pids() -> list[int]:
    return [int(name) for name in os.listdir("/proc") if name.isdigit()]  # noqa: PTH208 (5 times faster)


def read(pid: int, name: str) -> bytes:
    """One of a process's files; empty if the process is gone or is another user's."""
    try:
        return Path(f"/proc/{pid}/{name}").read_bytes()
    except OSError:
        return b""


def inspect(pid: int) -> Process | None:
    fields = read(pid, "stat").rpartition(b")")[2].split()
    if not fields:
        return None
    # The first thread is a zombie while the others still hold the sockets.
    exited = fields[0] in (b"Z", b"X") and int(fields[17]) <= 1
    return Process(pid, parent=int(fields[1]), started=int(fields[19]), exited=exited)


def children_by_parent() -> dict[int, list[int]]:
    children = defaultdict(list)
    for process in filter(None, map(inspect, pids())):
        children[process.parent].append(process.pid)
    return children


def trees(roots: Iterable[int]) -> list[int]:
    """The roots and all their descendants, parents first."""
    children = children_by_parent()
    found = list(roots)
    for pid in found:
        found.extend(children.pop(pid, ()))
    return found


def with_variable(name: str, value: str) -> list[int]:
    """The processes that started with this in their environment."""
    entry = f"{name}={value}".encode()
    return [pid for pid in pids() if entry in read(pid, "environ").split(b"\0")]


def send(targets: Iterable[int], number: signal.Signals) -> None:
    for pid in targets:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.kill(pid, number)


def freeze(roots: list[int]) -> list[int]:
    """Stop whole trees, with whatever they fork meanwhile. Returns their members, parents first."""
    stopped: list[int] = []
    fresh = roots
    while fresh:
        send(fresh, signal.SIGSTOP)
        stopped += fresh
        known = set(stopped)
        fresh = [pid for pid in trees(roots) if pid not in known]
    return stopped


def thaw(roots: list[int]) -> None:
    send(reversed(trees(roots)), signal.SIGCONT)


def kill(roots: list[int]) -> list[int]:
    """End whole trees so that no member sees another die. Returns their members."""
    members = freeze(roots)
    # Children first: the kernel wakes a stopped process group whose parent dies.
    send(reversed(members), signal.SIGKILL)
    return members


def orphan_adopter() -> Callable[[], object]:
    """A call that makes its process inherit orphaned descendants, as PID 1 does. The role survives exec."""
    prctl = ctypes.CDLL(None).prctl
    return lambda: prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
