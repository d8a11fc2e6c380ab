"""The coordinator's I/O: agents' connections and timers, around one pure state machine per job."""

import asyncio
import contextlib
import logging
import ssl
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Sequence

from seawall.coordinator import summary
from seawall.coordinator.facts import Identity, PodFact, Rules, Unauthenticated
from seawall.coordinator.report import Announcement, Record, Report
from seawall.coordinator.runner import Allowance, Runner
from seawall.protocol import wire
from seawall.protocol.control import Hello, Rejected, Welcome

TICK_SECONDS = 0.25
GREETING_SECONDS = 10
HELLO_LIMIT_BYTES = 16 << 10

log = logging.getLogger(__name__)


class Coordinator:
    """Every method runs on the event loop, and none but `start` and `close` waits."""

    def __init__(
        self, *, authenticate: Callable[[str], Awaitable[Identity]], on_change: Callable[[str], None]
    ) -> None:
        """`authenticate(token)` raises Unauthenticated, or OSError when it cannot tell.

        `on_change(job_uid)` is called when the job's report needs action. Progress alone does not call it.
        """
        self.refusals: Counter[str] = Counter()  # connections refused or cut, by reason
        self._authenticate, self._on_change = authenticate, on_change
        self._runners: dict[str, Runner] = {}
        self._writers: set[asyncio.StreamWriter] = set()
        self._server: asyncio.Server | None = None
        self._ticker: asyncio.Task[None] | None = None
        self._epoch = time.time() - time.monotonic()

    @property
    def connections(self) -> int:
        return sum(len(runner.writers) for runner in self._runners.values())

    def _now(self) -> float:
        """Reads like the wall clock, but never jumps."""
        return self._epoch + time.monotonic()

    async def start(self, host: str, port: int, tls: ssl.SSLContext | None) -> int:
        """Listens, and returns the port."""
        self._server = await asyncio.start_server(
            self._serve,
            host,
            port,
            ssl=tls,
            ssl_handshake_timeout=GREETING_SECONDS if tls else None,
            backlog=4096,
        )
        self._ticker = asyncio.create_task(self._tick())
        return int(self._server.sockets[0].getsockname()[1])

    async def close(self) -> None:
        """Stops judging, then closes every connection. Agents train on and reconnect."""
        for runner in self._runners.values():
            runner.stop()
        if self._server:
            self._server.close()
        for writer in self._writers:
            writer.transport.abort()
        if self._ticker:
            self._ticker.cancel()
            await asyncio.wait([self._ticker])

    def adopt(self, job_uid: str, rules: Rules, record: Record) -> None:
        """Takes a job on. New rosters are numbered above `record.roster`."""
        self.forget(job_uid)
        self._runners[job_uid] = Runner(rules, record, self._now, lambda: self._on_change(job_uid))

    def update(self, job_uid: str, rules: Rules, pods: Sequence[PodFact], *, roster_ceiling: int) -> None:
        """No roster is numbered above `roster_ceiling`, which the caller has stored durably."""
        runner = self._runners[job_uid]
        runner.machine.observe(rules, pods, roster_ceiling, self._now())
        runner.advance()

    def report(self, job_uid: str) -> Report:
        return summary.report(self._runners[job_uid].machine.job)

    def take_announcements(self, job_uid: str) -> list[Announcement]:
        job = self._runners[job_uid].machine.job
        taken, job.announcements = job.announcements, []
        return taken

    def conclude(self, job_uid: str, *, succeeded: bool) -> None:
        """Tells the job's agents, present and future, to exit. Call it once the verdict is stored."""
        runner = self._runners[job_uid]
        runner.machine.conclude(succeeded=succeeded)
        runner.advance()

    def forget(self, job_uid: str) -> None:
        if runner := self._runners.pop(job_uid, None):
            runner.stop()

    async def _tick(self) -> None:
        while True:
            due = time.monotonic() + TICK_SECONDS
            await asyncio.sleep(TICK_SECONDS)
            late = time.monotonic() - due
            for runner in list(self._runners.values()):
                runner.tick(late if late > TICK_SECONDS else 0)

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._writers.add(writer)
        try:
            async with asyncio.timeout(GREETING_SECONDS):
                identity = await self._greet(reader)
            if runner := self._runners.get(identity.job_uid):  # otherwise the agent tries again
                writer.write(wire.encode(Welcome(wire.VERSION)))
                await self._listen(runner, identity.pod, reader, writer)
        except (Unauthenticated, wire.ProtocolError) as error:
            self.refusals[error.reason if isinstance(error, Unauthenticated) else "malformed"] += 1
            log.warning("Refused an agent at %s: %r", writer.get_extra_info("peername"), str(error))
            writer.write(wire.encode(Rejected(str(error))))
        except (OSError, EOFError):
            pass
        finally:
            self._writers.discard(writer)
            with contextlib.suppress(OSError, RuntimeError):
                writer.close()

    async def _greet(self, reader: asyncio.StreamReader) -> Identity:
        hello = await wire.receive(reader, limit_bytes=HELLO_LIMIT_BYTES)
        if not isinstance(hello, Hello) or not hello.token:
            raise Unauthenticated("missing", "the connection must begin with a service-account token")
        if not wire.OLDEST_VERSION <= hello.version <= wire.VERSION:
            raise Unauthenticated(
                "version",
                f"the agent speaks protocol {hello.version}, and this operator {wire.OLDEST_VERSION} to "
                f"{wire.VERSION}. Delete the pod, so that it is made again with this operator's agent",
            )
        return await self._authenticate(hello.token)

    async def _listen(
        self, runner: Runner, pod: str, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        runner.connect(pod, writer)
        allowance = Allowance(self._now())
        try:
            while True:
                message = await wire.receive(reader, limit_bytes=wire.REMOTE_LIMIT_BYTES)
                if not allowance.take(self._now(), cost=runner.cost(message)):
                    raise Unauthenticated("rate", "the agent sends more messages than any agent needs to")
                if runner.writers.get(pod) is not writer:
                    return
                runner.hear(pod, message)
        finally:
            runner.disconnect(pod, writer)
