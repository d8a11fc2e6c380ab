"""Scripts that import neither Seawall nor torch: `python -m tests.jobs.plain BEHAVIOUR [ARGUMENT]`."""

import mmap
import os
import signal
import sys
import tempfile
import time

from tests.support.journal import Journal

journal = Journal()


def succeed():
    pass


def wait():
    while not journal.is_set("finish"):
        time.sleep(0.05)


def need(mebibytes):
    """Holds the memory for long enough that a limit notices."""
    held = b"x" * (int(mebibytes) << 20)
    journal.write("holding", bytes=len(held))
    wait()


def share(mebibytes, room=None):
    """Fills shared memory as a loader's worker does. A page that has no room is a bus error."""
    with tempfile.TemporaryFile(dir=os.environ["SEAWALL_SHM_DIR"]) as file:
        file.truncate(int(mebibytes) << 20)
        batch = mmap.mmap(file.fileno(), 0)
        file.truncate(int(room or mebibytes) << 20)
        batch.write(b"x" * len(batch))


signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
journal.write("start", size=int(os.environ["WORLD_SIZE"]))
globals()[sys.argv[1]](*sys.argv[2:])
journal.write("end")
