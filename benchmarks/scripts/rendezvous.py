"""torchrun's rendezvous store, kept outside the job so that any node can be lost: `rendezvous PORT`."""

import signal

from benchmarks.scripts.workload import loopback_store


def main(port: str) -> None:
    _store = loopback_store(int(port))
    signal.pause()
