"""What a trap does to the training process that springs it."""

import ctypes
import faulthandler
import os
import random
import signal
import sys
import threading
import time

import torch

from seawall.protocol.local import STACKS_SIGNAL
from seawall.training import failpoints
from seawall.training.errors import Interrupted
from seawall.training.torch_compat import local_part
from tests.support.journal import Journal


class Traps:
    """Springs traps at the library's failpoints, and wherever the script calls `reach`."""

    def __init__(self, job, model):
        self.journal, self.job, self.model, self.step = Journal(), job, model, 0
        self.poisoned = False
        self._at_tally, self._random = [], random.Random(os.environ.get("SEAWALL_POD_NAME"))
        failpoints.listeners.append(self.reach)

    def reach(self, point, samples=0):
        if point == "tally" and self._at_tally:
            self._at_tally.pop(0)(None)
        point = "backward vote" if "step.backward" in point and "after" not in point else point
        point = "passed backward vote" if "step.backward" in point else point
        for trap in self.journal.spring(point, step=self.step, rank=self.job.rank):
            getattr(self, trap["action"])(trap | {"samples": samples})

    def _agent(self):
        return int((self.journal.directory / f"{os.environ['SEAWALL_POD_NAME']}.agent").read_text())

    def die(self, _):
        """With its pod, as if its machine had."""
        os.kill(self._agent(), signal.SIGKILL)
        os.kill(os.getpid(), signal.SIGKILL)

    def freeze(self, _):
        os.kill(self._agent(), signal.SIGSTOP)
        os.kill(os.getpid(), signal.SIGSTOP)

    def notice(self, _):
        os.kill(self._agent(), signal.SIGTERM)

    def interrupt(self, _):
        raise Interrupted("a trap broke the group")

    def die_after_first_child(self, _):
        """For the root of the next vote, so that only some ranks pass it."""
        self._at_tally = [lambda _: None, self.die]

    def interrupt_after_first_child(self, _):
        self._at_tally = [lambda _: None, self.interrupt]

    def interrupt_at_some_child(self, _):
        self._at_tally = [*[lambda _: None] * self._random.randrange(self.job.world_size - 1), self.interrupt]

    def freeze_before_first_child(self, _):
        self._at_tally = [self.freeze]

    def scramble(self, _):
        for parameter in self.model.parameters():
            parameter.data.normal_()

    def crash(self, trap):
        raise RuntimeError(trap.get("text", "a trap was sprung"))

    def abort(self, _):
        os.abort()

    def hang(self, _):
        threading.Event().wait()

    def hang_with_the_gil(self, _):
        while True:
            ctypes.PyDLL(None).sleep(3600)

    def forbid_the_stacks_signal(self, _):
        """It now ends the process, as it may by chance in one that is running Python."""
        faulthandler.unregister(STACKS_SIGNAL)

    def wait(self, trap):
        with self.job.busy(600):
            while not self.journal.is_set(trap["flag"]):
                time.sleep(0.01)
            if roster := self.journal.roster_of(trap["flag"]):
                self.job._agent.wait(lambda: self.job._agent.roster.number >= roster)

    def delay(self, trap):
        time.sleep(trap.get("seconds", 0) + trap.get("seconds_per_sample", 0) * trap["samples"])

    def charge(self, trap):
        """The rank's passes count as having taken that much longer."""
        self.job.meter.pass_seconds += trap["seconds_per_sample"] * trap["samples"]

    def dawdle(self, trap):
        time.sleep(trap["seconds"] * self._random.expovariate(1))

    def busy(self, trap):
        with self.job.busy(60):
            self.delay(trap)

    def await_uploads(self, _):
        agent = self.job._agent
        agent.wait(lambda: not agent.assignment.saves.uploading)
        time.sleep(agent.live_settings.interval_seconds)

    def exit(self, _):
        sys.exit(0)

    def evaluate_alone(self, _):
        self.job.evaluate(range(4), lambda batch: 0.0)

    def stop(self, _):
        self.job.stop()

    def ask_for_save(self, trap):
        self.job.save(tag=trap.get("tag"))

    def allocate(self, trap):
        """Holds on to memory, until the limit kills the container or it has `bytes` more."""
        self.hoard = b"x" * trap["bytes"]
        time.sleep(trap.get("seconds", 0))

    def out_of_memory(self, trap):
        """A real failed allocation, on micro-batches of `above` samples and more."""
        if trap["samples"] > trap.get("above", -1):
            torch.empty(1 << 50, dtype=torch.uint8, device=self.job.device)

    def flip_bit(self, _):
        local_part(next(self.model.parameters())).data.view(torch.int64).view(-1)[5] ^= 1 << 20

    def poison(self, _):
        """The next loss is not a number."""
        self.poisoned = True

    def skew(self, trap):
        """The next loss is wrong."""
        self.poisoned = trap.get("factor", 1.5)
