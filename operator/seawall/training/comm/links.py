"""Plain TCP connections for a few large transfers. They need no rendezvous, and no memory on a device."""

import contextlib
import ctypes
import hmac
import json
import secrets
import socket
import struct
import threading
import time
from typing import Any

from torch import Tensor

from seawall.training.comm.process_group import FORMING_SECONDS, Transport
from seawall.training.comm.votes import GREETING_SECONDS, shut_down

_DIAL_SECONDS = 30
_BUFFER_BYTES = 64 << 10  # Smaller tensors share a system call, and larger ones are not copied.
_LENGTH = struct.Struct("!Q")


class Link:
    """One end of a connection. Its methods raise OSError."""

    def __init__(self, connection: socket.socket, timeout_seconds: float) -> None:
        connection.settimeout(timeout_seconds)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._stream = connection.makefile("rwb", _BUFFER_BYTES)

    def send_json(self, data: bytes) -> None:
        self._stream.write(_LENGTH.pack(len(data)) + data)
        self.flush()

    def receive_json(self) -> Any:
        self._fill(header := bytearray(_LENGTH.size))
        self._fill(data := bytearray(_LENGTH.unpack(header)[0]))
        return json.loads(data)

    def send(self, raw: Tensor) -> None:
        """`raw` is a row of bytes in the host's memory. The last ones leave only with `flush`."""
        self._stream.write(_memory_of(raw))

    def receive(self, raw: Tensor) -> None:
        self._fill(_memory_of(raw))

    def _fill(self, buffer: bytearray | memoryview) -> None:
        if self._stream.readinto(buffer) != len(buffer):
            raise ConnectionError("a peer closed its connection")

    def flush(self) -> None:
        self._stream.flush()

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._stream.close()


def _memory_of(raw: Tensor) -> memoryview:
    """The view does not keep the tensor alive."""
    assert raw.is_cpu
    assert raw.is_contiguous()
    return memoryview((ctypes.c_char * raw.nbytes).from_address(raw.data_ptr()))


class Links:
    """The connections of one transfer. Any thread may `interrupt` them. The other methods raise OSError."""

    def __init__(self, transport: Transport) -> None:
        self._host, self._timeout_seconds = transport.host, transport.timeout.total_seconds()
        self._page = transport.meter.page
        self._secret = secrets.token_hex(16)
        self._sockets: list[socket.socket] = []
        self._links: list[Link] = []
        self._interrupted = False
        self._lock = threading.Lock()

    def listen(self) -> str:
        """Returns what another rank needs to `dial` this one, a secret included."""
        self._listener = self._open(self._host)
        self._listener.bind((self._host, 0))
        self._listener.listen()
        return f"{self._host} {self._listener.getsockname()[1]} {self._secret}"

    def accept(self) -> Link:
        """Waits for a caller that knows the secret."""
        deadline = time.monotonic() + FORMING_SECONDS
        while (seconds := deadline - time.monotonic()) > 0 and not self._interrupted:
            self._listener.settimeout(seconds)
            connection = self._keep(self._listener.accept()[0])
            connection.settimeout(GREETING_SECONDS)
            with contextlib.suppress(OSError):
                if hmac.compare_digest(connection.recv(len(self._secret)), self._secret.encode()):
                    return self._link(connection)
            with self._lock:
                connection.close()
        raise ConnectionError("a peer did not call")

    def dial(self, address: str) -> Link:
        host, port, secret = address.split()
        connection = self._open(host)
        connection.settimeout(_DIAL_SECONDS)
        connection.connect((host, int(port)))
        connection.sendall(secret.encode())
        return self._link(connection)

    def count_as_far(self, size_bytes: int) -> None:
        self._page.cross_group_bytes += size_bytes

    def _open(self, host: str) -> socket.socket:
        return self._keep(socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET))

    def _keep(self, connection: socket.socket) -> socket.socket:
        with self._lock:
            self._sockets.append(connection)
            if self._interrupted:
                raise ConnectionError("the roster was superseded")
        return connection

    def _link(self, connection: socket.socket) -> Link:
        self._links.append(Link(connection, self._timeout_seconds))
        return self._links[-1]

    def interrupt(self) -> None:
        """Ends every wait. What has been flushed still reaches its peer."""
        with self._lock:
            self._interrupted = True
            shut_down(self._sockets)

    def close(self) -> None:
        self.interrupt()
        with self._lock:
            for link in self._links:
                link.close()
            for connection in self._sockets:
                connection.close()
