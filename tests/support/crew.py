"""A job without Kubernetes: the real coordinator, agents and trainers, with pods as local processes.

Its agents are forked and share one fork server, so a worker starts at once. That makes it the place to
test the step protocol; what depends on Kubernetes is tested in the sandbox.
"""

import asyncio
import contextlib
import dataclasses
import itertools
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import uuid
from pathlib import Path

import psutil
import pytest
import torch

from seawall.agent.pod import FORK_SERVER
from seawall.coordinator.facts import Ending, Identity, PodFact, Rules
from seawall.coordinator.report import Record, Standing
from seawall.coordinator.service import Coordinator
from seawall.protocol import settings, wire
from seawall.protocol.settings import CheckpointSettings, PodSettings
from seawall.protocol.terms import Cause
from tests.support import journal as journals
from tests.support import model
from tests.support.agents import ForkedAgent
from tests.support.journal import Journal, until
from tests.support.secret import write_secret

ROOT = Path(__file__).parents[2]
ENV = {key: value for key, value in os.environ.items() if not key.startswith("AWS_")} | {
    "OMP_NUM_THREADS": "1",
    "PYTHONUNBUFFERED": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
}
ZONE = "topology.kubernetes.io/zone"
NO_RETRIES = {"max_restarts": 0, "backoff_limit": 0}
_COUNTED = (Standing.STARTING, Standing.ACTIVE, Standing.SPARE)


def script(**options):
    return [sys.executable, "-m", "tests.support.train", json.dumps(options)]


@contextlib.contextmanager
def fork_server(directory, *preload, quick_exit=False):
    ours, theirs = socket.socketpair()
    address = directory / "fork.sock"
    program = ["-m", "seawall.training.runtime.forkserver"]
    if quick_exit and not torch.cuda.is_available():
        program = [Path(__file__).with_name("quick_exit.py")]
    command = [sys.executable, "-P", *program, address, *preload]
    with subprocess.Popen(command, stdin=theirs, env=ENV), ours:
        theirs.close()
        assert ours.recv(1)
        try:
            yield address
        finally:
            ours.shutdown(socket.SHUT_RDWR)  # a loader process that a test has forked may hold a copy


class Crew:
    """Keeps `wanted` workers running, like the controller. Each pod is alone on a node of the same name.

    The nodes take their labels from `zones` in turn. `per_replica` is `workers.perReplica`.
    """

    def __init__(
        self,
        directory,
        fork_server,
        command,
        *,
        checkpoint=None,
        store=None,
        pod=None,
        env=None,
        zones="",
        per_replica=None,
        **rules,
    ):
        self.directory, self.command, self.env = directory, command, dict(env or {})
        if store:
            self.env[settings.SECRET_DIR] = str(write_secret(directory / "secret", store.env))
        self.journal = Journal(directory)
        self.rules = Rules(**{"max_workers": 4, "per_replica": per_replica or 1, **rules})
        self.wanted = self.rules.max_workers
        self.pods, self.facts, self.announcements, self.incidents = {}, {}, [], {}
        self.report, self.zones = None, zones
        if isinstance(checkpoint, dict):
            checkpoint = CheckpointSettings(**{"uri": f"file://{directory}/store", **checkpoint})
            self.rules = dataclasses.replace(self.rules, interval_seconds=checkpoint.interval_seconds)
        sizes = {"min_workers": self.rules.min_workers, "max_workers": self.rules.max_workers}
        pod = {**sizes, "per_replica": per_replica, **(pod or {})}
        pod.setdefault("job_uid", str(uuid.uuid4()))
        self.settings = PodSettings("job", "tests", checkpoint=checkpoint, **pod)
        self._fork_server, self._numbers = fork_server, itertools.count(1)
        self._shm = Path(tempfile.mkdtemp(prefix="seawall-crew-", dir="/dev/shm"))
        self._loop, self._coordinator, self._port, self._ceiling = asyncio.new_event_loop(), None, 0, 0
        self._thread = threading.Thread(target=self._loop.run_forever)

    def __enter__(self):
        self._thread.start()
        self.start_coordinator()
        self._control = asyncio.run_coroutine_threadsafe(self._keep_pods(), self._loop)
        return self

    def __exit__(self, *_):
        self.close()

    def close(self):
        if self._loop.is_closed():
            return
        self.wanted = 0
        self._loop.call_soon_threadsafe(self._control.cancel)
        self.stop_coordinator()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()
        for pod, agent in self.pods.items():
            self.kill(pod)
            agent.wait()
        shutil.rmtree(self._shm, ignore_errors=True)

    def _call(self, work):
        return asyncio.run_coroutine_threadsafe(work, self._loop).result(30)

    def start_coordinator(self):
        async def authenticate(token):
            return Identity("job", token)

        async def start():
            coordinator = Coordinator(authenticate=authenticate, on_change=lambda _: None)
            self._port = await coordinator.start("127.0.0.1", self._port, None)
            record = self.report.record if self.report else Record()
            record = dataclasses.replace(record, roster=self._ceiling, replica=self._ceiling)
            coordinator.adopt("job", self.rules, record)
            self._coordinator, self._ceiling = coordinator, self._ceiling + 100_000

        self._call(start())

    def stop_coordinator(self):
        async def stop():
            coordinator, self._coordinator = self._coordinator, None
            if coordinator:
                await coordinator.close()

        self._call(stop())

    async def _keep_pods(self):
        while True:
            if self._coordinator:
                self._pass(self._coordinator)
            await asyncio.sleep(0.03)

    def _pass(self, coordinator):
        for name, fact in self.facts.items():
            if fact.ending is None and (status := self.pods[name].poll()) is not None:
                cause = {-signal.SIGKILL: Cause.NODE_LOST, 0: Cause.PREEMPTED}.get(status, Cause.CRASH)
                self.facts[name] = dataclasses.replace(
                    fact, ending=Ending(cause, f"Status {status}."), running=False
                )
        coordinator.update("job", self.rules, list(self.facts.values()), roster_ceiling=self._ceiling)
        report = coordinator.report("job")
        self.announcements += coordinator.take_announcements("job")
        self.incidents |= {incident.number: incident for incident in report.incidents}
        self.report = report
        if report.outcome:
            coordinator.conclude("job", succeeded=report.outcome.succeeded)
            return
        for name in list(self.facts):
            if report.workers[name].standing is Standing.RETIRED and self.facts[name].ending:
                del self.facts[name]
        for _ in range(self.wanted - len(self.workers(*_COUNTED))):
            self._start_pod()

    def _start_pod(self):
        name = f"w{next(self._numbers)}"
        work, shm = self.directory / name, self._shm / name
        for each in (work, shm):
            each.mkdir(exist_ok=True)
        (work / "token").write_text(name)
        gpu = len(self.pods) % (torch.cuda.device_count() or 1)
        env = {
            settings.SETTINGS: wire.to_json(self.settings),
            settings.COORDINATOR: f"127.0.0.1:{self._port}",
            settings.TOKEN_FILE: work / "token",
            settings.WORK_DIR: work,
            settings.SHM_DIR: shm,
            settings.POD_NAME: name,
            settings.NODE_NAME: name,
            settings.POD_IP: "127.0.0.1",
            FORK_SERVER: self._fork_server,
            journals.DIRECTORY: self.directory,
            "CUDA_VISIBLE_DEVICES": gpu if self.settings.gpus else "",
            "NCCL_HOSTID": name,  # lets several ranks share one GPU
            **self.env,
        }
        env, log = {key: str(value) for key, value in env.items()}, self.directory / f"{name}.log"
        log.touch()
        base_env = ENV | {key: value for key, value in env.items() if key.startswith("PYTHON")}
        self.pods[name] = ForkedAgent(self.command, directory=ROOT, base_env=base_env, env=env, log=log)
        (self.directory / f"{name}.agent").write_text(str(self.pods[name].pid))
        labels = {ZONE: self.zone(name)} if self.zones else {}
        self.facts[name] = PodFact(name, node=name, running=True, node_labels=labels)

    # Looking.

    def zone(self, pod):
        return self.zones[(int(pod[1:]) - 1) % len(self.zones)]

    def workers(self, *standings):
        views = self.report.workers.values() if self.report else ()
        return [view.pod for view in sorted(views, key=lambda view: view.ranks) if view.standing in standings]

    @property
    def active(self):
        """By rank."""
        return self.workers(Standing.ACTIVE)

    @property
    def causes(self):
        return [incident.cause for incident in self.incidents.values()]

    def announced(self, reason):
        return [each.message for each in self.announcements if each.reason == reason]

    def log(self, pod):
        return (self.directory / f"{pod}.log").read_text()

    def until(self, condition, what, seconds=60):
        def checked():
            if self._control.done():
                self._control.result()
            ended = self.report and self.report.outcome
            value = condition()
            assert value or not ended, f"the job ended before {what}:\n{self.describe()}"
            return value

        return until(checked, lambda: f"{what}:\n{self.describe()}", seconds)

    def describe(self):
        job = self._coordinator and self._coordinator._runners["job"].machine.job
        states = [f"{pod}: {w.trainers} {w.progress}" for pod, w in job.workers.items()] if job else []
        logs = [f"--- {pod}\n{self.log(pod)[-2500:]}" for pod in list(self.pods)[-6:]]
        return "\n".join(map(str, [self.report, job and job.roster, *states, *logs]))

    def trains(self, size, steps=3):
        """Waits until `steps` more steps have finished at that world size, and returns the leader's entry."""
        seen = len(self.journal.entries("step"))

        def done():
            fresh = [
                each
                for each in self.journal.entries("step")[seen:]
                if (each["size"], each["rank"]) == (size, 0)
            ]
            return (
                len(fresh) >= steps
                and sum(len(w.ranks) for w in self.report.workers.values()) == size
                and fresh[-1]
            )

        return self.until(done, f"{steps} steps at size {size}")

    def outcome(self, seconds=60):
        if self.report and self.report.outcome:
            return self.report.outcome
        return self.until(lambda: self.report and self.report.outcome, "the end", seconds)

    def finish(self):
        """Ends an open-ended loop, and returns what its leader saved."""
        self.journal.set("stop")
        return self.result()

    def result(self):
        assert self.outcome().succeeded, self.describe()
        return torch.load(self.directory / "result.pt")

    def assert_exact(self, result):
        assert model.distance(result["weights"], model.reference(result["steps"])) < model.TOLERANCE

    # Faults.

    def processes(self, pod):
        """The agent, and the trainers that the fork server has started for it."""
        pids = {each["pid"] for each in self.journal.entries("start", pod=pod)}
        server = psutil.Process()
        trainers = [each for each in server.children(recursive=True) if each.pid in pids]
        return [self.pods[pod].pid] * (self.pods[pod].poll() is None) + [each.pid for each in trainers]

    def _signal(self, pods, *numbers):
        pids = [pid for pod in pods for pid in self.processes(pod)]
        for number, pid in itertools.product(numbers, pids):
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, number)

    def kill(self, *pods):
        self._signal(pods, signal.SIGSTOP, signal.SIGKILL)

    def freeze(self, *pods):
        self._signal(pods, signal.SIGSTOP)

    def thaw(self, *pods):
        self._signal(pods, signal.SIGCONT)

    def notice(self, *pods):
        for pod in pods:
            self.pods[pod].terminate()

    def go_on_without_replacements(self):
        """For a job whose `min_workers` made it start at full size."""

        async def change():
            self.rules, self.wanted = dataclasses.replace(self.rules, min_workers=1), 0
            self._pass(self._coordinator)

        self._call(change())

    def resize(self, workers):
        """Like `kubectl scale`."""

        async def change():
            self.rules, self.wanted = dataclasses.replace(self.rules, max_workers=workers), workers
            for pod in [*self.active, *self.workers(Standing.SPARE, Standing.STARTING)][workers:]:
                self.facts[pod] = dataclasses.replace(self.facts[pod], dismissed=True)

        self._call(change())


@pytest.fixture(scope="session")
def shared_fork_server(tmp_path_factory):
    with fork_server(tmp_path_factory.mktemp("fork"), quick_exit=True) as address:
        yield address


@pytest.fixture
def crew(tmp_path, shared_fork_server):
    """`crew(command, **rules)` starts a job. Traps can be armed beforehand in `crew.journal`."""
    with contextlib.ExitStack() as stack:

        def start(command, *, directory=tmp_path, **settings):
            return stack.enter_context(Crew(directory, shared_fork_server, command, **settings))

        start.journal = Journal(tmp_path)
        yield start
