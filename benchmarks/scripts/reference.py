"""Trains the undisturbed model in one plain process, and measures others against it: `reference WIDTH`.

It reads a JSON object with the step of each file of weights, and writes one with each file's distance.
"""

import json
import sys

import torch

from benchmarks.scripts.workload import Workload


def distances(width: int, steps: dict[str, int]) -> dict[str, float]:
    """A distance is a share of the way that the undisturbed weights have come from their start."""
    work, done, found = Workload(width), 0, {}
    start = work.weights()
    for file, last in sorted(steps.items(), key=lambda each: each[1]):
        for step in range(done + 1, last + 1):
            work.optimizer.zero_grad()
            work.loss(work.share(step, 0, 1)).backward()
            work.optimizer.step()
        done, weights = last, work.weights().double()
        found[file] = float((torch.load(file) - weights).norm() / (weights - start).norm())
    return found


if __name__ == "__main__":
    json.dump(distances(int(sys.argv[1]), json.load(sys.stdin)), sys.stdout)
