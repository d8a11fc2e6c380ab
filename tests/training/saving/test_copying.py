"""Copying by address must give what `copy_` gives, whatever the tensors' layout."""

import math
import random

import pytest
import torch

from seawall.training.saving.snapshots.copying import copy_all


@pytest.mark.parametrize("threads", [1, 4])
def test_every_layout_is_copied_by_value(threads):
    grid = torch.arange(300 * 400, dtype=torch.float32).reshape(300, 400)
    sources = [
        *(torch.full((1 << 20,), number, dtype=torch.int32) for number in range(13)),
        grid[100:],
        grid.T,
        grid[:, :200],
        grid[0].expand(300, 400),
        grid._neg_view(),
        torch.complex(grid, grid).conj(),
        torch.nn.Parameter(grid, requires_grad=False),
        grid[0, :3],
        torch.empty(0, 2),
    ]
    pairs = [(torch.zeros(source.shape, dtype=source.dtype), source) for source in sources]
    frame = torch.zeros(300, 500)
    pairs.append((frame[:, :400], grid))
    copy_all(iter(pairs), threads=threads)
    assert [torch.equal(target, source) for target, source in pairs] == [True] * len(pairs)
    assert not frame[:, 400:].any()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_one_value_that_is_not_finite_is_seen_wherever_it_is_watched(dtype):
    chance = random.Random(0)
    sources = [torch.ones(shape, dtype=dtype) for shape in ((), (7,), (300_001,), (700, 900), (900, 700))]
    sources[-1] = sources[-1].T
    pairs = [(torch.zeros(source.shape, dtype=dtype), source) for source in sources]
    everything = set(range(len(pairs)))
    assert copy_all(pairs, threads=2, watched=everything)
    assert all(torch.equal(*pair) for pair in pairs)
    for index, source in enumerate(sources):
        somewhere = tuple(map(chance.randrange, source.shape))
        places = (0,) * source.ndim, (-1,) * source.ndim, somewhere
        for place, value in zip(places, (math.inf, math.nan, -math.inf), strict=True):
            source[place] = value
            assert not copy_all(pairs, threads=2, watched={index})
            assert copy_all(pairs, threads=2, watched=everything - {index})
            source[place] = 1
