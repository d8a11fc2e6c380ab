"""The real fork server, whose children skip the static destructors of the C++ libraries that it has loaded.

Taking torch's table of operators apart is a third of a short trainer's CPU time. Python still ends in full.
The pods of a sandbox that have their own server, the long chaos runs and jobs on a GPU skip nothing.
"""

import ctypes
import os

from seawall.training.runtime import forkserver

libc = ctypes.CDLL(None)
# Handlers run newest first, and `on_exit` passes them the status.
os.register_at_fork(after_in_child=lambda: libc.on_exit(libc._exit, None))
forkserver.main()
