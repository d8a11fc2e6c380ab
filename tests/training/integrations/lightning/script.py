"""Trains one of the cases in a job: `python -m tests.training.integrations.lightning.script OPTIONS`.

Traps can be armed at "batch" and "stepped", around a step's optimization; at "training" and "validating",
inside the two steps; at "saving", inside ModelCheckpoint's write; and at the library's failpoints.
"""

import functools
import json
import os
import sys
import time
from pathlib import Path

import torch

import seawall
from seawall.training.integrations.lightning import model_parallel
from seawall.training.job import current_job
from tests.support.journal import Journal
from tests.support.traps import Traps
from tests.training.integrations.lightning import cases, problem, sharded_cases
from tests.training.integrations.lightning.problem import pl

options, journal = json.loads(sys.argv[1]), Journal()
journal.write("start")
torch.set_default_dtype(torch.float64)
if options["case"] in cases.WITH_GROUP:
    seawall.join(in_place=False)
if sizes := options.get("sizes"):
    case = sharded_cases.CASES[options["case"]]()
    case.options["strategy"] = pl.strategies.ModelParallelStrategy(*sizes)
    job = current_job(model_parallel.mesh_for(case.options["strategy"]))
else:
    job, case = current_job(), (cases.CASES | cases.WITH_GROUP)[options["case"]]()


class Actions(Traps):
    def save(self, _):
        """Makes a save due after this step, given a short interval."""
        agent = self.job._agent
        agent.wait(lambda: not agent.assignment.saves.uploading and not agent.assignment.saves.mirroring)
        time.sleep(agent.live_settings.interval_seconds)


traps = Actions(job, case.model)
home = Path(options.get("home") or os.environ["SEAWALL_WORK_DIR"], "home")


class Observer(pl.Callback):
    def on_train_batch_start(self, trainer, *_):
        traps.step = trainer.fit_loop.total_batch_idx + 1
        traps.reach("batch")

    def on_train_batch_end(self, *_):
        device = next(case.model.parameters()).device.type
        journal.write("step", step=traps.step, rank=job.rank, size=job.world_size, device=device)
        traps.reach("stepped")

    def on_validation_end(self, trainer, _):
        journal.write("validated", step=traps.step)


class Files(pl.plugins.TorchCheckpointIO):
    def save_checkpoint(self, *args, **kwargs):
        traps.reach("saving")
        journal.write("saved", rank=job.rank)
        super().save_checkpoint(*args, **kwargs)


def observed(name, point):
    step = getattr(type(case.model), name)

    @functools.wraps(step)
    def run(self, batch, *args):
        journal.write(point, step=traps.step, samples=len(batch[0]))
        traps.reach(point, len(batch[0]))
        return step(self, batch, *args)

    setattr(type(case.model), name, run)


observed("training_step", "training")
observed("validation_step", "validating")
if options.get("in_output"):
    home = job.output_dir
if options.get("compiled"):
    case.model.backbone.compile(backend="eager")
more = options.get("trainer", {}) | {"more_callbacks": [Observer()], "default_root_dir": home}
if options.get("keeps_files"):
    best = pl.callbacks.ModelCheckpoint(monitor="val_loss", mode="max", save_top_k=2, save_last="link")
    more["more_callbacks"].append(best)
    loggers = [pl.loggers.CSVLogger(home), problem.Table(lambda row: journal.write("row", row=row))]
    loggers += [pl.loggers.TensorBoardLogger(home, name="board")] if options.get("in_output") else []
    more |= {"enable_checkpointing": True, "enable_progress_bar": True, "plugins": Files(), "logger": loggers}
trainer = case.fit(lambda row: journal.write("row", row=row), stock=False, **more)
result = problem.outcome(trainer) | {"batch": trainer.global_batch_size}
if options.get("keeps_files"):
    test = torch.utils.data.DataLoader(problem.samples(10, 3), 4)
    (scores,) = trainer.test(dataloaders=test, ckpt_path="best", verbose=False)
    journal.write("tested", **scores)
    result["files"] = {each.name: torch.load(each)["state_dict"] for each in Path(best.dirpath).glob("*")}
    result["last"] = job.is_leader and torch.load(Path(best.dirpath, "last.ckpt"))["optimizer_states"]
if trainer.is_global_zero:
    torch.save(result, journal.directory / "result.pt")
