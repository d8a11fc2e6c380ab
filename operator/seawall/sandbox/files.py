"""Directories that pods write to: their size, and their removal."""

import contextlib
import os
import shutil
import stat
from pathlib import Path


def remove_tree(root: Path) -> None:
    """Also removes what a pod made read-only, and never follows a link."""
    shutil.rmtree(root, ignore_errors=True)
    if root.is_dir() and not root.is_symlink():
        _unlock(root)
        shutil.rmtree(root, ignore_errors=True)


def _unlock(directory: Path) -> None:
    with contextlib.suppress(OSError):
        directory.chmod(stat.S_IRWXU)
        for entry in directory.iterdir():
            if entry.is_dir() and not entry.is_symlink():
                _unlock(entry)


def allocated_bytes(root: Path) -> int:
    """The space that the files take, counting a hard link once and a hole not at all."""
    sizes: dict[int, int] = {}
    pending = [str(root)]
    while pending:
        with contextlib.suppress(OSError), os.scandir(pending.pop()) as entries:
            for entry in entries:
                if entry.is_dir(follow_symlinks=False):
                    pending.append(entry.path)
                    continue
                with contextlib.suppress(FileNotFoundError):
                    sizes[entry.inode()] = entry.stat(follow_symlinks=False).st_blocks * 512
    return sum(sizes.values())
