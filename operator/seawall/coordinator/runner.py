"""Drives one job's state machine from the event loop, and keeps its rendezvous values."""

import asyncio
import time
from collections.abc import Callable

from seawall.coordinator import summary
from seawall.coordinator.facts import Rules
from seawall.coordinator.machine import Machine
from seawall.coordinator.report import Record
from seawall.protocol import wire
from seawall.protocol.control import Get, Put

MESSAGES_PER_SECOND = 200
MESSAGE_BURST = 4000
UNREAD_LIMIT_BYTES = 4 << 20
RENDEZVOUS_BYTES_PER_RANK = 64 << 10


class Allowance:
    """A token bucket for one connection."""

    def __init__(self, now: float) -> None:
        self._left, self._at = float(MESSAGE_BURST), now

    def take(self, now: float, *, cost: float) -> bool:
        self._left = min(MESSAGE_BURST, self._left + (now - self._at) * MESSAGES_PER_SECOND) - cost
        self._at = now
        return self._left >= 0


class Runner:
    def __init__(
        self, rules: Rules, record: Record, now: Callable[[], float], on_change: Callable[[], None]
    ) -> None:
        self.machine = Machine(rules, record, now())
        self.writers: dict[str, asyncio.StreamWriter] = {}
        self._now, self._on_change = now, on_change
        self._stopped = False
        self._timer: asyncio.TimerHandle | None = None
        self._rested_at = 0.0
        self._shown: object = None
        self._roster = 0
        self._values: dict[str, str] = {}
        self._value_bytes = 0
        self._askers: dict[str, set[str]] = {}

    def stop(self) -> None:
        self._stopped = True
        if self._timer:
            self._timer.cancel()
        for writer in self.writers.values():
            writer.transport.abort()

    def connect(self, pod: str, writer: asyncio.StreamWriter) -> None:
        if old := self.writers.get(pod):
            old.transport.abort()
        self.writers[pod] = writer
        self.machine.connect(pod, self._now())

    def disconnect(self, pod: str, writer: asyncio.StreamWriter) -> None:
        if self.writers.get(pod) is writer:
            del self.writers[pod]
            self.machine.disconnect(pod)
            self._schedule(0)

    def cost(self, message: object) -> float:
        """Forming a gloo group takes one Get for each peer."""
        return 1 / max(1, len(self.machine.job.lineup.members)) if isinstance(message, Get) else 1

    def hear(self, pod: str, message: object) -> None:
        if isinstance(message, Put | Get):
            self._meet(pod, message)
        elif self.machine.hear(pod, message, self._now()):
            self._schedule(0)

    def tick(self, stood_still_seconds: float) -> None:
        if stood_still_seconds:
            self.machine.excuse(stood_still_seconds)
        self._schedule(0)

    def _schedule(self, delay_seconds: float) -> None:
        """A large job rests between passes for longer than a pass takes, so it cannot crowd out others."""
        loop = asyncio.get_running_loop()
        when = max(loop.time() + delay_seconds, self._rested_at)
        if self._stopped or (self._timer and self._timer.when() <= when):
            return
        if self._timer:
            self._timer.cancel()
        self._timer = loop.call_at(when, self.advance)

    def advance(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer, started = None, time.thread_time()
        if self._stopped:
            return
        for pod, orders in self.machine.advance(self._now()):
            self._send(pod, orders)
        self._notify()
        self._rested_at = asyncio.get_running_loop().time() + 2 * (time.thread_time() - started)
        if (deadline := self.machine.deadline) is not None and deadline > self._now():
            self._schedule(deadline - self._now())

    def _notify(self) -> None:
        job = self.machine.job
        shown = (
            self.machine.activity,
            job.lineup.number,
            job.log.version,
            job.outcome,
            job.commit,
            job.announcements[-1:],
            tuple(job.avoided_nodes),
            [(pod, summary.standing(job, worker), worker.present) for pod, worker in job.workers.items()],
        )
        if shown != self._shown:
            self._shown = shown
            self._on_change()

    def _send(self, pod: str, message: object) -> None:
        writer = self.writers.get(pod)
        if writer and not writer.is_closing():
            writer.write(wire.encode(message))
            if writer.transport.get_write_buffer_size() > UNREAD_LIMIT_BYTES:
                writer.transport.abort()

    def _meet(self, pod: str, message: Put | Get) -> None:
        """Only members of the present roster take part; whatever carries another number is refused."""
        lineup = self.machine.job.lineup
        if message.roster != lineup.number or pod not in lineup.ranks:
            return
        if self._roster != lineup.number:
            self._roster, self._values, self._askers, self._value_bytes = lineup.number, {}, {}, 0
        if isinstance(message, Get) and message.key in self._values:
            self._send(pod, Put(message.roster, message.key, self._values[message.key]))
            return
        if isinstance(message, Put):
            self._value_bytes += len(message.key) + len(message.value)
            self._values[message.key] = message.value
            for asker in self._askers.pop(message.key, ()):
                self._send(asker, message)
        else:
            self._value_bytes += 0 if message.key in self._askers else len(message.key) + 256
            self._askers.setdefault(message.key, set()).add(pod)
        if self._value_bytes > RENDEZVOUS_BYTES_PER_RANK * len(lineup.members):
            raise wire.ProtocolError("the roster's rendezvous values are over their limit")
