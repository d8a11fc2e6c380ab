"""Hugging Face's `Trainer` and `TrainingArguments`, as subclasses that survive the loss of workers."""

import dataclasses
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import transformers
from transformers import TrainerCallback, TrainerControl
from transformers.trainer import OPTIMIZER_NAME, SCALER_NAME, SCHEDULER_NAME, TRAINER_STATE_NAME
from transformers.trainer_callback import ExportableState

from seawall.training.directory import link
from seawall.training.errors import Misuse
from seawall.training.frameworks.loop import FrameworkLoop, join_with_batch
from seawall.training.job import join
from seawall.training.shares import even_micro_batch_size
from seawall.training.streams import Stream

_LATEST, _BEST = "latest", "best"
_UNSHARDED = "Use FSDP2 with job.steps(), or run the script unchanged with its own checkpoints"
_REFUSED = {
    "auto_find_batch_size": "It changes the global batch. Lower per_device_train_batch_size instead",
    "ignore_data_skip": "A resume would repeat samples. Remove it: Seawall skips them without reading them",
    "enable_jit_checkpoint": "Remove it: Seawall saves on a notice",
    "fsdp": _UNSHARDED,
    "deepspeed": _UNSHARDED,
    "parallelism_config": _UNSHARDED,
}


@dataclasses.dataclass
class TrainingArguments(transformers.TrainingArguments):
    """Joins the job, and derives the micro-batch and the accumulation from `global_batch_size`.

    `per_device_train_batch_size` is the most that a micro-batch may have.
    """

    global_batch_size: int | None = dataclasses.field(
        default=None, metadata={"help": "Samples per optimizer step on all ranks together."}
    )

    def __post_init__(self) -> None:
        self._check()
        job = join_with_batch(self.global_batch_size, "seawall.huggingface.TrainingArguments")
        assert self.global_batch_size is not None
        share = self.global_batch_size // job.world_size
        self.per_device_train_batch_size = even_micro_batch_size(share, self.per_device_train_batch_size)
        self.gradient_accumulation_steps = share // self.per_device_train_batch_size
        self.use_cpu = job.device.type == "cpu"  # CPU ranks would otherwise each train alone
        self.restore_callback_states_from_checkpoint = True
        super().__post_init__()  # type: ignore[no-untyped-call]

    def _check(self) -> None:
        for name, fix in _REFUSED.items():
            if getattr(self, name, None):
                raise Misuse(f"TrainingArguments.{name} does not work with seawall.huggingface. {fix}.")
        if self.train_sampling_strategy not in ("random", "sequential"):
            raise Misuse(
                f"train_sampling_strategy={self.train_sampling_strategy!r} orders samples differently at "
                "each world size. Use 'random' or 'sequential'."
            )
        if not self.average_tokens_across_devices:
            raise Misuse(
                "With average_tokens_across_devices=False a token's weight depends on the world size. "
                "Remove it."
            )


class Trainer(transformers.Trainer):
    """To combine it with another subclass, put it first: `class Mine(Trainer, Seq2SeqTrainer)`."""

    args: TrainingArguments
    _loop: FrameworkLoop
    _step_loss: torch.Tensor | float = 0.0

    def train(self, resume_from_checkpoint: str | bool | None = None, *args: Any, **kwargs: Any) -> Any:
        """Resumes from the job's state. It returns only when training has really ended."""
        if not isinstance(self.args, TrainingArguments):
            raise Misuse(
                "seawall.huggingface.Trainer needs seawall.huggingface.TrainingArguments. "
                "Import both from there."
            )
        if resume_from_checkpoint:
            raise Misuse(
                "Remove resume_from_checkpoint: the job resumes from spec.checkpoint.uri by itself. To start "
                "from saved weights, load them with from_pretrained()."
            )
        if type(self)._get_train_sampler is not transformers.Trainer._get_train_sampler:
            raise Misuse(
                f"{type(self).__name__} has a sampler of its own, which cannot be resumed at another size. "
                "Remove it, or put the weighting into the dataset."
            )
        self._loop = FrameworkLoop(join(in_place=False), self._write)
        restored = self._loop.restored
        self.args.eval_on_start &= restored is None
        self.add_callback(_Steps(self))
        return super().train(str(restored / _LATEST) if restored else None, *args, **kwargs)

    def get_train_dataloader(self) -> Any:
        args, plain = self.args, super().get_train_dataloader()  # for its choice of columns and its collator
        assert args.global_batch_size is not None
        if isinstance(plain.dataset, Stream) and args.max_steps <= 0:
            raise Misuse("A stream has no epochs. Set TrainingArguments.max_steps.")
        return join(in_place=False).loader(
            plain.dataset,
            batch_size=args.global_batch_size,
            micro_batch_size=args.per_device_train_batch_size,
            shuffle=args.train_sampling_strategy == "random",
            seed=args.seed if args.data_seed is None else args.data_seed,
            collate_fn=plain.collate_fn,
            num_workers=args.dataloader_num_workers,
        )

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        return dataloader  # it starts at the restored step already

    def set_initial_training_values(self, args: Any, dataloader: Any) -> Any:
        epochs, steps_per_epoch, *rest, max_steps = super().set_initial_training_values(args, dataloader)
        self._loop.expect(max_steps)
        if self._loop.stopped or self._loop.steps_done >= max_steps:
            # Trainer looks at its limits only after a step, so a finished run would take one more.
            epochs = self._loop.steps_done // steps_per_epoch
        return epochs, steps_per_epoch, *rest, max_steps

    def get_batch_samples(self, epoch_iterator: Iterator[Any], num_batches: int, device: torch.device) -> Any:
        if not self._loop.may_step():
            self.control.should_training_stop = True
            return [], None
        self._step_loss = 0.0
        return super().get_batch_samples(epoch_iterator, num_batches, device)

    def training_step(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        loss = super().training_step(*args, **kwargs)
        self._step_loss = self._step_loss + loss
        return loss

    def _write(self, directory: Path) -> None:
        """Trainer's own format, apart from `output_dir` so that its rotation and uploads see none of it."""
        self.store_flos()
        latest, leads = directory / _LATEST, self._loop.job.is_leader
        if leads:
            shutil.rmtree(latest, ignore_errors=True)
        self.save_model(str(latest), _internal_call=True)
        if not leads:
            return
        parts = {
            OPTIMIZER_NAME: self.optimizer,
            SCHEDULER_NAME: self.lr_scheduler,
            SCALER_NAME: self.accelerator.scaler,
        }
        for name, part in parts.items():
            if part is not None:
                torch.save(part.state_dict(), latest / name)
        stateful: Any = [
            each for each in self.callback_handler.callbacks if isinstance(each, ExportableState)
        ]
        stateful.append(TrainerControl())
        state = dataclasses.replace(self.state, stateful_callbacks=stateful, best_model_checkpoint=None)
        state.save_to_json(str(latest / TRAINER_STATE_NAME))
        if self.state.best_model_checkpoint:
            _carry_best(Path(self.state.best_model_checkpoint), directory / _BEST)


def _carry_best(source: Path, target: Path) -> None:
    """The best checkpoint is on the leader's disk alone, and the next leader may have to load it."""
    if source == target:
        return
    shutil.rmtree(target, ignore_errors=True)
    for path in source.rglob("*"):
        if path.is_file() and path.name != OPTIMIZER_NAME:
            link(path, target / path.relative_to(source))


class _Steps(TrainerCallback):
    def __init__(self, trainer: Trainer) -> None:
        self._trainer, self._loop = trainer, trainer._loop

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        restored = self._loop.restored
        if restored and state.best_global_step and any((restored / _BEST).glob("*")):
            state.best_model_checkpoint = str(restored / _BEST)

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._loop.end_step(kwargs["model"], float(self._trainer._step_loss))

    def on_prediction_step(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._loop.worked()

    def on_log(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        """The run's summary is the last event before the best model replaces the last one."""
        if "train_runtime" in kwargs["logs"]:
            self._loop.finish(early=state.global_step < state.max_steps)

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._loop.finish(early=state.global_step < state.max_steps)
        if args.load_best_model_at_end and args.world_size > 1:  # perhaps only the leader had the files
            model = kwargs["model"]
            for tensor in (*(each for each in model.parameters() if each.requires_grad), *model.buffers()):
                dist.broadcast(tensor.detach(), 0)
