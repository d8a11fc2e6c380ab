"""`from seawall.huggingface import Trainer, TrainingArguments`, in place of those of `transformers`."""

from seawall.training.frameworks.huggingface import Trainer, TrainingArguments

__all__ = ["Trainer", "TrainingArguments"]
