"""Imports modules once, and forks a script for each line of JSON: `zygote MODULE...`.

It saves the harness an import of torch for each peer's process. No start that is timed comes from here.
"""

import gc
import importlib
import json
import os
import runpy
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
        sys.argv, variables = json.loads(line)
        os.environ.update(variables)
        runpy.run_module(sys.argv[0], run_name="__main__")
        return
    os.killpg(0, signal.SIGKILL)  # the harness is gone, and this process leads a group of its own


if __name__ == "__main__":
    main()
