"""PID 1 of a worker pod: supervises trainers and moves their snapshots. Imports no torch."""
