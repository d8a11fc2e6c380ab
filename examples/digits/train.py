"""Trains a classifier on the UCI handwritten digits that scikit-learn ships.

The same script runs under plain `python`, under torchrun, and as the job in job.yaml.
"""

import argparse

import torch
from safetensors.torch import save_file
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import TensorDataset

import seawall


def load_data():
    """The training set, and every fifth image as the test set."""
    pixels, labels = load_digits(return_X_y=True)
    x, y = torch.tensor(pixels / 16, dtype=torch.float32), torch.tensor(labels)
    held_out = torch.arange(len(y)) % 5 == 0
    return TensorDataset(x[~held_out], y[~held_out]), TensorDataset(x[held_out], y[held_out])


def build_model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(64, 128), nn.GELU(), nn.Linear(128, 128), nn.GELU(), nn.Linear(128, 10))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=600)
    parser.add_argument("--batch-size", type=int, default=100, help="over all workers together")
    args = parser.parse_args()

    job = seawall.join()
    train_set, test_set = load_data()
    model = build_model().to(job.device)  # no DistributedDataParallel wrapper
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, args.steps)
    job.track(model=model, optimizer=optimizer, schedule=schedule)

    def loss_fn(batch):
        x, y = batch
        return nn.functional.cross_entropy(model(x), y, label_smoothing=0.1)

    def accuracy_fn(batch):
        x, y = batch
        return (model(x).argmax(1) == y).float().mean()

    # This resumes where the job left off, and goes on as workers leave and join.
    for step in job.steps(train_set, batch_size=args.batch_size, max_steps=args.steps):
        loss = step.backward(loss_fn)  # the whole batch's gradient, however many workers share it
        optimizer.step()
        schedule.step()
        if step.ends_epoch and job.is_leader:
            print(f"epoch {step.epoch}  step {step.number}  loss {loss:.4f}  workers {job.world_size}")

    if job.is_leader:
        print(f"test accuracy {job.evaluate(test_set, accuracy_fn):.2%}")
        save_file(model.state_dict(), job.output_dir / "model.safetensors")  # for `seawall fetch`


if __name__ == "__main__":
    main()
