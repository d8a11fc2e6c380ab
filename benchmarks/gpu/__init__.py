"""The report on NCCL: the tests that need a GPU, and timings beside DDP."""
