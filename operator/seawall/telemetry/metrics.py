"""The operator's metrics. `DEFINITIONS` is the one list of them, and `Metrics` keeps them current."""

import asyncio
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

import prometheus_client

from seawall.api.status import Phase, Status
from seawall.coordinator.report import Record, Report
from seawall.protocol.saves import Commit
from seawall.protocol.terms import Cause

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

# A scrape sets `job` and `namespace` itself, and would rename labels of ours that had those names.
JOB_LABELS = ("job_namespace", "job_name")

Samples = Mapping[tuple[str, ...], float | None]  # by the values of a metric's own labels


@dataclass(frozen=True)
class Definition:
    """A metric of a job is `per_job`, and also has JOB_LABELS.

    With `read`, each pass takes its samples from the job's status; a sample of None is absent. A counter's
    sample is its total so far.
    """

    name: str
    kind: Literal["gauge", "counter", "histogram"]
    help: str
    labels: tuple[str, ...] = ()
    buckets: tuple[float, ...] = ()
    per_job: bool = True
    read: Callable[[Status], Samples] | None = None


def _workers(status: Status) -> Samples:
    return {
        (state,): getattr(status.workers, state, 0) for state in ("wanted", "active", "spare", "starting")
    }


def _checkpoint_time(status: Status) -> Samples:
    return {(): status.checkpoint.time.timestamp() if status.checkpoint and status.checkpoint.time else None}


DEFINITIONS = (
    Definition(
        "seawall_job_phase",
        "gauge",
        "1 for the job's phase, and 0 for the others.",
        labels=("phase",),
        read=lambda status: {(phase.value,): status.phase is phase for phase in Phase},
    ),
    Definition(
        "seawall_workers",
        "gauge",
        "The job's pods that are wanted, active, spare or starting.",
        labels=("state",),
        read=_workers,
    ),
    Definition(
        "seawall_step", "gauge", "The latest finished step.", read=lambda status: {(): status.step or 0}
    ),
    Definition("seawall_failures_total", "counter", "Incidents, by cause.", labels=("cause",)),
    Definition("seawall_lost_steps_total", "counter", "Finished steps that had to be redone."),
    Definition(
        "seawall_recovery_seconds",
        "histogram",
        "Time from an incident until the job trained again.",
        buckets=(0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 180, 600, 1800),
    ),
    Definition(
        "seawall_checkpoint_upload_seconds",
        "histogram",
        "Time to upload a checkpoint. Training goes on meanwhile.",
        buckets=(0.1, 0.5, 1, 5, 15, 30, 60, 180, 600),
    ),
    Definition(
        "seawall_checkpoint_stall_seconds",
        "gauge",
        "How long the latest save held training up.",
        read=lambda status: {(): getattr(status.checkpoint, "stall_seconds", None)},
    ),
    Definition(
        "seawall_checkpoint_step",
        "gauge",
        "The step of the newest committed checkpoint.",
        read=lambda status: {(): getattr(status.checkpoint, "step", None)},
    ),
    Definition(
        "seawall_checkpoint_timestamp_seconds",
        "gauge",
        "When the newest checkpoint was committed.",
        read=_checkpoint_time,
    ),
    Definition("seawall_coordinator_connections", "gauge", "Agents that are connected.", per_job=False),
    Definition(
        "seawall_coordinator_refusals_total",
        "counter",
        "Connections that the coordinator refused or cut, by reason.",
        labels=("reason",),
        per_job=False,
    ),
    Definition("seawall_operator_leader", "gauge", "1 on the replica that leads, else 0.", per_job=False),
    Definition(
        "seawall_operator_pass_seconds",
        "histogram",
        "Time of one pass over a job, API requests included.",
        buckets=(0.001, 0.005, 0.025, 0.1, 0.25, 1, 5, 15),
        per_job=False,
    ),
    Definition(
        "seawall_operator_pass_errors_total", "counter", "Passes that failed and were retried.", per_job=False
    ),
    Definition("seawall_operator_status_writes_total", "counter", "Writes of a job's status.", per_job=False),
)

_REFUSALS = ("missing", "invalid", "expired", "unbound", "foreign", "version", "malformed", "rate")


class Connections(Protocol):
    refusals: Counter[str]

    @property
    def connections(self) -> int: ...


@dataclass
class _Tracked:
    """What has been counted for a job, so that nothing is counted twice."""

    labels: tuple[str, str]
    latest_incident: int
    unrecovered: set[int]
    commit: tuple[int, int] | None
    samples: dict[tuple[str, ...], float] = field(default_factory=dict)  # by metric name and own labels


class Metrics:
    """Only the leader has series of jobs. Counters of events start from 0 with each term."""

    def __init__(self) -> None:
        prometheus_client.disable_created_metrics()  # type: ignore[no-untyped-call]
        self.registry = prometheus_client.CollectorRegistry()
        prometheus_client.ProcessCollector(registry=self.registry)
        self._families = {each.name: self._register(each) for each in DEFINITIONS}
        self._jobs: dict[str, _Tracked] = {}
        self._owners: dict[tuple[str, str], str] = {}
        self._coordinator: Connections | None = None
        self._refusals: Counter[str] = Counter()
        for reason in _REFUSALS:
            self._families["seawall_coordinator_refusals_total"].labels(reason)

    def _register(self, definition: Definition) -> Any:
        labels = (JOB_LABELS if definition.per_job else ()) + definition.labels
        if definition.kind == "histogram":
            return prometheus_client.Histogram(
                definition.name, definition.help, labels, registry=self.registry, buckets=definition.buckets
            )
        kind = prometheus_client.Gauge if definition.kind == "gauge" else prometheus_client.Counter
        return kind(definition.name, definition.help, labels, registry=self.registry)

    async def exposition(self) -> bytes:
        self._read_coordinator()
        # With hundreds of jobs this takes long enough to hold up a roster if it ran on the event loop.
        return await asyncio.to_thread(prometheus_client.generate_latest, self.registry)

    def begin_term(self, coordinator: Connections) -> None:
        self._coordinator, self._refusals = coordinator, Counter()
        self._families["seawall_operator_leader"].set(1)

    def end_term(self) -> None:
        self._read_coordinator()
        self._coordinator = None
        self._families["seawall_operator_leader"].set(0)
        self._families["seawall_coordinator_connections"].set(0)
        for uid in list(self._jobs):
            self.forget_job(uid)

    def _read_coordinator(self) -> None:
        if self._coordinator:
            self._families["seawall_coordinator_connections"].set(self._coordinator.connections)
            for reason, count in (self._coordinator.refusals - self._refusals).items():
                self._families["seawall_coordinator_refusals_total"].labels(reason).inc(count)
            self._refusals = self._coordinator.refusals.copy()

    def observe_pass(self, seconds: float) -> None:
        self._families["seawall_operator_pass_seconds"].observe(seconds)

    def count_pass_error(self) -> None:
        self._families["seawall_operator_pass_errors_total"].inc()

    def count_status_write(self) -> None:
        self._families["seawall_operator_status_writes_total"].inc()

    def track_job(self, uid: str, namespace: str, name: str, record: Record) -> None:
        """Starts the job's series at 0. What `record` holds was counted by an earlier leader."""
        labels = (namespace, name)
        self.forget_job(self._owners.get(labels, ""))  # a deleted job of the same name
        self._owners[labels] = uid
        self._jobs[uid] = _Tracked(
            labels,
            latest_incident=max((each.number for each in record.incidents), default=-1),
            unrecovered={each.number for each in record.incidents if each.recovery_seconds is None},
            commit=_key(record.commit),
        )
        for cause in Cause:
            self._families["seawall_failures_total"].labels(*labels, cause.value)
        for each in DEFINITIONS:
            if each.per_job and each.kind != "gauge" and not each.labels:
                self._families[each.name].labels(*labels)

    def observe_job(self, uid: str, status: Status, report: Report | None) -> None:
        if job := self._jobs.get(uid):
            for definition in DEFINITIONS:
                for labels, value in (definition.read(status) if definition.read else {}).items():
                    self._sample(job, definition, labels, value)
            if report:
                self._count_events(job, report.record)

    def forget_job(self, uid: str) -> None:
        if job := self._jobs.pop(uid, None):
            del self._owners[job.labels]
            for each in DEFINITIONS:
                if each.per_job:
                    self._families[each.name].remove_by_labels(dict(zip(JOB_LABELS, job.labels, strict=True)))

    def _sample(
        self, job: _Tracked, definition: Definition, labels: tuple[str, ...], value: float | None
    ) -> None:
        family, key = self._families[definition.name], (definition.name, *labels)
        before = job.samples.get(key)
        if value == before:
            return
        if value is None:
            family.remove(*job.labels, *labels)
            del job.samples[key]
        elif definition.kind == "counter":
            family.labels(*job.labels, *labels).inc(max(value - (before or 0), 0))
            job.samples[key] = max(value, before or 0)
        else:
            family.labels(*job.labels, *labels).set(value)
            job.samples[key] = value

    def _count_events(self, job: _Tracked, record: Record) -> None:
        for incident in record.incidents:
            if incident.number > job.latest_incident:
                job.latest_incident = incident.number
                job.unrecovered.add(incident.number)
                self._families["seawall_failures_total"].labels(*job.labels, incident.cause.value).inc()
            if incident.number in job.unrecovered and incident.recovery_seconds is not None:
                job.unrecovered.remove(incident.number)
                self._families["seawall_recovery_seconds"].labels(*job.labels).observe(
                    incident.recovery_seconds
                )
                self._families["seawall_lost_steps_total"].labels(*job.labels).inc(
                    max(incident.lost_steps or 0, 0)
                )
        job.unrecovered.intersection_update(each.number for each in record.incidents)
        if record.commit and _key(record.commit) != job.commit:
            job.commit = _key(record.commit)
            uploads = self._families["seawall_checkpoint_upload_seconds"]
            uploads.labels(*job.labels).observe(record.commit.upload_seconds)


def _key(commit: Commit | None) -> tuple[int, int] | None:
    return (commit.roster, commit.step) if commit else None
