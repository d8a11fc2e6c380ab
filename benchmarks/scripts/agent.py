"""What the `torchrun` command does: `agent FLAG... SCRIPT ARGUMENT...`."""

from torch.distributed import run


def main(*arguments: str) -> None:
    run.main(list(arguments))
