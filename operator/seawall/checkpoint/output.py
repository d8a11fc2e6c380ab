"""The files that a script leaves in `job.output_dir`: to the store, and back."""

import asyncio
import os
import secrets
from collections.abc import Mapping
from pathlib import Path

from seawall.checkpoint import uri
from seawall.checkpoint.catalog import FILES_AT_ONCE
from seawall.checkpoint.concurrency import each
from seawall.checkpoint.directory import is_partial
from seawall.checkpoint.store import Store, StoreError, open_store


def list_files(directory: Path) -> tuple[dict[str, Path], list[str]]:
    """The regular files below `directory` by relative name, links followed, and the names left out."""
    files: dict[str, Path] = {}
    left_out: list[str] = []

    def visit(path: Path, above: frozenset[Path]) -> None:
        name = str(path.relative_to(directory))
        if not name.isprintable() or not os.access(path, os.R_OK) or path.resolve() in above:
            left_out.append(name)
        elif path.is_dir():
            for child in sorted(path.iterdir()):
                visit(child, above | {path.resolve()})
        elif path.is_file():
            files[name] = path
        else:
            left_out.append(name)

    if directory.is_dir():
        visit(directory, frozenset())
    return files, left_out


def download_output(
    output_uri: str, destination: Path, secret: Mapping[str, str], *, use_cloud_identity: bool = False
) -> list[Path]:
    """Copies everything below `output_uri` into `destination`, and returns the files written.

    A file appears whole or not at all. Raises ValueError for a bad URI, StoreError or OSError.
    """
    store = open_store(uri.parse(output_uri), secret, use_cloud_identity=use_cloud_identity)
    if store.uri.scheme == "file":
        path = Path("/", store.uri.path)
        if not path.exists() and (path.parent.parent / "owners").is_dir():
            return []  # the job wrote no output
    return asyncio.run(_download(store, destination))


async def _download(store: Store, destination: Path) -> list[Path]:
    async def download(key: str) -> Path:
        if key.startswith("/") or ".." in key.split("/"):
            raise StoreError(f"{store.uri} holds the name {key!r}, which leads out of {destination}")
        path = destination / key
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = path.with_name(f".{secrets.token_hex(8)}.partial")
        try:
            with partial.open("xb") as file:
                await store.stream(key, file.write)
            return partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)

    names = sorted(key for key in await store.sizes("") if not is_partial(key))
    return await each(names, download, at_once=FILES_AT_ONCE)
