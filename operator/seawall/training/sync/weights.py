"""The tensors that an approximate strategy averages, and their copies in one flat tensor."""

import functools
from collections.abc import Iterable

import torch
from torch import Tensor
from torch.nn import Parameter

from seawall.training.comm.process_group import as_real
from seawall.training.health import integrity
from seawall.training.state.buffers import Buffers
from seawall.training.state.tracked import Tracked
from seawall.training.torch_compat import local_part


class Weights:
    """Floating-point buffers, and the parameters that have ever been trained: frozen ones never travel."""

    def __init__(self, tracked: Tracked) -> None:
        self._tracked = tracked
        self._parameters = tracked.named_parameters()
        self._names = {id(parameter): name for name, parameter in self._parameters.items()}
        self._buffers = Buffers(tracked.submodules())
        self.trained: set[str] = set()

    def include(self, parameters: Iterable[Parameter]) -> None:
        self.trained.update(map(self._names.__getitem__, map(id, parameters)))

    def optimized(self) -> set[str]:
        """Names the trained ones that an optimizer holds, so not an EMA copy. Without one, all count."""
        held = {self._names.get(id(parameter)) for parameter in self._tracked.optimized()}
        return {name for name in self.trained if name in held or not held}

    def parameters(self) -> dict[str, Tensor]:
        """Returns this rank's part of each."""
        return {name: as_real(local_part(self._parameters[name]).detach()) for name in sorted(self.trained)}

    def whole(self, name: str) -> Tensor:
        return as_real(self._parameters[name].detach())

    def _tensors(self) -> list[Tensor]:
        buffers = (as_real(each.detach()) for each in self._buffers.tensors())
        return [*self.parameters().values(), *(each for each in buffers if each.is_floating_point())]

    def pack(self, device: torch.device) -> Tensor:
        """Copies them, in single precision at least, since a sum in half precision loses small updates."""
        tensors = self._tensors()
        dtype = functools.reduce(torch.promote_types, {each.dtype for each in tensors}, torch.float32)
        flat = torch.empty(sum(each.numel() for each in tensors), dtype=dtype, device=device)
        for view, tensor in zip(self.views(flat), tensors, strict=True):
            view.copy_(tensor)
        return flat

    def views(self, flat: Tensor) -> list[Tensor]:
        """The parameters come first, in the order of `parameters`."""
        tensors = self._tensors()
        parts = flat.split([each.numel() for each in tensors])
        return [part.view(tensor.shape) for part, tensor in zip(parts, tensors, strict=True)]

    def unpack(self, flat: Tensor) -> None:
        for tensor, view in zip(self._tensors(), self.views(flat), strict=True):
            tensor.copy_(view)

    def sample(self, count: int, offset: int) -> list[float]:
        """Returns about `count` evenly spaced entries of the parameters. `offset` picks another set."""
        tensors, entries = self.parameters().values(), list[Tensor]()
        stride = max(1, sum(each.numel() for each in tensors) // count)
        first = offset % stride  # It is counted from the start of the present tensor.
        for tensor in tensors:
            if first < tensor.numel():  # `take` does not copy a channels-last tensor, as flattening would.
                entries.extend(tensor.take(torch.arange(first, tensor.numel(), stride, device=tensor.device)))
            first = (first - tensor.numel()) % stride
        return integrity.to_numbers(entries)
