"""Takes many jobs through the real controller and coordinator, with a dict for the API server."""

import asyncio
import datetime
import itertools
import json
from typing import Any, cast

from benchmarks.growth.meter import Meter
from benchmarks.scale.cluster import NAMESPACE, PODS_PER_NODE, manifest
from seawall.controller import garbage
from seawall.controller.admission.gangs import GangAdmission
from seawall.controller.admission.order import Order
from seawall.controller.admission.topology import TopologyAdmission
from seawall.controller.claims import Claims
from seawall.controller.kube.cache import Cache
from seawall.controller.pods.build import Installation
from seawall.controller.pods.state import PodState
from seawall.controller.reconcile import Context, Reconciler
from seawall.controller.restart import Turns
from seawall.controller.status.events import Events
from seawall.coordinator.facts import Identity
from seawall.coordinator.policy.deadlines import POLL_SECONDS
from seawall.coordinator.service import Coordinator
from seawall.kube.client import Kube
from seawall.kube.rest import Object, job_path
from seawall.protocol import wire
from seawall.protocol.control import Hello, PodAssignment, Stage, TrainerState, TrainerStatus, WorkerState
from seawall.protocol.saves import SaveState
from seawall.protocol.terms import PER_PROCESS
from seawall.telemetry.metrics import Metrics

WORKERS = 4
PATIENCE_SECONDS = 120
_STEADY_PASSES = 3


class _ApiServer:
    """Answers the writes of a pass. A new pod has a node, and runs, at once."""

    def __init__(self) -> None:
        self._objects: dict[str, Object] = {}
        self._versions, self._pods = itertools.count(1), itertools.count()

    def create(self, path: str, body: Object) -> Object:
        now, version = datetime.datetime.now(datetime.UTC).isoformat(), str(next(self._versions))
        given = {"namespace": NAMESPACE, "creationTimestamp": now, "generation": 1}
        body["metadata"] |= given | {"uid": f"uid-{version}", "resourceVersion": version}
        return self._objects.setdefault(path, body)

    async def request(self, method: str, path: str, body: Any, **_: str) -> Object:
        body = json.loads(json.dumps(body))
        if method == "PATCH":
            job = self._objects[path.removesuffix("/status")]
            job["status"], job["metadata"]["resourceVersion"] = body[-1]["value"], str(next(self._versions))
            return job
        if path.endswith("/pods"):
            body["spec"]["nodeName"] = f"node-{next(self._pods) // PODS_PER_NODE}"
            running = {"name": "trainer", "state": {"running": {}}}
            body["status"] = {"phase": "Running", "containerStatuses": [running]}
        return self.create(f"{path}/{body['metadata']['name']}", body)


def jobs(count: int, meter: Meter) -> None:
    garbage.tune()
    asyncio.run(asyncio.wait_for(_measure(count, meter), PATIENCE_SECONDS))


async def _measure(count: int, meter: Meter) -> None:
    async def authenticate(token: str) -> Identity:
        return Identity(cache.pods[token].job_uid, cache.pods[token].name)

    server, cache, metrics, order = _ApiServer(), Cache(lambda _: None), Metrics(), Order()
    kube, coordinator = cast(Kube, server), Coordinator(authenticate=authenticate, on_change=lambda _: None)
    installation = Installation("seawall", "coordinator:7000", "authority")
    parts = Claims(cache, kube), coordinator, Events(kube), metrics, installation, Turns()
    context, port = Context(kube, cache, *parts), await coordinator.start("127.0.0.1", 0, None)
    metrics.begin_term(coordinator)

    async def pass_over_all() -> None:
        for reconciler in reconcilers:
            await reconciler.run_pass(0)

    meter.begin()
    with meter.phase("Creating the pods"):
        for number in range(count * WORKERS // PODS_PER_NODE + 1):
            node = {"metadata": {"name": f"node-{number}"}}
            cache.node_table.put(server.create(f"nodes/{number}", node))
        for name in (f"job-{number}" for number in range(count)):
            job = manifest(name, WORKERS)
            job["spec"]["recovery"] = {"workerTimeoutSeconds": PATIENCE_SECONDS}  # No heartbeat is sent.
            cache.job_table.put(server.create(job_path(NAMESPACE, name), job))
        reconcilers = [
            Reconciler(uid, context, [GangAdmission(uid, order), TopologyAdmission()]) for uid in cache.jobs
        ]
        await pass_over_all()
        await pass_over_all()
    assert len(cache.pods) == count * WORKERS
    with meter.phase("Forming the rosters"):
        connections = []
        for uid in cache.jobs:
            connections += await asyncio.gather(*(_take_seat(pod, port) for pod in cache.pods_of(uid)))
        await asyncio.sleep(2.2 * POLL_SECONDS)  # Each job has further passes before it comes to rest.
    with meter.phase("Passes and a scrape"):
        for _ in range(_STEADY_PASSES):
            await pass_over_all()
        metrics.exposition()
    await coordinator.close()
    for connection in connections:
        connection.close()


async def _take_seat(pod: PodState, port: int) -> asyncio.StreamWriter:
    """Connects as the pod's agent, whose trainer is ready, and waits for its rank."""
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    writer.write(wire.encode(Hello(wire.VERSION, pod.uid)))
    await wire.receive(reader, limit_bytes=wire.REMOTE_LIMIT_BYTES)
    trainer = TrainerState(1, TrainerStatus(Stage.READY), joined=True)
    saves = SaveState(opened=True)
    writer.write(wire.encode(WorkerState("10.0.0.1", 1, 2, PER_PROCESS, True, (trainer,), saves=saves)))
    while True:
        told = await wire.receive(reader, limit_bytes=wire.REMOTE_LIMIT_BYTES)
        if isinstance(told, PodAssignment) and told.roster and told.roster.ranks:
            return writer
