"""The model, data and optimizer that every contender trains."""

import socket
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils.data import TensorDataset

from benchmarks.scripts.terms import BATCH_SIZE, LAYERS, LOOPBACK

SAMPLES = BATCH_SIZE * 10


class Workload:
    def __init__(self, width: int, shard: Callable[[nn.Sequential], None] = lambda _: None) -> None:
        torch.manual_seed(0)
        # Adam's moments decay into denormals, which would slow whichever contender has run longest.
        torch.set_flush_denormal(True)
        # With ReLU or a higher rate, rounding errors grow until they hide whether two runs trained alike.
        layers = (layer for _ in range(LAYERS) for layer in (nn.Tanh(), nn.Linear(width, width)))
        self.model = nn.Sequential(*list(layers)[1:])
        shard(self.model)
        self.optimizer = torch.optim.Adam(self.model.parameters(), lr=1e-5)
        self.dataset = TensorDataset(torch.randn(SAMPLES, width), torch.randn(SAMPLES, width))

    def share(self, step: int, rank: int, size: int) -> list[Tensor]:
        """Steps count from 1, and go through the dataset in order."""
        start = (step - 1) * BATCH_SIZE % SAMPLES
        rows = torch.arange(start, start + BATCH_SIZE).tensor_split(size)[rank]
        return [tensor.index_select(0, rows) for tensor in self.dataset.tensors]

    def loss(self, batch: Sequence[Tensor], wrapper: nn.Module | None = None) -> Tensor:
        inputs, targets = batch
        return nn.functional.mse_loss((wrapper or self.model)(inputs), targets)

    def weights(self) -> Tensor:
        """Under FSDP2 this is a collective."""
        parameters = (each.detach() for each in self.model.parameters())
        return torch.cat([(p if type(p) is Tensor else p.full_tensor()).flatten() for p in parameters])

    def export(self, file: str) -> None:
        torch.save(self.weights(), file)

    def allocate_moments(self) -> None:
        """Gives Adam its state before the first step, so that a copy can be loaded into it in place."""
        for parameter in self.model.parameters():
            parameter.grad = torch.zeros_like(parameter)
        self.optimizer.step()
        self.optimizer.zero_grad()
        for state in self.optimizer.state.values():
            state["step"].zero_()

    def state_dict(self) -> dict[str, Any]:
        return {"model": self.model.state_dict(), "optimizer": self.optimizer.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.model.load_state_dict(state["model"])
        self.optimizer.load_state_dict(state["optimizer"])


class FlatGradient:
    """One bucket for the whole model, filled with the one copy that DDP makes too."""

    def __init__(self, model: nn.Module) -> None:
        self._parameters = list(model.parameters())
        self._flat = torch.zeros(sum(each.numel() for each in self._parameters))
        self._views = self._flat.split([each.numel() for each in self._parameters])

    def gather(self) -> Tensor:
        """Afterwards every `.grad` is a view of the result."""
        for parameter, view in zip(self._parameters, self._views, strict=True):
            assert parameter.grad is not None
            parameter.grad = view.view_as(parameter).copy_(parameter.grad)
        return self._flat


def loopback_store(port: int = 0) -> dist.TCPStore:
    """Left to itself, a TCPStore listens on every address."""
    listener = socket.create_server((LOOPBACK, port))
    port = listener.getsockname()[1]
    return dist.TCPStore(
        LOOPBACK, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
    )
