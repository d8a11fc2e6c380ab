"""Keeps the operator's metrics current."""

import asyncio
from collections import Counter
from dataclasses import dataclass, field
from typing import Any, Protocol

import prometheus_client

from seawall.api.status import Status
from seawall.coordinator.report import Incident, Record, Report
from seawall.protocol.saves import Commit
from seawall.protocol.terms import Cause
from seawall.telemetry.definitions import DEFINITIONS, JOB_LABELS, Definition

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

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
                self._count_events(job, report.record, report.incidents or report.record.incidents)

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
            counter = family.labels(*job.labels, *labels)
            if value < (before or 0):  # what seemed a plain script's training was the time before join()
                counter.reset()
                before = 0
            counter.inc(value - (before or 0))
            job.samples[key] = value
        else:
            family.labels(*job.labels, *labels).set(value)
            job.samples[key] = value

    def _count_events(self, job: _Tracked, record: Record, incidents: tuple[Incident, ...]) -> None:
        for incident in incidents:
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
        job.unrecovered.intersection_update(each.number for each in incidents)
        if record.commit and _key(record.commit) != job.commit:
            job.commit = _key(record.commit)
            uploads = self._families["seawall_checkpoint_upload_seconds"]
            uploads.labels(*job.labels).observe(record.commit.upload_seconds)


def _key(commit: Commit | None) -> tuple[int, int] | None:
    return (commit.roster, commit.step) if commit else None
