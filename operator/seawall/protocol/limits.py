"""Limits that the operator and the agent both enforce (docs/limits.md)."""

MAX_PROCESSES = 256  # in one pod
MAX_URI_CHARACTERS = 1024
