"""The benchmark's model under FSDP2."""

from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard

from benchmarks.scripts.terms import REPLICA_RANKS
from benchmarks.scripts.workload import Workload


def replicas_mesh(size: int) -> DeviceMesh:
    """Gives HSDP to ranks that make up several whole replicas, and FSDP2 over all of them otherwise."""
    if size == REPLICA_RANKS or size % REPLICA_RANKS:
        return init_device_mesh("cpu", (size,))
    shape = size // REPLICA_RANKS, REPLICA_RANKS
    return init_device_mesh("cpu", shape, mesh_dim_names=("replicate", "shard"))


def sharded_workload(width: int, mesh: DeviceMesh) -> Workload:
    """Each layer is gathered by itself. A mesh of two dimensions gives HSDP."""

    def shard(model: nn.Sequential) -> None:
        for module in (*(each for each in model if isinstance(each, nn.Linear)), model):
            fully_shard(module, mesh=mesh)

    return Workload(width, shard)
