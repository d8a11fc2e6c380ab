"""Copies tensors from a donor to joiners, who receive into scratch memory."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Adam, AdamW, Optimizer

from seawall.training import failpoints
from seawall.training.checkpoints import memory
from seawall.training.collectives import Channel
from seawall.training.tracked import Tracked

SMALL_BYTES = 64 << 10  # tensors up to this size travel packed together

Spec = list[Any]  # dtype, shape, and whether it lives on the job's device


def describe(tensors: Sequence[Tensor], device: torch.device) -> list[Spec]:
    return [
        [str(each.dtype).removeprefix("torch."), list(each.shape), each.device == device] for each in tensors
    ]


def _size(spec: Spec) -> int:
    return int(getattr(torch, spec[0]).itemsize * math.prod(spec[1]))


def _as_bytes(tensor: Tensor, device: torch.device) -> Tensor:
    flat = tensor.detach().resolve_conj().resolve_neg().reshape(-1).contiguous()
    return flat.as_strided(flat.shape, (1,)).view(torch.uint8).to(device)


def send(channel: Channel, tensors: Sequence[Tensor]) -> None:
    """The donor is rank 0 of `channel`."""
    raws = [_as_bytes(tensor, channel.device) for tensor in tensors]
    small = [raw for raw in raws if 0 < len(raw) <= SMALL_BYTES]
    messages = [torch.cat(small)] if small else []
    works = []
    for message in (*messages, *(raw for raw in raws if len(raw) > SMALL_BYTES)):
        works.append(channel.broadcast(message))
        failpoints.reach("donating")
    channel.wait(works)


def expected_sizes(tracked: Tracked) -> list[int]:
    """The bytes of each large CPU tensor that a donor is likely to send. It errs on the low side."""
    copies = {id(each): 1 for each in tracked.parameters()}
    for optimizer in (each for each in tracked.objects.values() if isinstance(each, Optimizer)):
        for group in optimizer.param_groups:
            moments = 2 if isinstance(optimizer, Adam | AdamW) else int(bool(group.get("momentum")))
            copies.update({id(each): 1 + moments for each in group["params"] if each.requires_grad})
    large = (each for each in tracked.parameters() if each.is_cpu and each.nbytes > SMALL_BYTES)
    return [each.nbytes for each in large for _ in range(copies[id(each)])]


class Scratch:
    """Where a copy arrives. Paging memory in costs more than filling it, and everyone would wait for it."""

    def __init__(self, sizes: Iterable[int] = ()) -> None:
        """Pages in a block of each size now."""
        self._ready: defaultdict[int, list[Tensor]] = defaultdict(list)
        for size in sizes:
            self._ready[size].append(torch.zeros(size, dtype=torch.uint8, device="cpu"))

    def take(self, sizes: Sequence[int], device: torch.device) -> list[Tensor]:
        """No block is given out twice, since an abandoned broadcast can still write to it."""
        if device.type != "cpu":
            return [torch.empty(size, dtype=torch.uint8, device=device) for size in sizes]
        blocks = [self._ready[size].pop() if self._ready[size] else None for size in sizes]
        self.release()
        lacking = (size for size, block in zip(sizes, blocks, strict=True) if block is None)
        fresh = iter(memory.allocate([(torch.Size([size]), torch.uint8) for size in lacking]))
        return [next(fresh) if block is None else block for block in blocks]

    def release(self) -> None:
        self._ready.clear()


def receive(channel: Channel, specs: Sequence[Spec], scratch: Scratch) -> list[Tensor]:
    """Returns only a complete copy."""
    device, sizes = channel.device, [_size(spec) for spec in specs]
    small = [size for size in sizes if size <= SMALL_BYTES]
    packed = torch.empty(sum(small), dtype=torch.uint8, device=device)
    large = scratch.take([size for size in sizes if size > SMALL_BYTES], device)
    works = [channel.broadcast(message) for message in (packed, *large) if len(message)]
    failpoints.reach("receiving")
    channel.wait(works)
    small_raws, large_raws = iter(packed.split(small) if small else ()), iter(large)
    tensors = []
    for (dtype, shape, on_device), size in zip(specs, sizes, strict=True):
        raw = next(large_raws) if size > SMALL_BYTES else next(small_raws).clone()
        tensor = (
            raw.view(getattr(torch, dtype)).view(shape)
            if size
            else raw.new_empty(shape, dtype=getattr(torch, dtype))
        )
        tensors.append(tensor if on_device else tensor.cpu())
    return tensors
