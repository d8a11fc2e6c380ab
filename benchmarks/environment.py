"""The peers' own Python environment, and the variables that every contender runs with."""

import subprocess
import sysconfig
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
PINS = ROOT / "benchmarks" / "peers.txt"
PEERS = ROOT / ".venv-peers"

VARIABLES = {
    "OMP_NUM_THREADS": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "TORCHFT_USE_OTEL": "false",
    "RUST_LOG": "warn",
}


def peers_python() -> Path:
    """Installs the peers if their pins have changed. They share the project's torch."""
    python, stamp = PEERS / "bin" / "python", PEERS / PINS.name
    if not stamp.exists() or stamp.read_text() != PINS.read_text():
        print(f"Installing the peers into {PEERS.name}", flush=True)
        venv.create(PEERS, clear=True, symlinks=True, with_pip=True)
        packages = sysconfig.get_path("purelib", "venv", {"base": str(PEERS)})
        Path(packages, "project.pth").write_text(sysconfig.get_path("purelib") + "\n")
        subprocess.run([python, "-m", "pip", "install", "--quiet", "--requirement", PINS], check=True)
        stamp.write_text(PINS.read_text())
    return python
