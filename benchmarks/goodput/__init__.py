"""Goodput under constant failure, beside torchft's and torchrun's: `python -m benchmarks.goodput`."""
