"""Loads micro-batches: fetches their samples, collates them and moves them to the device."""

import copy
import dataclasses
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import Dataset, TensorDataset, default_collate

from seawall.training import torch_compat
from seawall.training.data.iterables import AnySampler
from seawall.training.data.samplers import EpochIndices
from seawall.training.data.seeds import draw, reseed
from seawall.training.data.streams import Interleaved
from seawall.training.logs import log

MicroBatch = tuple[int, range]  # a step, and offsets into its batch


class MicroBatches(Dataset[Any]):
    """A dataset whose items are collated micro-batches."""

    def __init__(
        self,
        dataset: Any,
        order: AnySampler,
        collate_fn: Callable[[list[Any]], Any] | None,
        sampler: EpochIndices | None = None,
    ) -> None:
        self.dataset, self.order, self._collate_fn, self._sampler = dataset, order, collate_fn, sampler
        # A subclass that overrides only __getitem__, to add a transform, would be passed over.
        indexable = (c for c in type(dataset).__mro__ if vars(c).keys() & {"__getitem__", "__getitems__"})
        self._has_getitems = callable(vars(next(indexable, object)).get("__getitems__"))
        self._fetches_many = self._has_getitems

    def __getitem__(self, key: MicroBatch | None) -> Any:
        if key is None:
            return ()
        (step, part), order, dataset = key, self.order, self.dataset
        indices, epoch = order.indices(step, part), order.epoch(step)
        if self._sampler:
            indices = self._sampler.at(epoch, indices)
        if type(dataset) is TensorDataset and self._collate_fn is None:
            rows = torch.tensor(indices)
            return [tensor.index_select(0, rows.to(tensor.device)) for tensor in dataset.tensors]
        samples = self._fetch_many(indices, key) if self._fetches_many else None
        if samples is None:
            samples = []
            for index in indices:
                reseed("sample", order.seed, epoch, index)
                samples += dataset.__getitems__([index]) if self._has_getitems else [dataset[index]]
        reseed("collate", order.seed, step, part.start)
        return (self._collate_fn or default_collate)(samples)

    def second_reader(self) -> "MicroBatches":
        """A stream opens its shards anew, since going back in one would read it again from its start."""
        other = copy.copy(self)
        other.dataset = self.dataset.reopened() if isinstance(self.dataset, Interleaved) else self.dataset
        return other

    def _fetch_many(self, indices: list[int], key: MicroBatch) -> Any:
        """Returns None once the dataset has drawn at random, since each sample then needs its own seed."""
        place = "samples", self.order.seed, key[0], key[1].start
        reseed(*place)
        untouched = draw()
        reseed(*place)
        samples = self.dataset.__getitems__(indices)
        self._fetches_many = draw() == untouched or not isinstance(samples, list)
        if self._fetches_many:
            return samples
        log.info(
            "%s draws random numbers in __getitems__, so it is asked for one sample at a time. Whatever "
            "mixes the samples of a batch belongs in collate_fn.",
            type(self.dataset).__name__,
        )
        return None


def to_device(batch: Any, device: torch.device) -> Any:
    if isinstance(batch, Tensor):
        moved = batch.to(device, non_blocking=True)
        if moved.dim():
            torch_compat.allow_any_length(moved)  # Shares change with the roster.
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
