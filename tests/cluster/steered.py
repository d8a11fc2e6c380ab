"""Runs the example unchanged, but in float64 and under a test's control: `steered.py SCRIPT [LAST_STEP]`.

In a pod it trains slowly, prints each step, and obeys files that the test creates in /dev/shm. With LAST_STEP
it stops there, which gives the reference when it runs as a plain process.
"""

import json
import runpy
import sys
import time
from pathlib import Path

import torch
from torch.utils.data import TensorDataset

import seawall

SIGNS = Path("/dev/shm")
PAUSE_SECONDS = 0.2

script, last_step = sys.argv[1], int(sys.argv[2]) if sys.argv[2:] else None
join = seawall.join
hoard = []


def in_float64(dataset):
    return TensorDataset(*(each.double() if each.is_floating_point() else each for each in dataset.tensors))


def after_step(job, number):
    if last_step is not None:
        if number == last_step:
            job.stop()
        return
    print(json.dumps({"step": number, "size": job.world_size, "time": time.time()}), flush=True)
    if (SIGNS / "stop").exists():
        job.stop()
    while (SIGNS / "hoard").exists():
        hoard.append(b"x" * (64 << 20))
    time.sleep(PAUSE_SECONDS)


def steered_join(**options):
    job = join(**options)
    steps, evaluate = job.steps, job.evaluate

    def steered_steps(dataset, **settings):
        for step in steps(in_float64(dataset), **settings):
            yield step
            after_step(job, step.number)

    job.steps = steered_steps
    job.evaluate = lambda dataset, *rest, **settings: evaluate(in_float64(dataset), *rest, **settings)
    return job


torch.set_default_dtype(torch.float64)
seawall.join = steered_join
sys.argv = [script, "--steps", "100000"]
runpy.run_path(script, run_name="__main__")
