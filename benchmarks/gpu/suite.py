"""Runs the tests that need a GPU, and sums up how they went."""

import os
import subprocess
import sys
from collections import Counter, defaultdict
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from benchmarks.environment import ROOT

CORES_FOR_A_TEST = 3


def run(directory: Path) -> dict[str, Any]:
    file, at_once = directory / "tests.xml", max(1, (os.cpu_count() or 1) // CORES_FOR_A_TEST)
    options = [f"--numprocesses={at_once}", "--maxschedchunk=1", f"--basetemp={directory / 'tests'}"]
    options += [f"--junitxml={file}", "--override-ini=junit_family=xunit1", "--durations=0"]
    subprocess.run(
        [sys.executable, "-m", "pytest", "-m", "gpu", *options, "tests/gpu"], cwd=ROOT, check=False
    )
    return summary(file.read_text())


def summary(junit: str) -> dict[str, Any]:
    """Has the number of outcomes by test module, and the figures that tests have recorded."""
    outcomes: dict[str, Counter[str]] = defaultdict(Counter)
    figures = {}
    for case in ElementTree.fromstring(junit).iter("testcase"):
        module = (case.get("classname") or case.attrib["name"]).rpartition(".")[2]
        tags = {child.tag for child in case}
        outcome = "failed" if tags & {"failure", "error"} else "skipped" if "skipped" in tags else "passed"
        outcomes[module][outcome] += 1
        figures |= {each.attrib["name"]: each.attrib["value"] for each in case.iter("property")}
    return {"outcomes": dict(sorted(outcomes.items())), "figures": dict(sorted(figures.items()))}
