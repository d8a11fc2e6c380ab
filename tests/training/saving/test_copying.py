"""Copying by address must give what `copy_` gives, whatever the tensors' layout."""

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
