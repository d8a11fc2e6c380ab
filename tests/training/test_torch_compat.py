"""Each private name of torch still does what the library needs of it."""

import collections
import importlib
import inspect
import sys
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader

from seawall.training import torch_compat as compat


def test_tensors():
    tensor = torch.ones(4)
    assert compat.storage_id(tensor[1:]) == compat.storage_id(tensor) != compat.storage_id(torch.ones(4))
    before = compat.write_count(tensor)
    compat.multiply_all([tensor], 2)
    compat.copy_all([tensor[:2]], [torch.zeros(2)])
    assert (tensor.tolist(), compat.write_count(tensor) > before) == ([0, 0, 2, 2], True)
    assert (compat.is_in_bad_fork(), compat.pin_batch(["text"])) == (False, ["text"])


def test_the_autograd_graph():
    node = nn.functional.nll_loss(torch.zeros(5, 3, requires_grad=True) * 1, torch.zeros(5).long()).grad_fn
    saved = [compat.saved_for_backward(node, name) for name in ("reduction", "total_weight", "nothing")]
    assert (saved, compat.operand_shape(node)) == ([1, 5, None], (5, 3))
    with torch.autograd.graph.save_on_cpu():
        node = (torch.ones(1, requires_grad=True) / torch.ones(1)).grad_fn
    assert compat.saved_for_backward(node, "other") is None


class WithExtraState(nn.BatchNorm1d):
    def get_extra_state(self):
        return 1


def test_modules():
    module, view = WithExtraState(2, affine=False), nn.Module()
    module.register_buffer("cache", torch.ones(1), persistent=False)
    state = module.state_dict()
    assert [name for _, name in compat.persistent_buffers(module)] + [compat.EXTRA_STATE] == list(state)
    assert (getattr(state, compat.METADATA), isinstance(module, compat.BatchNorm)) == (
        {"": {"version": 2}},
        True,
    )
    assert set(compat.MODULE_REGISTRIES) <= vars(module).keys()
    compat.share_parts(view, module)
    module.added = nn.Linear(1, 1)
    assert list(view.parameters()) == list(module.added.parameters())


def test_the_compiler():
    compat.import_compiler()
    assert compat.has_compiled() in (True, False)
    module, batch = nn.Linear(1, 1), torch.ones(3, 1)
    compiled = torch.compile(wrapped := checkpoint_wrapper(module), backend="eager")
    assert [name for name, _ in compiled.named_modules()][-1] == ".".join(compat.WRAPPED_MODULE_KEYS)
    assert (compat.uncompiled(compiled), compat.uncompiled(module)) == (wrapped, module)
    compat.allow_any_length(batch)
    assert {0} in vars(batch).values()
    assert isinstance(sys.modules["torch._dynamo.utils"].counters["stats"], collections.Counter)


def test_optimizers():
    optimizer, scaler = torch.optim.SGD([torch.ones(1, requires_grad=True)]), torch.amp.GradScaler("cpu")
    assert (compat.has_scheduler(optimizer), compat.has_scale(scaler)) == (False, False)
    parts = [lr_scheduler.StepLR(optimizer, 1), lr_scheduler.ConstantLR(optimizer)]
    scaler.scale(torch.ones(()))
    assert (compat.has_scheduler(optimizer), compat.has_scale(scaler)) == (True, True)
    assert compat.inner_schedulers(lr_scheduler.ChainedScheduler(parts)) == parts
    assert parts[0].state_dict()[compat.LAST_RATES] == parts[0].get_last_lr()


def test_a_loaders_workers_are_stopped():
    loader = DataLoader(range(2), num_workers=1, persistent_workers=True)
    compat.stop_workers(loader)
    (worker,) = iter(loader)._workers
    compat.stop_workers(loader)
    assert not worker.is_alive()


def test_process_groups(monkeypatch):
    from torch.distributed.tensor import distribute_tensor

    module, calls = sys.modules["torch.distributed.rendezvous"], []
    monkeypatch.setattr(module, "_create_c10d_store", module._create_c10d_store)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    compat.before_rendezvous(lambda *place: calls.append(place))
    dist.init_process_group("gloo", "tcp://127.0.0.1:0", rank=0, world_size=1)
    try:
        whole = distribute_tensor(torch.ones(2), dist.init_device_mesh("cpu", (1,)))
        assert (compat.local_part(whole).tolist(), calls) == ([1, 1], [("127.0.0.1", 0, 0)])
    finally:
        dist.destroy_process_group()
    options = compat.gloo_options(dist.ProcessGroupGloo.create_device(interface="lo"), timedelta(seconds=7))
    assert (len(options._devices), options._timeout.seconds) == (1, 7)


@pytest.mark.skipif(not dist.is_nccl_available(), reason="torch was built without NCCL")
def test_nccl():
    assert compat.nccl_options(timedelta(seconds=7))._timeout.seconds == 7
    assert hasattr(torch._C._distributed_c10d, "_dump_nccl_trace_json")


def test_the_marks_of_other_kinds_of_sharding():
    importlib.import_module(compat.REPLICATE_MODULE)
    modules = (
        importlib.import_module(f"torch.distributed.fsdp.{each}") for each in ("_flat_param", "_common_utils")
    )
    source = "".join(map(inspect.getsource, modules))
    assert all(mark in source for mark in compat.FSDP1_MARKS)
