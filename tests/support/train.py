"""The script that most tests run: `python -m tests.support.train OPTIONS_AS_JSON`.

It trains until `steps`, or until the test sets the flag "stop". It notes every step in the journal.
"""

import json
import sys
import time

import torch
from torch import nn

import seawall.training.comm.buckets
import seawall.training.comm.gloo
import seawall.training.sync.approximate
from tests.support import model as problem
from tests.support.traps import Traps

options = json.loads(sys.argv[1])
wrapper = options.get("wrapper")
job = seawall.join(in_place=options.get("in_place", wrapper is None))
noisy = [nn.BatchNorm1d(24), nn.Dropout(0.3)] if options.get("noisy") else []
model = plain = problem.network(*noisy).to(job.device)
if options.get("alone_bytes"):
    seawall.training.comm.buckets.CPU_ALONE_BYTES = options["alone_bytes"]
seawall.training.comm.gloo.DIRECT_BYTES = options.get(
    "direct_bytes", 0
)  # a model of real size takes the ring
if options.get("unused"):
    model.unused = nn.Parameter(torch.ones(1, dtype=torch.float64, device=job.device))
if wrapper == "fsdp":
    from torch.distributed.fsdp import fully_shard

    mesh = torch.distributed.init_device_mesh(job.device.type, (job.world_size,))
    for part in (model[0], model[-1], model):
        fully_shard(part, mesh=mesh)
elif wrapper == "ddp":
    model = nn.parallel.DistributedDataParallel(model)
if options.get("compile"):
    model = torch.compile(model, backend=options["compile"])
optimizer, schedule = problem.optimizer_and_schedule(model)
job.track(model=model, optimizer=optimizer, schedule=schedule)
traps = Traps(job, model)
journal = traps.journal
calls = []
journal.write("start", rank=job.rank)


class Samples(torch.utils.data.Dataset):
    data = problem.dataset()

    def __len__(self):
        return options.get("samples", len(self.data))

    def __getitem__(self, index):
        if options.get("trap_samples"):
            traps.reach("sample")
        return (*self.data[index], index)


def in_reentrant_halves(batch):
    """The same loss, whose gradient reaches each parameter twice."""
    x, y = batch[0].requires_grad_(), batch[1]
    outputs = [torch.utils.checkpoint.checkpoint(model, half, use_reentrant=True) for half in x.chunk(2)]
    return nn.functional.cross_entropy(torch.cat(outputs), y)


def loss_fn(batch):
    calls.append(traps.step)
    traps.reach("loss", samples=len(batch[0]))
    if options.get("note_samples"):
        journal.write("samples", step=traps.step, indices=batch[2].tolist())
    loss = in_reentrant_halves(batch) if options.get("reentrant") else problem.loss_of(model, batch[:2])
    if options.get("compile"):
        journal.write(
            "graphs",
            count=torch._dynamo.utils.counters["stats"]["unique_graphs"],
            seated=job._membership.holds_state,
        )
    if options.get("trap_gradients"):
        loss.register_hook(lambda _: traps.reach("gradient", samples=len(batch[0])))
    poison, traps.poisoned = traps.poisoned, False
    return loss * (float("nan") if poison is True else poison or 1)


traps.reach("loaded")
settings = {"shuffle": False, "batch_size": problem.BATCH, **options.get("loop", {})}
if options.get("sync"):
    seawall.training.sync.approximate.VOTE_SECONDS = options.get("vote_seconds", 0.2)
    settings["sync"] = getattr(seawall, options["sync"][0])(**options["sync"][1])
for step in job.steps(Samples(), max_steps=options.get("steps"), **settings):
    traps.step = step.number
    traps.reach("body")
    loss = step.backward(loss_fn)
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    rate = schedule.get_last_lr()[0]
    optimizer.step()
    schedule.step()
    job.state["steps"] = job.state.get("steps", 0) + 1
    if step.number % options.get("evaluate_every", 1 << 60) == 0:

        def measure(batch):
            traps.reach("evaluation")
            return problem.loss_of(model, batch)

        journal.write("evaluation", step=step.number, loss=job.evaluate(Samples.data, measure, batch_size=16))
    journal.write(
        "step", step=step.number, rank=job.rank, size=job.world_size, loss=loss, rate=rate, calls=len(calls)
    )
    if options.get("note_weights"):
        moments = [each["exp_avg"] for each in optimizer.state.values()]
        total = sum(float(each.detach().sum()) for each in (*model.parameters(), *moments))
        votes, sent = job._membership.position.votes, job.meter.page.cross_group_bytes
        journal.write("weights", step=step.number, sum=total, votes=votes, sent=sent)
    if options.get("note_buffers"):
        journal.write("buffers", step=step.number, sum=float(sum(each.sum() for each in model.buffers())))
    traps.reach("stepped")
    if step.number == options.get("break_at"):
        break
    if journal.is_set("stop"):
        job.stop()
    time.sleep(options.get("pause", 0))

traps.reach("after the loop")
weights = {key: each.full_tensor() if wrapper == "fsdp" else each for key, each in plain.state_dict().items()}
if job.is_leader:
    kept = job._agent.info.output_refusal is None
    for directory in (journal.directory, *([getattr(job, "output_dir")] if kept else [])):  # noqa: B009
        torch.save({"weights": weights, "steps": job.state["steps"]}, directory / "result.pt")
journal.write("end", rank=job.rank, sum=sum(float(each.sum()) for each in weights.values()))
