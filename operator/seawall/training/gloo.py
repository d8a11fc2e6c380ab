"""Interruptible gloo. Its abort does not unblock a collective, but shutting down its sockets does."""

import contextlib
import os
import socket
import stat
from collections.abc import Iterator
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from seawall.training.collectives import Collectives

CONNECT_SECONDS = 30  # also how long an abandoned constructor can linger
_SLICE = timedelta(milliseconds=100)


class Gloo(Collectives):
    def _construct(self) -> None:
        gloo: Any = dist.ProcessGroupGloo
        interface = os.environ.get("GLOO_SOCKET_IFNAME", "").partition(",")[0]
        place = (
            {"interface": interface} if interface else {"hostname": self.meeting.link.introduction.peer.host}
        )
        before = _listeners()
        device = gloo.create_device(**place)
        self._store.note = ",".join(_listeners() - before)
        options = gloo._Options()
        options._devices, options._timeout = [device], timedelta(seconds=CONNECT_SECONDS)
        self._backend = gloo(self._store, self.meeting.rank, self.meeting.size, options)

    def _wait_briefly(self, work: dist.Work) -> bool:
        try:
            return work.wait(_SLICE)
        except RuntimeError:
            # A timeout harms nothing. `is_completed` is true after a failure too, which `wait` raises again.
            return work.is_completed() and work.wait()

    def _break(self) -> None:
        """Every connection of the group has one member's listening address at one of its ends."""
        ours = set(self._store.note.split(","))
        theirs = {address for note in self._store.notes.copy() for address in note.split(",")}
        for connection in _sockets():
            with contextlib.suppress(OSError):
                if _name(connection.getpeername()) in theirs or _name(connection.getsockname()) in ours:
                    connection.shutdown(socket.SHUT_RDWR)


def _name(address: tuple[Any, ...]) -> str:
    return f"{address[0]}:{address[1]}"


def _listeners() -> set[str]:
    return {
        _name(each.getsockname())
        for each in _sockets()
        if each.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN)
    }


def _sockets() -> Iterator[socket.socket]:
    """Copies of this process's TCP sockets: a descriptor's number can be reused while it is looked at."""
    for entry in os.listdir("/proc/self/fd"):  # noqa: PTH208
        try:
            # Closing a copy of a file would drop the process's locks on it.
            if not stat.S_ISSOCK(os.fstat(int(entry)).st_mode):
                continue
            descriptor = os.dup(int(entry))
        except OSError:
            continue
        try:
            # With SOCK_NONBLOCK, Python leaves the mode alone even if the script has set a default timeout.
            connection = socket.socket(type=socket.SOCK_STREAM | socket.SOCK_NONBLOCK, fileno=descriptor)
        except OSError:
            os.close(descriptor)
            continue
        with connection:
            if connection.family in (socket.AF_INET, socket.AF_INET6):
                yield connection
