"""The examples' own job.yaml files, applied as their first lines say."""

import math
import secrets
import subprocess

import pytest
import yaml
from safetensors.torch import load_file

from tests.support.crew import ROOT

pytestmark = pytest.mark.sandbox


@pytest.mark.long
@pytest.mark.parametrize(
    ("name", "last_layer", "shape"),
    [("digits", "4", (10, 128)), ("fsdp", "head", (16, 64))],
    ids=["digits", "fsdp"],
)
def test_an_example_succeeds_and_its_model_can_be_fetched(
    warm_job, sandbox, tmp_path, name, last_layer, shape
):
    example = yaml.safe_load((ROOT / "examples" / name / "job.yaml").read_text())
    (trainer,) = example["spec"].pop("template")["spec"]["containers"]
    example["spec"]["checkpoint"]["uri"] += secrets.token_hex(3)
    job = warm_job([*trainer.pop("command"), "--steps=20"], name=name, trainer=trainer, **example["spec"])
    status = job.apply().ends("Succeeded")
    assert (status["step"], job.causes) == (20, [])

    subprocess.run(["seawall", "fetch", name, tmp_path / "model"], env=sandbox.env, check=True)
    weights = load_file(tmp_path / "model" / "model.safetensors")
    assert weights[f"{last_layer}.weight"].shape == shape  # whole, and not one rank's shard
    assert status["loss"] < math.log(shape[0])  # better than guessing
