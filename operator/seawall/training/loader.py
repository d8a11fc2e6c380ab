"""Loads pieces of batches, in this process or ahead of time in `num_workers` others that survive a resize."""

import copy
import dataclasses
import itertools
import sys
from collections import deque
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, TensorDataset, default_collate

from seawall.training.order import Order
from seawall.training.seeds import reseed

Piece = tuple[int, range]  # a step, and offsets into its batch


class Pieces(Dataset[Any]):
    """A dataset whose items are collated pieces."""

    def __init__(self, dataset: Any, order: Order, collate_fn: Callable[[list[Any]], Any] | None) -> None:
        self._dataset, self._order, self._collate_fn = dataset, order, collate_fn

    def __getitem__(self, piece: Piece | None) -> Any:
        if piece is None:
            return ()
        (step, part), order, dataset = piece, self._order, self._dataset
        indices = order.indices(step, part)
        if type(dataset) is TensorDataset and self._collate_fn is None:
            rows = torch.tensor(indices)
            return [tensor.index_select(0, rows.to(tensor.device)) for tensor in dataset.tensors]
        samples, epoch = [], order.epoch(step)
        for index in indices:
            reseed("sample", order.seed, epoch, index)
            samples.append(dataset[index])
        reseed("collate", order.seed, step, part.start)
        return (self._collate_fn or default_collate)(samples)


class Loader:
    def __init__(self, pieces: Pieces, device: torch.device, num_workers: int = 0) -> None:
        """Make it before any group forms: forked workers would keep a dead trainer's sockets open."""
        self._pieces, self._device = pieces, device
        self._upcoming: Iterator[Piece] = iter(())
        self._requested: deque[Piece | None] = deque()
        self._batches: Iterator[Any] | None = None
        if num_workers:
            self._batches = iter(
                DataLoader(
                    pieces,
                    batch_size=None,
                    sampler=self._requests(),
                    num_workers=num_workers,
                    collate_fn=_unchanged,
                    pin_memory=device.type == "cuda",
                )
            )

    def _requests(self) -> Iterator[Piece | None]:
        while True:
            self._requested.append(next(self._upcoming, None))
            yield self._requested[-1]

    def load(self, piece: Piece, after: Callable[[], Iterator[Piece]] = lambda: iter(())) -> Any:
        """`after` gives the pieces that are expected to follow, if this one was not expected."""
        if self._batches is None:
            return to_device(self._pieces[piece], self._device)
        if piece not in self._requested:
            self._upcoming = itertools.chain([piece], after())
        while True:
            batch = next(self._batches)
            if self._requested.popleft() == piece:
                return to_device(batch, self._device)

    def close(self) -> None:
        if self._batches is not None:
            self._batches._shutdown_workers()  # type: ignore[attr-defined]
        self._batches = None


def _unchanged(batch: Any) -> Any:
    return batch


def to_device(batch: Any, device: torch.device) -> Any:
    if isinstance(batch, Tensor):
        moved = batch.to(device, non_blocking=True)
        if moved.dim() and (dynamo := sys.modules.get("torch._dynamo")):
            dynamo.maybe_mark_dynamic(moved, 0)  # shares change with the roster, which must not recompile
        return moved
    if isinstance(batch, MutableMapping):
        mapping = copy.copy(batch)
        mapping.update({key: to_device(value, device) for key, value in batch.items()})
        return mapping
    if isinstance(batch, Mapping):
        return {key: to_device(value, device) for key, value in batch.items()}
    if isinstance(batch, list | tuple):
        items = [to_device(item, device) for item in batch]
        return type(batch)(*items) if hasattr(batch, "_fields") else type(batch)(items)
    if callable(getattr(batch, "to", None)):
        return batch.to(device)
    if dataclasses.is_dataclass(batch) and not isinstance(batch, type):
        names = [field.name for field in dataclasses.fields(batch) if field.init]
        return dataclasses.replace(batch, **{name: to_device(getattr(batch, name), device) for name in names})
    return batch
