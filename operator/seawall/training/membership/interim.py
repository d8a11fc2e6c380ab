"""Lets survivors save when no coordinator answers a loss.

The state in the middle of a step is not that of any finished one. So the survivors meet through one of the
job's agents, form an *interim* group that is paused, finish the step and save. If they form several groups,
each reaches a true state, and the next roster keeps one.
"""

import contextlib
import itertools
import json
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from seawall.protocol.local import TrainerAssignment
from seawall.protocol.snapshots import ListValues, Peer, PostValue, ValuesListed
from seawall.training.comm.process_group import Transport
from seawall.training.data.order import derive
from seawall.training.errors import Interrupted
from seawall.training.membership.agent_client import AgentClient
from seawall.training.membership.group import Group, RankInfo
from seawall.training.membership.peers import ask

UNJUDGED_SECONDS = 3.0  # without a coordinator, or on notice
OVERDUE_SECONDS = 30.0  # with one: a new coordinator waits for its agents before it judges
QUIET_SECONDS = 1.5  # with no arrival, after which the list of members is closed
MEETING_SECONDS = 30.0
ANSWER_SECONDS = 2.0
_POLL_SECONDS = 0.05
_PROBES_AT_ONCE = 16


class AgentRendezvous:
    """A rendezvous that one agent hosts, in place of the coordinator. Its methods raise Interrupted."""

    def __init__(self, peer: Peer, prefix: str) -> None:
        self._peer, self._prefix = peer, prefix

    def post(self, key: str, value: str) -> str:
        """Returns the first value that anyone posted."""
        return _ask(self._peer, PostValue(self._prefix + key, value))[self._prefix + key]

    def values(self, start: str) -> dict[str, str]:
        found = _ask(self._peer, ListValues(self._prefix + start))
        return {key.removeprefix(self._prefix): value for key, value in found.items()}

    def put(self, roster: int, key: str, value: str) -> None:
        self.post(key, value)

    def get(self, roster: int, keys: list[str], *, cancelled: Callable[[], bool]) -> list[str]:
        deadline, found = time.monotonic() + MEETING_SECONDS, []
        for key in keys:
            while (value := self.values(key).get(key)) is None:
                if cancelled() or time.monotonic() > deadline:
                    raise Interrupted("the survivors did not all meet")
                time.sleep(_POLL_SECONDS)
            found.append(value)
        return found


def _ask(peer: Peer, request: object) -> dict[str, str]:
    reply = ask(peer, request, timeout_seconds=ANSWER_SECONDS)
    if not isinstance(reply, ValuesListed):
        raise Interrupted(f"the agent at {peer.host} is busy")
    return reply.values


def _answers(peer: Peer) -> bool:
    with contextlib.suppress(Interrupted):
        _ask(peer, ListValues("-"))
        return True
    return False


class InterimGroups:
    def __init__(self, client: AgentClient, present_group: Callable[[], Group | None]) -> None:
        self._client, self._present_group = client, present_group
        self._number, self._rank, self._members = 0, 0, list[RankInfo]()  # of the latest real roster
        self._attempts = 0
        self._watcher: threading.Thread | None = None
        client.listeners.append(self._on_assignment)

    def remember(self, group: Group) -> None:
        if not group.interim:
            self._number, self._rank, self._members = group.number, group.rank, group.members
            self._attempts = 0

    def form_unless(self, judged: Callable[[], object], transport: Transport) -> Group | None:
        """Returns None once `judged` is true, or if the other survivors have gone ahead without this one."""
        client, started = self._client, time.monotonic()
        while self._members and not client.wait(judged, _POLL_SECONDS):
            awaited = client.assignment.connected and not client.assignment.noticed
            if time.monotonic() - started > (OVERDUE_SECONDS if awaited else UNJUDGED_SECONDS):
                self._attempts += 1
                with contextlib.suppress(Interrupted):
                    return self._meet(judged, transport)
                started = time.monotonic()
        return None

    def _meet(self, judged: Callable[[], object], transport: Transport) -> Group | None:
        roster = self._client.roster
        if judged():
            return None
        rendezvous = AgentRendezvous(self._host(), f"{self._number}/{roster.number}/{self._attempts}/")
        rendezvous.post(f"here/{self._rank}", "")
        here, arrived_at = dict[str, str](), time.monotonic()
        while len(here) < len(self._members) and time.monotonic() - arrived_at < QUIET_SECONDS:
            if self._client.wait(judged, 4 * _POLL_SECONDS):
                return None
            if (found := rendezvous.values("here/")) != here:
                here, arrived_at = found, time.monotonic()
        bits = sum(1 << int(key.removeprefix("here/")) for key in here)
        bits = int(rendezvous.post("members", f"{bits:x}"), 16)
        width = roster.layout.size or 1
        whole = (1 << width) - 1  # the bits of one replica, which counts only if all of its ranks have come
        members = [n for n in range(len(self._members)) if bits >> (n - n % width) & whole == whole]
        if self._rank not in members:
            return None
        interim = self._attempts << 20 | derive(self._number, json.dumps(members)) % 2**20
        paused = replace(roster, world_size=len(members), paused=True, relieves=False)
        return Group(paused, members.index(self._rank), transport, rendezvous, interim)

    def _host(self) -> Peer:
        """Returns the first agent that answers. This rank's own is the last resort."""
        peers = list(dict.fromkeys(each.agent for each in self._members[: self._rank + 1]))
        pool = ThreadPoolExecutor(_PROBES_AT_ONCE, thread_name_prefix="seawall-probe")
        host = next(itertools.compress(peers, pool.map(_answers, peers)), peers[-1])
        pool.shutdown(wait=False, cancel_futures=True)  # Waiting for a silent one would miss the meeting.
        return host

    def _on_assignment(self, assignment: TrainerAssignment) -> None:
        if not assignment.connected and not (self._watcher and self._watcher.is_alive()):
            self._watcher = threading.Thread(target=self._watch, name="seawall-watch", daemon=True)
            self._watcher.start()

    def _watch(self) -> None:
        """A machine that vanishes closes no socket. Without a coordinator, its neighbours have to ask."""
        client, progress = self._client, self._client.progress
        while not client.wait(lambda: client.assignment.connected, 1):
            group = self._present_group()
            idle_seconds = time.monotonic() - max(progress.voted_at, progress.worked_at)
            stalled = progress.waiting and idle_seconds > client.live_settings.worker_timeout_seconds
            if stalled and group and group.members:
                peers = {each.agent for each in group.neighbours}
                if not all(_answers(peer) or _answers(peer) for peer in peers):
                    group.interrupt()
