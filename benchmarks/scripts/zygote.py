"""Imports modules once, and forks a script for each line of JSON: `zygote MODULE...`.

It saves the harness an import of torch for each peer's process. Start it by its path, and keep runpy out:
torchrun inspects its stack at every turn of a rendezvous, and runpy's frames make that many times slower.
"""

import gc
import importlib
import json
import os
import signal
import sys


def main() -> None:
    for name in sys.argv[1:]:
        importlib.import_module(name)
    gc.freeze()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    for line in sys.stdin:
        if pid := os.fork():
            print(pid, flush=True)
            continue
        os.dup2(2, 1)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        script, arguments, variables = json.loads(line)
        os.environ.update(variables)
        importlib.import_module(f"benchmarks.scripts.{script}").main(*arguments)
        return
    os.killpg(0, signal.SIGKILL)  # the harness is gone, and this process leads a group of its own


if __name__ == "__main__":
    main()
