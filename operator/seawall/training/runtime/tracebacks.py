"""Shortens a traceback for a job's status, which has room for a few frames. The pod's log has all of them."""

import itertools
from pathlib import Path
from traceback import FrameSummary, TracebackException

_OURS = f"{Path(__file__).parents[2]}/"


def abridged(error: BaseException) -> str:
    """Of each run of Seawall's own frames it keeps the ends, so that the script's frames are not cut off."""
    summary = TracebackException.from_exception(error)
    kept: list[FrameSummary] = []
    for is_ours, run in itertools.groupby(summary.stack, lambda frame: frame.filename.startswith(_OURS)):
        frames = list(run)
        kept += [frames[0], frames[-1]] if is_ours and len(frames) > 2 else frames
    summary.stack[:] = kept
    return "".join(summary.format())
