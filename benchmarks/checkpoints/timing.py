"""Gives every contender the same start."""

import contextlib
import mmap
import time
from collections.abc import Callable

import psutil

_LOOK_SECONDS = 0.05
_LONGEST_WAIT_SECONDS = 10


def timed(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    kept = work()  # freeing it is not part of the work
    seconds = time.perf_counter() - started
    del kept
    return seconds


def settle(process: psutil.Process) -> None:
    """Waits until a process has stopped using the CPU, so that its work is not charged to the next."""
    before, deadline = None, time.monotonic() + _LONGEST_WAIT_SECONDS
    while (now := sum(process.cpu_times()[:2])) != before and time.monotonic() < deadline:
        before = now
        time.sleep(_LOOK_SECONDS)


def wake_free_memory(size_bytes: int) -> None:
    """Touches and frees memory, which the next to ask for some then gets.

    A virtual machine may hand memory that has been free for a second or two back to its host. The first
    touch then costs tens of times as much, and would be charged to whoever happens to follow a pause.
    """
    with mmap.mmap(-1, size_bytes, mmap.MAP_PRIVATE) as memory:
        with contextlib.suppress(OSError):
            memory.madvise(mmap.MADV_HUGEPAGE)
        pages = range(0, size_bytes, mmap.PAGESIZE)
        memory[:: mmap.PAGESIZE] = bytes(len(pages))
