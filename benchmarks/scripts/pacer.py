"""A script's line to the harness: it takes orders, stamps steps and faults, and sleeps between trials."""

import json
import os
import select
import socket
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

from benchmarks.scripts.terms import Order


class Pacer:
    def __init__(
        self,
        address: str,
        *,
        idle: Callable[[], AbstractContextManager[None]] = nullcontext,
        figures: Callable[[], dict[str, object]] = dict,
        export: Callable[[str], None] | None = None,
    ) -> None:
        """Returns with the first order. Every wait for one is inside `idle()`, and reports `figures()`."""
        connection = socket.socket(socket.AF_UNIX)
        connection.connect(address)
        self._orders, self._reports = connection.makefile("rb"), connection.makefile("wb", 1 << 16)
        self._idle, self._figures, self._order, self._counted = idle, figures, Order(), 0
        self._export = export
        pod, node = os.environ.get("BENCH_POD"), os.environ.get("BENCH_NODE")
        self.report("hello", pid=os.getpid(), pod=pod, node=node)
        self.park()

    @property
    def order(self) -> Order:
        return self._order

    def report(self, kind: str, **values: object) -> None:
        self._reports.write(json.dumps({"kind": kind, **values}).encode() + b"\n")

    def park(self) -> None:
        self.report("parked", figures=self._figures())
        self._reports.flush()
        with self._idle():
            self._take_order()
        if self._export and self._order.export:
            self._export(self._order.export)
            self.park()

    def _take_order(self) -> None:
        if not (line := self._orders.readline()):
            os._exit(0)
        self._order, self._counted = Order(**json.loads(line)), 0

    def fault_point(self, step: int) -> None:
        """Every script calls this between its forward and backward passes."""
        if step == self._order.fault_step:
            self.report("fault", step=step, at=time.monotonic())
            self._reports.flush()
            for pid in (*self._order.companions, os.getpid()):
                os.kill(pid, self._order.signal)

    def finished(self, step: int, *, rank: int | None, size: int) -> None:
        """Every script calls this after its optimizer's step."""
        self.report("step", step=step, at=time.monotonic(), rank=rank, size=size)
        if self._order.open_ended and select.select([self._orders], [], [], 0)[0]:
            self._take_order()
        order = self._order
        self._counted += size == order.size
        done = self._counted >= order.count if order.until is None else step >= order.until
        if done and not order.open_ended:
            self.park()
        elif not order.batched:
            self._reports.flush()
