"""Trains a small GPT on bytes of text: by default Python's own language reference, which every Python has."""

import argparse
import math
import time
from pathlib import Path
from pydoc_data.topics import topics

import torch
from safetensors.torch import save_file
from torch import nn
from torch.nn import functional as F

import seawall


class Windows(torch.utils.data.Dataset):
    """Every run of `context` + 1 bytes that starts at a multiple of `stride`."""

    def __init__(self, text, context, stride):
        self.text, self.context, self.stride = text, context, stride

    def __len__(self):
        return (len(self.text) - self.context - 1) // self.stride + 1

    def __getitem__(self, index):
        return self.text[index * self.stride :][: self.context + 1].long()


class Block(nn.Module):
    def __init__(self, width, heads):
        super().__init__()
        self.heads = heads
        self.qkv = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width, bias=False))
        self.mix = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x):
        q, k, v = self.qkv(x).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.mix(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class GPT(nn.Module):
    def __init__(self, context, width, layers):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(256, width), nn.Embedding(context, width)
        self.blocks = nn.Sequential(*(Block(width, max(1, width // 32)) for _ in range(layers)))
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 256))

    def forward(self, tokens):
        return self.head(self.blocks(self.tokens(tokens) + self.positions.weight[: tokens.shape[1]]))


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path, help="a file to train on")
    parser.add_argument("--steps", type=int, default=400)
    parser.add_argument("--batch-size", type=int, default=32, help="over all workers together")
    parser.add_argument("--context", type=int, default=64)
    parser.add_argument("--width", type=int, default=64)
    parser.add_argument("--layers", type=int, default=2)
    parser.add_argument("--rate", type=float, default=3e-3)
    parser.add_argument("--evaluate-every", type=int, default=100)
    parser.add_argument("--bf16", action="store_true")
    parser.add_argument("--compile", action="store_true")
    parser.add_argument(
        "--sync", choices=["allreduce", "hierarchical", "diloco", "gossip"], default="allreduce"
    )
    parser.add_argument("--group-by", metavar="LABEL", help="a node label; by default each node is a group")
    parser.add_argument("--round", type=int, default=50, help="DiLoCo's steps between two outer steps")
    return parser.parse_args()


def choose_sync(args):
    if args.sync == "diloco":
        return seawall.DiLoCo(every=args.round, by=args.group_by)
    others = {"allreduce": seawall.AllReduce, "hierarchical": seawall.Hierarchical, "gossip": seawall.Gossip}
    return others[args.sync](by=args.group_by)


def main():
    args = parse_arguments()
    job = seawall.join()
    raw = args.text.read_bytes() if args.text else "\n".join(topics.values()).encode()
    text = torch.frombuffer(bytearray(raw), dtype=torch.uint8)
    split = len(text) * 49 // 50
    train_set = Windows(text[:split], args.context, stride=1)
    held_out = Windows(text[split:], args.context, stride=args.context)

    torch.manual_seed(0)
    model = GPT(args.context, args.width, args.layers).to(job.device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=args.rate, betas=(0.9, 0.95))
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda done: min((done + 1) / 20, 0.55 + 0.45 * math.cos(math.pi * done / args.steps))
    )
    job.track(model=model, optimizer=optimizer, schedule=schedule)
    forward = torch.compile(model) if args.compile else model

    def loss_fn(windows):
        with torch.autocast(job.device.type, torch.bfloat16, enabled=args.bf16):
            logits = forward(windows[:, :-1])
        return F.cross_entropy(logits.float().flatten(0, 1), windows[:, 1:].flatten())

    started = time.monotonic()
    for step in job.steps(
        train_set, batch_size=args.batch_size, max_steps=args.steps, sync=choose_sync(args)
    ):
        loss = step.backward(loss_fn)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        if step.number % args.evaluate_every == 0:
            bits = job.evaluate(held_out, loss_fn, batch_size=args.batch_size) / math.log(2)  # on all ranks
            if job.is_leader:
                progress = f"step {step.number}  loss {loss:.3f}  held-out bits per byte {bits:.3f}"
                print(f"{progress}  after {time.monotonic() - started:.1f} s")

    if job.is_leader:
        save_file(model.state_dict(), job.output_dir / "model.safetensors")


if __name__ == "__main__":
    main()
