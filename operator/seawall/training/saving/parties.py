"""Chooses which ranks give a joiner its copy of the state, and by which way. Nothing here does I/O."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

MOST_DONORS = 8  # More would only wait for the joiner's link.
# NCCL may have far faster links than TCP, but a communicator takes about as long to form as this to send.
MOST_STRIPED_GPU_BYTES = 1 << 30


@dataclass(frozen=True)
class Party:
    """Some joiners and their donors. The first donor's state is the one that they get."""

    donors: list[int]
    joiners: list[int]

    def __contains__(self, rank: int) -> bool:
        return rank in self.donors or rank in self.joiners

    def agreeing(self, checksums: Mapping[int, object]) -> "Party":
        """Leaves out the donors that may have other bits than the first, as on another kind of device."""
        first, *helpers = self.donors
        same = [rank for rank in helpers if rank in checksums and checksums[rank] == checksums[first]]
        return replace(self, donors=[first, *same])

    def takes_stripes(self, size_bytes: int, *, on_gpus: bool) -> bool:
        """Stripes serve while no donor sends more than one copy, the least that a broadcast takes."""
        count = len(self.joiners)
        return count <= len(self.donors) and not (on_gpus and count * size_bytes > MOST_STRIPED_GPU_BYTES)


def form(localities: Sequence[Sequence[int]], holders: Sequence[int], *, helpers: bool) -> list[Party]:
    """No rank is in two parties. A holder of a joiner's locality is near, and has its sync group's state."""
    holding, most = set(holders), MOST_DONORS if helpers else 1
    parties: dict[int, Party] = {}
    strangers, idle = list[int](), list[int]()
    for ranks in localities:
        donors, joiners = [n for n in ranks if n in holding], [n for n in ranks if n not in holding]
        if donors and joiners:
            parties[donors[0]] = Party(donors[:most], joiners)
        else:
            strangers += joiners
            idle += donors
    if strangers and holders[0] in parties:
        parties[holders[0]].joiners.extend(strangers)
    elif strangers:
        parties[holders[0]] = Party(sorted(idle)[:most], strangers)
    return list(parties.values())
