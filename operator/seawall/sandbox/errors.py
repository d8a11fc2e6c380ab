"""The one error that the sandbox shows to its user."""


class SandboxError(Exception):
    """Says what went wrong and what to do about it."""
