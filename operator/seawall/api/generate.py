"""Writes every file that is derived from the source: `python -m seawall.api.generate`, in a checkout."""

import json
import pkgutil
import sys
from pathlib import Path

import yaml

from seawall.api import crd

# Path in the checkout -> "module:function" that returns the file's text. Renderers are named, not imported,
# so that this package depends on none of the packages that they live in.
FILES = {
    "crds/resilienttrainingjobs.seawall.dev.yaml": "seawall.api.generate:crd_yaml",
    "docs/resource.md": "seawall.api.reference:page",
}


def to_yaml(document: object) -> str:
    # The round trip through JSON separates shared objects, which YAML would write as anchors.
    return yaml.safe_dump(json.loads(json.dumps(document)), sort_keys=False, width=110)


def crd_yaml() -> str:
    return "# Generated from operator/seawall/api by `make generate`. Do not edit.\n" + to_yaml(
        crd.definition()
    )


def render(path: str) -> str:
    text: str = pkgutil.resolve_name(FILES[path])()
    return text


def main() -> None:
    if not Path("operator/seawall").is_dir():
        sys.exit("Run this in the root of a Seawall checkout.")
    for path in FILES:
        target, text = Path(path), render(path)
        if not target.exists() or target.read_text(encoding="utf-8") != text:
            target.parent.mkdir(parents=True, exist_ok=True)
            target.write_text(text, encoding="utf-8")
            print(f"wrote {path}")


if __name__ == "__main__":
    main()
