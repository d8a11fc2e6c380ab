"""This process's copy of the job's state, which comes from the script, a checkpoint or a peer."""

import json
import math
import sys
from dataclasses import replace

from torch import Tensor

from seawall.protocol import wire
from seawall.protocol.control import Seeded
from seawall.protocol.local import Acquaintance
from seawall.protocol.snapshots import DataPosition, Source
from seawall.training import codec, integrity, transfer
from seawall.training.ballots import Ballot
from seawall.training.checkpoints import Checkpoints
from seawall.training.errors import CheckpointCorrupt, CheckpointMismatch, Interrupted
from seawall.training.feed import Feed
from seawall.training.group import Group
from seawall.training.link import Link
from seawall.training.order import Order
from seawall.training.tracked import Tracked
from seawall.training.vitals import Vitals

_DATA_SETTINGS = {
    "dataset_length": "the dataset's length",
    "batch_size": "batch_size",
    "seed": "seed",
    "shuffle": "shuffle",
    "drop_last": "drop_last",
    "extra": "the stream",
}


def data_differences(saved: DataPosition, here: DataPosition) -> str:
    return "; ".join(
        f"{label} was {getattr(saved, name)} and is now {getattr(here, name)}"
        for name, label in _DATA_SETTINGS.items()
        if getattr(saved, name) != getattr(here, name)
    )


def has_compiled() -> bool:
    dynamo = sys.modules.get("torch._dynamo.utils")
    return bool(dynamo and dynamo.counters["stats"]["unique_graphs"])


class Replica:
    def __init__(self, link: Link, tracked: Tracked, vitals: Vitals, feed: Feed | None) -> None:
        self._link, self.tracked, self._vitals, self._feed = link, tracked, vitals, feed
        self.checkpoints = Checkpoints(link.request, tracked)
        self.sharded = tracked.sharded
        self.step = 0
        self._order = feed.order if feed else None
        self._inherited = DataPosition()  # stands in until a loop of the script's own has made its loader
        self.stopped = False
        self.stored: tuple[int, bool] | None = None  # the step, and `stopped`, that it loaded from the store
        self.may_rehearse = False  # as a joiner, it can leave again to compile
        self.rehearsed = False
        self.alike = True  # all holders have the same state
        self._scratch = transfer.Scratch()

    def expect_a_copy(self) -> None:
        """Before asking to join a job that is running, does the part of a handover that needs no donor."""
        self._scratch = transfer.Scratch(transfer.expected_sizes(self.tracked))

    @property
    def position(self) -> DataPosition:
        if (order := self._order) is None:
            return replace(self._inherited, step=self.step, stopped=self.stopped)
        epoch = order.epoch(self.step + 1)
        return DataPosition(
            self.step,
            epoch,
            self.stopped,
            order.length,
            order.batch_size,
            order.seed,
            order.shuffle,
            order.drop_last,
            {"stream": order.stream} if order.stream else {},
        )

    def follow(self, order: Order) -> None:
        """For `job.loader`, which may be called before the restore or after it."""
        self._order = order
        if self._inherited.step:
            self._check_data(self._inherited)

    def seed(self, group: Group) -> bool:
        self._scratch.release()  # a load needs the memory
        if not self._link.supervised:
            return self.sharded or group.rank == 0
        if not self.sharded and group.rank:
            return False
        with self._vitals.busy(
            math.inf
        ):  # the vault's own deadlines apply, and status says what it waits for
            source = self._restore(group)
        if source:
            self.step, self.stopped = source.position.step, source.position.stopped
            self.stored = (self.step, self.stopped) if source.owner is not None else None
        elif self.step:
            self._link.leave("the job starts over, and its model is no longer the initial one")
        if group.rank == 0:
            self._link.send(Seeded(self.step, f"{source.tier} ({source.name})" if source else None))
        return True

    def _restore(self, group: Group) -> Source | None:
        """Replicated state is loaded by rank 0 alone; sharded state by all, who must agree on the source."""

        def together(ballot: Ballot) -> Ballot:
            return group.vote("0 the choice of a checkpoint", ballot) if self.sharded else ballot

        vaults, damaged = list(dict.fromkeys(each.vault for each in group.colleagues)), list[str]()
        while True:
            choice = Ballot()
            if group.rank == 0 and (found := self.checkpoints.locate(vaults, skip=damaged)):
                choice.bid("source", wire.to_json(found))
            if (text := together(choice).highest("source")) is None:
                return None
            source, outcome = wire.from_plain(Source, json.loads(text)), Ballot()
            self._check_data(source.position)
            try:
                self.checkpoints.load(source)
            except CheckpointCorrupt:
                outcome.flag("damaged")
            if not together(outcome).any("damaged"):
                return source
            damaged.append(source.name)

    def _check_data(self, saved: DataPosition) -> None:
        self._inherited = saved
        settings = self._link.introduction.settings.checkpoint
        differences = self._order and data_differences(saved, self.position)
        if differences and not (settings and settings.accept_data_change):
            raise CheckpointMismatch(
                f"The checkpoint of step {saved.step} was made with other data: {differences}. "
                "Undo the change; or set spec.checkpoint.acceptDataChange: true to go on from that step with "
                "the new data; or set another spec.checkpoint.uri to start over."
            )

    def share(self, group: Group, holders: list[int]) -> None:
        ballot, tensors = Ballot(), list[Tensor]()
        handovers = _handovers(group, holders)
        party = next((ranks for ranks in handovers if group.rank in ranks), None)  # a donor and its joiners
        compares = self.alike and len(holders) > 1 and self._link.situation.orders.tuning.checksum_every_steps
        if compares and group.rank in holders:
            ballot.tell("checksum", group.rank, integrity.checksum(self.tracked))
        if party and group.rank == party[0]:
            tree, tensors = codec.encode(self.tracked.state_dict())
            micro_batch_size = self._feed.micro_batch_size if self._feed else None
            specs = transfer.describe(tensors, group.device)
            ballot.tell("offer", group.rank, [tree, specs, wire.to_json(self.position), micro_batch_size])
            ballot.flag("compiled", has_compiled())
        elif party and self.may_rehearse and not self.rehearsed and not has_compiled():
            ballot.tell("cold", group.rank, True)
        tally = group.vote("0 the handover of state", ballot)
        if (checksums := tally.told("checksum")) and not integrity.convict(checksums, group.rank, self.step):
            raise Interrupted("a holder's state is corrupt")
        group.cold = frozenset(tally.told("cold") if tally.any("compiled") else ())
        if party is None:
            return

        # Other holders have no need of a copy, and no memory for one.
        own = None if holders == [0] else group.form(f"handover {party[0]}", party)
        channel = own or group.everyone
        assert channel is not None
        if group.rank == party[0]:
            transfer.send(channel, tensors)
        else:
            self._link.send(Acquaintance(group.colleagues[party[0]].vault))
            tree, specs, position, micro_batch_size = tally.told("offer")[party[0]]
            self._take(wire.from_plain(DataPosition, json.loads(position)), micro_batch_size)
            tensors = transfer.receive(channel, specs, self._scratch)
            self.tracked.load_state_dict(codec.decode(tree, tensors), adopt=True)
        if own:
            group.retire(own)

    def _take(self, position: DataPosition, micro_batch_size: int | None) -> None:
        self._inherited = position
        if self._order and (differences := data_differences(position, self.position)):
            raise CheckpointMismatch(
                f"This worker's data is not that of the job's other workers: {differences}. "
                "Give every pod the same dataset and arguments, and do not derive them from job.rank."
            )
        self.step, self.stopped = position.step, position.stopped
        if self._feed:
            self._feed.micro_batch_size = micro_batch_size


def _handovers(group: Group, holders: list[int]) -> list[list[int]]:
    """Each donor with its joiners. A donor at their place is nearest, and has the state of their circle."""
    parties: dict[int, list[int]] = {}
    holding = set(holders)
    for ranks in group.places.values():
        donor = next((rank for rank in ranks if rank in holding), holders[0])
        if joiners := [rank for rank in ranks if rank not in holding]:
            parties.setdefault(donor, [donor]).extend(joiners)
    return list(parties.values())
