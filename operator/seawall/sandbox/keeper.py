"""Takes a sandbox down when the program that owns it dies without doing so. Arguments: directory, pid."""

import sys
import time
from pathlib import Path

from seawall.sandbox import lifecycle, processes
from seawall.sandbox.layout import Layout


def outlive(pid: int) -> None:
    owner = current = processes.inspect(pid)
    while owner and current and current.started == owner.started and not current.exited:
        time.sleep(1)
        current = processes.inspect(pid)


if __name__ == "__main__":
    outlive(int(sys.argv[2]))
    lifecycle.down(Layout(Path(sys.argv[1])))
