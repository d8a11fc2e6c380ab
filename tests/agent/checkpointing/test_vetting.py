"""The copy of a save finds weights that are not finite, before the agent hears of them."""

import math

import pytest
import torch
from torch import nn

from seawall.training.errors import Diverged
from tests.agent.checkpointing.pods import commit, restored_step, save, save_share, state_at, tracking


def verdicts(pod, tracked, shares):
    found = []
    for share in (None, *range(shares)):
        save_share(pod, tracked, share, shares, durable=False, vet=found.append)
    return found[1:] if found[0] else None


@pytest.mark.parametrize("shares", [1, 3])
def test_the_share_that_copies_a_bad_weight_is_not_sure(new_pod, shares):
    pod, tracked = new_pod(None), state_at(1)
    loose = nn.Parameter(torch.ones(3))
    tracked.add("optimizer", torch.optim.SGD([loose], lr=0.1))
    tracked.state["best"] = torch.tensor(math.inf)
    assert verdicts(pod, tracked, shares) == [True] * shares
    for parameter in tracked.parameters():
        for place in (0, -1):
            parameter.detach().view(-1)[place] = math.nan
            assert verdicts(pod, tracked, shares).count(False) == 1
            parameter.detach().view(-1)[place] = 1


def test_a_frozen_weight_is_watched_once_it_trains(new_pod):
    pod, tracked = new_pod(None), state_at(1, frozen=True)
    bias = tracked.objects["model"][0].bias.fill_(math.inf)
    assert verdicts(pod, tracked, 1) == [True]
    bias.requires_grad_()
    assert verdicts(pod, tracked, 1) == [False]


def test_no_share_is_sure_of_a_weight_that_is_saved_in_another_form(new_pod):
    model = nn.Linear(2, 2)
    model.register_state_dict_post_hook(lambda _, state, *__: state.update(bias=state["bias"].int()))
    assert verdicts(new_pod(None), tracking(model=model), 2) == [False, False]


def test_a_vetoed_copy_is_in_neither_memory_nor_the_store(new_pod):
    def veto(sure):
        assert not sure
        raise Diverged("The weights are not finite.")

    pod, poisoned = new_pod(), state_at(2)
    commit([pod], 1)
    poisoned.objects["model"][1].weight.detach()[5, 5] = math.nan
    with pytest.raises(Diverged):
        save([pod], poisoned, 2, vet=veto)
    pod.drain()
    assert (restored_step(pod), restored_step(new_pod())) == (1, 1)
