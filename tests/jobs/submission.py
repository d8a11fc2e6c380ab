"""A job in the sandbox, seen as its user sees it: through kubectl, status, Events and /metrics."""

import json
import secrets
import time
import urllib.request

import torch
from prometheus_client.parser import text_string_to_metric_families

from seawall.agent.pod import FORK_SERVER
from tests.support import journal as journals
from tests.support import model
from tests.support.journal import Journal

JOBS = "/apis/seawall.dev/v1alpha1/namespaces/default/resilienttrainingjobs"
CORE = "/api/v1/namespaces/default"
NO_RETRIES = {"recovery": {"maxRestarts": 0}, "runPolicy": {"backoffLimit": 0}}
PATIENCE_SECONDS = 180


def training(**options):
    """The float64 script. It pauses between steps, which leaves the CPU to pods that are starting."""
    return ["python", "-m", "tests.support.train", json.dumps({"pause": 0.03} | options)]


def plain(behaviour, *arguments):
    """A script that imports neither Seawall nor torch."""
    return ["python", "-m", "tests.jobs.plain", behaviour, *map(str, arguments)]


def merged(base, changes):
    """Mappings are merged, and None removes a key."""
    result = dict(base)
    for key, value in changes.items():
        both = isinstance(value, dict) and isinstance(result.get(key), dict)
        result[key] = merged(result[key], value) if both else value
    return {key: value for key, value in result.items() if value is not None}


class Submission:
    """`trainer` and `pod` extend the template. Without `fork_server`, each pod has its own."""

    def __init__(
        self, sandbox, directory, command, *, name=None, fork_server=None, trainer=None, pod=None, **spec
    ):
        self.sandbox, self.name = sandbox, name or f"job-{secrets.token_hex(3)}"
        self.journal = Journal(directory / self.name)
        self._api = sandbox.api
        env = {
            journals.DIRECTORY: self.journal.directory,
            FORK_SERVER: fork_server,
            "CUDA_VISIBLE_DEVICES": "",
        }
        container = {
            "name": "trainer",
            "image": "training",
            "command": command,
            "env": [{"name": key, "value": str(value)} for key, value in env.items() if value is not None],
        } | (trainer or {})
        pod = dict(pod or {})
        pod["containers"] = [container, *pod.get("containers", ())]
        usual = {
            "workers": {"min": 2, "max": 4},
            "checkpoint": {
                "uri": f"s3://checkpoints/{secrets.token_hex(6)}",
                "secretName": "checkpoint-store",
                "intervalSeconds": 3600,
            },
            "template": {"spec": pod},
        }
        self.manifest = {
            "apiVersion": "seawall.dev/v1alpha1",
            "kind": "ResilientTrainingJob",
            "metadata": {"name": self.name},
            "spec": merged(usual, spec),
        }

    def apply(self, **changes):
        self.manifest["spec"] = merged(self.manifest["spec"], changes)
        self.sandbox.apply(self.manifest)
        return self

    # Looking.

    @property
    def exists(self):
        return any(each["metadata"]["name"] == self.name for each in self._api.get(JOBS)["items"])

    @property
    def status(self):
        return (self._api.find(f"{JOBS}/{self.name}") or {}).get("status", {})

    @property
    def message(self):
        return self.status.get("message", "")

    @property
    def incidents(self):
        return self.status.get("incidents", [])

    @property
    def causes(self):
        return [each["cause"] for each in self.incidents]

    @property
    def retries_used(self):
        recovery = self.status["recovery"]
        return recovery.get("restarts", 0) + recovery.get("replacements", 0)

    @property
    def pods(self):
        found = self._api.get(f"{CORE}/pods?labelSelector=seawall.dev/job%3D{self.name}")["items"]
        return {each["metadata"]["name"]: each for each in found}

    @property
    def live_pods(self):
        return [name for name, pod in self.pods.items() if pod["status"]["phase"] in ("Pending", "Running")]

    def events(self, reason):
        selector = f"involvedObject.name%3D{self.name},reason%3D{reason}"
        return [each["message"] for each in self._api.get(f"{CORE}/events?fieldSelector={selector}")["items"]]

    def metric(self, name, **labels):
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with direct.open(self.sandbox.variables["SEAWALL_METRICS_URL"], timeout=30) as answer:
            families = text_string_to_metric_families(answer.read().decode())
        wanted = (labels | {"job_name": self.name}).items()
        samples = (sample for family in families for sample in family.samples)
        return next((s.value for s in samples if s.name == name and wanted <= s.labels.items()), None)

    def describe(self):
        logs = sorted((self.sandbox.logs / "pods").glob(f"*{self.name[:50]}*/trainer.*.log"))
        tails = [f"--- {path}\n{path.read_text(errors='replace')[-2000:]}" for path in logs[-8:]]
        operator = (self.sandbox.logs / "operator.log").read_text(errors="replace")[-5000:]
        return "\n".join([json.dumps(self.status), *tails, f"--- operator\n{operator}"])

    # Waiting.

    def until(self, condition, what, *, may_end=False):
        """Returns the condition's first true value. Unless `may_end`, the job's end is a failure."""
        deadline = time.monotonic() + PATIENCE_SECONDS
        while True:
            ended = not may_end and "completionTime" in self.status
            if value := condition():
                return value
            assert not ended, f"the job ended before {what}:\n{self.describe()}"
            assert time.monotonic() < deadline, f"timed out waiting for {what}:\n{self.describe()}"
            time.sleep(0.2)

    def trains(self, size, *, without=()):
        """Waits for a new step of `size` pods, none of them in `without`. Returns its entries, by rank."""
        seen = len(self.journal.entries("step"))

        def whole_step():
            fresh = [each for each in self.journal.entries("step")[seen:] if each["size"] == size]
            latest = {each["rank"]: each for each in fresh if each["pod"] not in without}
            team = [latest[rank] for rank in sorted(latest)]
            steps = [each["step"] for each in team]
            return len({each["pod"] for each in team}) == size and max(steps) - min(steps) <= 1 and team

        return self.until(whole_step, f"a step of {size} workers")

    def recovered(self, count):
        """Waits until the job has `count` incidents, and trains again after each."""

        def costed():
            incidents = self.incidents
            return len(incidents) >= count and all("recoverySeconds" in i for i in incidents) and incidents

        return self.until(costed, f"the recovery from {count} incidents")

    def ends(self, phase):
        self.until(lambda: "completionTime" in self.status, "the job's end")
        assert self.status["phase"] == phase, self.describe()
        return self.status

    def finishes_exactly(self):
        """Ends the float64 script's loop, and compares its weights with the plain loop's."""
        self.journal.set("stop")
        status, result = self.ends("Succeeded"), torch.load(self.journal.directory / "result.pt")
        assert status["step"] == status["checkpoint"]["step"] == result["steps"]
        assert model.distance(result["weights"], model.reference(result["steps"])) < model.TOLERANCE
        return status

    def assert_no_step_redone(self):
        leaders = [each["step"] for each in self.journal.entries("step", rank=0)]
        assert len(leaders) == len(set(leaders))


def processes(team):
    return {(each["pod"], each["pid"]) for each in team}
