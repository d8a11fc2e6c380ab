"""Interruptible NCCL: a non-blocking communicator, bound to one device, that another thread can abort."""

import contextlib
import os
import threading
import time
from typing import Any

import torch
import torch.distributed as dist

from seawall.training import failpoints, torch_compat
from seawall.training.comm.process_group import FORMING_SECONDS, AbortableProcessGroup

_SLICE_SECONDS = 0.1
_SPIN_SECONDS = 0.02  # after which polling yields the core between looks


def configure(*, regroups: bool) -> None:
    """Sets what torch reads as it makes its first communicator. A variable that is set already wins."""
    # A communicator that is connecting holds the lock that its abort needs, by default for 30 minutes.
    os.environ.setdefault("TORCH_NCCL_NONBLOCKING_TIMEOUT", str(FORMING_SECONDS))
    if regroups:
        # The watchdog would end a process that can go on in another group.
        os.environ.setdefault("TORCH_NCCL_ASYNC_ERROR_HANDLING", "0")
        # NCCL's diagnostics outlive a communicator. They keep a socket to each dead peer, and dial it again.
        os.environ.setdefault("NCCL_RAS_ENABLE", "0")


class Nccl(AbortableProcessGroup):
    _aborter: threading.Thread | None = None
    _aborting = threading.Lock()

    def _construct(self) -> None:
        device = self.device
        torch.cuda.set_device(device)
        torch.cuda.empty_cache()  # NCCL allocates outside torch's cache.
        nccl: Any = dist.ProcessGroupNCCL
        options = torch_compat.nccl_options(self._transport.timeout)
        options.config.blocking = 0  # A blocking communicator cannot be aborted while it connects.
        backend = nccl(self._store, self.spec.rank, self.spec.size, options)
        backend.bound_device_id = device
        backend.eager_connect_single_device(device)
        self._backend = backend
        failpoints.reach("the first collective")
        # NCCL connects on first use, which blocks the caller: better this thread than the training thread.
        with torch.cuda.stream(torch.cuda.Stream(device)):
            probe = torch.zeros(1 << 18, device=device)
            for work in (self.all_reduce(probe), self.broadcast(probe)):
                while not self._wait_briefly(work):
                    self._check()

    def _wait_briefly(self, work: dist.Work) -> bool:
        """`wait` only orders streams, so the device is polled first."""
        started = time.monotonic()
        while not work.is_completed():
            waited = time.monotonic() - started
            if self.interrupted or waited > _SLICE_SECONDS:
                return False
            if waited > _SPIN_SECONDS:
                time.sleep(0.0001)
        if (error := torch_compat.nccl_error(self._backend)) is not None:
            raise RuntimeError(f"NCCL reports {error}")
        return work.wait()

    def _break(self) -> None:
        with self._aborting:
            if self._backend is not None and self._aborter is None:
                self._aborter = threading.Thread(target=self._abort, name="seawall-abort", daemon=True)
                self._aborter.start()

    def _abort(self) -> None:
        torch.cuda.set_device(self.device)
        with contextlib.suppress(RuntimeError):
            self._backend.abort()

    def _dispose(self) -> None:
        if self._former:
            self._former.join()
        self._break()
        if self._aborter:
            self._aborter.join()
        self._backend = None

    def released(self, timeout_seconds: float) -> bool:
        """The abort is what ends the kernels. The destructor can take far longer, and is not waited for."""
        if not self._formed:
            return True
        if self._aborter:
            self._aborter.join(timeout_seconds)
        return not (self._aborter and self._aborter.is_alive())


def flight_record() -> str:
    """Returns the latest collectives that NCCL's flight recorder saw on this rank, one a line."""
    return "".join(
        f"NCCL collective {each.get('collective_seq_id')}: {each.get('profiling_name')} "
        f"{each.get('input_sizes')} {each.get('state')}\n"
        for each in torch_compat.flight_record()[-8:]
    )
