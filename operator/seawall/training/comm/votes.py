"""Votes travel up a tree of TCP connections and their tally comes back down.

They hold no tensors, so they stay off torch.distributed: here a vote costs a few system calls, never waits
for a GPU, can be broken from another thread, and shows when ranks are at different places in the script.
"""

import contextlib
import hmac
import json
import secrets
import select
import socket
import struct
from collections import deque
from collections.abc import Callable
from typing import Any, TypeVar

from seawall.training import failpoints
from seawall.training.comm.ballots import Ballot
from seawall.training.comm.process_group import Rendezvous
from seawall.training.errors import Interrupted, Misuse

B = TypeVar("B", bound=Ballot)

FAN_OUT = 16
GREETING_SECONDS = 5
NO_VOTE = "- its later steps"  # the topic of a rank that is working towards no vote of this tree

_LENGTH = struct.Struct("!I")
_to_json = json.JSONEncoder(default=vars, check_circular=False).encode
_SECRET_BYTES = 32
_BALLOT, _WAITING, _OUT_OF_STEP = "ballot", "waiting", "out of step"


class _Neighbour:
    """A connection to the parent or to a child. A frame is `[kind, topic, steps done, body]`."""

    def __init__(self, connection: socket.socket) -> None:
        connection.settimeout(None)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.connection = connection
        self.frames: deque[list[Any]] = deque()
        self._buffer = bytearray()

    def read(self) -> None:
        """Blocks until some bytes come."""
        if not (data := self.connection.recv(1 << 16)):
            raise ConnectionError("a peer closed its connection")
        buffer = self._buffer
        buffer += data
        while len(buffer) >= _LENGTH.size and len(buffer) >= (
            end := _LENGTH.size + _LENGTH.unpack_from(buffer)[0]
        ):
            self.frames.append(json.loads(buffer[_LENGTH.size : end]))
            del buffer[:end]


def shut_down(connections: list[socket.socket]) -> None:
    """Ends every wait on them, in whichever thread."""
    for connection in connections:
        with contextlib.suppress(OSError):
            connection.shutdown(socket.SHUT_RDWR)


class VoteTree:
    """Rank 0 is the root. All methods but `interrupt` belong to one thread, and raise Interrupted."""

    def __init__(self, group: tuple[int, int], rank: int, size: int, name: str = "votes") -> None:
        self._group, self._roster, self._rank, self._size, self._name = group, group[0], rank, size, name
        self.steps_done = 0
        self._parent: _Neighbour | None = None
        self._children: list[_Neighbour] = []
        self._sockets: list[socket.socket] = []
        self._interrupted = False
        self._announced = ("", 0)

    @property
    def neighbours(self) -> list[int]:
        """The ranks that this one is connected to."""
        return [*self._child_ranks, *([self._parent_rank] if self._rank else [])]

    @property
    def _parent_rank(self) -> int:
        return (self._rank - 1) // FAN_OUT

    @property
    def _child_ranks(self) -> range:
        first = self._rank * FAN_OUT + 1
        return range(first, min(first + FAN_OUT, self._size))

    def connect(self, rendezvous: Rendezvous, host: str, cancelled: Callable[[], bool]) -> None:
        """Waits for the neighbours, who may first have a step to finish."""
        children = self._child_ranks
        try:
            if children:
                listener, secret = self._open(host), secrets.token_hex(_SECRET_BYTES // 2)
                listener.bind((host, 0))
                listener.listen(2 * FAN_OUT)
                address = f"{host} {listener.getsockname()[1]} {secret}"
                rendezvous.put(self._roster, f"{self._name}/{self._rank}", address)
            if self._rank:
                key = f"{self._name}/{self._parent_rank}"
                (address,) = rendezvous.get(self._roster, [key], cancelled=cancelled)
                self._parent = self._dial(*address.split())
            if children:
                with listener:
                    self._children = self._accept(listener, secret.encode(), len(children))
        except OSError as error:
            raise Interrupted(f"cannot connect to a peer: {error}") from None

    def _open(self, host: str) -> socket.socket:
        return self._keep(socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET))

    def _keep(self, connection: socket.socket) -> socket.socket:
        self._sockets.append(connection)
        return connection

    def _patiently(self, connection: socket.socket, event: int) -> None:
        """Polls in slices, since an interruption that comes before a socket listens does not wake it."""
        poll = select.poll()
        poll.register(connection, event)
        while not self._interrupted and not poll.poll(50):
            pass
        if self._interrupted:
            raise Interrupted("the roster was superseded")

    def _dial(self, host: str, port: str, secret: str) -> _Neighbour:
        connection = self._open(host)
        connection.setblocking(False)
        connection.connect_ex((host, int(port)))
        self._patiently(connection, select.POLLOUT)
        neighbour = _Neighbour(connection)
        connection.sendall(secret.encode() + _LENGTH.pack(self._rank))
        return neighbour

    def _accept(self, listener: socket.socket, secret: bytes, count: int) -> list[_Neighbour]:
        found: dict[int, _Neighbour] = {}
        while len(found) < count:
            self._patiently(listener, select.POLLIN)
            connection = self._keep(listener.accept()[0])
            connection.settimeout(GREETING_SECONDS)
            greeting = b""
            with contextlib.suppress(OSError):
                greeting = connection.recv(_SECRET_BYTES + _LENGTH.size)
            theirs, packed_rank = greeting[:_SECRET_BYTES], greeting[_SECRET_BYTES:]
            if len(packed_rank) == _LENGTH.size and hmac.compare_digest(theirs, secret):
                found[_LENGTH.unpack(packed_rank)[0]] = _Neighbour(connection)
            else:
                connection.close()
        return [found[rank] for rank in sorted(found)]

    def vote(self, topic: str, ballot: B) -> B:
        """Returns only once every rank has voted on the same topic. Raises Misuse if they differ."""
        ballot.group, ballot.voters = self._group, 1
        try:
            for child in self._children:
                ballot.merge(self._receive(child, topic))
            if self._parent:
                self._parent.connection.sendall(self._frame(_BALLOT, topic, ballot.to_plain()))
                ballot = type(ballot)().merge(self._receive(self._parent, topic))
        except OSError as error:
            raise Interrupted(f"a vote failed: {error}") from None
        frame = self._frame(_BALLOT, topic, ballot.to_plain()) if self._children else b""
        for child in self._children:
            failpoints.reach("tally")
            with contextlib.suppress(OSError):  # The vote has passed; a child that misses it gets it relayed.
                child.connection.sendall(frame)
        return ballot

    def _frame(self, kind: str, topic: str, body: object) -> bytes:
        data = _to_json([kind, topic, self.steps_done, body]).encode()
        return _LENGTH.pack(len(data)) + data

    def _receive(self, neighbour: _Neighbour, topic: str) -> dict[str, Any]:
        while True:
            self._inspect(neighbour, topic)
            if neighbour.frames:
                return neighbour.frames.popleft()[3]  # type: ignore[no-any-return]
            neighbour.read()

    def _inspect(self, neighbour: _Neighbour, topic: str) -> None:
        """Leaves nothing but a ballot for this rank's next vote at the head of the neighbour's frames."""
        while neighbour.frames:
            kind, theirs, their_steps, body = neighbour.frames[0]
            if kind == _OUT_OF_STEP:
                self._out_of_step(body)
            # One with no vote in sight can still come to the other's, unless it has gone past that step.
            on_the_way = (theirs == NO_VOTE and their_steps <= self.steps_done) or (
                topic == NO_VOTE and self.steps_done <= their_steps
            )
            if theirs != topic and not on_the_way:
                ours, theirs = (each.partition(" ")[2] for each in (topic, theirs))
                self._out_of_step(
                    f"The ranks are out of step: one is in {ours} while another is in {theirs}. Every rank "
                    "must make the same calls in the same order, so none belongs under `if job.is_leader`. "
                    "With one_vote=True, that includes job.stop() and job.save() after step.backward."
                )
            if kind == _BALLOT:
                return
            neighbour.frames.popleft()

    def _out_of_step(self, message: str) -> None:
        for neighbour in filter(None, (self._parent, *self._children)):
            with contextlib.suppress(OSError):
                neighbour.connection.sendall(self._frame(_OUT_OF_STEP, "", message))
        raise Misuse(message)

    def watch(self, topic: str) -> None:
        """Notices a neighbour that is dead or in another call, while this rank waits in a collective."""
        try:
            if self._parent and self._announced != (topic, self.steps_done):
                self._announced = topic, self.steps_done
                self._parent.connection.sendall(self._frame(_WAITING, topic, None))
            for neighbour in filter(None, (self._parent, *self._children)):
                poll = select.poll()
                poll.register(neighbour.connection, select.POLLIN)
                if poll.poll(0):
                    neighbour.read()
                self._inspect(neighbour, topic)
        except OSError as error:
            raise Interrupted(f"a collective failed: {error}") from None

    def interrupt(self) -> None:
        self._interrupted = True
        shut_down(self._sockets)

    def close(self) -> None:
        self.interrupt()
        for connection in self._sockets:
            connection.close()
