"""Modules that shard themselves under ModelParallelStrategy, and stay whole under the stock Trainer."""

import contextlib

import torch
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Shard, distribute_tensor
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    RowwiseParallel,
    loss_parallel,
    parallelize_module,
)

from tests.training.integrations.lightning.problem import CLASSES, Case, Full, Plain, pl


class Seeded(nn.Linear):
    """Its initial weights do not depend on how it is sharded."""

    @torch.no_grad()
    def reset_parameters(self):
        generator = torch.Generator().manual_seed(self.out_features)
        for each in () if self.weight.is_meta else self.parameters():
            values = torch.randn(each.shape, generator=generator, device="cpu").to(each.device) / 2
            if isinstance(each, DTensor):
                values = distribute_tensor(values, each.device_mesh, each.placements, src_data_rank=None)
            each.copy_(values)


class Sharding:
    """The head is left out of tensor parallelism, so the parameters lie on two meshes."""

    built = False

    def plan(self):
        return {"backbone.0": ColwiseParallel(), "backbone.2": RowwiseParallel()}

    def configure_model(self):
        if self.built:
            return
        self.built, mesh = True, self.device_mesh
        with torch.device("meta" if mesh else "cpu"):
            self.backbone = nn.Sequential(Seeded(4, 8), nn.Tanh(), Seeded(8, 6), nn.Tanh())
            self.head = Seeded(6, CLASSES)
        if mesh and mesh["tensor_parallel"].size() > 1:
            parallelize_module(self, mesh["tensor_parallel"], self.plan())
        if mesh and mesh["data_parallel"].size() > 1:
            for part in (self.backbone[0], self.backbone, self):
                fully_shard(part, mesh=mesh["data_parallel"])


class Logging(Sharding, Full):
    def on_before_optimizer_step(self, optimizer):
        norm = torch.nn.utils.get_total_norm([each.grad for each in self.head.parameters()])
        self.log("grad_norm", norm.full_tensor() if isinstance(norm, DTensor) else norm)


class ParallelLoss(Sharding, Plain):
    """As in Lightning's own example, the logits stay sharded, which takes an override of `backward`."""

    def plan(self):
        return super().plan() | {"head": ColwiseParallel(output_layouts=Shard(-1), use_local_output=False)}

    def context(self):
        return loss_parallel() if self.device_mesh else contextlib.nullcontext()

    def training_step(self, batch):
        with self.context():
            return super().training_step(batch)

    def validation_step(self, batch):
        with self.context():
            loss = nn.functional.cross_entropy(self(batch[0]), batch[1])
        self.log("val_loss", loss.full_tensor() if self.device_mesh else loss)

    def backward(self, *args, **kwargs):
        with self.context():
            super().backward(*args, **kwargs)


class Padded(Sharding, Plain):
    """A micro-batch of one ignored sample has a mean of 0/0, and `backward` is the script's own."""

    def training_step(self, batch):
        x, y = batch
        losses, mask = nn.functional.cross_entropy(self(x), y, reduction="none"), y != 0
        return {"loss": (losses * mask).sum() / mask.sum(), "loss_weight": int(mask.sum())}

    def backward(self, loss):
        loss.backward()


class Average(pl.Callback):
    """It holds shards, and puts them in at the end."""

    def on_fit_start(self, trainer, module):
        self.weights = [each.detach().clone() for each in module.parameters()]

    def on_train_batch_end(self, trainer, module, *_):
        for average, each in zip(self.weights, module.parameters(), strict=True):
            average.lerp_(each.detach(), 0.5)

    @torch.no_grad()
    def on_train_end(self, trainer, module):
        for average, each in zip(self.weights, module.parameters(), strict=True):
            each.copy_(average)


CASES = {
    "logging": lambda: Case(Logging(), {"gradient_clip_val": 0.3}),
    "averaging": lambda: Case(Logging(), {"callbacks": [Average()], "gradient_clip_val": 0.3}),
    "padded": lambda: Case(Padded(), loader={"micro_batch": 1}),
    "parallel_loss": lambda: Case(
        ParallelLoss(), {"gradient_clip_val": 0.05, "gradient_clip_algorithm": "value"}
    ),
}
