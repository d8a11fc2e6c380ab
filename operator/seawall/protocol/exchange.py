"""How a request to another pod's agent begins."""

import contextlib
import socket
from collections.abc import Iterator
from io import BufferedReader

from seawall.protocol import wire
from seawall.protocol.snapshots import Peer, PeerGreeting

FAILURES = (OSError, EOFError, wire.ProtocolError)  # of a peer that is gone, silent or not understood


def opening(peer: Peer, request: object) -> bytes:
    return wire.encode(PeerGreeting(peer.token)) + wire.encode(request)


@contextlib.contextmanager
def blocking(peer: Peer, request: object, timeout_seconds: float) -> Iterator[BufferedReader]:
    """Sends the request, and yields the stream on which the answer comes."""
    with (
        socket.create_connection((peer.host, peer.port), timeout_seconds) as connection,
        connection.makefile("rb") as stream,
    ):
        connection.sendall(opening(peer, request))
        yield stream
