"""torchft's coordinator: `lighthouse PORT`."""

import signal

from torchft.coordination import LighthouseServer

from benchmarks.scripts.terms import LOOPBACK, TORCHFT_LIGHTHOUSE


def main(port: str) -> None:
    _server = LighthouseServer(bind=f"{LOOPBACK}:{port}", **TORCHFT_LIGHTHOUSE)
    signal.pause()
