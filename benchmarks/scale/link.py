"""A stand-in agent's connection: the real one's TLS, token and frames, at a small part of its cost."""

import asyncio
import contextlib
import random
import socket
import ssl
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from seawall.protocol import wire
from seawall.protocol.control import Hello, Welcome
from seawall.protocol.settings import COORDINATOR_SERVER_NAME

GREETING_SECONDS = 15
_MESSAGES_AT_ONCE = 8


@dataclass
class Exchange:
    """What all links share. Messages are stamped as they come and acted on later.

    Real agents have a machine each. Here one's answer would otherwise delay the arrival of another's roster.
    """

    address: tuple[str, int]
    tls: ssl.SSLContext
    arrivals: asyncio.Queue[tuple["Link", bytes, float]] = field(default_factory=asyncio.Queue)

    async def deliver(self) -> None:
        while True:
            for _ in range(_MESSAGES_AT_ONCE):
                link, frame, at = await self.arrivals.get()
                if link.connected:
                    link.on_message(wire.decode(frame), at)
            await asyncio.sleep(0)


class Link:
    def __init__(self, exchange: Exchange, token: str, on_message: Callable[[object, float], None]) -> None:
        self.on_message = on_message
        self._exchange, self._token = exchange, token
        self._socket: ssl.SSLSocket | None = None
        self._received = bytearray()
        self._dropped = asyncio.Event()

    @property
    def connected(self) -> bool:
        return self._socket is not None

    async def keep(self, on_connection: Callable[[], None]) -> None:
        """Reconnects for ever, with the real agent's pauses."""
        pause = 0.05
        try:
            while True:
                try:
                    self._socket = await asyncio.to_thread(self._dial)
                except (OSError, EOFError):
                    pause = min(2 * pause, 1)
                else:
                    pause = 0.05
                    self._dropped.clear()
                    asyncio.get_running_loop().add_reader(self._socket.fileno(), self._read, self._socket)
                    on_connection()
                    await self._dropped.wait()
                await asyncio.sleep(pause * random.uniform(0.5, 1))
        finally:
            self.drop()

    def send(self, *messages: object) -> None:
        if self._socket:
            try:
                self._socket.sendall(b"".join(map(wire.encode, messages)))
            except OSError:
                self.drop()

    def drop(self) -> None:
        if self._socket:
            asyncio.get_running_loop().remove_reader(self._socket.fileno())
            self._socket.close()
        self._socket = None
        self._received.clear()
        self._dropped.set()

    def _dial(self) -> ssl.SSLSocket:
        with contextlib.ExitStack() as unless_welcome:
            plain = unless_welcome.enter_context(
                socket.create_connection(self._exchange.address, GREETING_SECONDS)
            )
            plain.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            secure = self._exchange.tls.wrap_socket(plain, server_hostname=COORDINATOR_SERVER_NAME)
            unless_welcome.enter_context(secure).sendall(wire.encode(Hello(wire.VERSION, self._token)))
            with secure.makefile("rb") as stream:
                if not isinstance(answer := wire.receive_blocking(stream), Welcome):
                    raise ConnectionRefusedError(answer)
            unless_welcome.pop_all()
        secure.setblocking(False)
        return secure

    def _read(self, connection: ssl.SSLSocket) -> None:
        try:
            data = connection.recv(16 << 10)
        except ssl.SSLWantReadError:
            return
        except OSError:
            data = b""
        if not data:
            self.drop()
        at, received = time.monotonic(), self._received
        received += data
        while len(received) >= 4 and len(received) >= (end := 4 + int.from_bytes(received[:4])):
            self._exchange.arrivals.put_nowait((self, bytes(received[4:end]), at))
            del received[:end]
