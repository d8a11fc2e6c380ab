"""Named points of the protocol at which a test can make its process die, freeze or fail."""

from collections.abc import Callable

listeners: list[Callable[[str], None]] = []


def reach(name: str) -> None:
    for listener in listeners:
        listener(name)
