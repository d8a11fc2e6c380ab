"""What leaves for the other replicas during backward is the gradient that the pass ends with."""

import types

import pytest
import torch

from seawall.training.comm import buckets
from seawall.training.comm.shard_reducer import ShardReducer


def attempt(reducer, after_backward):
    """Returns whether a bucket left during backward, and whether the attempt has to be made again."""
    (weight,), sent = reducer.parameters, []
    weight.grad = None
    reducer.begin(types.SimpleNamespace(all_reduce=lambda flat: sent.append(flat.mul_(2))))
    reducer.expect_last_pass()
    weight.sum().backward()
    early = bool(sent)
    after_backward(weight)
    reducer.flush()
    reducer.end(completed=True)
    return early, reducer.late


def new_reducer(device="cpu"):
    return ShardReducer([torch.nn.Parameter(torch.ones(3))], (), torch.device(device))


def test_buckets_leave_during_backward_from_the_second_step_on():
    reducer = new_reducer()
    assert [attempt(reducer, lambda _: None) for _ in range(3)] == [(False, False), *[(True, False)] * 2]


@pytest.mark.parametrize(
    "write",
    [lambda weight: weight.grad.add_(2), lambda weight: setattr(weight, "grad", weight.grad + 2)],
    ids=["in place", "replaced"],
)
def test_a_gradient_that_the_script_writes_after_backward_is_summed_as_it_ends(write):
    reducer = new_reducer()
    assert [attempt(reducer, write) for _ in range(3)] == [(False, False), (True, True), (False, False)]
    reducer.publish(1, 1)
    assert reducer.parameters[0].grad.tolist() == [6, 6, 6]


def test_a_gradient_that_is_offloaded_to_the_host_leaves_only_after_backward():
    reducer = new_reducer("meta")
    assert [attempt(reducer, lambda _: None) for _ in range(2)] == [(False, False)] * 2


def chain_of_four(reducer, *, without=None):
    """Returns how many buckets left during backward, and how many elements in all."""
    sent, product = [], torch.ones(3)
    buckets.clear_gradients(reducer.parameters)
    reducer.begin(types.SimpleNamespace(all_reduce=lambda flat: sent.append(len(flat))))
    reducer.expect_last_pass()
    for index, weight in enumerate(reducer.parameters[:4]):
        product = product if index == without else product * weight
    product.sum().backward()
    early = len(sent)
    reducer.flush()
    reducer.end(completed=True)
    assert not reducer.late
    return early, sum(sent)


def test_a_parameter_that_a_step_leaves_out_does_not_hold_back_the_buckets(monkeypatch):
    monkeypatch.setattr(buckets, "CPU_ALONE_BYTES", 1)
    reducer = ShardReducer([torch.nn.Parameter(torch.ones(3)) for _ in range(4)], (), torch.device("cpu"))
    assert [chain_of_four(reducer, without=each)[0] for each in (None, None, 3, 2, None)] == [0, 4, 4, 4, 4]


def test_an_idle_parameter_is_not_sent_and_its_gradient_is_noticed(monkeypatch):
    monkeypatch.setattr(buckets, "CPU_ALONE_BYTES", 1)
    weights = [torch.nn.Parameter(torch.ones(3)) for _ in range(4)]
    reducer = ShardReducer(weights, (), torch.device("cpu"), {id(weights[1])})
    assert (chain_of_four(reducer, without=1)[1], reducer.woken) == (9, False)
    assert (chain_of_four(reducer)[1], reducer.woken) == (9, True)
