"""What a framework's adapter needs of a job.

A framework acts on a step long after the optimizer has: it evaluates, stops early and changes schedules.
So a step is counted when it ends, and the vote on it, with any save, waits until the next is about to begin.
"""

import os
from collections.abc import Callable
from pathlib import Path

from torch.nn import Module

from seawall.protocol import settings
from seawall.training import misuse
from seawall.training.directory import Directory
from seawall.training.errors import Misuse
from seawall.training.job import Job, join


def join_with_batch(global_batch_size: int | None, owner: str) -> Job:
    """Returns only at a world size that divides the batch."""
    if global_batch_size is None:
        raise Misuse(
            f"{owner} needs global_batch_size, the number of samples in one optimizer step on all ranks "
            "together. It stays the same when workers come and go."
        )
    misuse.check_count("global_batch_size", global_batch_size)
    job = join(in_place=False)
    job._own_loop.keep_batch(global_batch_size)
    return job


class FrameworkLoop:
    def __init__(self, job: Job, write: Callable[[Path], None]) -> None:
        """Restores the job. `write` runs on all ranks; the leader's writes the framework's checkpoint."""
        self.job = job
        self._directory: Directory | None = None
        if job._link.supervised:
            self._directory = Directory(Path(os.environ[settings.WORK_DIR], "framework"), write)
            job.track(framework=self._directory)
        self.steps_done = job.restore()
        self.restored = self._directory.path if self._directory and self.steps_done else None
        self._vote_due = False

    @property
    def stopped(self) -> bool:
        return not self.job._member.in_loop

    def expect(self, total_steps: int | None) -> None:
        self.job._link.stand(total_steps=total_steps)

    def worked(self) -> None:
        """A sign of life from an evaluation, which may take longer than a step is allowed to."""
        self.job._member.vitals.worked()

    def end_step(self, model: Module, loss: float | None) -> None:
        # Not before now: until the framework has loaded and wrapped the model, the ranks' weights may differ.
        self.job._tracked.watched = [model]
        self.job._own_loop.count_step(loss)
        self.steps_done, self._vote_due = self.steps_done + 1, True

    def may_step(self) -> bool:
        """The state may be saved here, and the process ends here if the roster changes."""
        if self._vote_due:
            self._vote_due = False
            self.job._own_loop.vote()
        return not self.stopped

    def finish(self, *, early: bool) -> None:
        if early:
            self.job.stop()
        self.job.finish()
