"""torchft's coordinator: `lighthouse PORT`."""

import signal
import sys

from torchft.coordination import LighthouseServer

from benchmarks.scripts.terms import LOOPBACK, TORCHFT_LIGHTHOUSE

if __name__ == "__main__":
    server = LighthouseServer(bind=f"{LOOPBACK}:{sys.argv[1]}", **TORCHFT_LIGHTHOUSE)
    signal.pause()
