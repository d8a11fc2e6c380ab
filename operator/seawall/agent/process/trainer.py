"""One trainer process, from before its start until its exit has been explained."""

import asyncio
import contextlib
import ctypes
import logging
import math
import os
import signal
import time
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import replace

from seawall.agent.command.parse import BadCommand
from seawall.agent.devices import slice_environment
from seawall.agent.pod import Pod
from seawall.agent.process import exits
from seawall.agent.process.launcher import Launcher, Process
from seawall.agent.process.output import Output
from seawall.protocol import local, wire
from seawall.protocol.control import (
    Exit,
    ExitKind,
    RankAssignment,
    ReplicaAssignment,
    Stage,
    TrainerProgress,
    TrainerState,
    TrainerStatus,
)

TEARDOWN_SECONDS = 5.0  # for a process to end once it has said that it will
STACKS_SECONDS = 0.5
LAST_WORDS_SECONDS = 2.0  # for what a process sent before it ended to be read


Finish = Callable[["Trainer"], Awaitable[Exit]]

log = logging.getLogger(__name__)


class Trainer:
    def __init__(
        self, id: int, local_rank: int, pod: Pod, on_change: Callable[[], None], finish: Finish
    ) -> None:
        """`finish` runs if the process leads and exits 0, and has the last word on its exit."""
        self.id, self.local_rank, self._on_change, self._finish = id, local_rank, on_change, finish
        self.status = TrainerStatus(Stage.IDLE)
        self.assignment: RankAssignment | None = None
        self.replica: ReplicaAssignment | None = None
        self.exit: Exit | None = None
        self.writer: asyncio.StreamWriter | None = None  # once it has called join()
        self._told: object = None
        self._device_env = slice_environment(pod.gpu_slices, local_rank)
        self.progress_file = pod.shm_dir / f"seawall-progress-{id}"
        self.stacks_file = pod.work_dir / f"stacks-{id}"
        self.progress_file.write_bytes(bytes(ctypes.sizeof(local.ProgressPage)))
        self._page = local.map_progress_page(self.progress_file)
        self._task: asyncio.Task[None] | None = None
        self._process: Process | None = None
        self._pid: int | None = None  # of the process that called join(), which a shell may have started
        self._stop: int | None = None
        self._ended = self._doomed = False
        self._memory = exits.MemoryWatch(pod.shm_dir)
        self._started_at = time.monotonic()
        self.seeded = False  # it was started as a script that joins
        self.publishing = False
        self.hung_up = asyncio.Event()

    @property
    def running(self) -> bool:
        return self._task is not None and not self._ended

    @property
    def state(self) -> TrainerState:
        # The process may not have read of its replica yet, and a new coordinator must not give it another.
        status = replace(self.status, replica=self.replica)
        if self.exit:
            failed_in = self.assignment.roster if self.assignment and self.exit.kind is ExitKind.VICTIM else 0
            status = replace(status, stage=Stage.EXITED, broken=failed_in or status.broken)
        return TrainerState(
            self.id, status, self.writer is not None, self.assignment, self.exit, self.publishing
        )

    def start(self, launcher: Launcher, env: Mapping[str, str], arguments: tuple[str, ...] = ()) -> None:
        self.status, self.seeded = replace(self.status, stage=Stage.LOADING), local.SEED in env
        env = {**env, **self._device_env, "LOCAL_RANK": str(self.local_rank), local.TRAINER_ID: str(self.id)}
        self._task = asyncio.create_task(self._run(launcher, env, arguments))

    async def _run(self, launcher: Launcher, env: Mapping[str, str], arguments: tuple[str, ...]) -> None:
        output, self._started_at = Output(), time.monotonic()
        self._memory = exits.MemoryWatch(self.progress_file.parent)  # no earlier kill counts
        try:
            self._process = await launcher.start(env, output, arguments)
        except BadCommand as error:
            exit = Exit(ExitKind.FATAL, f"BadCommand: {error}")
        else:
            if self._stop:
                self._process.signal(self._stop)
            while not (await asyncio.wait([self._process.ended], timeout=1))[0]:
                self._oom_killed()
            self._process.signal(signal.SIGKILL)  # loader processes would hold its sockets open
            status = self._process.ended.result()
            exit = exits.from_status(status, await output.tail(), oom_killed=self._oom_killed())
        if self._stop:
            exit = Exit(ExitKind.YIELDED)  # an exit 0 that answers a signal is no success
        elif exit.kind is ExitKind.DONE:
            exit = await self._after_status_0()
        self.exit, self._ended, self.publishing = self.exit or self._timed(exit), True, False
        self._on_change()

    async def _after_status_0(self) -> Exit:
        if self.writer:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(LAST_WORDS_SECONDS):
                    await self.hung_up.wait()
        left = self.status.loop_exit
        if self.writer and not (self.status.stage is Stage.RELEASED or (left and left.saved)):
            message = (
                "exited with status 0 before its loop had ended and its state was saved. End job.steps() "
                "with job.stop() or a `break` on all ranks, and a loop of your own with job.finish()"
            )
            return Exit(ExitKind.FAULT, message)
        if self.exit or not self.status.leader:
            return Exit(ExitKind.DONE)
        self.publishing = True
        self._on_change()
        return await self._finish(self)

    def _oom_killed(self) -> bool:
        return self._memory.has_killed(time.monotonic())

    def _timed(self, exit: Exit) -> Exit:
        return replace(exit, ran_seconds=round(time.monotonic() - self._started_at, 1))

    def joined(self, writer: asyncio.StreamWriter, pid: int) -> None:
        # A rank that it got as a plain script means nothing to the library.
        self.writer, self._pid, self.assignment, self.status = writer, pid, None, TrainerStatus()
        self._page.worked_at = time.monotonic()

    def send(self, message: object) -> None:
        if self.writer and not self.writer.is_closing():
            self.writer.write(wire.encode(message))

    def tell(self, assignment: local.TrainerAssignment) -> None:
        if self.writer and assignment != self._told:
            self._told = assignment
            self.send(assignment)

    def hear_exit_report(self, exit: Exit) -> None:
        """The job need not wait for a dying process to tear itself down."""
        if exit.kind is ExitKind.YIELDED and self.replica and self.status.stage is Stage.LOADING:
            # A replica that can never form, as when its pods cannot reach each other, must not try for ever.
            exit = replace(exit, kind=ExitKind.VICTIM, message=f"ended, since {exit.message}")
        self.exit = self.exit or self._timed(exits.refine(exit, oom_killed=self._oom_killed()))
        asyncio.get_running_loop().call_later(TEARDOWN_SECONDS, self._signal, signal.SIGKILL)

    def stop(self, reason: str, *, grace_seconds: float = 0) -> None:
        """A process that has reported its exit is ending already, and may still be printing why.

        A victim of another's loss has no more to say, and its interpreter's teardown would delay its restart.
        """
        number = signal.SIGTERM if grace_seconds else signal.SIGKILL
        is_ending = self.exit and self.exit.kind is not ExitKind.VICTIM
        if self.running and not is_ending and self._stop not in (number, signal.SIGKILL):
            log.info("Stopping local rank %d, since %s.", self.local_rank, reason)
            self._stop = number
            self._signal(number)
            if grace_seconds:
                asyncio.get_running_loop().call_later(grace_seconds, self._signal, signal.SIGKILL)

    def stop_soon(self, reason: str) -> None:
        """A process that has left its loop by an exception needs a moment to say which."""
        if not self._doomed:
            self._doomed = True
            asyncio.get_running_loop().call_later(TEARDOWN_SECONDS, self.stop, reason)

    def _signal(self, number: int) -> None:
        if self._process and not self._process.ended.done():
            self._process.signal(number)

    def remove(self) -> None:
        self._signal(signal.SIGKILL)
        self.progress_file.unlink(missing_ok=True)
        self.stacks_file.unlink(missing_ok=True)

    async def stacks(self) -> str:
        """Every thread's stack. It works on a process that is stuck in native code, too.

        A dump from a signal handler can crash a process that is running Python. So the signal is only for
        one that does not answer, as when native code holds its GIL.
        """
        if not self.running or self._pid is None or not self.stacks_file.exists():
            return ""
        seen = self.stacks_file.stat().st_size
        self.send(local.DumpStacks())
        await asyncio.sleep(STACKS_SECONDS)
        with contextlib.suppress(OSError):
            if self.running and self.stacks_file.stat().st_size == seen:
                os.kill(self._pid, local.STACKS_SIGNAL)
                await asyncio.sleep(STACKS_SECONDS)
            return self.stacks_file.read_bytes()[seen:].decode(errors="replace")
        return ""

    def progress(self) -> TrainerProgress:
        page, now = self._page, time.monotonic()

        def age(moment: float) -> float | None:
            return round(now - moment, 4) if moment else None

        # The trainer writes a step's number last, so the rest is at least as new.
        step = page.step
        return TrainerProgress(
            trainer=self.id,
            step=step,
            roster=page.roster,
            step_roster=page.step_roster,
            steps_here=page.steps_here,
            step_age=age(page.stepped_at),
            vote_age=age(page.voted_at),
            work_age=age(page.worked_at),
            waiting=bool(page.waiting),
            busy=page.busy_until > now,
            loss=page.loss if page.steps_here and math.isfinite(page.loss) else None,
            step_seconds=round(page.step_seconds, 6),
            data_seconds=round(page.data_seconds, 6),
            compute_seconds=round(page.compute_seconds, 6),
            communication_seconds=round(page.communication_seconds, 6),
            samples=page.samples,
            stall_seconds=page.stall_seconds or None,
            total_stall_seconds=page.total_stall_seconds,
            cross_group_bytes=page.cross_group_bytes,
            consensus_distance=page.consensus_distance,
        )
