"""Refuses the ways of dividing a model or an optimizer between ranks that would train another model here."""

from collections.abc import Iterator
from typing import Any

import torch.distributed as dist
from torch.nn import Module
from torch.optim import Optimizer

from seawall.checkpoint.garbage import collection_paused
from seawall.training import torch_compat
from seawall.training.errors import Misuse
from seawall.training.state import codec
from seawall.training.state.tracked import Tracked

# Packages whose modules and optimizers hold, on each rank, another part of the state than on the others.
_DIVIDING = (
    "torch.distributed.fsdp.fully_sharded_data_parallel",
    "torch.distributed.optim",
    "torch.distributed.pipelining",
    torch_compat.REPLICATE_MODULE,
    "apex.contrib.optimizers.distributed",
    "apex.transformer",
    "colossalai",
    "deepspeed",
    "fairscale",
    "horovod",
    "megatron",
    "torchrec.distributed",
)
# What those leave on a parameter, even if the script tracks the module inside their wrapper.
_MARKS = {
    **dict.fromkeys(torch_compat.FSDP1_MARKS, "FSDP1"),
    "ds_id": "DeepSpeed's ZeRO",
    "tensor_model_parallel": "Megatron's tensor parallelism",
    "local_shards": "a ShardedTensor",
}
_FIX = (
    "Shard the model with FSDP2 (torch.distributed.fsdp.fully_shard) and give it a plain optimizer, or "
    "run the script without seawall.join(), with checkpoints of its own."
)


@collection_paused()
def check_storable(tracked: Tracked) -> None:
    """State that is no DTensor is taken to be the same on all ranks, and one rank's replaces the others'."""
    if tracked.directories() and tracked.sharded:
        raise Misuse("A seawall.Directory cannot be tracked beside a sharded model. Track the objects.")
    for name, obj in tracked.objects.items():
        if how := next(_divisions(obj), None):
            raise Misuse(f"{name!r} uses {how}, whose shards Seawall can neither save nor resize. {_FIX}")
    codec.encode(tracked.state_dict())  # This refuses now what could not be saved later.


def _divisions(obj: Any) -> Iterator[str]:
    for part in obj.modules() if isinstance(obj, Module) else [obj]:
        if any(kind.__module__.startswith(_DIVIDING) for kind in type(part).__mro__):
            yield type(part).__name__
    if isinstance(obj, Optimizer) and any(isinstance(each, dist.ProcessGroup) for each in vars(obj).values()):
        yield f"{type(obj).__name__}, an optimizer with a process group"
    for parameter in obj.parameters() if isinstance(obj, Module) else ():
        yield from (_MARKS[mark] for mark in _MARKS if getattr(parameter, mark, None) not in (None, False))


def check_data_parallel(tracked: Tracked, world_size: int, caller: str) -> None:
    """Each rank gets other samples, which is right only where FSDP2 alone shards, and over all ranks."""
    managed = {id(each) for part in tracked.fsdp_modules() for each in part.parameters()}
    for name, parameter in tracked.named_parameters().items():
        if not codec.is_dtensor(parameter):
            continue
        *replicas, shard = parameter.placements
        like_fsdp = shard.is_shard() and all(each.is_replicate() for each in replicas)
        if not (like_fsdp and id(parameter) in managed and parameter.device_mesh.size() == world_size):
            raise Misuse(
                f"{name} is divided by tensor parallelism, or over only some of the ranks, which must then "
                f"all see the same samples; {caller}() gives each rank others. Describe the ranks with "
                'seawall.join(mesh={"dp": -1, "tp": 2}), shard along job.mesh, and train with job.steps().'
            )
