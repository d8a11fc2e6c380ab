"""The training scripts that are measured. Only `elastic` imports Seawall."""
