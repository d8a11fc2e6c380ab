"""Copies tensors to a joiner from several donors at once, each of which sends one *stripe* of the bytes.

The first donor has all of the state. Its *helpers* have only the tensors that a checksum has shown to be the
same as its own. The joiner asks each for its stripe, which goes from host to host over a link of its own.
"""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from typing import NamedTuple

from torch import Tensor

from seawall.protocol import wire
from seawall.training import failpoints
from seawall.training.comm.align import STAGE_BYTES, as_bytes
from seawall.training.comm.links import Link, Links


class Stretch(NamedTuple):
    """Some of one tensor's bytes."""

    tensor: int
    start: int
    stop: int


def deal(sizes: Sequence[int], twins: Sequence[int | None], donors: int) -> list[list[Stretch]]:
    """Returns stripes that are as even as they can be. Only the first donor has a tensor without a twin."""
    stripes: list[list[Stretch]] = [[] for _ in range(donors)]
    stripes[0] = [Stretch(n, 0, size) for n, size in enumerate(sizes) if size and twins[n] is None]
    own, total = sum(each.stop for each in stripes[0]), sum(sizes)
    even = -(-total // donors)
    if own > even and donors > 1:
        even = -(-(total - own) // (donors - 1))
    donor, room = 0, even - own
    for number in (number for number, twin in enumerate(twins) if twin is not None):
        start = 0
        while start < sizes[number]:
            if room <= 0:
                donor, room = donor + 1, even
            stop = min(sizes[number], start + room)
            stripes[donor].append(Stretch(number, start, stop))
            room, start = room - (stop - start), stop
    return stripes


def send(joiners: Sequence[Link], tensors: Sequence[Tensor]) -> None:
    """All joiners ask for the same stripe, so each part of it leaves the device once. Raises OSError."""
    stripe, *others = (link.receive_json() for link in joiners)
    assert all(each == stripe for each in others)
    for number, start, stop in stripe:
        for part in as_bytes(tensors[number])[start:stop].split(STAGE_BYTES):
            on_host = part.cpu()
            for link in joiners:
                link.send(on_host)
        failpoints.reach("donating")
    for link in joiners:
        link.flush()


def receive(
    links: Links, donors: Sequence[Link], blocks: Sequence[Tensor], twins: Sequence[int | None]
) -> list[int]:
    """Fills every block, or raises OSError. Returns how many bytes came from each donor.

    `twins` gives each block's place among the helpers' tensors. Nothing writes to a block after this ends.
    """

    def fetch(link: Link, stripe: list[Stretch]) -> None:
        asked = stripe if link is donors[0] else [(twins[n], start, stop) for n, start, stop in stripe]
        link.send_json(wire.to_json([list(each) for each in asked]).encode())
        for number, start, stop in stripe:
            link.receive(blocks[number][start:stop])

    stripes = deal([len(block) for block in blocks], twins, len(donors))
    with ThreadPoolExecutor(len(donors), thread_name_prefix="seawall-heal") as threads:
        try:
            fetches = [threads.submit(fetch, *each) for each in zip(donors, stripes, strict=True)]
            failpoints.reach("receiving")
            for each in as_completed(fetches):
                each.result()
        finally:
            links.interrupt()  # After a failure, the other donors' stripes are of no use.
    return [sum(stop - start for _, start, stop in stripe) for stripe in stripes]
