"""The options of either framework that the examples do not use: `corners.py FRAMEWORK OPTIONS_AS_JSON`."""

import json
import sys

import torch
from safetensors.torch import save_file

import seawall
from tests.support.journal import Journal

framework, options, journal = sys.argv[1], json.loads(sys.argv[2]), Journal()
job = seawall.join(in_place=False)  # before the batch is known
torch.manual_seed(0)
net = torch.nn.Linear(4, 1).double()
rows = torch.randn(options.get("samples", 50), 4, dtype=torch.float64)


def loss_of(x):
    return (net(x) - x[:, :1].sin()).square().mean()


def samples(make):
    if options.get("stream"):
        return seawall.Stream(range(5), lambda shard: rows[shard::5], transform=make)
    return [make(row) for row in rows]


def after_step(step):
    if step == options.get("stop_at") and job.rank == job.world_size - 1:
        job.stop()


def train_with_huggingface():
    from transformers import TrainerCallback

    from seawall.huggingface import Trainer, TrainingArguments

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.net = net

        def forward(self, input_ids):
            return {"loss": loss_of(input_ids).float()}

    class Stopper(TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            after_step(state.global_step)

    settings = {"per_device_train_batch_size": 2, "max_steps": options["steps"], "save_strategy": "no"}
    settings |= {"learning_rate": 0.01, "lr_scheduler_type": "constant", "disable_tqdm": True}
    args = TrainingArguments(job.output_dir, global_batch_size=8, **settings | options.get("extra", {}))
    data = samples(lambda row: {"input_ids": row})
    Trainer(Model(), args, train_dataset=data, callbacks=[Stopper()]).train()


def train_with_lightning():
    import lightning

    from seawall.lightning import Trainer

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = net

        def train_dataloader(self):
            return torch.utils.data.DataLoader(
                samples(lambda row: (row,)), 2, shuffle=not options.get("stream")
            )

        def training_step(self, batch):
            return loss_of(batch[0])

        def on_train_batch_end(self, *_):
            after_step(self.global_step)

        def validation_step(self, _):
            self.log("flat", 1.0, batch_size=1)  # so that the rate halves at every epoch but the first
            if job.is_leader:
                journal.write(
                    "validation",
                    step=self.global_step,
                    logged_at=self.trainer.fit_loop.epoch_loop._batches_that_stepped,
                )

        def configure_optimizers(self):
            optimizer = torch.optim.AdamW(self.parameters(), lr=0.01)
            plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=0)
            return {"optimizer": optimizer, "lr_scheduler": {"scheduler": plateau, "monitor": "flat"}}

    settings = {"max_steps": options["steps"], "val_check_interval": 4, "num_sanity_val_steps": 0}
    settings |= {"default_root_dir": job.output_dir, "enable_model_summary": False}
    trainer = Trainer(global_batch_size=8, **settings | options.get("extra", {}))
    trainer.fit(Model(), val_dataloaders=torch.utils.data.DataLoader(range(job.world_size)))


{"huggingface": train_with_huggingface, "lightning": train_with_lightning}[framework]()
if job.is_leader:
    save_file(net.state_dict(), job.output_dir / "model.safetensors")
