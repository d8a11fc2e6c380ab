"""The work of a save and a load is linear in the number of tensors and of values."""

import cProfile
import gc
import pstats
import weakref

import pytest
import torch
from torch import nn

from seawall.checkpoint.garbage import collection_paused
from seawall.training.errors import CheckpointMismatch
from seawall.training.state import codec
from tests.agent.checkpointing.pods import assert_same, restore, save_share, tracking


@pytest.fixture(autouse=True)
def few_children_are_many(monkeypatch):
    monkeypatch.setattr("seawall.training.state.objects._MANY_CHILDREN", 8)


def job(layers, *, filled):
    torch.manual_seed(filled)
    model = nn.ModuleList(nn.Linear(1, 1) for _ in range(layers))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    tracked = tracking(model=model, optimizer=optimizer)
    if filled:
        optimizer.state.update({each: {"momentum_buffer": each.detach() + 1} for each in model.parameters()})
        tracked.state.update({f"key {number}": number / 2 for number in range(10 * layers)})
    return tracked


def test_twice_the_state_takes_twice_the_calls(new_pod):
    calls = []
    for layers in (50, 100):
        pod, saved, loaded, seen = new_pod(None), job(layers, filled=True), job(layers, filled=False), []
        loaded.objects["optimizer"].register_load_state_dict_pre_hook(
            lambda _, state, seen=seen: seen.append(state["param_groups"][0]["params"])
        )
        with cProfile.Profile() as profile:
            save_share(pod, saved, 0, 1)
            restore(pod, loaded)
        assert_same(loaded.state_dict(), saved.state_dict())
        assert seen == [range(2 * layers)], "a search of it, which no count of calls shows, takes no time"
        calls.append(pstats.Stats(profile).total_calls)
    assert calls[1] < 2.01 * calls[0]


def test_a_wide_module_runs_its_hooks_and_reports_what_does_not_fit():
    saved, loaded, ran = job(10, filled=True), job(10, filled=False), []
    model = loaded.objects["model"]
    model[7].register_load_state_dict_pre_hook(lambda _, state, *__: ran.append(list(state)))
    model.register_load_state_dict_post_hook(lambda *_: ran.append("after"))
    loaded.load_state_dict(saved.state_dict())
    assert ran == [["7.weight", "7.bias"], "after"]
    for size, tracked in enumerate((saved, loaded), 1):
        tracked.objects["model"][3].register_buffer("sums", torch.zeros(size + 1))
    with pytest.raises(CheckpointMismatch, match=r"size mismatch for 3\.sums"):
        loaded.load_state_dict(saved.state_dict())


def test_the_collector_runs_no_more_often_for_ten_times_the_state():
    collections = []
    for layers in (100, 1000):
        saved, loaded = job(layers, filled=True), job(layers, filled=False)
        gc.collect()
        before = gc.get_stats()[0]["collections"]
        loaded.load_state_dict(codec.decode(*codec.encode(saved.state_dict())))
        collections.append(gc.get_stats()[0]["collections"] - before)
    assert max(collections) <= 8, "once after each part of the work"
    assert gc.isenabled()


def test_a_wide_module_lets_go_of_the_loaded_tensors_without_a_collection():
    state, loaded = job(10, filled=True).state_dict(), job(10, filled=False)
    weight = weakref.ref(state["objects"]["model"]["0.weight"])
    with collection_paused():
        loaded.load_state_dict(state)
        del state
        assert weight() is None


def test_an_optimizer_with_a_group_for_each_parameter_is_loaded_a_few_groups_at_a_time(monkeypatch):
    def made():
        torch.manual_seed(0)
        model = nn.ParameterList(torch.randn(3) for _ in range(70))
        groups = [{"params": [each], "lr": 1 / (n + 1), "fused": n % 2 == 0} for n, each in enumerate(model)]
        return tracking(model=model, optimizer=torch.optim.AdamW(groups))

    def step(tracked):
        sum(each.square().sum() for each in tracked.parameters()[1:]).backward()
        tracked.objects["optimizer"].step()
        tracked.objects["optimizer"].zero_grad()

    saved, loaded, sizes, set_state = made(), made(), [], torch.optim.AdamW.__setstate__
    monkeypatch.setattr(
        torch.optim.AdamW,
        "__setstate__",
        lambda self, state: (sizes.append(len(state["param_groups"])), set_state(self, state)),
    )
    held = loaded.objects["optimizer"].param_groups
    step(saved)
    saved.objects["optimizer"].param_groups[40]["lr"] = 0.5
    loaded.load_state_dict(saved.state_dict())
    assert sizes == [32, 32, 6]
    assert loaded.objects["optimizer"].param_groups is held
    step(saved)
    step(loaded)
    assert_same(loaded.state_dict(), saved.state_dict())
