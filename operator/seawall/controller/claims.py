"""Admits one live job for each checkpoint URI in a namespace. The job that had it first keeps it.

In two namespaces the same text may mean two stores, since each has its own Secrets and volumes. So such jobs
are only named to each other, and their agents settle it in the store (`checkpoint.ownership.claim`).
"""

from collections.abc import Iterable

from seawall.api.job import Job
from seawall.checkpoint.stores import uri
from seawall.controller.decide import may_still_save
from seawall.controller.kube.cache import Cache
from seawall.controller.pods.state import PodState
from seawall.coordinator.report import Outcome
from seawall.kube.client import Kube

Location = tuple[str, str]  # a namespace and a canonical URI

_MOST_RIVALS = 200  # They go into a pod's environment, which other tenants must not be able to fill.


class Claims:
    def __init__(self, cache: Cache, kube: Kube) -> None:
        self._cache = cache
        self._kube = kube
        self._holders: dict[str, dict[str, str]] = {}  # the UID of the job that has each URI, by namespace
        self._locations: dict[str, Location] = {}  # the reverse

    def restore(self, jobs: Iterable[Job]) -> None:
        """Gives each URI to the job that an earlier operator admitted, or else to the oldest."""
        for job in sorted(jobs, key=lambda job: (not job.status.phase, str(job.metadata.creation_timestamp))):
            if job.spec.checkpoint and _is_live(job):
                try:
                    location = job.metadata.namespace, str(uri.parse(job.spec.checkpoint.uri))
                except ValueError:
                    continue  # `objection` says so in the job's own pass
                if not self._holder(location):
                    self._take(location, job)

    async def objection(self, job: Job) -> Outcome | None:
        """Claims the job's URI, or says why the job cannot have it."""
        if job.spec.checkpoint is None or job.metadata.uid in self._locations:
            return None
        try:
            location = job.metadata.namespace, str(uri.parse(job.spec.checkpoint.uri))
        except ValueError as error:
            return Outcome(False, "InvalidCheckpointUri", f"spec.checkpoint.uri is not usable: {error}")
        if holder := self._live_holder(location):
            # The watch may not have told us yet that the holder was deleted a moment ago.
            await self._cache.refresh(holder, self._kube)
        if holder := self._live_holder(location):
            message = (
                f"spec.checkpoint.uri {location[1]} is in use by the job {holder.metadata.name}, and two "
                "jobs would overwrite each other's checkpoints. Delete this job, and apply it with another "
                "URI or once that one ends."
            )
            return Outcome(False, "CheckpointUriInUse", message)
        self._take(location, job)
        return None

    def has_predecessors(self, job_uid: str, now: float) -> bool:
        """Whether an earlier job's workers may still commit, which a new claim in the store would bar."""
        namespace, text = self._locations.get(job_uid, ("", ""))
        return any(pod.job_uid != job_uid and pod.namespace == namespace for pod in self._savers(text, now))

    def rivals(self, job_uid: str, now: float) -> tuple[str, ...]:
        """The UIDs of the jobs in other namespaces that may still save to the same URI text, oldest first."""
        namespace, text = self._locations.get(job_uid, ("", ""))
        holders = self._holders.get(text, {}).items()
        live = [uid for other, uid in holders if other != namespace and self._live_holder((other, text))]
        ending = [pod.job_uid for pod in self._savers(text, now) if pod.namespace != namespace]
        return tuple(dict.fromkeys(live + ending))[:_MOST_RIVALS]

    def release(self, job_uid: str) -> None:
        if location := self._locations.pop(job_uid, None):
            namespace, text = location
            del self._holders[text][namespace]
            if not self._holders[text]:
                del self._holders[text]

    def _savers(self, text: str, now: float) -> list[PodState]:
        pods = self._cache.pods_saving_to(text) if text else ()
        return [pod for pod in pods if may_still_save(pod, self._cache.nodes, now)]

    def _take(self, location: Location, job: Job) -> None:
        self.release(self._holder(location))
        self._holders.setdefault(location[1], {})[location[0]] = job.metadata.uid
        self._locations[job.metadata.uid] = location

    def _holder(self, location: Location) -> str:
        return self._holders.get(location[1], {}).get(location[0], "")

    def _live_holder(self, location: Location) -> Job | None:
        job = self._cache.jobs.get(self._holder(location))
        return job if isinstance(job, Job) and _is_live(job) else None


def _is_live(job: Job) -> bool:
    return not job.status.finished and not job.metadata.deletion_timestamp
