"""A trainer container's entry point, once injected: `python DIR/agent/run.py -- COMMAND...`.

It must parse under any Python 3, so that an image that is too old gets the message below.
"""

import sys
from pathlib import Path

if __name__ == "__main__":
    if sys.version_info < (3, 11):  # noqa: UP036
        sys.exit("Seawall needs Python 3.11 or later in the trainer's image, which has " + sys.version)
    sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "lib"))
    from seawall.agent.main import main

    main()
