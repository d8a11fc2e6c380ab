"""Replicas under ModelParallelStrategy, through losses, beside stock Lightning in one process."""

import collections

import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

import seawall
from seawall.lightning import Trainer
from seawall.protocol.terms import Cause
from seawall.training.integrations.lightning.model_parallel import mesh_for
from tests.training.integrations.lightning import problem
from tests.training.integrations.lightning.alone import assert_same, forget_job
from tests.training.integrations.lightning.jobs import (
    await_roster,
    held,
    hold,
    lose_every_node,
    rows_of,
    succeeds,
)
from tests.training.integrations.lightning.problem import TOLERANCE, Case, distance, pl
from tests.training.integrations.lightning.sharded_cases import CASES, Logging

pytestmark = pytest.mark.filterwarnings("ignore")
long = pytest.mark.long
Strategy = pl.strategies.ModelParallelStrategy
TWO_REPLICAS = {"per_replica": 2, "min_workers": 4, "max_workers": 4}


def stock(name, **more):
    rows = []
    trainer = CASES[name]().fit(rows.append, stock=True, **more)
    return trainer, problem.outcome(trainer), list(rows)


def lose_the_leader_and_heal(start, name, script, **rules):
    """The second replica finishes step 4 and goes on alone, until it heals a new one."""
    traps = [hold(1), ("die", "replica's passes done", {"step": 4, "rank": 0}), hold(6), hold(7)]
    job = start(name, traps, script=script, **TWO_REPLICAS | rules)
    with held(job, 1):
        job.go_on_without_replacements()
    with held(job, 6):
        job.resize(4)
        await_roster(job, 4)
    with held(job, 7):
        await_roster(job, 4)
    assert succeeds(job).causes == [Cause.NODE_LOST]
    steps = job.journal.entries("step")
    assert set(collections.Counter((each["step"], each["pid"]) for each in steps).values()) == {1}
    assert any(len([each for each in steps if each["pid"] == one["pid"]]) == 15 for one in steps)
    assert steps[-1]["size"] == steps[0]["size"], "a new replica was healed"
    return job


@long
@pytest.mark.parametrize(
    ("sizes", "processes"),
    [(("auto", 1), 1), ((1, "auto"), 1), (("auto", "auto"), 2)],
    ids=["fsdp", "tp", "fsdp+tp"],
)
def test_weights_logs_and_files_are_those_of_one_process(start, tmp_path, sizes, processes):
    script = {"sizes": sizes, "keeps_files": True}
    job = lose_the_leader_and_heal(start, "logging", script, pod={"processes": processes})

    best = pl.callbacks.ModelCheckpoint(
        tmp_path / "stock", monitor="val_loss", mode="max", save_top_k=2, save_last="link"
    )
    trainer, outcome, rows = stock("logging", more_callbacks=[best], enable_checkpointing=True)
    result = job.result()
    assert_same(result, rows_of(job)[: len(rows)], outcome, rows)
    files = {each.name: torch.load(each)["state_dict"] for each in (tmp_path / "stock").glob("*")}
    assert distance(result["files"], files) < TOLERANCE
    (optimizer,) = torch.load(tmp_path / "stock" / "last.ckpt")["optimizer_states"]
    assert distance(result["last"][0]["state"], optimizer["state"]) < TOLERANCE
    assert {each["rank"] for each in job.journal.entries("saved")} == {0}
    (scores,) = trainer.test(dataloaders=DataLoader(problem.samples(10, 3), 4), ckpt_path="best")
    tested = [each["test_loss"] for each in job.journal.entries("tested")]
    assert tested
    assert tested == pytest.approx([scores["test_loss"]] * len(tested), abs=TOLERANCE)


@long
def test_a_loss_on_sharded_logits(start):
    job = lose_the_leader_and_heal(start, "parallel_loss", {"sizes": (1, 2)})
    assert_same(job.result(), rows_of(job), *stock("parallel_loss")[1:])


@long
def test_a_micro_batch_without_weight_adds_nothing_through_the_scripts_own_backward(start):
    job = lose_the_leader_and_heal(start, "padded", {"sizes": (2, 1)})
    assert distance(job.result()["weights"], stock("padded")[1]["weights"]) < TOLERANCE


@long
def test_a_lone_replica_resumes_at_another_size_with_a_callbacks_shards(start):
    traps = [("save", "stepped", {"step": 7}), hold(8, "batch")]
    rules = {"min_workers": 2, "max_workers": 2, "checkpoint": {"interval_seconds": 0.01}}
    job = start("averaging", traps, script={"sizes": ("auto", 1)}, **rules)
    lose_every_node(job, after=7, then=3)
    assert_same(succeeds(job).result(), rows_of(job), *stock("averaging")[1:])


@long
@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="torch sees no CUDA device")
@pytest.mark.parametrize("sizes", [(2, 1), (1, 2)], ids=["fsdp", "tp"])
def test_on_a_gpu(start, sizes):
    job = lose_the_leader_and_heal(start, "logging", {"sizes": sizes}, pod={"gpus": 1})
    assert distance(job.result()["weights"], stock("logging")[1]["weights"]) < 1e-9


@pytest.mark.parametrize(
    ("sizes", "mesh"),
    [((2, 4), (2, 4)), (("auto", 2), (-1, 2)), ((2, "auto"), (2, -1)), (("auto", "auto"), (-1, 8))],
)
def test_the_strategys_sizes_are_those_of_one_replica(monkeypatch, sizes, mesh):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "8")
    assert mesh_for(Strategy(*sizes)) == dict(zip(("dp", "tp"), mesh, strict=True))


@pytest.fixture
def alone():
    yield
    forget_job()
    if dist.is_initialized():
        dist.destroy_process_group()


def module(**members):
    return type("Module", (Logging,), members)()


@pytest.mark.parametrize(
    ("fix", "make", "options"),
    [
        ("configure_model", problem.Plain, {}),
        ("spans one replica", lambda: module(automatic_optimization=False), {}),
        ("spans one replica", lambda: module(training_step=lambda self, x: self.all_gather(x[0])), {}),
        ("loss_weight", lambda: module(training_step=lambda self, batch: None), {}),
        ("callback of your own", Logging, {"callbacks": [pl.callbacks.EMAWeightAveraging()]}),
        ("needs 2 processes", Logging, {"strategy": Strategy(1, 2)}),
        ("tensor_parallel_size", Logging, {"strategy": Strategy(1, 0)}),
    ],
)
def test_what_cannot_work_is_refused_with_its_fix(alone, fix, make, options):
    with pytest.raises(seawall.Misuse, match=fix):
        Case(make(), {"strategy": Strategy(), **options}).fit(print, stock=False)


def test_one_process_builds_on_the_meta_device_and_keeps_its_metrics(alone):
    _, *wanted = stock("logging", max_epochs=1)
    rows = []
    trainer = CASES["logging"]().fit(rows.append, stock=False, max_epochs=1, strategy=Strategy())
    assert_same(problem.outcome(trainer), rows, *wanted)


def test_a_metric_on_the_meta_device_is_refused(alone):
    trainer = Trainer(strategy=Strategy(), max_steps=1, **problem.QUIET, logger=False)
    with trainer.init_module(empty_init=True):
        model = Logging()
    with pytest.raises(seawall.Misuse, match="has no initial state"):
        trainer.fit(model, DataLoader(problem.samples(4, 0)))


def test_a_plain_join_finds_the_job_afterwards_and_is_refused_beforehand(alone):
    trainer = Trainer(strategy=Strategy(), logger=False)
    assert seawall.join() is trainer.strategy.job
    forget_job()
    seawall.join()
    with pytest.raises(seawall.Misuse, match=r'seawall.join\(mesh={"dp": -1, "tp": 1}\)'):
        Trainer(strategy=Strategy())


def test_a_micro_batch_without_weight_adds_nothing_in_one_process(alone):
    trainer = CASES["padded"]().fit([].append, stock=False, strategy=Strategy())
    assert distance(problem.outcome(trainer)["weights"], stock("padded")[1]["weights"]) < TOLERANCE
