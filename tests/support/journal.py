"""How a test and the training processes that it starts talk: through files in one directory.

Processes append what they do to the journal. A test arms *traps*, each of which springs once, in whichever
process first reaches its point.
"""

import collections
import json
import os
import time
from pathlib import Path

DIRECTORY = "TEST_JOURNAL"


class Journal:
    def __init__(self, directory=None):
        self.directory = Path(directory or os.environ[DIRECTORY])
        self._traps = self.directory / "traps"
        self._traps.mkdir(parents=True, exist_ok=True)
        self._file = self.directory / "journal.jsonl"
        self._file.touch()
        self._entries, self._read = collections.defaultdict(list), 0

    def write(self, kind, **fields):
        me = {
            "pid": os.getpid(),
            "pod": os.environ.get("SEAWALL_POD_NAME"),
            "node": os.environ.get("SEAWALL_NODE_NAME"),
        }
        with self._file.open("a") as file:
            file.write(json.dumps({"kind": kind, "time": time.time(), **me, **fields}) + "\n")

    def entries(self, kind, **wanted):
        with self._file.open("rb") as file:
            file.seek(self._read)
            whole, newline, _ = file.read().rpartition(b"\n")
        self._read += len(whole + newline)
        for entry in map(json.loads, whole.splitlines()):
            self._entries[entry["kind"]].append(entry)
        found = self._entries[kind]
        return [each for each in found if wanted.items() <= each.items()] if wanted else found.copy()

    def last_step(self):
        return next((each["step"] for each in reversed(self.entries("step"))), 0)

    def arm(self, action, at, **where):
        """`where` may name the `step`, `rank`, `pod` or `node`. With `always=True` it springs every time."""
        name = self._traps / f"{time.time_ns()}"
        name.with_suffix(".new").write_text(json.dumps({"action": action, "at": at, **where}))
        name.with_suffix(".new").rename(name.with_suffix(".armed"))
        return name.with_suffix(".armed")

    def spring(self, at, **here):
        """The traps that this process has just walked into."""
        here |= {
            "at": at,
            "pod": os.environ.get("SEAWALL_POD_NAME"),
            "node": os.environ.get("SEAWALL_NODE_NAME"),
        }
        for name in sorted(each for each in os.listdir(self._traps) if each.endswith(".armed")):  # noqa: PTH208
            path = self._traps / name
            try:
                trap = json.loads(path.read_text())
                if any(trap.get(key, value) != value for key, value in here.items()):
                    continue
                if not trap.get("always"):
                    path.unlink()
            except FileNotFoundError:
                continue
            if not trap.get("quiet"):
                self.write(
                    "trap", action=trap["action"], **{key: here[key] for key in ("at", "step", "rank")}
                )
            yield trap

    def set(self, flag, *, roster=0):
        """A trap that waits for the flag also waits until its process has heard of that roster."""
        (draft := self.directory / f"{flag}.draft").write_text(str(roster))
        draft.replace(self.directory / flag)

    def roster_of(self, flag):
        return int((self.directory / flag).read_text() or 0)

    def is_set(self, flag):
        return (self.directory / flag).exists()


def until(condition, what, seconds=90):
    """Returns the condition's first true value."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"timed out waiting for {what() if callable(what) else what}"
        time.sleep(0.02)
    return value
