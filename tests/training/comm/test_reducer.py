"""What the buckets hold when they leave, and when that is."""

import random

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from seawall.training.comm import buckets, reducer
from seawall.training.comm.reducer import GradientReducer


@pytest.fixture(autouse=True)
def small_buckets(monkeypatch):
    """Three vectors make a chunk, two chunks a bucket, and a matrix is alone."""
    monkeypatch.setattr(reducer, "CPU_CHUNK_BYTES", 3 * 128)
    for name in ("BUCKET_BYTES", "FIRST_BUCKET_BYTES", "CPU_ALONE_BYTES"):
        monkeypatch.setattr(buckets, name, 6 * 128)


def vectors(count):
    return [nn.Parameter(torch.randn(16, dtype=torch.float64)) for _ in range(count)]


def loss_of(weights):
    value = torch.ones(16, dtype=torch.float64)
    for weight in weights:
        value = (weight @ value if weight.dim() == 2 else value + weight).tanh()
    return value.sum() * torch.ones((), requires_grad=True)


def attempt(summing, *passes):
    """A second rank has the same gradient. Returns how many buckets left during backward."""
    sent = []
    summing.begin(lambda flat: sent.append(flat.mul_(2)), lambda: None)
    for each in passes:
        if each is passes[-1]:
            summing.expect_last_pass()
        each().backward()
    early = len(sent)
    summing.flush()
    summing.end(completed=True)
    if summing.late:
        summing.wait_longer()
    else:
        summing.publish(summing.used, 0.5)
    return early


@pytest.mark.parametrize("seed", range(20))
def test_the_sum_is_the_plain_gradient_in_any_order_and_with_any_parameters_left_out(seed):
    chance = random.Random(seed)
    torch.manual_seed(seed)
    weights = [*vectors(20), *(nn.Parameter(torch.randn(16, 16, dtype=torch.float64)) for _ in range(2))]
    chance.shuffle(weights)
    summing, retries = GradientReducer(weights), 0
    for _ in range(8):
        order = chance.sample(weights, len(weights)) if seed % 2 else weights
        share = chance.choice([0.2, 0.9, 1])
        uses = [[each for each in order if chance.random() < share] for _ in range(chance.randrange(4))]
        passes = [lambda used=used: loss_of(used) for used in uses]
        attempt(summing, *passes)
        if summing.late:
            retries += 1
            attempt(summing, *passes)
        total = sum((each() for each in passes), loss_of([]))
        for weight, plain in zip(
            weights, torch.autograd.grad(total, weights, allow_unused=True), strict=True
        ):
            torch.testing.assert_close(weight.grad, plain, rtol=0, atol=1e-12)
    assert retries <= seed % 2


@pytest.mark.parametrize("unused", [23, 21, 18, 14])
def test_a_parameter_that_a_step_leaves_out_does_not_hold_back_the_buckets(unused):
    weights = vectors(24)
    summing, others = GradientReducer(weights), weights[:unused] + weights[unused + 1 :]
    assert [attempt(summing, lambda: loss_of(each)) for each in (weights, others, others)] == [4] * 3  # noqa: B023
    assert (summing.late, weights[unused].grad) == (False, None)


def test_reentrant_checkpoints_overlap_unless_they_share_a_weight():
    weights = vectors(24)
    summing, start = GradientReducer(weights), torch.ones((), dtype=torch.float64, requires_grad=True)

    def in_parts(*parts):
        return sum(checkpoint(lambda x, p=p: x * loss_of(p), start, use_reentrant=True) for p in parts)

    assert (attempt(summing, lambda: in_parts(weights[:10], weights[10:])), summing.late) == (4, False)
    outcomes = [(attempt(summing, lambda: in_parts(weights, weights)), summing.late) for _ in range(3)]
    assert outcomes == [(4, True), (4, True), (0, False)]


@pytest.mark.parametrize("flags", [b"", b"\0", b"\1\0\0", b"\0\1\1" * 3000])
def test_flags_and_bits(flags):
    assert buckets.to_bits(flags) == sum(flag << number for number, flag in enumerate(flags))
    assert buckets.to_flags(buckets.to_bits(flags + b"\1"), len(flags)) == flags
