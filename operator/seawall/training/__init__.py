"""The library that runs in the trainer, and the only package that imports torch."""
