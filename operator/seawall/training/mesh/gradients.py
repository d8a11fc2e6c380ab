"""Completes what the script's parallelism leaves undone inside a replica, with the replica's own groups."""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch.nn import Parameter

from seawall.training import torch_compat
from seawall.training.comm.shard_reducer import SPARSE
from seawall.training.errors import Misuse
from seawall.training.mesh.parallelism import Parallelism
from seawall.training.mesh.shape import DATA
from seawall.training.state import codec
from seawall.training.state.buffers import Buffers
from seawall.training.state.tracked import Tracked
from seawall.training.torch_compat import local_part


class ReplicaGradients:
    """All ranks of the replica make the same calls, except where a method says otherwise."""

    def __init__(self, tracked: Tracked, parallelism: Parallelism) -> None:
        self._parallelism, self._fsdp = parallelism, tracked.fsdp_modules()
        self._others = [each for each in tracked.parameters() if id(each) not in parallelism.sharded]
        self._hooked: set[int] = set()
        self._gathered = False

    def unfinished(self, parameters: Iterable[Parameter]) -> set[int]:
        """Returns the ids of those whose gradient cannot be sent to other replicas during backward.

        Beside FSDP2 that is all others, since its gradients arrive on a stream of their own.
        """
        parallelism = self._parallelism
        others = [each for each in parameters if id(each) not in parallelism.sharded]
        for parameter in others:
            if codec.is_dtensor(parameter) and id(parameter) not in self._hooked:
                self._hooked.add(id(parameter))
                parameter.register_hook(partial(_placed, parameter.placements))
        return set(map(id, others)) if parallelism.data_group or parallelism.sharded else set()

    def finish(self, parameters: Sequence[Parameter], buffers: Buffers) -> None:
        """Averages along "dp" what no wrapper has averaged, and gives all ranks the first one's buffers.

        An average leaves alone the part that is equal on all ranks, so further passes may follow.
        """
        parallelism = self._parallelism
        if (group := parallelism.data_group) is None:
            return
        by_type: dict[torch.dtype, list[Parameter]] = {}
        for parameter in parameters:
            if id(parameter) not in parallelism.sharded and id(parameter) not in parallelism.wrapped:
                by_type.setdefault(parameter.dtype, []).append(parameter)
        for alike in by_type.values():
            _average(alike, group)
        for buffer in buffers.keep():
            dist.broadcast(buffer.view(torch.uint8), parallelism.place.along(DATA)[0], group)

    def prepare_discarding(self) -> None:
        """FSDP2 makes a module's whole parameters, which `discarding` needs, when it first gathers them."""
        for module in self._fsdp if self._parallelism.data_group and not self._gathered else ():
            module.unshard()  # type: ignore[operator]
            module.reshard()  # type: ignore[operator]
        self._gathered = True

    @contextlib.contextmanager
    def discarding(self) -> Iterator[None]:
        """Turns the gradients of a pass to zeros on this rank alone, which only keeps its mates company."""
        whole = [each for module in self._fsdp for each in torch_compat.unsharded_parameters(module)]
        with contextlib.ExitStack() as hooks:
            for parameter in (*whole, *self._others):
                if parameter.requires_grad:
                    hooks.enter_context(parameter.register_hook(_zeros))
            yield

    def position_in_collectives(self) -> list[int] | None:
        """Counts this rank's collectives in each group. Returns None if a broken pass cannot be undone."""
        if self._parallelism.stages or not all(hasattr(each, "reset_iter_state") for each in self._fsdp):
            return None
        return torch_compat.collectives_begun()

    def reset(self, parameters: Iterable[Parameter]) -> None:
        """Undoes a pass that has raised. FSDP2's own reset leaves gradients, which a retry would double."""
        for module in self._fsdp:
            torch_compat.reset_fsdp(module)
        for parameter in parameters:
            parameter.grad = None


def _zeros(gradient: torch.Tensor | None) -> torch.Tensor | None:
    """A hook gets None where an autograd function has returned no gradient for the parameter."""
    return None if gradient is None else torch.zeros_like(gradient)


def _placed(placements: Sequence[Any], gradient: Any) -> Any:
    """Under sequence parallelism, a replicated parameter's gradient is a sum that has yet to be made."""
    if gradient is None or gradient.placements == placements:
        return gradient
    return gradient.redistribute(placements=placements)


def _average(parameters: Sequence[Parameter], group: dist.ProcessGroup) -> None:
    """A flag travels for each parameter, so that one which no rank has used keeps having no gradient."""
    shards = [local_part(each).detach() for each in parameters]
    flat = shards[0].new_zeros(sum(each.numel() for each in shards) + len(shards))
    *parts, flags = flat.split([*(each.numel() for each in shards), len(shards)])
    for parameter, shard, part in zip(parameters, shards, parts, strict=True):
        if parameter.grad is not None and parameter.grad.is_sparse:
            raise Misuse(SPARSE)
        if parameter.grad is not None:
            part.view(shard.shape).copy_(local_part(parameter.grad))
    flags.copy_(torch.tensor([each.grad is not None for each in parameters]))
    dist.all_reduce(flat, group=group)
    flat /= group.size()
    for parameter, shard, part, used in zip(parameters, shards, parts, flags.tolist(), strict=True):
        if used:
            if parameter.grad is None:
                parameter.grad = torch.empty_like(parameter)
            local_part(parameter.grad).copy_(part.view(shard.shape))
