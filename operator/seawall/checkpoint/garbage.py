"""Keeps Python's cycle collector out of the work that describes a large state."""

import contextlib
import gc
from collections.abc import Iterator


@contextlib.contextmanager
def collection_paused() -> Iterator[None]:
    """Serves as a decorator too, nests, and leaves a collector that was off as it is.

    A state's description is several small objects for each tensor, with no cycle among them. Their number
    sets off collections that visit the whole heap, which for many tensors cost more than the work itself.
    """
    pausing = gc.isenabled()
    if pausing:
        gc.disable()
    try:
        yield
    finally:
        if pausing:
            gc.enable()
