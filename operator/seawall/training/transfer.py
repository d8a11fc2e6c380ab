"""Copies tensors from a donor to joiners, who receive into scratch memory."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from seawall.training import failpoints
from seawall.training.checkpoints import memory
from seawall.training.collectives import Channel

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


def _scratch(sizes: Sequence[int], device: torch.device) -> list[Tensor]:
    if device.type == "cpu":
        return memory.allocate([(torch.Size([size]), torch.uint8) for size in sizes])
    return [torch.empty(size, dtype=torch.uint8, device=device) for size in sizes]


def receive(channel: Channel, specs: Sequence[Spec]) -> list[Tensor]:
    """Returns only a complete copy."""
    device, sizes = channel.device, [_size(spec) for spec in specs]
    small = [size for size in sizes if size <= SMALL_BYTES]
    packed = torch.empty(sum(small), dtype=torch.uint8, device=device)
    large = _scratch([size for size in sizes if size > SMALL_BYTES], device)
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
