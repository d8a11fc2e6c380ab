"""Makes a sandbox's nodes come and go as a trace's do."""

import time
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from enum import StrEnum

from seawall.reliability.traces import Trace
from seawall.sandbox.cluster import Sandbox


class Action(StrEnum):
    RESTORE = "restore"
    PREEMPT = "preempt"
    KILL = "kill"


@dataclass(frozen=True)
class Move:
    seconds: float
    action: Action
    node: str
    notice_seconds: float = 0


def moves(trace: Trace, names: Sequence[str], *, notice_seconds: float = 0) -> list[Move]:
    """In order of time. There must be a name for each node at the trace's peak.

    A node that arrives takes the name that has been free for longest. A notice comes before the trace's
    removal, so it takes no capacity away, and never before the node's own arrival.
    """
    free = deque(names)
    present: dict[int, Move] = {}
    found = []
    for change in trace.changes:
        for number in change.removed:
            arrival = present.pop(number)
            if notice := min(notice_seconds, change.seconds - arrival.seconds):
                warned_at = max(change.seconds - notice, arrival.seconds)
                found.append(Move(warned_at, Action.PREEMPT, arrival.node, notice))
            found.append(Move(change.seconds, Action.KILL, arrival.node))
            free.append(arrival.node)
        for number in change.added:
            present[number] = Move(change.seconds, Action.RESTORE, free.popleft())
            found.append(present[number])
        if change is trace.changes[0]:
            # A node that was merely killed would look ready for a while, and be given pods.
            found += (Move(0, Action.PREEMPT, name) for name in free)
    return sorted(found, key=lambda move: move.seconds)


def when_due(schedule: Iterable[Move], *, began: float, seconds: float) -> Iterator[Move]:
    """Yields each move at its time after `began` on the monotonic clock, and ends `seconds` after it."""
    for move in schedule:
        time.sleep(max(0, began + move.seconds - time.monotonic()))
        yield move
    time.sleep(max(0, began + seconds - time.monotonic()))


def make(sandbox: Sandbox, move: Move) -> None:
    match move.action:
        case Action.RESTORE:
            sandbox.restore(move.node, wait=False)
        case Action.PREEMPT:
            sandbox.preempt(move.node, move.notice_seconds)
        case Action.KILL:
            sandbox.kill(move.node)
