"""Keeps the job's secrets out of what leaves the pod: its stored log, and its reports of failures."""

import contextlib
from collections.abc import Mapping
from dataclasses import replace

from seawall.checkpoint import logs
from seawall.protocol.control import Exit


class Redactor:
    def __init__(self, secret: Mapping[str, str], variables: Mapping[str, str]) -> None:
        """`secret` is the store's, and may change. `variables` are the trainer's secret ones."""
        self._secret = secret
        self._known = logs.secrets_in(variables)  # Keys that have been rotated out stay in here.

    def secrets(self) -> set[bytes]:
        with contextlib.suppress(OSError, KeyError):  # The kubelet may be replacing the Secret's files.
            self._known = self._known | logs.secrets_in(self._secret)
        return self._known

    def text(self, text: str) -> str:
        return logs.redact(text.encode(errors="replace"), self.secrets()).decode()

    def exit(self, exit: Exit | None) -> Exit | None:
        return exit and replace(exit, message=self.text(exit.message), evidence=self.text(exit.evidence))
