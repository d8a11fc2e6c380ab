"""Makes a Lightning checkpoint fit another world size and another leader."""

import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import lightning.pytorch as pl
from lightning.pytorch.callbacks import ModelCheckpoint

from seawall.training.directory import is_first_on_worker, link
from seawall.training.shares import ShareLoader

_PATHS = ("best_model_path", "kth_best_model_path", "last_model_path")


def rescale(fit_loop: dict[str, Any], steps_done: int, loader: ShareLoader) -> None:
    """Lightning counts this rank's micro-batches, so its progress is worked out anew from the step.

    It is set as if the next micro-batch had just been fetched, the one state from which Lightning neither
    repeats nor skips anything.
    """
    epoch, in_epoch = divmod(steps_done, loader.steps_per_epoch)
    batches = fit_loop["epoch_loop.batch_progress"]
    for scope, steps in (("total", steps_done), ("current", in_epoch)):
        done = steps * loader.accumulation
        batches[scope] = {"ready": done + 1, "started": done, "processed": done, "completed": done}
    batches["is_last_batch"] = False
    if in_epoch:  # a run that ended at max_steps has counted its last epoch as whole
        for scope in ("total", "current"):
            begun = {"ready": epoch + 1, "started": epoch + 1}
            fit_loop["epoch_progress"][scope] = {**begun, "processed": epoch, "completed": epoch}


def end_restart(trainer: pl.Trainer, steps_done: int, loader: ShareLoader) -> None:
    """At the first micro-batch after `rescale`, leaves the loops as they are in an unbroken run."""
    epoch_loop = trainer.fit_loop.epoch_loop
    epoch_loop.batch_progress.total.ready = steps_done * loader.accumulation + 1
    epoch_loop._batches_that_stepped = steps_done  # the loggers' step
    trainer.fit_loop._restarting = False  # or ReduceLROnPlateau would miss this epoch


def _on_local_disk(callbacks: Sequence[Any]) -> Iterator[tuple[str, ModelCheckpoint]]:
    for number, callback in enumerate(callbacks):
        if isinstance(callback, ModelCheckpoint) and "://" not in str(callback.dirpath):
            yield str(number), callback


def keep_checkpoints(callbacks: Sequence[Any], kept: Path) -> None:
    """ModelCheckpoint's files are on the leader's disk alone."""
    shutil.rmtree(kept, ignore_errors=True)
    for number, callback in _on_local_disk(callbacks):
        for path in map(Path, {*callback.best_k_models, *(getattr(callback, name) for name in _PATHS)}):
            if path.is_file() and path.is_relative_to(str(callback.dirpath)):
                link(path, kept / number / path.relative_to(str(callback.dirpath)))


def return_checkpoints(callbacks: Sequence[Any], states: dict[str, Any], kept: Path) -> None:
    """Puts them into this process's `dirpath`, which a logger's version number changes at every start."""
    for number, callback in _on_local_disk(callbacks):
        if (state := states.get(callback.state_key)) is None:
            continue
        old, new = str(state["dirpath"]), str(callback.dirpath)
        state["dirpath"] = callback.dirpath
        state["best_k_models"] = {
            path.replace(old, new, 1): score for path, score in state["best_k_models"].items()
        }
        for name in _PATHS:
            state[name] = state[name].replace(old, new, 1)
        for path in (kept / number).rglob("*") if is_first_on_worker() else ():
            if path.is_file():
                link(path, Path(new, path.relative_to(kept / number)))
