"""What ten times the parameters, entries or jobs cost: `python -m benchmarks.growth`."""
