"""This rank's connections to the other members of one roster."""

import contextlib
import json
import threading
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from seawall.protocol.control import Roster
from seawall.protocol.snapshots import Peer
from seawall.training.comm.links import Links
from seawall.training.comm.process_group import (
    AbortableProcessGroup,
    Communicator,
    GroupSpec,
    Rendezvous,
    Transport,
)
from seawall.training.comm.votes import NO_VOTE, B, VoteTree
from seawall.training.errors import Interrupted
from seawall.training.membership.mates import Mates
from seawall.training.mesh.shape import DATA, Place

ABORT_SECONDS = 20


@dataclass(frozen=True)
class RankInfo:
    pod: str
    node: str
    agent: Peer
    locality: str = ""  # Ranks of one locality, such as a node or a zone, have fast links to each other.


@dataclass
class SyncGroup:
    """The ranks that compute one gradient with this one. Under an exact sync strategy that is all ranks."""

    ranks: Sequence[int]
    index: int
    communicator: Communicator | None = None  # to those that hold the same shards; None if there are none


class Group:
    """All methods but `interrupt` belong to the training thread, and raise Interrupted.

    Under a mesh, the ranks of a replica stand together, and a *slot* is the ranks of one replica that get the
    same samples. Without one, each rank counts as a replica and as a slot.
    """

    def __init__(
        self, roster: Roster, rank: int, transport: Transport, rendezvous: Rendezvous, interim: int = 0
    ) -> None:
        """Survivors that have no coordinator form an `interim` group under their last roster's number."""
        self.interim, self.key = interim, (roster.number, interim)  # A later group has a greater key.
        self.roster, self.number, self.rank, self.size = roster, roster.number, rank, roster.world_size
        self.device = transport.device
        self.members: list[RankInfo] = []  # by rank
        self.localities: dict[str, list[int]] = {}  # the ranks of each, in the order of their first ranks
        self.sync_group = SyncGroup(range(self.size), rank)
        self.furthest_step = 0  # the latest step that any member had finished when the group formed
        self.uncompiled: frozenset[int] = frozenset()  # joiners that take no samples until they have compiled
        self.interrupted = False
        self.everyone: Communicator | None = None  # to all that hold the same shards; None if there are none
        self._all_ranks: Communicator | None = None
        self.place, self._mates = Place(), Mates()
        self._abandoned = False  # The mates all know that this group is over.
        self._transport, self._rendezvous = transport, rendezvous
        self._votes = self._sync_votes = VoteTree(self.key, rank, roster.world_size)
        self._topics: dict[VoteTree, str] = {}
        self._process_groups: list[AbortableProcessGroup] = []
        self._retired: list[AbortableProcessGroup] = []
        self._links: Links | None = None
        self._lock = threading.Lock()

    def divide(self, place: Place, mates: Mates) -> None:
        """Says, before the group connects, that its replicas have the shape of `place`."""
        self.place, self._mates = place, mates

    @property
    def replicas(self) -> int:
        return self.size // self.place.size

    @property
    def slots_per_replica(self) -> int:
        return self.place.extent(DATA)

    @property
    def slot(self) -> int:
        return self.slot_of(self.rank)

    def slot_of(self, rank: int) -> int:
        replica, within = divmod(rank, self.place.size)
        return replica * self.slots_per_replica + Place(self.place.dimensions, within).coordinate(DATA)

    def pod_of(self, replica: int) -> str | None:
        """Returns None if the replica spans several pods."""
        return self.pod_of_ranks(replica * self.place.size, self.place.size)

    def pod_of_ranks(self, first: int, count: int) -> str | None:
        """Returns None if those ranks span several pods."""
        pod = self.members[first].pod
        return pod if pod == self.members[first + count - 1].pod else None

    def alike(self, ranks: Sequence[int]) -> Sequence[int]:
        """Returns those of whole replicas' `ranks` that hold the same shards as this one."""
        return ranks[self.place.rank :: self.place.size]

    def connect(self) -> None:
        self._votes.connect(self._rendezvous, self._transport.host, lambda: self.interrupted)

    @property
    def pod(self) -> str:
        return self.members[self.rank].pod

    @property
    def neighbours(self) -> list[RankInfo]:
        """The members whose votes pass directly to or from this one."""
        in_sync_group = (self.sync_group.ranks[index] for index in self._sync_votes.neighbours)
        return [self.members[rank] for rank in {*self._votes.neighbours, *in_sync_group}]

    def set_members(self, members: list[RankInfo]) -> None:
        """A replica lies where its first rank does."""
        self.members, self.localities = members, {}
        for rank in range(len(members)):
            self.localities.setdefault(self._locality(rank), []).append(rank)

    def _locality(self, rank: int) -> str:
        return self.members[rank - rank % self.place.size].locality

    def near(self, rank: int) -> list[int]:
        """Returns the ranks of the same locality."""
        return self.localities[self._locality(rank)]

    def form_sync_group(self, ranks: Sequence[int]) -> None:
        """Lets `ranks`, this one among them, vote without the others."""
        self.sync_group = SyncGroup(ranks, ranks.index(self.rank))
        votes = VoteTree(self.key, self.sync_group.index, len(ranks), f"sync group {ranks[0]}")
        with self._lock:
            self.check()
            self._sync_votes = votes
        votes.connect(self._rendezvous, self._transport.host, lambda: self.interrupted)

    def announce(self, topic: str, steps_done: int, *, in_sync_group: bool = False) -> None:
        """Names the vote that this rank works towards, so that a long wait can show who is elsewhere."""
        self._votes.steps_done = steps_done
        self._topics = {self._votes: NO_VOTE}
        self._topics[self._sync_votes if in_sync_group else self._votes] = topic

    def vote(self, topic: str, ballot: B, *, in_sync_group: bool = False) -> B:
        """Votes in this group only. `Membership.agree` holds a vote that outlives the group.

        It passes for all of a replica's processes, or for none (rule 12).
        """
        try:
            self.check()
            with self._transport.meter.waiting():
                tally = (self._sync_votes if in_sync_group else self._votes).vote(topic, ballot)
        except Interrupted:
            if (relayed := self.abandon()) is None:
                raise
            self._abandoned = False
            return type(ballot)().merge(json.loads(relayed))
        self._mates.share(tally)
        if in_sync_group:
            return tally
        self._transport.meter.page.voted_at = time.monotonic()
        while self._retired:
            with self._lock:
                self._process_groups.remove(self._retired[-1])
            self._retired.pop().close()
        return tally

    def abandon(self) -> str | None:
        """Tells the mates, once, that this rank has not passed their next vote.

        Returns that vote's tally if one of them has.
        """
        if self._abandoned or not self._mates.exist:
            return None
        self.interrupt()
        self._abandoned = True
        return self._mates.share(None)

    def form(
        self, name: str, ranks: Sequence[int], backend: type[AbortableProcessGroup] | None = None
    ) -> AbortableProcessGroup | None:
        """Makes a process group of `ranks`, who all call this with the same `name`. One rank needs none."""
        name = f"{name} of {ranks[0]}"
        if len(ranks) == 1:
            return None
        localities = [self.members[rank].locality for rank in ranks]
        spec = GroupSpec(self._rendezvous, self.number, name, ranks.index(self.rank), localities)
        process_group = (backend or self._transport.backend)(spec, self._transport, self._watch)
        with self._lock:
            self.check()
            self._process_groups.append(process_group)
        process_group.form()
        return process_group

    @contextlib.contextmanager
    def links(self) -> Iterator[Links]:
        """Yields plain connections, which are interrupted with this group."""
        with self._lock:
            self.check()
            links = self._links = Links(self._transport)
        with contextlib.closing(links):
            yield links

    def all_ranks(self) -> Communicator | None:
        """Under a mesh few scripts need it, so it forms when all ranks first ask."""
        if self.place.size > 1 and self._all_ranks is None:
            self._all_ranks = self.form("all ranks", range(self.size))
        return self._all_ranks or self.everyone

    def retire(self, process_group: AbortableProcessGroup) -> None:
        """Has a process group closed after the next vote, by when all of its ranks are out of it."""
        self._retired.append(process_group)

    def _watch(self) -> None:
        for votes, topic in self._topics.items():
            votes.watch(topic)

    def check(self) -> None:
        if self.interrupted:
            raise Interrupted("the roster was superseded")

    def interrupt(self) -> None:
        with self._lock:
            self.interrupted = True
            self._votes.interrupt()
            self._sync_votes.interrupt()
            for process_group in self._process_groups:
                process_group.interrupt()
            if self._links:
                self._links.interrupt()
        self._transport.wake()

    def close(self) -> bool:
        """Returns False if an abort hangs, which only a restart of the process can cure."""
        self.interrupt()
        with self._lock:
            self._votes.close()
            self._sync_votes.close()
            closed, self._process_groups = self._process_groups, []
            self.everyone = self._all_ranks = self.sync_group.communicator = None
        for process_group in closed:
            process_group.close()
        return all(process_group.released(ABORT_SECONDS) for process_group in closed)
