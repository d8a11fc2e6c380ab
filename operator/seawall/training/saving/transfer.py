"""Where a joiner's copy of the tensors arrives, and how one donor broadcasts it to many joiners.

A GPU may have no room for a second copy of the state. So the copy arrives in the host's memory, and a
broadcast between GPUs passes through one small buffer.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.optim import Adam, AdamW, Optimizer

from seawall.training import failpoints
from seawall.training.comm.align import STAGE_BYTES, as_bytes
from seawall.training.comm.process_group import Communicator
from seawall.training.saving.snapshots import memory
from seawall.training.state import codec
from seawall.training.state.tracked import Tracked
from seawall.training.torch_compat import local_part

SMALL_BYTES = 64 << 10  # Tensors up to this size travel packed together.

Spec = list[Any]  # dtype, shape, and whether a joiner is to put it on the job's device


def describe(state: codec.Encoded, tracked: Tracked, device: torch.device) -> list[Spec]:
    """A module or an optimizer moves its tensors to the device by itself, one at a time, as it loads."""
    self_moving = {name for name, obj in tracked.objects.items() if isinstance(obj, Module | Optimizer)}

    def goes_to_device(tensor: Tensor, path: codec.Path) -> bool:
        moves = path[0] == "loose" or (path[0] == "objects" and path[1] in self_moving)
        # A DTensor cannot move by itself, and its shard is small enough to wait on the device.
        stays = moves and tensor.nbytes > SMALL_BYTES and not codec.is_dtensor(tensor)
        return local_part(tensor).device == device and not stays

    return [
        [str(each.dtype).removeprefix("torch."), list(local_part(each).shape), goes_to_device(each, path)]
        for each, path in zip(state.tensors, state.paths, strict=True)
    ]


def is_staged(communicator: Communicator) -> bool:
    return communicator.device.type != "cpu"


def _size(spec: Spec) -> int:
    return int(getattr(torch, spec[0]).itemsize * math.prod(spec[1]))


def send(communicator: Communicator, tensors: Sequence[Tensor]) -> None:
    """The donor is rank 0 of `communicator`."""
    small = [as_bytes(each).cpu() for each in tensors if 0 < each.nbytes <= SMALL_BYTES]
    large = (as_bytes(each) for each in tensors if each.nbytes > SMALL_BYTES)
    works = []
    for message in itertools.chain([torch.cat(small)] if small else [], large):
        if is_staged(communicator):
            for part in message.split(STAGE_BYTES):
                communicator.wait([communicator.broadcast(part.to(communicator.device))])
        else:
            works.append(communicator.broadcast(message.cpu()))
        failpoints.reach("donating")
    communicator.wait(works)


def expected_sizes(tracked: Tracked) -> list[int]:
    """Returns the size of each large CPU tensor that a donor is likely to send. It errs on the low side."""
    copies = {id(each): 1 for each in tracked.parameters()}
    for optimizer in tracked.own_optimizers():
        for group in optimizer.param_groups:
            moments = 2 if isinstance(optimizer, Adam | AdamW) else int(bool(group.get("momentum")))
            copies.update({id(each): 1 + moments for each in group["params"] if each.requires_grad})
    shards = ((local_part(each), copies[id(each)]) for each in tracked.parameters())
    return [
        each.nbytes
        for each, count in shards
        for _ in range(count)
        if each.is_cpu and each.nbytes > SMALL_BYTES
    ]


class Scratch:
    """Where a copy arrives. Paging memory in costs more than filling it, and everyone would wait for it."""

    def __init__(self, sizes: Iterable[int] = ()) -> None:
        """Pages in a block of each size now."""
        self._ready: defaultdict[int, list[Tensor]] = defaultdict(list)
        for size in sizes:
            self._ready[size].append(torch.zeros(size, dtype=torch.uint8, device="cpu"))

    def take(self, sizes: Sequence[int]) -> list[Tensor]:
        """No block is given out twice, since an abandoned broadcast can still write to it."""
        blocks = [self._ready[size].pop() if self._ready[size] else None for size in sizes]
        self.release()
        lacking = (size for size, block in zip(sizes, blocks, strict=True) if block is None)
        fresh = iter(memory.allocate([(torch.Size([size]), torch.uint8) for size in lacking]))
        return [next(fresh) if block is None else block for block in blocks]

    def release(self) -> None:
        self._ready.clear()


def blocks_for(specs: Sequence[Spec], scratch: Scratch) -> list[Tensor]:
    """Returns room for each tensor's bytes."""
    sizes = [_size(spec) for spec in specs]
    large = iter(scratch.take([size for size in sizes if size > SMALL_BYTES]))
    return [
        next(large) if size > SMALL_BYTES else torch.empty(size, dtype=torch.uint8, device="cpu")
        for size in sizes
    ]


def receive(communicator: Communicator, blocks: Sequence[Tensor]) -> None:
    """Returns only once every block is full."""
    small = [block for block in blocks if 0 < len(block) <= SMALL_BYTES]
    packed = torch.empty(sum(map(len, small)), dtype=torch.uint8, device="cpu")
    messages = [*([packed] if small else []), *(block for block in blocks if len(block) > SMALL_BYTES)]
    works = [] if is_staged(communicator) else [communicator.broadcast(message) for message in messages]
    failpoints.reach("receiving")
    communicator.wait(works)
    for message in messages if is_staged(communicator) else ():
        for part in message.split(STAGE_BYTES):
            stage = torch.empty_like(part, device=communicator.device)
            communicator.wait([communicator.broadcast(stage)])
            part.copy_(stage)
    for block, raw in zip(small, packed.split(list(map(len, small))) if small else (), strict=True):
        block.copy_(raw)


def as_tensors(blocks: Sequence[Tensor], specs: Sequence[Spec], device: torch.device) -> list[Tensor]:
    tensors = []
    for raw, (dtype_name, shape, on_device) in zip(blocks, specs, strict=True):
        dtype = getattr(torch, dtype_name)
        tensor = raw.view(dtype).view(shape) if len(raw) else raw.new_empty(shape, dtype=dtype)
        tensors.append(tensor.to(device) if on_device else tensor)
    return tensors
