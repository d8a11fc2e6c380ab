"""Chooses which ranks write a save, and which pod mirrors each one's share. Nothing here does I/O."""

from collections import Counter
from collections.abc import Collection, Sequence

from seawall.protocol.snapshots import Peer
from seawall.training.membership.group import RankInfo
from seawall.training.saving.snapshots.plan import MOST_WRITERS


def of_replicated(ranks: Sequence[int], leaving: Collection[int]) -> list[int]:
    """Returns the writer of each share, given the `ranks` that hold the same state."""
    staying = [rank for rank in ranks if rank not in leaving] or list(ranks)
    return staying[:: -(-len(staying) // MOST_WRITERS)]


def of_sharded(ranks: Sequence[int], replica_size: int, leaving: Collection[int]) -> list[int]:
    """Returns the writer of each share, given the `ranks` of the replicas that hold the same state.

    Rank k of every replica holds share k. The replicas take turns, so that all pods' links carry some.
    """
    firsts = ranks[::replica_size]
    broken = {rank - rank % replica_size for rank in leaving}
    staying = [first for first in firsts if first not in broken] or firsts
    return [staying[share % len(staying)] + share for share in range(replica_size)]


def whole_replicas(ranks: Collection[int], replica_size: int) -> tuple[int, ...]:
    """Returns those of `ranks` whose mates are all among them too."""
    counts = Counter(rank // replica_size for rank in ranks)
    return tuple(sorted(rank for rank in ranks if counts[rank // replica_size] == replica_size))


def mirror_for(rank: int, members: Sequence[RankInfo], leaving: Collection[int]) -> Peer | None:
    """Picks a worker that stays: on the next node if there is one, and otherwise on its own.

    The workers of one node take those of the next in turn, so that none has to hold more than its part.
    """
    me, nodes = members[rank], dict[str, dict[Peer, bool]]()
    for other, member in enumerate(members):
        nodes.setdefault(member.node, {})[member.agent] = other not in leaving
    order, turn = list(nodes), list(nodes[me.node]).index(me.agent)
    after = order.index(me.node) + 1
    for node in (*order[after:], *order[:after]):
        if staying := [agent for agent, stays in nodes[node].items() if stays and agent != me.agent]:
            return staying[turn % len(staying)]
    return None
