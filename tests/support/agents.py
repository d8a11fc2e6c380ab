"""Forks real agents from one process that has imported them, since imports are most of a short test's cost.

The server reads a line of JSON for each request on its stdin, a socket, and ends when that closes.
"""

import functools
import gc
import json
import os
import signal
import socket
import subprocess
import sys
import threading
import time

_asking = threading.Lock()


@functools.cache
def _server(directory, env):
    ours, theirs = socket.socketpair()
    with theirs:
        process = subprocess.Popen(
            [sys.executable, "-m", __name__], stdin=theirs, cwd=directory, env=dict(env)
        )
    return process, ours.makefile("rw")


class ForkedAgent:
    """It has as much of `Popen` as the tests need. The interpreter's own settings come from `base_env`."""

    def __init__(self, command, *, directory, base_env, env, log):
        self.returncode = None
        with _asking:
            self._stream = _server(directory, tuple(base_env.items()))[1]
            self.pid = self._ask(command=list(map(str, command)), env=env, log=str(log))

    def _ask(self, **request):
        print(json.dumps(request), file=self._stream, flush=True)
        return json.loads(self._stream.readline())

    def poll(self):
        with _asking:
            if self.returncode is None:
                self.returncode = self._ask(pid=self.pid)
        return self.returncode

    def wait(self):
        while self.poll() is None:
            time.sleep(0.005)
        return self.returncode

    def terminate(self):
        if self.poll() is None:
            os.kill(self.pid, signal.SIGTERM)


def _serve():
    """Returns only in a child, with its request."""
    for line in sys.stdin:
        request = json.loads(line)
        if "pid" in request:
            pid, status = os.waitpid(request["pid"], os.WNOHANG)
            answer = os.waitstatus_to_exitcode(status) if pid else None
        elif not (answer := os.fork()):
            return request
        os.write(0, json.dumps(answer).encode() + b"\n")
    sys.exit()


if __name__ == "__main__":
    from seawall.agent.main import main

    gc.freeze()  # Each child's collector would copy the pages that it visits.
    request = _serve()
    log = os.open(request["log"], os.O_WRONLY | os.O_APPEND)
    for target, source in enumerate((os.open(os.devnull, os.O_RDONLY), log, log)):
        os.dup2(source, target)
    os.environ.update(request["env"])
    sys.argv[1:] = ["--", *request["command"]]
    main()
