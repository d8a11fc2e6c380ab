"""Trains the deep network under a mesh: `python -m tests.support.sharded OPTIONS_AS_JSON`.

The names of the `mesh` say how the model is divided. It trains until `steps`, or until the flag "stop".
"""

import json
import sys
import time
import types

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from torch.distributed.tensor import DTensor, Shard, distribute_tensor
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)

import seawall.training.comm.buckets
import seawall.training.sync.approximate
from tests.support import model as problem
from tests.support.traps import Traps

PIPED_SAMPLES = 8  # A pipeline's stages need one shape, so each batch is padded to this.

options = json.loads(sys.argv[1])
shape = options.get("mesh", {})
seawall.training.comm.buckets.FIRST_BUCKET_BYTES = seawall.training.comm.buckets.BUCKET_BYTES = 500
traps = Traps(types.SimpleNamespace(rank=None), None)  # A replica forms inside join().
journal = traps.journal
journal.write("start")
job = seawall.join(mesh=shape or None)
with torch.device("meta" if options.get("meta") else "cpu"):
    model = problem.deep_network()
if not options.get("meta"):
    model.to(job.device)
if options.get("unused"):
    model[0].unused = nn.Parameter(torch.ones(1, dtype=torch.float64, device=job.device))
if "pp" in shape:
    stage_number = job.mesh["pp"].get_local_rank()
    model = model[4:] if stage_number else model[:4]
if "tp" in shape:
    styles = {"0": ColwiseParallel, "2": RowwiseParallel, "4": ColwiseParallel, "6": RowwiseParallel}
    plan = {name: styles[name]() for name, _ in model.named_children() if name in styles}
    if options.get("sequence_parallel"):  # The samples stand in for a sequence, and must divide evenly.
        plan["2"] = RowwiseParallel(output_layouts=Shard(0))
        plan["3"], plan["4"] = SequenceParallel(sequence_dim=0), ColwiseParallel(input_layouts=Shard(0))
    parallelize_module(model, job.mesh["tp"], plan)
if "dp" in shape and options.get("fsdp", True):
    precision = MixedPrecisionPolicy(torch.float32 if options.get("mixed") else None)
    if options.get("checkpointed"):
        model[2] = checkpoint_wrapper(model[2])
    for part in (*(each for each in model if not isinstance(each, nn.Tanh | nn.LayerNorm)), model):
        fully_shard(part, mesh=job.mesh["dp"], mp_policy=precision)
if options.get("meta"):
    initial = problem.deep_network().state_dict()
    for name, parameter in model.to_empty(device=job.device).state_dict().items():
        parameter.copy_(distribute_tensor(initial[name], parameter.device_mesh, parameter.placements))
optimizer, schedule = problem.optimizer_and_schedule(model, fused=options.get("fused"))
job.track(model=model, optimizer=optimizer, schedule=schedule)
traps.job, traps.model = job, model


def forward(x):
    return model(x * 1)  # Around FSDP2's hooks, the product is all that the compiler finds in this model.


if options.get("compile"):
    forward = torch.compile(forward, backend=options["compile"])
data = torch.utils.data.TensorDataset(*problem.dataset().tensors, torch.arange(problem.SAMPLES))
if options.get("sequence_parallel"):  # Every sample comes twice, which leaves the mean as it is.
    options["loop"] = {"collate_fn": lambda samples: torch.utils.data.default_collate(samples * 2)}
evaluated = torch.utils.data.Subset(data, range(40)) if options.get("few_evaluated") else data


def trap_gradient(module, inputs, output):
    """Springs in the middle of a backward pass."""
    if output.requires_grad:
        output.register_hook(lambda _: traps.reach("gradient", samples=len(output)))


if not options.get("compile"):
    next(each for each in model if isinstance(each, nn.Tanh)).register_forward_hook(trap_gradient)


def note(batch):
    traps.reach("loss", samples=len(batch[0]))
    if options.get("note_samples") and step.gradients.samples_in_hand:
        journal.write("samples", step=traps.step, indices=batch[2].tolist())


def loss_fn(batch):
    note(batch)
    logits = forward(batch[0])
    step.record(accuracy=(logits.argmax(1) == batch[1]).double().mean())
    loss = nn.functional.cross_entropy(logits, batch[1])
    poison, traps.poisoned = traps.poisoned, False
    return loss * (float("nan") if poison is True else poison or 1)


def summed_loss(logits, labels):
    return nn.functional.cross_entropy(logits, labels, reduction="sum")


def run(batch):
    note(batch)
    total = summed_loss(forward(batch[0]), batch[1])
    total.backward()
    return total, len(batch[0])


def run_pipeline(batch):
    note(batch)
    padding, losses = PIPED_SAMPLES - len(batch[0]), []
    if stage.is_first:
        pipeline.step(nn.functional.pad(batch[0], (0, 0, 0, padding)))
        return None
    pipeline.step(target=nn.functional.pad(batch[1], (0, padding), value=-100), losses=losses)
    return sum(losses), len(batch[0])


def measure(batch):
    traps.reach("evaluation")
    if "pp" not in shape:
        return problem.loss_of(forward, batch[:2])
    group = job.mesh["pp"].get_group()
    if stage.is_first:
        dist.send(model(batch[0]), group=group, group_dst=1)
        return None
    dist.recv(hidden := batch[0].new_empty(len(batch[0]), 10), group=group, group_src=0)
    return problem.loss_of(model, (hidden, batch[1]))


settings = {"shuffle": False, "batch_size": problem.BATCH, **options.get("loop", {})}
if "pp" in shape:
    stage = PipelineStage(model, stage_number, 2, job.device, group=job.mesh["pp"].get_group())
    pipeline = Schedule1F1B(stage, 2, loss_fn=summed_loss, scale_grads=False)
    settings["micro_batch_size"] = PIPED_SAMPLES
if options.get("sync"):
    seawall.training.sync.approximate.VOTE_SECONDS = 0.2
    settings["sync"] = getattr(seawall, options["sync"][0])(**options["sync"][1])
traps.reach("loaded")
for step in job.steps(data, max_steps=options.get("steps"), **settings):
    traps.step = step.number
    traps.reach("body")
    if "pp" in shape or options.get("run_backward"):
        loss = step.run_backward(run_pipeline if "pp" in shape else run, clip=1.0)
    elif options.get("clip_in_body"):
        loss = step.backward(loss_fn)
        traps.reach("clipping")
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    else:
        loss = step.backward(loss_fn, clip=1.0)
    optimizer.step()
    schedule.step()
    job.state["steps"] = job.state.get("steps", 0) + 1
    if step.number % options.get("evaluate_every", 1 << 60) == 0:
        journal.write("evaluation", step=step.number, loss=job.evaluate(evaluated, measure, batch_size=16))
    figures = {"loss": loss, "norm": step.grad_norm, **step.metrics}
    journal.write("step", step=step.number, rank=job.rank, size=job.world_size, **figures)
    traps.reach("stepped")
    if journal.is_set("stop"):
        job.stop()
    if job.world_size != options.get("no_pause_at_size"):
        time.sleep(options.get("pause", 0))

traps.reach("after the loop")
own = {key: (v.full_tensor() if isinstance(v, DTensor) else v).cpu() for key, v in model.state_dict().items()}
stages = [own] * (2 if "pp" in shape else 1)
if "pp" in shape:
    dist.all_gather_object(stages, own, job.mesh["pp"].get_group())
weights = {key: each for part in stages for key, each in part.items()}
if job.is_leader:
    torch.save({"weights": weights, "steps": job.state["steps"]}, journal.directory / "result.pt")
journal.write("end", rank=job.rank, sum=sum(float(each.sum()) for each in weights.values()))
