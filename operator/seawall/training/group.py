"""This rank's connections to the other members of one roster."""

import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from seawall.protocol.control import Roster
from seawall.protocol.snapshots import Peer
from seawall.training.ballots import Ballot
from seawall.training.collectives import Collectives, Meeting
from seawall.training.errors import Interrupted
from seawall.training.link import Link
from seawall.training.votes import VoteTree

ABORT_SECONDS = 20


@dataclass(frozen=True)
class Colleague:
    pod: str
    node: str
    vault: Peer


class Group:
    """All methods but `interrupt` belong to the training thread, and raise Interrupted."""

    def __init__(
        self, link: Link, roster: Roster, rank: int, backend: type[Collectives], device: torch.device
    ) -> None:
        self.roster, self.number, self.rank, self.size = roster, roster.number, rank, roster.world_size
        self.device = device
        self.colleagues: list[Colleague] = []  # by rank
        self.cold: frozenset[int] = frozenset()  # ranks that take no samples, since they have yet to compile
        self.topic = ""  # of the vote that this rank is working towards
        self.interrupted = False
        self.everyone: Collectives | None = None  # None in a group of one
        self._link, self._backend = link, backend
        self._votes = VoteTree(roster.number, rank, roster.world_size)
        self._collectives: list[Collectives] = []
        self._spent: list[Collectives] = []
        self._lock = threading.Lock()

    def connect(self) -> None:
        self._votes.connect(self._link, lambda: self.interrupted)

    def vote(self, topic: str, ballot: Ballot) -> Ballot:
        self.check()
        pulse = self._link.pulse
        waited, pulse.waiting = pulse.waiting, True
        try:
            tally = self._votes.vote(topic, ballot)
        finally:
            pulse.waiting = waited
        pulse.voted_at = time.monotonic()
        while self._spent:
            with self._lock:
                self._collectives.remove(self._spent[-1])
            self._spent.pop().close()
        return tally

    def form(self, name: str, ranks: Sequence[int]) -> Collectives:
        """A process group of `ranks`, this one among them, all of whom call this with the same `name`."""
        meeting = Meeting(self._link, self.number, name, ranks.index(self.rank), len(ranks), self.device)
        collectives = self._backend(meeting, self._watch)
        with self._lock:
            self.check()
            self._collectives.append(collectives)
        collectives.form()
        return collectives

    def retire(self, collectives: Collectives) -> None:
        """Marks a process group as done with. It is closed after the next vote, when all are out of it."""
        self._spent.append(collectives)

    def _watch(self) -> None:
        if self.topic:
            self._votes.watch(self.topic)

    def check(self) -> None:
        if self.interrupted:
            raise Interrupted("the roster was superseded")

    def interrupt(self) -> None:
        with self._lock:
            self.interrupted = True
            self._votes.interrupt()
            for collectives in self._collectives:
                collectives.interrupt()
        self._link.wake()

    def close(self) -> bool:
        """False if an abort hangs, which only a restart of the process can cure."""
        self.interrupt()
        with self._lock:
            self._votes.close()
            closed, self._collectives, self.everyone = self._collectives, [], None
        for collectives in closed:
            collectives.close()
        return all(collectives.released(ABORT_SECONDS) for collectives in closed)
