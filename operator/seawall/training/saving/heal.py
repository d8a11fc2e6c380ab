"""Heals joiners: each gets a copy of the job's state from *donors*, the nearest ranks that hold it.

In sharded replicas, a rank's donors are those that hold the same shards in other replicas. A few joiners take
a stripe from each of several donors (`stripes.py`). Many share one donor's broadcast (`transfer.py`).
"""

import contextlib
import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from seawall.protocol import wire
from seawall.protocol.local import LeaderAddress
from seawall.protocol.snapshots import DataPosition
from seawall.training import torch_compat
from seawall.training.comm.ballots import AnyRank, Ballot, Gather
from seawall.training.comm.links import Links
from seawall.training.data import subsets
from seawall.training.errors import CheckpointMismatch, Interrupted
from seawall.training.health import integrity
from seawall.training.health.verifier import ChecksumBallot, Verifier
from seawall.training.logs import log
from seawall.training.membership.group import Group
from seawall.training.mesh import layouts
from seawall.training.saving import parties, stripes, transfer
from seawall.training.saving.parties import Party
from seawall.training.state import codec
from seawall.training.state.local import LocalState


@dataclass(frozen=True)
class _Offer:
    """All that the first donor sends except the tensors."""

    tree: Any
    specs: Any
    layouts: Any
    twins: tuple[int | None, ...]  # each tensor's place among those of the helpers
    position: DataPosition
    micro_batch_size: int | None
    device_kind: str | None
    has_save: bool


_Copy = tuple[_Offer, list[Tensor]]  # with the bytes of each tensor


@dataclass(frozen=True)
class _Gift:
    """What this rank has for the joiners. Only the first donor has an offer."""

    offer: bytes = b""
    tensors: Sequence[Tensor] = ()


@dataclass
class _HealBallot(ChecksumBallot):
    sizes: Gather[tuple[int, int]] = field(default_factory=dict)  # the bytes of an offer and of its tensors
    addresses: Gather[str] = field(default_factory=dict)  # at which the donors listen
    donor_compiled: AnyRank = False
    uncompiled: Gather[bool] = field(default_factory=dict)  # the joiners that could leave to compile


class Healer:
    def __init__(
        self, state: LocalState, verifier: Verifier, send: Callable[[LeaderAddress], None], *, regroups: bool
    ) -> None:
        self._state, self._verifier, self._send = state, verifier, send
        self.may_leave_to_compile = regroups  # A joiner does that once at most.
        self.scratch = transfer.Scratch()

    def expect_a_copy(self) -> None:
        """Pages in the memory that a copy will arrive in, since all ranks would otherwise wait for that."""
        self.scratch = transfer.Scratch(transfer.expected_sizes(self._state.tracked))

    def heal(self, group: Group, holders: list[int]) -> str | None:
        """All ranks call it. A joiner returns its donor's pod, and only with a complete copy (rule 6)."""
        alike = list(group.alike(holders))  # They come in whole replicas.
        compares = self._verifier.compares(len(alike))
        localities = [group.alike(ranks) for ranks in group.localities.values()]
        found = parties.form(localities, alike, helpers=compares)
        party = next((each for each in found if group.rank in each), None)
        with group.links() as links:
            ballot, gift = _HealBallot(), _Gift()
            if group.rank in holders and compares:
                self._verifier.fill(ballot, group)
            if party and group.rank in party.donors:
                gift = self._prepare(ballot, group, party, links)
            elif party and self.may_leave_to_compile and not torch_compat.has_compiled():
                ballot.uncompiled = {group.rank: True}
            tally = self._vote(ballot, group, holders)
            if party is None:
                return None
            first, joins = party.donors[0], group.rank in party.joiners
            size_bytes, on_gpus = tally.sizes[first][1], group.device.type != "cpu"
            party = party.agreeing(tally.checksums)
            striped = party.takes_stripes(size_bytes, on_gpus=on_gpus)
            if not (joins or group.rank in party.donors[: None if striped else 1]):
                return None
            if group.rank == first:
                log.info(
                    "Sending the state of step %d to %d joiner(s).", self._state.step, len(party.joiners)
                )
            if not striped:
                copy = self._broadcast(group, party, gift, tally, everyone=alike == [group.place.rank])
            elif joins:
                copy = self._take_stripes(group, party, links, tally)
            else:
                _give_stripe(links, gift, len(party.joiners))
                return None
        if copy is None:
            return None
        self._load(*copy, group, tally)
        self._send(LeaderAddress(group.members[first].agent))
        return group.members[first].pod

    def _prepare(self, ballot: _HealBallot, group: Group, party: Party, links: Links) -> _Gift:
        """The vote carries only the length of the offer."""
        with _as_interruption():
            ballot.addresses = {group.rank: links.listen()}
        # This is what the checksum covers, so a helper's list is the first donor's, bit for bit.
        compared = integrity.replicated(self._state.tracked, shards=bool(group.place.dimensions))
        if group.rank != party.donors[0]:
            return _Gift(tensors=compared)
        places = {codec.identity(each): place for place, each in enumerate(compared)}
        state, encoded = self._state, codec.encode_with_paths(self._state.tracked.state_dict())
        tensors = list(map(torch_compat.local_part, encoded.tensors))
        offer = _Offer(
            encoded.tree,
            transfer.describe(encoded, state.tracked, group.device),
            layouts.describe(encoded.tensors),
            tuple(places.get(codec.identity(each)) for each in tensors),
            state.position,
            state.micro_batch_size,
            self._verifier.comparable_kind,
            state.has_save,
        )
        gift = _Gift(wire.to_json(offer).encode(), tensors)
        ballot.sizes = {group.rank: (len(gift.offer), sum(each.nbytes for each in tensors))}
        ballot.donor_compiled = torch_compat.has_compiled()
        return gift

    def _vote(self, ballot: _HealBallot, group: Group, holders: list[int]) -> _HealBallot:
        tally = group.vote("0 the handover of state", ballot)
        if tally.verdict().corrupt:
            with contextlib.suppress(Interrupted):  # No rank may end before all have the verdict.
                group.vote("0 the verdict on the replicas", Ballot())
            if group.rank in holders:
                self._verifier.answer_corruption(tally, group.rank)
            raise Interrupted("a holder's state is corrupt")
        group.uncompiled = frozenset(tally.uncompiled if tally.donor_compiled else ())
        return tally

    def _take_stripes(self, group: Group, party: Party, links: Links, tally: _HealBallot) -> _Copy:
        with _as_interruption():
            donors = [links.dial(tally.addresses[rank]) for rank in party.donors]
            offer, blocks = self._accept(donors[0].receive_json())
            sizes = stripes.receive(links, donors, blocks, offer.twins)
        near = group.near(group.rank)
        links.count_as_far(
            sum(size for rank, size in zip(party.donors, sizes, strict=True) if rank not in near)
        )
        log.debug("Took %s bytes of the state from the ranks %s.", sizes, party.donors)
        return offer, blocks

    def _broadcast(
        self, group: Group, party: Party, gift: _Gift, tally: _HealBallot, *, everyone: bool
    ) -> _Copy | None:
        """Unless the party is `everyone`, it gets its own group: other holders have no room for a copy."""
        first, copy = party.donors[0], None
        own = None if everyone else group.form("handover", [first, *party.joiners])
        communicator = own or group.everyone
        assert communicator is not None
        if group.rank == first:
            message = torch.frombuffer(bytearray(gift.offer), dtype=torch.uint8)
            communicator.wait([communicator.broadcast(message.to(communicator.device))])
            transfer.send(communicator, gift.tensors)
        else:
            message = torch.empty(tally.sizes[first][0], dtype=torch.uint8, device=communicator.device)
            communicator.wait([communicator.broadcast(message)])
            copy = self._accept(json.loads(bytes(message.tolist())))
            transfer.receive(communicator, copy[1])
        if own:
            group.retire(own)
        return copy

    def _accept(self, plain: Any) -> _Copy:
        """Returns the offer, and blocks that are yet to be filled."""
        offer = wire.from_plain(_Offer, plain)
        if differences := self._state.data_differences(offer.position):
            raise CheckpointMismatch(
                f"This worker's data is not that of the job's other workers: {differences}. {subsets.FIX}"
            )
        return offer, transfer.blocks_for(offer.specs, self.scratch)

    def _load(self, offer: _Offer, blocks: list[Tensor], group: Group, tally: _HealBallot) -> None:
        state = self._state
        state.move_to(offer.position)
        state.micro_batch_size, state.has_save = offer.micro_batch_size, offer.has_save
        tensors = transfer.as_tensors(blocks, offer.specs, group.device)
        blocks.clear()  # The host need not keep what has gone to the device.
        tensors = layouts.rebuild(tensors, offer.layouts, state.tracked)
        state.tracked.load_state_dict(codec.decode(offer.tree, tensors), adopt=True)
        self._verifier.note_copy(offer.device_kind, tally.verified_step)


def _give_stripe(links: Links, gift: _Gift, count: int) -> None:
    with _as_interruption():
        joiners = [links.accept() for _ in range(count)]
        for link in joiners if gift.offer else ():
            link.send_json(gift.offer)
        stripes.send(joiners, gift.tensors)


@contextlib.contextmanager
def _as_interruption() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise Interrupted(f"the handover of state failed: {error}") from None
