"""What the API server accepts in a job, and its owner will regret."""

import typing
from collections.abc import Iterator
from typing import Any

import pydantic

from seawall.api.spec import Spec
from seawall.checkpoint import uri
from seawall.cli.checks import Problem, dotted
from seawall.cli.documents import Path
from seawall.cli.text import suggestion

SHORTEST_GRACE_SECONDS = 30  # Kubernetes' default, and the notice of GCP and Azure

_POD: Path = ("spec", "template", "spec")


def advise(spec: Spec) -> Iterator[Problem]:
    yield from _checkpoint(spec)
    yield from _memory(spec)
    pod = spec.template.spec.plain()
    grace = pod.get("terminationGracePeriodSeconds", SHORTEST_GRACE_SECONDS)
    if isinstance(grace, int) and grace < SHORTEST_GRACE_SECONDS:
        yield Problem(
            (*_POD, "terminationGracePeriodSeconds"),
            f"A grace period of {grace} s may be too short to finish a step and save on a notice. "
            f"Set terminationGracePeriodSeconds to {SHORTEST_GRACE_SECONDS} or more.",
        )
    for index, container in enumerate(pod["containers"]):
        if not container.get("image"):
            yield Problem((*_POD, "containers", index), f"The container {container['name']} has no image.")


def _checkpoint(spec: Spec) -> Iterator[Problem]:
    if spec.checkpoint is None:
        yield Problem(
            ("spec",),
            "There is no spec.checkpoint: a job that loses every worker starts over, and job.output_dir is "
            "not kept. Set spec.checkpoint.uri.",
        )
        return
    try:
        place = uri.parse(spec.checkpoint.uri)
    except ValueError as error:
        yield Problem(("spec", "checkpoint", "uri"), f"The job will fail: {error}")
        return
    if place.scheme != "file" and not (spec.checkpoint.secret_name or spec.checkpoint.use_cloud_identity):
        yield Problem(
            ("spec", "checkpoint"),
            f"The job names no credentials for {place}. Set spec.checkpoint.secretName or useCloudIdentity.",
        )


def _memory(spec: Spec) -> Iterator[Problem]:
    from seawall.controller.quantities import amount  # imports kubernetes, which is slow

    if (ceiling := spec.recovery.max_memory) is None:
        return
    path = ("spec", "recovery", "maxMemory")
    try:
        limit = spec.template.spec.trainer.plain()["resources"]["limits"]["memory"]
        if amount(limit) >= amount(ceiling):
            yield Problem(
                path, f"{dotted(path)} leaves no room above the trainer's limit of {limit}. Raise it."
            )
    except (KeyError, TypeError, ValueError):
        yield Problem(path, f"{dotted(path)} needs a resources.limits.memory on the trainer to grow from.")


def check_template(template: Any) -> Iterator[Problem]:
    """The template passes through the API server unchecked, so its slips show only when a pod is created.

    These are warnings because the cluster may know fields that the installed client does not.
    """
    from kubernetes.client import V1PodTemplateSpec

    return _walk(V1PodTemplateSpec, template, ("spec", "template"))


def _walk(model: type[pydantic.BaseModel], value: Any, path: Path) -> Iterator[Problem]:
    known = {
        field.serialization_alias or name: field.annotation for name, field in model.model_fields.items()
    }
    for key, each in value.items() if isinstance(value, dict) else ():
        here = (*path, key)
        if key not in known:
            yield Problem(here, f"{dotted(here)} is no known field of a pod.{suggestion(key, known)}")
        elif inner := _model_in(known[key]):
            items = enumerate(each) if isinstance(each, list) else ()
            yield from _walk(inner, each, here)
            for index, item in items:
                yield from _walk(inner, item, (*here, index))
        elif path[-2:-1] == ("env",) and isinstance(each, int | float):
            yield Problem(here, f"{dotted(here)} must be text, or no pod can be created. Put it in quotes.")


def _model_in(annotation: Any) -> type[pydantic.BaseModel] | None:
    if isinstance(annotation, type) and issubclass(annotation, pydantic.BaseModel):
        return annotation
    return next(filter(None, map(_model_in, typing.get_args(annotation))), None)
