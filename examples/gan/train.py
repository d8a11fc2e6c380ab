"""Trains a GAN on the handwritten digits that scikit-learn ships.

BatchNorm makes a sample's loss depend on its neighbours, and the noise is random. With `group_size` both are
the same at any number of workers.
"""

import argparse

import torch
from safetensors.torch import save_file
from sklearn.datasets import load_digits
from torch import nn
from torch.nn.functional import softplus
from torch.utils.data import TensorDataset

import seawall

NOISE = 16


def build_networks(width):
    torch.manual_seed(0)
    generator = nn.Sequential(
        nn.Linear(NOISE, width, bias=False),
        nn.BatchNorm1d(width),
        nn.GELU(),
        nn.Linear(width, 64),
        nn.Sigmoid(),
    )
    return generator, nn.Sequential(nn.Linear(64, width), nn.GELU(), nn.Linear(width, 1))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--batch-size", type=int, default=128, help="over all workers together")
    parser.add_argument("--group-size", type=int, default=16, help="the samples that BatchNorm sees at once")
    parser.add_argument("--width", type=int, default=128)
    args = parser.parse_args()

    job = seawall.join()
    images = TensorDataset(torch.tensor(load_digits().data / 16, dtype=torch.float32))
    generator, critic = (each.to(job.device) for each in build_networks(args.width))
    generator_optimizer = torch.optim.Adam(generator.parameters(), lr=1e-3, betas=(0.5, 0.999))
    critic_optimizer = torch.optim.Adam(critic.parameters(), lr=1e-3, betas=(0.5, 0.999))
    job.track(generator=generator, generator_optimizer=generator_optimizer)
    job.track(critic=critic, critic_optimizer=critic_optimizer)

    def fakes(batch):
        return generator(torch.randn(len(batch[0]), NOISE, device=job.device))

    def critic_loss(batch):
        return (softplus(-critic(batch[0])) + softplus(critic(fakes(batch).detach()))).mean()

    def generator_loss(batch):
        return softplus(-critic(fakes(batch))).mean()

    for step in job.steps(
        images, batch_size=args.batch_size, group_size=args.group_size, max_steps=args.steps, drop_last=True
    ):
        judged = step.backward(critic_loss, params=critic.parameters())
        critic_optimizer.step()
        fooled = step.backward(generator_loss, params=generator.parameters())
        generator_optimizer.step()
        if step.number % 100 == 0 and job.is_leader:
            print(f"step {step.number}  critic {judged:.3f}  generator {fooled:.3f}")

    if job.is_leader:
        save_file(generator.state_dict(), job.output_dir / "generator.safetensors")


if __name__ == "__main__":
    main()
