"""Runs Seawall: jobs in the sandbox, and the faults that their pods suffer."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path

from benchmarks.crew import PATIENCE_SECONDS, Crew, Stalled, Worker
from benchmarks.environment import ROOT, VARIABLES
from benchmarks.measures import Recovery
from benchmarks.scripts.terms import WIDTH, WORKERS
from seawall.agent.pod import FORK_SERVER
from seawall.kube.rest import Object, RequestError
from seawall.protocol.settings import POD_NAME
from seawall.sandbox import processes
from seawall.sandbox.cluster import Sandbox

NODES = 3 * WORKERS
WORKER_TIMEOUT_SECONDS = 2
NOTICE_SECONDS = 30
CHECKPOINT_INTERVAL_SECONDS = 3600

_PODS = "/api/v1/namespaces/default/pods"
_JOBS = "/apis/seawall.dev/v1alpha1/namespaces/default/resilienttrainingjobs"


def manifest(name: str, words: list[str], variables: dict[str, str], **spec: Object) -> Object:
    fields = {"BENCH_POD": "metadata.name", "BENCH_NODE": "spec.nodeName"}
    env: list[Object] = [{"name": key, "value": value} for key, value in (VARIABLES | variables).items()]
    env += [{"name": key, "valueFrom": {"fieldRef": {"fieldPath": path}}} for key, path in fields.items()]
    trainer = {"name": "trainer", "image": "unused", "workingDir": str(ROOT), "env": env}
    pod = {
        # A pod starts only when the harness lets it, since its start would take the survivors' cores.
        "schedulingGates": [{"name": "seawall.dev/benchmark"}],
        "containers": [trainer | {"command": ["python", "-m", *words]}],
    }
    return {
        "apiVersion": "seawall.dev/v1alpha1",
        "kind": "ResilientTrainingJob",
        "metadata": {"name": name},
        "spec": {
            "recovery": {"workerTimeoutSeconds": WORKER_TIMEOUT_SECONDS, "maxRestarts": 1000},
            "runPolicy": {"backoffLimit": 1000},
            "template": {"spec": pod},
            **spec,
        },
    }


class ForkServer:
    """Seawall's own, started once for many pods. It ends when its standard input does."""

    def __init__(self, address: Path, log: Path) -> None:
        self._line, theirs = socket.socketpair()
        words = [sys.executable, "-m", "seawall.training.runtime.forkserver", address]
        with theirs, log.open("ab") as output:
            self._process = subprocess.Popen(
                words, env=os.environ | VARIABLES, stdin=theirs, stdout=output, stderr=output
            )
        if not self._line.recv(1):
            raise Stalled("Seawall's fork server did not start.")

    def close(self) -> None:
        self._line.close()
        self._process.wait()


class Job(Crew):
    def __init__(self, name: str, directory: Path, sandbox: Sandbox) -> None:
        super().__init__(name, directory)
        self._sandbox, self._api = sandbox, sandbox.api

    def start_pods(self, count: int = WORKERS) -> None:
        """Returns when `count` scripts in all have loaded and wait for an order."""
        deadline = time.monotonic() + PATIENCE_SECONDS
        while len(self.parked) < count:
            if time.monotonic() > deadline:
                status = self._api.get(f"{_JOBS}/{self.name}").get("status", {})
                raise Stalled(f"{self.name} did not get {count} workers: {status.get('message')}")
            for pod in self._api.get(f"{_PODS}?labelSelector=seawall.dev/job={self.name}")["items"]:
                if pod["spec"].get("schedulingGates"):
                    self._lift_gate(pod["metadata"]["name"])
            self.poll(lambda: len(self.parked) == count, 0.25)

    def add_spares(self, count: int) -> None:
        self._api.request("PATCH", f"{_JOBS}/{self.name}", {"spec": {"workers": {"spares": count}}})

    def _lift_gate(self, pod: str) -> None:
        try:
            self._api.request("PATCH", f"{_PODS}/{pod}", {"spec": {"schedulingGates": None}})
        except RequestError as error:
            if error.status != 404:  # the operator replaces a waiting pod when the nodes to avoid change
                raise

    def close(self) -> None:
        """Its pods are killed, since a graceful end would save and so disturb the trials that follow."""
        if self._api.find(f"{_JOBS}/{self.name}"):
            self._api.request("DELETE", f"{_JOBS}/{self.name}")
        for worker in self.workers:
            if worker.node:
                self._sandbox.kill(worker.node)
                self._sandbox.restore(worker.node, wait=False)
        super().close()


class PlainJob(Job):
    """The very script that torchrun runs."""

    def __init__(self, directory: Path, sandbox: Sandbox) -> None:
        super().__init__("plain", directory, sandbox)
        words = ["benchmarks.scripts.ddp", self.address, str(WIDTH), str(directory / "plain.pt")]
        sandbox.apply(manifest(self.name, words, {}, workers={"min": WORKERS, "max": WORKERS}))
        self.start_pods()
        self.assemble()

    def kill_trainer(self, rank: int) -> Recovery:
        return self.strike(self.with_rank(rank), signal.SIGKILL, survivors=WORKERS)


class ElasticJob(Job):
    """Its pods share `fork_server`, which saves an import of torch for each. No pod's start is timed."""

    script = "elastic"
    flags: tuple[str, ...] = ()
    survivors = WORKERS - 1

    def __init__(
        self, directory: Path, sandbox: Sandbox, fork_server: Path, width: int, name: str = "seawall"
    ) -> None:
        super().__init__(f"{name}-{width}", directory, sandbox)
        words = [f"benchmarks.scripts.{self.script}", self.address, str(width), *self.flags]
        sandbox.apply(manifest(self.name, words, {FORK_SERVER: str(fork_server)}, **self._spec()))
        self.refill()

    def _spec(self) -> dict[str, Object]:
        checkpoint = {
            "uri": f"s3://checkpoints/{self.name}",
            "secretName": "checkpoint-store",
            "intervalSeconds": CHECKPOINT_INTERVAL_SECONDS,
        }
        return {"workers": {"min": self.survivors, "max": WORKERS}, "checkpoint": checkpoint}

    def refill(self) -> None:
        self.start_pods()
        self.assemble()

    def lose(
        self, rank: int, number: signal.Signals, later_steps: int = 0, *, mates: Sequence[int] = ()
    ) -> Recovery:
        """The whole machine goes, with its agent and its kubelet, as do those of the ranks `mates`."""
        victim, *others = victims = [self.with_rank(each) for each in (rank, *mates)]
        companions = [pid for each in victims for pid in self._silence_kubelet(each)]
        companions += [each.pid for each in others]
        recovery = self.strike(
            victim, number, survivors=self.survivors, companions=companions, later_steps=later_steps
        )
        for each in victims:
            self._sandbox.kill(each.node)
            self._release(each)
        return recovery

    def _silence_kubelet(self, victim: Worker) -> list[int]:
        """The pod runs on until the blow, of which its node then says nothing. Returns its agent's pids."""
        agent = processes.with_variable(POD_NAME, victim.pod)
        if not agent:
            raise Stalled(f"The agent of pod {victim.pod} is not running.")
        self._sandbox.freeze(victim.node)
        processes.send(agent, signal.SIGCONT)
        return agent

    def preempt(self, rank: int) -> tuple[float, float]:
        victim = self.with_rank(rank)
        pause = self.resize(
            self.workers, WORKERS - 1, lambda _: self._sandbox.preempt(victim.node, NOTICE_SECONDS)
        )
        self._release(victim)
        return pause

    def join(self) -> tuple[float, float]:
        self.start_pods()
        newcomers = [worker for worker in self.workers if not worker.admitted]
        members = [worker for worker in self.workers if worker.admitted]
        return self.resize(members, WORKERS, lambda order: self.send(order, newcomers))

    def _release(self, victim: Worker) -> None:
        self.wait(lambda: victim not in self.workers, "end the worker that it lost")
        self._sandbox.restore(victim.node, wait=False)


def yield_control_plane(sandbox: Sandbox) -> None:
    """On a cluster these servers have machines of their own, so here they get only what the workers leave."""
    for server in ("etcd", "apiserver", "controller-manager", "scheduler", "store"):
        process = Path("/proc", str(sandbox.pid(server)))
        for thread in (process / "task").iterdir():
            with contextlib.suppress(ProcessLookupError):
                os.setpriority(os.PRIO_PROCESS, int(thread.name), 19)
        # Where Linux shares the cores between sessions first, the session needs the same.
        with contextlib.suppress(OSError):
            (process / "autogroup").write_text("19")
