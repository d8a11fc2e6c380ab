"""What the harness and the script agree on."""

LAYERS = 6
WIDTH = 512
VOCABULARY = 1024
SEQUENCE = 512
BATCH_SIZE = 48
TIMED_STEPS = 10
SAVE_SECONDS = 1.0
