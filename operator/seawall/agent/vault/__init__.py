"""The agent's side of checkpoints: snapshots in shared memory, their mirrors, and all store traffic."""

from seawall.agent.vault.vault import Vault

__all__ = ["Vault"]
