"""The trainer's side of checkpoints: from tracked tensors into shared memory, and back."""

from seawall.training.checkpoints.checkpoints import Checkpoints

__all__ = ["Checkpoints"]
