"""How workers agree on one model: the strategies for `job.steps(sync=...)`."""
