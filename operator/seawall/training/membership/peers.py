"""Asks another pod's agent something, from a trainer."""

from seawall.protocol import exchange, wire
from seawall.protocol.snapshots import Peer
from seawall.training.errors import Interrupted


def ask(peer: Peer, request: object, *, timeout_seconds: float) -> object:
    """Raises Interrupted if no answer comes."""
    try:
        with exchange.blocking(peer, request, timeout_seconds) as stream:
            return wire.receive_blocking(stream)
    except exchange.FAILURES as error:
        raise Interrupted(f"the agent at {peer.host} did not answer: {error}") from None
