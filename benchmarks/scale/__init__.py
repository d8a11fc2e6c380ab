"""The operator under many jobs and under one very large job: `python -m benchmarks.scale`."""
