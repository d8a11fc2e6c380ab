"""Checkpoints in an object store: manifests, ownership and retention. Imports no torch."""
