"""The API server's checks of a job: its names, the CRD's schema and the CRD's rules."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import pydantic

from seawall.api import crd, names
from seawall.api.job import Job
from seawall.cli.documents import Path
from seawall.cli.text import suggestion

_LABEL = "[a-z0-9]([-a-z0-9]*[a-z0-9])?"
_SUBDOMAIN = rf"{_LABEL}(\.{_LABEL})*"
_WORD = "[A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?"
_TEXT = {"type": "string"}
_TEXTS = {"type": "object", "additionalProperties": _TEXT}
_METADATA = {
    "type": "object",
    "properties": {
        **dict.fromkeys(("name", "generateName", "namespace", "uid", "resourceVersion", "selfLink"), _TEXT),
        **dict.fromkeys(("creationTimestamp", "deletionTimestamp"), _TEXT),
        **dict.fromkeys(("generation", "deletionGracePeriodSeconds"), {"type": "integer"}),  # noqa: RUF024
        **dict.fromkeys(("ownerReferences", "managedFields", "finalizers"), {"type": "array"}),  # noqa: RUF024
        "labels": _TEXTS,
        "annotations": _TEXTS,
    },
}
_TYPES: dict[str, tuple[tuple[type, ...], str]] = {
    "object": ((dict,), "a mapping"),
    "array": ((list,), "a list"),
    "string": ((str,), "text"),
    "integer": ((int,), "a whole number"),
    "number": ((int, float), "a number"),
    "boolean": ((bool,), "true or false"),
    "int-or-string": ((int, str), "a whole number or text"),
}


@dataclass(frozen=True)
class Problem:
    path: Path
    message: str


def dotted(path: Path) -> str:
    return "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in path).removeprefix(".")


def check(manifest: dict[str, Any]) -> tuple[Job | None, list[Problem]]:
    """The job if the API server would create it, or else what it would object to."""
    manifest, schema = _without_nulls(manifest), crd.schema()
    schema["properties"] |= {"metadata": _METADATA, "status": {"type": "object"}}
    problems = [*_header(manifest), *_against(schema | {"required": ["metadata", "spec"]}, manifest, ())]
    if isinstance(metadata := manifest.get("metadata"), dict):
        problems += _names(metadata)
        metadata = {"name": metadata.get("name") or str(metadata.get("generateName"))[:58] + "xxxxx"}
    try:
        job = Job.model_validate({"metadata": metadata, "spec": manifest.get("spec")})
    except pydantic.ValidationError as error:
        broken = [each["ctx"]["error"] for each in error.errors() if each["type"] == "value_error"]
        problems += (Problem(_subject(str(rule)), f"{rule}.") for rule in broken)
        return None, problems or [Problem(each["loc"], each["msg"]) for each in error.errors()]
    return None if problems else job, problems


def _without_nulls(value: Any) -> Any:
    """The API server drops a field that is null."""
    if isinstance(value, dict):
        return {key: _without_nulls(each) for key, each in value.items() if each is not None}
    return [_without_nulls(each) for each in value] if isinstance(value, list) else value


def _subject(rule: str) -> Path:
    """Each rule's message begins with its field."""
    return tuple(re.split(r"[ \[]", rule)[0].split("."))


def _problem(path: Path, predicate: str) -> Problem:
    return Problem(path, f"{dotted(path)} {predicate}")


def _header(manifest: dict[str, Any]) -> Iterator[Problem]:
    for key, wanted in (("apiVersion", names.API_VERSION), ("kind", names.KIND)):
        if manifest.get(key) != wanted:
            yield _problem((key,), f"must be {wanted}.")


def _names(metadata: dict[str, Any]) -> Iterator[Problem]:
    name, prefix, namespace = (metadata.get(key) for key in ("name", "generateName", "namespace"))
    form = "may have only a-z, 0-9 and '-', and must begin and end with a letter or digit."
    if not name and not prefix:
        yield _problem(("metadata", "name"), "is required.")
    elif not re.fullmatch(_SUBDOMAIN, str(name or f"{prefix}x")):
        yield _problem(("metadata", "name" if name else "generateName"), form)
    if namespace and not (re.fullmatch(_LABEL, str(namespace)) and len(str(namespace)) <= 63):
        yield _problem(("metadata", "namespace"), form)
    form = "at most 63 letters, digits, '-', '_' and '.', with a letter or digit at each end."
    for section in ("labels", "annotations"):
        for key, value in metadata[section].items() if isinstance(metadata.get(section), dict) else ():
            if not re.fullmatch(f"({_SUBDOMAIN}/)?{_WORD}", key if section == "labels" else key.lower()):
                yield _problem(
                    ("metadata", section, key), f"is no valid key. After any prefix/, write {form}"
                )
            if section == "labels" and isinstance(value, str) and not re.fullmatch(f"({_WORD})?", value):
                yield _problem(("metadata", section, key), f"must be {form}")


def _against(schema: crd.Schema, value: Any, path: Path) -> Iterator[Problem]:
    types, wanted = _TYPES[schema.get("type", "int-or-string")]
    if type(value) not in types:
        yield _problem(path, f"must be {wanted}, not {_shown(value)}.{_type_hint(types, value)}")
    elif isinstance(value, dict):
        yield from _fields(schema, value, path)
    elif isinstance(value, list):
        if len(value) > schema.get("maxItems", len(value)):
            yield _problem(path, f"must have at most {schema['maxItems']} items.")
        for index, item in enumerate(value if "items" in schema else ()):
            yield from _against(schema["items"], item, (*path, index))
    elif fault := _text_fault(schema, value) if isinstance(value, str) else _number_fault(schema, value):
        yield _problem(path, fault)


def _shown(value: Any) -> str:
    return (
        _TYPES["object" if isinstance(value, dict) else "array"][1]
        if isinstance(value, dict | list)
        else json.dumps(value, ensure_ascii=False)[:60]
    )


def _type_hint(types: tuple[type, ...], value: Any) -> str:
    if str in types and isinstance(value, int | float):
        return " Put it in quotes."
    if list in types and isinstance(value, str):
        return " Write it as [first, second]."
    if int in types and isinstance(value, str):
        return " Write it with no quotes and no unit."
    return ""


def _fields(schema: crd.Schema, value: dict[str, Any], path: Path) -> Iterator[Problem]:
    known, hints = schema.get("properties", {}), []
    for key, each in value.items():
        if inner := known.get(key, schema.get("additionalProperties")):
            yield from _against(inner, each, (*path, key))
        elif known and not schema.get("x-kubernetes-preserve-unknown-fields"):
            hints.append(suggestion(key, known))
            yield _problem((*path, key), f"is not a field.{hints[-1] or _elsewhere(key, known)}")
    for key in schema.get("required", ()):
        if key not in value and suggestion(key, [key]) not in hints:
            yield _problem((*path, key), "is required.")


def _elsewhere(key: str, known: crd.Schema) -> str:
    """A real field at the wrong depth is the usual slip of indentation."""

    def paths(schema: crd.Schema, path: Path) -> Iterator[Path]:
        for name, inner in schema.get("properties", {}).items():
            yield (*path, name)
            yield from paths(inner, (*path, name))

    found = (path for path in paths(crd.schema()["properties"]["spec"], ("spec",)) if path[-1] == key)
    home = next(found, None)
    return f" Did you mean {dotted(home)}?" if home else f" The fields here are {', '.join(known)}."


def _text_fault(schema: crd.Schema, text: str) -> str | None:
    if text not in (choices := schema.get("enum", [text])):
        return f"must be one of {', '.join(choices)}, not {_shown(text)}.{suggestion(text, choices)}"
    if len(text) < schema.get("minLength", 0):
        return "must not be empty."
    if len(text) > schema.get("maxLength", len(text)):
        return f"must be at most {schema['maxLength']} characters."
    if not re.search(schema.get("pattern", ""), text):
        return f"must match {schema['pattern']}, which {_shown(text)} does not."
    return None


def _number_fault(schema: crd.Schema, number: float) -> str | None:
    if schema.get("exclusiveMinimum") and number <= schema["minimum"]:
        return f"must be above {schema['minimum']}, not {number}."
    if number < schema.get("minimum", number):
        return f"must be at least {schema['minimum']}, not {number}."
    if number > (largest := schema.get("maximum", 2**63 - 1)):
        return f"must be at most {largest}, not {number}."
    return None
