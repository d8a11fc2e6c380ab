"""Adapters for frameworks that run the training loop themselves."""
