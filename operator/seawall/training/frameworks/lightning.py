"""Lightning's `Trainer`, as a subclass that survives the loss of workers."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import lightning.pytorch as pl
from lightning.fabric.plugins.environments.torchelastic import TorchElasticEnvironment
from lightning.pytorch.strategies import DDPStrategy, SingleDeviceStrategy
from lightning.pytorch.utilities import rank_zero_only
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, RandomSampler, SequentialSampler

from seawall.training.errors import Misuse
from seawall.training.frameworks import lightning_state
from seawall.training.frameworks.loop import FrameworkLoop, join_with_batch
from seawall.training.shares import ShareLoader

_LATEST, _KEPT = "latest.ckpt", "kept"
_METRICS = "seawall_callback_metrics"
_SUBSET = "It counts micro-batches, which depend on the world size. Train on a Subset instead"
_REFUSED = {
    "limit_train_batches": (1.0, _SUBSET),
    "overfit_batches": (0, _SUBSET),
    "reload_dataloaders_every_n_epochs": (0, "A job has one training set, which a resume must find again"),
}


class Trainer(pl.Trainer):
    """Joins the job, and derives `devices`, `num_nodes` and `accumulate_grad_batches` from its size.

    The training loader's `batch_size` is the most that a micro-batch may have.
    """

    def __init__(self, *, global_batch_size: int | None = None, data_seed: int = 0, **options: Any) -> None:
        job = self._job = join_with_batch(global_batch_size, "seawall.lightning.Trainer")
        self.global_batch_size, self.data_seed = global_batch_size, data_seed
        # Lightning read it on import, before the job had a roster.
        rank_zero_only.rank = job.rank  # type: ignore[attr-defined]
        devices = job._link.introduction.local_world_size
        options |= {
            "accelerator": job.device.type,
            "devices": devices,
            "num_nodes": job.world_size // devices,
        }
        super().__init__(**options)
        self._check()

    def _check(self) -> None:
        strategy = self.strategy
        replicated = isinstance(strategy, DDPStrategy) and type(strategy).__name__ != "DeepSpeedStrategy"
        if not (replicated or (isinstance(strategy, SingleDeviceStrategy) and self._job.world_size == 1)):
            raise Misuse(
                f"seawall.lightning does not work with {type(strategy).__name__}. Use strategy='ddp'. For a "
                "sharded model use FSDP2 with job.steps(), or run the script unchanged."
            )
        if isinstance(strategy, DDPStrategy) and self._job.world_size > 1:
            launched = isinstance(strategy.cluster_environment, TorchElasticEnvironment)
            if not launched or strategy._start_method != "popen":
                raise Misuse(
                    "Seawall starts the processes. Use strategy='ddp', and no ClusterEnvironment plug-in."
                )
        for name, (default, fix) in _REFUSED.items():
            value = getattr(self, name)
            if value != default or (default and isinstance(value, int)):
                raise Misuse(f"Trainer({name}={value!r}) does not work with seawall.lightning. {fix}.")

    def fit(
        self,
        model: pl.LightningModule,
        train_dataloaders: Any = None,
        val_dataloaders: Any = None,
        datamodule: pl.LightningDataModule | None = None,
        ckpt_path: Any = None,
        weights_only: bool | None = None,
    ) -> None:
        """Resumes from the job's state. It returns only when training has really ended."""
        if ckpt_path is not None:
            raise Misuse(
                "Remove ckpt_path: the job resumes from spec.checkpoint.uri by itself. To start from saved "
                "weights, load them with load_from_checkpoint()."
            )
        if isinstance(train_dataloaders, pl.LightningDataModule):
            train_dataloaders, datamodule = None, train_dataloaders
        owner: Any = model if datamodule is None else datamodule
        given, make = train_dataloaders, owner.train_dataloader

        @functools.cache
        def loader() -> ShareLoader:
            return self._share(make() if given is None else given, model)

        loop = FrameworkLoop(self._job, self._write)
        self.callbacks.insert(0, _Steps(loop, loader))  # type: ignore[attr-defined]
        with _answering(owner, "train_dataloader", loader) if given is None else contextlib.nullcontext():
            super().fit(
                model,
                None if given is None else loader(),
                val_dataloaders,
                datamodule,
                ckpt_path=loop.restored and loop.restored / _LATEST,
                weights_only=weights_only is not False,
            )

    def _share(self, plain: Any, model: pl.LightningModule) -> ShareLoader:
        assert self.global_batch_size is not None
        shuffle = _shuffles(plain)
        loader = self._job.loader(
            plain.dataset,
            batch_size=self.global_batch_size,
            # Lightning accumulates only under automatic optimization.
            micro_batch_size=plain.batch_size if model.automatic_optimization else None,
            shuffle=shuffle,
            seed=self.data_seed,
            collate_fn=plain.collate_fn,
            num_workers=plain.num_workers,
        )
        interval = self.val_check_interval
        if type(interval) is int:
            self.val_check_interval = -(-interval // self.accumulate_grad_batches) * loader.accumulation
        elif type(interval) is float and interval != 1:
            self.val_check_interval = max(1, int(loader.steps_per_epoch * interval)) * loader.accumulation
        self.accumulate_grad_batches = loader.accumulation
        return loader

    def _write(self, directory: Path) -> None:
        self.save_checkpoint(directory / _LATEST, weights_only=False)
        if self._job.is_leader:
            lightning_state.keep_checkpoints(self.checkpoint_callbacks, directory / _KEPT)


def _shuffles(plain: Any) -> bool:
    if isinstance(plain, DataLoader) and plain.batch_size is not None:
        sampler: Any = plain.sampler
        if type(sampler) is DistributedSampler:
            return bool(sampler.shuffle)
        if type(sampler) is RandomSampler and not sampler.replacement and sampler._num_samples is None:
            return True
        if type(sampler) is SequentialSampler or isinstance(plain.dataset, IterableDataset):
            return False  # job.loader() refuses the second, with the fix
    raise Misuse(
        "seawall.lightning needs one training DataLoader with a batch_size and no sampler of its own, "
        "since it decides which rank gets which sample. Combine or weight the data in the dataset."
    )


@contextlib.contextmanager
def _answering(owner: object, name: str, answer: Callable[[], Any]) -> Iterator[None]:
    """Lightning asks the module for its loader only after `setup()`, so it cannot be fetched beforehand."""
    vars(owner)[name] = lambda: answer()
    try:
        yield
    finally:
        del vars(owner)[name]


class _Steps(pl.Callback):
    def __init__(self, loop: FrameworkLoop, loader: Callable[[], ShareLoader]) -> None:
        self._loop, self._loader = loop, loader
        self._micro_batches = 0  # of the present step
        self._loss: Any = None
        self._resuming = loop.restored is not None
        self._metrics: dict[str, Any] = {}

    def on_save_checkpoint(self, trainer: pl.Trainer, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        """Plateau schedules and early stopping read, at an epoch's end, what was logged before a resume."""
        checkpoint[_METRICS] = dict(trainer.callback_metrics)

    def on_load_checkpoint(self, trainer: pl.Trainer, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        if self._resuming and self._loop.restored:
            self._metrics = checkpoint[_METRICS]
            lightning_state.rescale(checkpoint["loops"]["fit_loop"], self._loop.steps_done, self._loader())
            lightning_state.return_checkpoints(
                trainer.checkpoint_callbacks, checkpoint["callbacks"], self._loop.restored / _KEPT
            )

    def on_fit_start(self, trainer: pl.Trainer, pl_module: Any) -> None:
        device = trainer.strategy.root_device
        trainer.callback_metrics.update({name: value.to(device) for name, value in self._metrics.items()})
        if self._loop.stopped:
            _stop(trainer)

    def on_train_start(self, trainer: pl.Trainer, pl_module: Any) -> None:
        total = trainer.estimated_stepping_batches
        self._loop.expect(int(total) if pl_module.automatic_optimization and 0 < total < math.inf else None)

    def on_train_batch_start(self, trainer: pl.Trainer, pl_module: Any, batch: Any, batch_idx: int) -> None:
        if self._resuming:
            self._resuming = False
            lightning_state.end_restart(trainer, self._loop.steps_done, self._loader())
        if not self._micro_batches and not self._loop.may_step():
            _stop(trainer)
            raise StopIteration  # how Lightning itself leaves an epoch early

    def on_train_batch_end(
        self, trainer: pl.Trainer, pl_module: Any, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        loss = outputs.get("loss") if isinstance(outputs, Mapping) else outputs
        if loss is not None:  # already divided by the accumulation
            self._loss = loss if self._loss is None else self._loss + loss
        self._micro_batches += 1
        if self._micro_batches == self._loader().accumulation:
            self._loop.end_step(pl_module, None if self._loss is None else float(self._loss))
            self._micro_batches, self._loss = 0, None

    def on_validation_batch_end(self, *_: Any, **__: Any) -> None:
        self._loop.worked()

    def on_fit_end(self, trainer: pl.Trainer, pl_module: Any) -> None:
        self._resuming = False
        self._loop.finish(early=trainer.should_stop)


def _stop(trainer: pl.Trainer) -> None:
    trainer.should_stop, trainer.fit_loop.min_epochs, trainer.fit_loop.epoch_loop.min_steps = True, 0, None
