"""The Lightning adapter on NCCL, beside stock Lightning in one process on the CPU."""

import pytest
import torch

from tests.training.integrations.lightning import cases, conftest, test_model_parallel
from tests.training.integrations.lightning.jobs import (
    assert_nothing_repeated,
    grow,
    held,
    hold,
    lose_every_node,
    rows_of,
    succeeds,
)
from tests.training.integrations.lightning.problem import TOLERANCE, distance

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="torch sees no CUDA device"),
    pytest.mark.filterwarnings("ignore"),
]

in_double_precision = conftest.in_double_precision
lightning_server, start = conftest.lightning_server, conftest.start

ON_GPU = {"pod": {"gpus": 1}}
FLOAT32 = 1e-6  # in which torchmetrics computes some scores


def assert_as_stock(job, outcome, rows):
    result = job.result()
    assert {each["device"] for each in job.journal.entries("step")} == {"cuda"}
    assert result["progress"] == outcome["progress"]
    assert distance([result["metrics"], rows_of(job)], [outcome["metrics"], rows]) < FLOAT32
    apart = distance(result["weights"], outcome["weights"])
    assert apart < TOLERANCE
    return apart


def test_a_killed_leader_a_join_and_the_loss_of_every_node(start, record_property):
    traps = [("die", "training", {"step": 4, "rank": 0}), hold(1), hold(5), hold(6), hold(12, "batch")]
    traps.append(("save", "stepped", {"step": 11, "always": True}))
    job = start("full", traps, min_workers=2, max_workers=2, checkpoint={"interval_seconds": 0.01}, **ON_GPU)
    with held(job, 1):
        job.go_on_without_replacements()
    grow(job, 3, at=5)
    lose_every_node(job, after=11, then=2)
    apart = assert_as_stock(succeeds(job), *cases.run_stock("full"))
    record_property("Lightning, float64", f"{apart:.1e} from stock")
    assert_nothing_repeated(job)


@pytest.mark.parametrize("sizes", [("auto", 1), (1, "auto")], ids=["fsdp", "tp"])
def test_sharded_replicas(start, sizes):
    job = test_model_parallel.lose_the_leader_and_heal(start, "logging", {"sizes": sizes}, **ON_GPU)
    assert_as_stock(job, *test_model_parallel.stock("logging")[1:])
