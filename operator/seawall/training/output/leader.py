"""Has the output synced while this process leads, and restored when it begins to.

Both happen while the script is inside the library, so no file is half-way through a write of its main thread.
"""

import os
import time
from collections.abc import Callable
from pathlib import Path

from seawall.protocol import local
from seawall.protocol.control import Restored
from seawall.protocol.output import (
    AwaitHandover,
    AwaitOutput,
    Handover,
    OutputProgress,
    RestoreOutput,
    SyncOutput,
)
from seawall.protocol.snapshots import Peer, RequestRefused
from seawall.training.errors import SeawallError
from seawall.training.logs import log
from seawall.training.membership.agent_client import AgentClient
from seawall.training.membership.group import Group
from seawall.training.output.writers import OpenWriters
from seawall.training.progress import ProgressMeter

WAIT_SECONDS = 30.0  # Ranks that could train wait this long for files. Later ones arrive between steps.
_POLL_SECONDS = 0.5


class LeaderOutput:
    """Every rank has one, and makes the same calls. It does nothing in a job without a store."""

    def __init__(self, agent: AgentClient, meter: ProgressMeter, steps_done: Callable[[], int]) -> None:
        self._agent, self._meter, self._steps_done = agent, meter, steps_done
        self._enabled = agent.supervised and agent.info.settings.checkpoint is not None
        self._writers = OpenWriters(Path(os.environ.get(local.OUTPUT_DIR, "output")))
        self._roster, self._leads = 0, False
        self._leader: Peer | None = None
        self._handover: Handover | None = None
        self._restored: Restored | None = None
        self._look_again_at: float | None = None  # It is set while files are yet to arrive.
        self._awaited_until: float | None = None  # It is set while the script is to wait for them.

    def follow(self, group: Group) -> None:
        """Call it once a new group holds the state. A new leader's agent begins to fetch the files."""
        restored, handover, led = self._agent.status.restored, self._handover, self._leads
        restarted = restored != self._restored
        self._roster, self._leader, self._handover = group.number, group.members[0].agent, None
        self._leads, self._restored = self._enabled and group.rank == 0, restored
        if not self._leads:
            self._look_again_at = None
        elif restarted or not led:
            self._writers.flush()
            if not self._ask(RestoreOutput(group.number, self._steps_done(), restarted, handover)).restored:
                self._awaited_until = time.monotonic() + self._patience_seconds(restarted=restarted)

    def await_files(self, attempted: bool) -> None:
        """Call it before the script goes on. `attempted` says that its loss function may have run."""
        deadline, self._awaited_until = self._awaited_until, None
        if deadline is None or self._look_again_at is None:
            return
        if attempted:
            self._writers.flush()
        while True:
            hurried = self._agent.assignment.noticed or time.monotonic() > deadline
            progress = self._ask(AwaitOutput(script_ran=attempted, seconds=0 if hurried else _POLL_SECONDS))
            if progress.restored:
                return
            if hurried or progress.stalled:
                log.warning("Training on while the files of job.output_dir are still to come from the store.")
                return

    def sync(self, *, hurried: bool = False) -> None:
        """Call it before each save. It returns as soon as the agent has its own copy of what has changed."""
        if self._leads:
            self._catch_up()
            self._writers.flush()
            self._request(SyncOutput(self._roster, self._steps_done(), hurried))

    def sync_and_wait(self) -> None:
        """Call it where nothing else would wait for the sync, as before the job fails."""
        self.sync(hurried=self._agent.assignment.noticed)
        deadline = time.monotonic() + min(WAIT_SECONDS, self._agent.seconds_left() / 2)
        while self._leads and time.monotonic() < deadline:
            progress = self._ask(AwaitOutput(script_ran=True, seconds=_POLL_SECONDS))
            if progress.stored or progress.stalled:
                return

    def after_vote(self, *, changing: bool, restarting: bool, finished: bool) -> None:
        """Call it between two steps. `changing` says that a new roster follows, in which another may lead."""
        if self._look_again_at is not None and (finished or time.monotonic() > self._look_again_at):
            self._catch_up()
        # The code after the loop may read the files, and the job cannot end without its store anyway.
        while finished and self._look_again_at is not None and self._agent.noticed_at is None:
            self._ask(AwaitOutput(script_ran=True, seconds=_POLL_SECONDS))
        if restarting and self._agent.assignment.noticed:
            self.sync_and_wait()  # The next processes will not know whose agent to ask.
        elif changing and not restarting and self._leader is not None:
            self.sync()
            self._handover = Handover(self._leader, AwaitHandover(self._roster, self._steps_done()))

    def _patience_seconds(self, *, restarted: bool) -> float:
        """After a restart only the other ranks' first collective limits the wait, as it has a timeout."""
        limit = self._agent.info.settings.nccl.collective_timeout_seconds / 2
        return limit if restarted else min(limit, WAIT_SECONDS)

    def _catch_up(self) -> None:
        if self._look_again_at is not None:
            self._writers.flush()
            self._ask(AwaitOutput(script_ran=True, seconds=0))

    def _ask(self, request: RestoreOutput | AwaitOutput) -> OutputProgress:
        progress = self._request(request)
        assert isinstance(progress, OutputProgress)
        self._writers.seek_to_end(progress.rewritten)
        self._look_again_at = None if progress.restored else time.monotonic() + _POLL_SECONDS
        return progress

    def _request(self, request: object) -> object:
        with self._meter.busy(self._agent.live_settings.hang_timeout_seconds):
            reply = self._agent.request(request)
        if isinstance(reply, RequestRefused):
            raise SeawallError(reply.message)
        return reply
