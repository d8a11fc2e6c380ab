"""Every private name of torch that Seawall uses, and what differs between the supported releases.

No other module may use such a name. `tests/training/test_torch_compat.py` fails when torch moves one.
"""

import contextlib
import importlib
import json
import math
import socket
import sys
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import ErrorType
from torch.nn import Module
from torch.nn.modules.batchnorm import _BatchNorm
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data._utils import pin_memory

BatchNorm = _BatchNorm
multiply_all, copy_all = torch._foreach_mul_, torch._foreach_copy_
add_all, zero_all = torch._foreach_add_, torch._foreach_zero_
pin_batch: Callable[[Any], Any] = pin_memory.pin_memory
is_in_bad_fork = torch.cuda._is_in_bad_fork

WRAPPED_MODULE_KEYS = ("_orig_mod", "_checkpoint_wrapped_module")  # of torch.compile and of checkpointing
MODULE_REGISTRIES = ("_modules", "_parameters", "_buffers")
EXTRA_STATE = "_extra_state"  # ends the key of a module's `get_extra_state()`
METADATA = "_metadata"  # the attribute in which a module's state dict has its parts' versions
LAST_RATES = "_last_lr"  # in a scheduler's state
INNER_SCHEDULERS = "_schedulers"  # in the state of one that chains others
FSDP1_MARKS = ("_is_flat_param", "_fsdp_flattened")  # attributes that FSDP1 leaves on a parameter
REPLICATE_MODULE = "torch.distributed._composable.replicate"

# Process groups.


def gloo_options(device: Any, timeout: timedelta) -> Any:
    options = dist.ProcessGroupGloo._Options()  # type: ignore[attr-defined]
    options._devices, options._timeout = [device], timeout
    return options


def nccl_options(timeout: timedelta) -> Any:
    options = dist.ProcessGroupNCCL.Options()
    options._timeout = timeout
    return options


def nccl_error(backend: Any) -> object | None:
    return None if (error := backend.get_error()) == ErrorType.SUCCESS else error


def flight_record() -> list[dict[str, Any]]:
    """Returns the collectives that NCCL's flight recorder has seen. A build without NCCL has none."""
    dump = getattr(torch._C._distributed_c10d, "_dump_nccl_trace_json", None)
    return json.loads(dump(True, False)).get("entries", []) if dump else []


def unfinished_collectives() -> list[dict[str, Any]]:
    """Returns those of the script's process groups, oldest first. torch 2.7 records only NCCL's."""
    dump = getattr(torch._C._distributed_c10d, "_dump_fr_trace_json", None)
    entries = flight_record() + (json.loads(dump(True, False)).get("entries", []) if dump else [])
    groups = set(dist.distributed_c10d._world.pg_names.values())
    return [each for each in entries if not each["retired"] and each["process_group"][0] in groups]


def serve_store(listener: socket.socket, *, world_size: int, timeout: timedelta) -> dist.TCPStore:
    """Makes a store that takes `listener` over, and so serves one address only. It waits for no client."""
    host, port = listener.getsockname()[:2]
    arguments = (host, port, world_size, True, timeout, False)
    descriptor = listener.detach()
    try:
        return dist.TCPStore(*arguments, master_listen_fd=descriptor)
    except NotImplementedError:  # In torch 2.7 only the older of its two servers takes a socket.
        return dist.TCPStore(*arguments, master_listen_fd=descriptor, use_libuv=False)


def before_rendezvous(hook: Callable[[str, int, int], None]) -> None:
    """Has `init_process_group` call `hook(host, port, rank)` before it connects to rank 0's store."""
    module: Any = sys.modules["torch.distributed.rendezvous"]
    create_store: Any = getattr(module, "_create_c10d_store", None)

    def hooked(hostname: str, port: int, rank: int, *rest: Any, **named: Any) -> Any:
        hook(hostname, port, rank)
        return create_store(hostname, port, rank, *rest, **named)

    if create_store:  # The hook only saves time, so a later torch may do without it.
        module._create_c10d_store = hooked


def collectives_begun() -> list[int]:
    """Returns how many collectives this rank has begun in each of the script's process groups."""
    return [group._get_sequence_number_for_group() for group in dist.distributed_c10d._world.pg_map]  # type: ignore[attr-defined]


# FSDP2.


def _fsdp_groups(module: Any) -> list[Any]:
    """Up to torch 2.10 a module has one group of parameters at most."""
    state = module._get_fsdp_state()
    groups = getattr(state, "_fsdp_param_groups", None)
    return list(filter(None, [state._fsdp_param_group])) if groups is None else groups


def divisors(module: Module) -> list[float]:
    """Returns the factors by which the script has told FSDP2 to divide the module's summed gradients.

    torch 2.7 keeps one only inside a reduce operation, which does not show it. That one is NaN here.
    """
    groups = _fsdp_groups(module)
    factors = (getattr(group, "gradient_divide_factor", None) for group in groups)
    hidden = [math.nan for group in groups if getattr(group, "reduce_scatter_reduce_op", None) is not None]
    return [each for each in factors if each is not None] + hidden


def unsharded_parameters(module: Module) -> list[Tensor]:
    """Returns the whole parameters that take the place of the module's own in a pass."""
    held = (each for group in _fsdp_groups(module) for each in group.fsdp_params)
    return [each._unsharded_param for each in held if hasattr(each, "_unsharded_param")]


def reset_fsdp(module: Any) -> None:
    if module._get_fsdp_state()._is_root:
        module.reset_iter_state()
    for parameter in unsharded_parameters(module):
        parameter.grad = None
    for group in _fsdp_groups(module):
        for each in group.fsdp_params:
            each.unsharded_accumulated_grad = None


# Pipelines.


@contextlib.contextmanager
def schedules_scaling_by(scale: Callable[[int], None]) -> Iterator[None]:
    """Inside it, a schedule calls `scale(divisor)` where it would divide its stages' gradients."""
    if (module := sys.modules.get("torch.distributed.pipelining.stage")) is None:
        yield
        return
    stage = module._PipelineStageBase
    original, stage.scale_grads = stage.scale_grads, staticmethod(scale)
    try:
        yield
    finally:
        stage.scale_grads = original


# Tensors and the autograd graph.


def storage_id(tensor: Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)


def write_count(tensor: Tensor) -> int:
    """Returns a number that rises whenever the tensor is written in place."""
    return tensor._version


def set_local_part(dtensor: Any, shard: Tensor) -> None:
    dtensor._local_tensor = shard


def local_part(tensor: Tensor) -> Tensor:
    """Returns a DTensor's shard, and any other tensor as it is."""
    return tensor if type(tensor) is Tensor else getattr(tensor, "_local_tensor", tensor)


def saved_for_backward(node: Any, name: str) -> Any:
    """Returns None if the node has no such value, or has offloaded it, since fetching that may use it up."""
    offloaded = getattr(getattr(node, f"_raw_saved_{name}", None), "unpack_hook", None)
    return None if offloaded else getattr(node, f"_saved_{name}", None)


def operand_shape(node: Any) -> torch.Size:
    """Returns the shape of the first operand of an autograd node that has a gradient."""
    source, index = next(each for each in node.next_functions if each[0] is not None)
    return torch.Size(source._input_metadata[index].shape)


# Modules, optimizers and schedulers.


def persistent_buffers(module: Module) -> list[tuple[dict[str, Tensor | None], str]]:
    """Returns where the module itself keeps each buffer that is part of its state: a dict and a key."""
    own = module._buffers
    return [(own, name) for name in own if name not in module._non_persistent_buffers_set]


def share_parts(view: Module, module: Module) -> None:
    """Gives `view` the very submodules and parameters of `module`, including those that are added later."""
    vars(view).update(_modules=module._modules, _parameters=module._parameters)


def has_scheduler(optimizer: torch.optim.Optimizer) -> bool:
    return hasattr(optimizer.step, "_wrapped_by_lr_sched")


def inner_schedulers(schedule: Any) -> list[Any]:
    """Returns the parts of a SequentialLR or a ChainedScheduler."""
    return list(getattr(schedule, "_schedulers", ()))


def has_scale(scaler: Any) -> bool:
    """A GradScaler makes its scale only when it first scales a loss."""
    return getattr(scaler, "_scale", None) is not None


def load_wide_module(root: Module, state: Any) -> None:
    """Does what `Module.load_state_dict` does, which searches all of a module's keys for each child's."""
    missing, unexpected, errors = list[str](), list[str](), list[str]()
    versions = getattr(state, METADATA)  # `load` is in a cycle with itself, so it must not hold the tensors.

    def load(module: Any, own: dict[str, Any], prefix: str) -> None:
        metadata = versions.get(prefix[:-1], {})
        module._load_from_state_dict(own, prefix, metadata, True, missing, unexpected, errors)
        by_child: dict[str, dict[str, Any]] = {}
        for key in (key for key in own if key.startswith(prefix)):
            by_child.setdefault(key[len(prefix) :].partition(".")[0], {})[key] = own[key]
        for name, child in module._modules.items():
            if child is not None:
                load(child, by_child.get(name, {}), f"{prefix}{name}.")
        for hook in module._load_state_dict_post_hooks.values():
            hook(module, torch.nn.modules.module._IncompatibleKeys(missing, unexpected))

    load(root, state.copy(), "")
    if missing or unexpected or errors:
        raise RuntimeError(f"missing keys: {missing[:5]}; unexpected keys: {unexpected[:5]}; {errors[:5]}")


def has_load_hooks(optimizer: torch.optim.Optimizer) -> bool:
    before = optimizer._optimizer_load_state_dict_pre_hooks
    return bool(before or optimizer._optimizer_load_state_dict_post_hooks)


def state_of(obj: Any) -> Any:
    """Returns `obj.state_dict()`, less what torch should have left out of it."""
    state = obj.state_dict()
    return _without_anneal_function(state) if isinstance(obj, LRScheduler) else state


def _without_anneal_function(state: Any) -> Any:
    """In torch 2.7 the state of SWALR holds a function, which a new SWALR has already."""
    if not isinstance(state, dict):
        return state
    kept = {key: value for key, value in state.items() if key != "anneal_func"}
    if isinstance(kept.get("_schedulers"), list):
        kept["_schedulers"] = [_without_anneal_function(each) for each in kept["_schedulers"]]
    return kept


# The compiler and the data loader.


def import_compiler() -> None:
    """torch does this when the first optimizer is made, and it takes longer than importing torch itself."""
    importlib.import_module("torch._dynamo")


def has_compiled() -> bool:
    dynamo = sys.modules.get("torch._dynamo.utils")
    return bool(dynamo and dynamo.counters["stats"]["unique_graphs"])


def uncompiled(module: Any) -> Any:
    return getattr(module, "_orig_mod", module)


def allow_any_length(tensor: Tensor) -> None:
    """Tells torch.compile that the tensor's first dimension varies, so that it does not compile again."""
    if dynamo := sys.modules.get("torch._dynamo"):
        dynamo.maybe_mark_dynamic(tensor, 0)


def stop_workers(source: Any) -> None:
    """Ends the processes of a DataLoader's iterator, or the persistent ones of a DataLoader."""
    if (iterator := getattr(source, "_iterator", source)) is not None:
        iterator._shutdown_workers()
