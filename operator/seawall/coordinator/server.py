"""The coordinator's I/O: agents' connections and timers, around one pure state machine per job."""

import ssl
from collections import Counter
from collections.abc import Awaitable, Callable, Sequence

from seawall.coordinator.facts import Identity, PodFact, Rules
from seawall.coordinator.report import Announcement, Record, Report


class Coordinator:
    """Every method runs on the event loop, and none but `start` and `close` waits."""

    refusals: Counter[str]  # connections refused or cut, by reason
    connections: int

    def __init__(
        self, *, authenticate: Callable[[str], Awaitable[Identity]], on_change: Callable[[str], None]
    ) -> None:
        """`authenticate(token)` raises Unauthenticated, or OSError when it cannot tell.

        `on_change(job_uid)` is called when the job's report needs action. Progress alone does not call it.
        """

    async def start(self, host: str, port: int, tls: ssl.SSLContext | None) -> int:
        """Listens, and returns the port."""

    async def close(self) -> None:
        """Stops judging, then closes every connection. Agents train on and reconnect."""

    def adopt(self, job_uid: str, rules: Rules, record: Record) -> None:
        """Takes a job on. New rosters are numbered above `record.roster`."""

    def update(self, job_uid: str, rules: Rules, pods: Sequence[PodFact], *, roster_ceiling: int) -> None:
        """No roster is numbered above `roster_ceiling`, which the caller has stored durably."""

    def report(self, job_uid: str) -> Report: ...

    def take_announcements(self, job_uid: str) -> list[Announcement]: ...

    def conclude(self, job_uid: str, *, succeeded: bool) -> None:
        """Tells the job's agents, present and future, to exit. Call it once the verdict is stored."""

    def forget(self, job_uid: str) -> None: ...
