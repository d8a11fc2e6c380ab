"""Keeps a copy of the pod's log in the store, since Kubernetes deletes a log with its pod.

It sends every two seconds. Nothing waits for it, and no failure of its own reaches the job.
"""

import asyncio
import contextlib
import logging
import time
from collections import deque
from collections.abc import Awaitable, Callable, Sequence

from seawall.agent.checkpointing.ownership import JobStage, job_stage
from seawall.agent.checkpointing.status import Refused
from seawall.agent.process.transcript import Lines, Transcript
from seawall.agent.redaction import Redactor
from seawall.checkpoint import logs
from seawall.checkpoint.logs import Segment
from seawall.checkpoint.stores.base import Store, StoreError
from seawall.checkpoint.stores.concurrency import cancel, in_thread
from seawall.protocol.control import PodAssignment

log = logging.getLogger(__name__)

PERIOD_SECONDS = 2.0  # Google Cloud Storage takes one write a second to a key.
CAP_BYTES = 64 << 20  # A pod's log keeps its first segments, and the newest that then fit.
FIRST_SEGMENTS = 16
_LAST_SECONDS = 3.0  # A pod that ends waits this long for its last lines to be stored.
_LINGER_SECONDS = 1.0  # A leader's last lines may still be in a pipe when another takes over.


class SegmentWriter:
    """Cuts one pod's lines into segments, and keeps those within the cap."""

    def __init__(self, job_uid: str, pod: str) -> None:
        self._job_uid, self._pod = job_uid, pod
        self._last: Segment | None = None
        self._text = bytearray()
        self._unsent: dict[Segment, bytearray] = {}
        self._first_bytes = 0
        self._later: deque[tuple[Segment, int]] = deque()  # These are full, and the cap may delete them.
        self._has_gap = False

    @property
    def is_sent(self) -> bool:
        return not self._unsent

    def add(self, line: bytes, *, leads: bool) -> None:
        last = self._last
        if last is None or last.leads != leads or len(self._text) + len(line) > logs.SEGMENT_BYTES:
            if last and last.number >= FIRST_SEGMENTS:
                self._later.append((last, len(self._text)))
            else:
                self._first_bytes += len(self._text)
            last = self._last = Segment(self._pod, last.number + 1 if last else 0, leads)
            self._text = bytearray()
        self._text += line
        self._unsent[last] = self._text

    async def send(self, store: Store) -> None:
        """Segments go in order, so one that has a successor in the store is complete. Raises StoreError."""
        for segment, text in list(self._unsent.items()):
            await store.write(segment.key(self._job_uid), bytes(text))
            del self._unsent[segment]
        room_bytes = CAP_BYTES - self._first_bytes - 2 * logs.SEGMENT_BYTES
        while self._later and sum(size for _, size in self._later) > room_bytes:
            key = self._later[0][0].key(self._job_uid)
            await (store.delete([key]) if self._has_gap else self._mark_gap(store, key))
            self._later.popleft()

    async def _mark_gap(self, store: Store, key: str) -> None:
        """The first segment to go leaves a line in its place, with the time of its own first."""
        text = bytearray()
        with contextlib.suppress(FileNotFoundError):
            await store.stream(key, text.extend)
        note = f"seawall: The middle of this pod's log was deleted, to keep it within {CAP_BYTES >> 20} MiB."
        await store.write(key, b"%s %s\n" % (text.partition(b" ")[0], note.encode()))
        self._has_gap = True


class LogShipper:
    def __init__(self, transcript: Transcript, job_uid: str, pod: str, redactor: Redactor) -> None:
        self._transcript, self._writer, self._redactor = transcript, SegmentWriter(job_uid, pod), redactor
        self._leads = self._had_rank = self._failing = False
        self._leads_until = 0.0
        self._closing = asyncio.Event()
        self._task: asyncio.Task[None] | None = None

    def start(self, opened_store: Callable[[], Awaitable[Store]]) -> None:
        self._task = asyncio.create_task(self._run(opened_store))

    def observe(self, assignment: PodAssignment, *, has_leader: bool) -> None:
        """Decides whether the pod's lines are part of the leader's history, from now on.

        A pod that loses its rank keeps its part, since a leader's traceback comes after its end. Before any
        rank, the first worker stands in for the leader, unless others are training already.
        """
        if (roster := assignment.roster) is None:
            return
        led = self._leads
        if any(rank is not None for rank in roster.ranks):
            self._had_rank, self._leads = True, has_leader or 0 in roster.ranks
        elif not self._had_rank:
            self._leads = assignment.index == 0 and job_stage(assignment) is not JobStage.TRAINING
        if led and not self._leads:
            self._leads_until = time.monotonic() + _LINGER_SECONDS
            asyncio.get_running_loop().call_later(_LINGER_SECONDS, self._apply_role)
        elif self._leads or time.monotonic() >= self._leads_until:
            self._apply_role()

    def _apply_role(self) -> None:
        self._transcript.leads = self._leads

    async def close(self) -> None:
        if self._task is not None:
            self._closing.set()
            await asyncio.wait([self._task], timeout=_LAST_SECONDS)
            await cancel([self._task])

    async def _run(self, opened_store: Callable[[], Awaitable[Store]]) -> None:
        try:
            store = await opened_store()
            is_last = False
            while not is_last:
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(PERIOD_SECONDS):
                        await self._closing.wait()
                is_last = self._closing.is_set()
                await self._ship(store)
        except Refused:
            pass  # The job has no right to the store, and its status says so.
        except Exception:
            log.exception("This pod's log is no longer stored.")

    async def _ship(self, store: Store) -> None:
        """While the store is down, new lines stay in the transcript, which has a limit."""
        try:
            if not self._writer.is_sent:
                await self._writer.send(store)
            if taken := self._transcript.take():
                await in_thread(self._add, taken)
                await self._writer.send(store)
            self._failing = False
        except StoreError as error:
            if not self._failing:
                log.warning("This pod's log cannot be stored at present: %s.", error)
            self._failing = True

    def _add(self, taken: Sequence[Lines]) -> None:
        secrets = self._redactor.secrets()
        first_role = next((each.leads for each in taken if each.leads is not None), self._leads)
        for lines in taken:
            for line in logs.stamped(lines.seconds, logs.redact(lines.text, secrets).split(b"\n")):
                self._writer.add(line, leads=first_role if lines.leads is None else lines.leads)
