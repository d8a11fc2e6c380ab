"""Takes the CPU time and the peak memory of work, in a process that does nothing else."""

import contextlib
import ctypes
import gc
import multiprocessing
import re
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

MEMORY = "Peak memory"

Work = Callable[[int, "Meter"], None]  # It takes a size.


class Meter:
    def __init__(self) -> None:
        self.figures: dict[str, float] = {}
        self._resident_bytes = 0

    def begin(self) -> None:
        """Call it once the inputs are made. What is free goes back, or small work would fit into it."""
        gc.collect()
        ctypes.CDLL(None).malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
        self._resident_bytes = _peak_bytes()

    @contextlib.contextmanager
    def phase(self, name: str) -> Iterator[None]:
        """Counts all threads, and the collection of the young objects that the phase leaves behind."""
        started = time.process_time()
        yield
        gc.collect(1)
        self.figures[name] = time.process_time() - started
        self.figures[MEMORY] = _peak_bytes() - self._resident_bytes


def trial(work: Work, size: int) -> dict[str, float]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as child:
        return child.submit(_measure, work, size).result()


def _measure(work: Work, size: int) -> dict[str, float]:
    work(2, Meter())  # What a process pays only once would make the small size look dearer than it is.
    work(size, meter := Meter())
    return meter.figures


def _peak_bytes() -> int:
    return 1024 * int(re.findall(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[0])
