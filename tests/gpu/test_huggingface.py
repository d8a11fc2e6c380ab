"""The Trainer adapter on NCCL, beside the stock Trainer in one process on the CPU."""

import pytest
import torch

from tests.training.integrations.huggingface import conftest
from tests.training.integrations.huggingface.faults import SAVING, held, hold, lose_every_node, result
from tests.training.integrations.huggingface.outcome import assert_alike, distance
from tests.training.integrations.huggingface.test_fsdp import FSDP, lose_the_leader_and_heal

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="torch sees no CUDA device"),
]

huggingface_server, run = conftest.huggingface_server, conftest.run
shared, stock = conftest.shared, conftest.stock

ON_GPU = {"pod": {"gpus": 1}}
NOT_ON_CPU = {"use_cpu": False}


def through_losses(run, name, **options):
    """The leader dies in step 3, and the worker that finishes it in step 5."""
    traps = [*hold(2), ("die", "model", {"step": 3, "rank": 0}), *hold(5)]
    job = run(
        name, options=NOT_ON_CPU | options, traps=traps, min_workers=2, max_workers=2, **SAVING, **ON_GPU
    )
    with held(job, 2):
        job.go_on_without_replacements()
    with held(job, 5):
        lose_every_node(job, after=4, workers=2)
    outcome = result(job)
    assert {each["device"] for each in job.journal.entries("step")} == {"cuda"}
    return outcome


def test_float32_with_evaluations(run, stock, record_property):
    outcome, wanted = through_losses(run, "everything"), stock("everything")
    record_property("Trainer, float32", f"{distance(outcome['weights'], wanted['weights']):.1e} from stock")
    assert_alike(outcome, wanted)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_mixed_precision(run, stock, precision):
    weights, wanted = (
        through_losses(run, "decoder", **{precision: True})["weights"],
        stock("decoder")["weights"],
    )
    moved = distance(wanted, stock("decoder", learning_rate=0.0)["weights"])
    assert 0 < distance(weights, wanted) < moved / 20


def test_fsdp(run, stock):
    _, outcome = lose_the_leader_and_heal(run, "everything", FSDP | NOT_ON_CPU, **ON_GPU)
    assert_alike(outcome, stock("everything"))
