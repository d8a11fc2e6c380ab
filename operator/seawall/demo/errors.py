"""The demo's one exception."""


class DemoError(Exception):
    """The demo cannot go on. The message says what it was waiting for, or what went wrong."""
