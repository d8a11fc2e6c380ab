"""`from seawall.lightning import Trainer`, in place of `lightning.Trainer`."""

from seawall.training.frameworks.lightning import Trainer

__all__ = ["Trainer"]
