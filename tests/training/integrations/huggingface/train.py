"""Runs a case as a job's script. Its arguments are the case's name, and options as JSON.

Beside the library's own, traps can be armed at "begin" and "stepped" of a step, and at "predict".
"""

import concurrent.futures
import json
import os
import sys
import types
from pathlib import Path

import torch
import transformers

import seawall
import seawall.huggingface
from seawall.training.job import current_job
from tests.support.journal import Journal
from tests.support.traps import Traps
from tests.training.integrations.huggingface import cases, problem
from tests.training.integrations.huggingface.outcome import outcome_of

name, options, journal = sys.argv[1], json.loads(sys.argv[2]), Journal()
journal.write("start")


def upload_folder(**_):
    journal.write("push")
    (done := concurrent.futures.Future()).set_result(None)
    return done


if options.get("push_to_hub"):  # a stand-in for the Hub, under the names that each release looks up
    hub = {
        "create_repo": lambda name, **_: types.SimpleNamespace(repo_id=name),
        "upload_folder": upload_folder,
    }
    vars(transformers.trainer).update(hub, hf_api=lambda: types.SimpleNamespace(**hub))
sharded = "fsdp" in options or "ACCELERATE_USE_FSDP" in os.environ
if not sharded:
    seawall.join(in_place=options.pop("in_place", True))
own = journal.directory / os.environ["SEAWALL_POD_NAME"] / "out"
directory = current_job().output_dir if options.pop("in_output", False) else own
kit = problem.Kit(False, directory, Path(options.pop("shared")), options)
trainer = cases.build(name, kit)
job = current_job()
traps = Traps(job, trainer.model)


class Observer(transformers.TrainerCallback):
    def on_step_begin(self, args, state, control, **_):
        traps.step = state.global_step + 1
        traps.reach("begin")

    def on_step_end(self, args, state, control, **_):
        device = trainer.model.device.type
        journal.write("step", step=state.global_step, rank=job.rank, size=job.world_size, device=device)
        traps.reach("stepped")


class Tracker(transformers.TrainerCallback):
    """It prepares on the leader alone, as many callbacks do."""

    def on_train_begin(self, args, state, control, **_):
        if state.is_world_process_zero:
            self.write = journal.write

    def on_log(self, args, state, control, **_):
        if state.is_world_process_zero:
            self.write("log", step=state.global_step)


def observe(model, args, inputs):
    samples = len(next(each for each in inputs.values() if torch.is_tensor(each)))
    if not model.training:
        journal.write("predict", step=trainer.state.global_step, samples=samples)
    traps.reach("model" if model.training else "predict", samples)


trainer.add_callback(Observer())
trainer.add_callback(Tracker())
trainer.model.register_forward_pre_hook(observe, with_kwargs=True)
trainer.train()
outcome = outcome_of(trainer)
if sharded:
    trainer.save_model(journal.directory / "model")
    units = [name for name, each in trainer.model.named_modules() if hasattr(each, "reshard")]
    held = sum(each.to_local().numel() for each in trainer.model.parameters())
    journal.write("shards", units=units, part=held / trainer.model.num_parameters())
if job.is_leader:
    torch.save(outcome, journal.directory / "result.pt")
    journal.write("result", best=trainer.state.best_model_checkpoint)
