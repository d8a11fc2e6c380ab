"""Asks another pod's agent something, from a trainer."""

import socket

from seawall.protocol import wire
from seawall.protocol.snapshots import Peer, PeerGreeting
from seawall.training.errors import Interrupted


def ask(peer: Peer, request: object, *, timeout_seconds: float) -> object:
    """Raises Interrupted if no answer comes."""
    try:
        with socket.create_connection((peer.host, peer.port), timeout_seconds) as connection:
            connection.sendall(wire.encode(PeerGreeting(peer.token)) + wire.encode(request))
            with connection.makefile("rb") as stream:
                return wire.receive_blocking(stream)
    except (OSError, EOFError, wire.ProtocolError) as error:
        raise Interrupted(f"the agent at {peer.host} did not answer: {error}") from None
