"""What a checkpoint consists of, and the self-checking JSON that says so (docs/checkpoint-format.md)."""

import hashlib
import json
import math
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

from seawall.checkpoint.format import keys
from seawall.checkpoint.format.geometry import Sharding
from seawall.checkpoint.format.keys import CheckpointId
from seawall.checkpoint.format.tensorfile import DTYPES, TensorInfo
from seawall.checkpoint.garbage import collection_paused
from seawall.protocol import wire
from seawall.protocol.snapshots import DataPosition

FORMAT = 2  # Format 1 is format 2 without `shards` and `stages`.
MAX_BYTES = 256 << 20  # Every trainer parses the whole manifest, into several times its size.
MAX_DIMENSIONS = 64

T = TypeVar("T")

_SEAL_BYTES = len(b'{"sha256":"",') + 64
_LAST_SECOND = 10**11  # This is still within the range of a date.
_INT64 = range(2**63)
_MOST_SHARES = 1 << 20  # The largest job has that many processes.


class Damaged(Exception):
    """A checkpoint, or one of its files, is not as it was written."""


class NewerFormat(Exception):
    """A later release of Seawall wrote this."""


@dataclass(frozen=True)
class Chunk:
    """A box cut from a tensor, stored in row-major order."""

    tensor: str
    offsets: tuple[int, ...]
    sizes: tuple[int, ...]
    start: int  # This counts bytes from the start of its file.


@dataclass(frozen=True)
class DataFile:
    share: int
    number: int  # Files are numbered within their share.
    size_bytes: int
    frozen: bool  # It holds only parameters that take no gradient, so the next save may find it unchanged.
    chunks: tuple[Chunk, ...]
    checksum: str = ""
    key: str = ""  # It is empty while the file is only in memory.
    sharded: bool = False  # Its share's index lists it, and the manifest does not.


@dataclass(frozen=True)
class Shards:
    """Where the sharded tensors are. Each share that has a part of any has an index of its own."""

    shares: int
    saved_as: str = ""  # The indexes lie under this checkpoint's name. It is empty for a memory snapshot.
    size_bytes: int = 0  # of the data files
    own_bytes: int = 0  # of the indexes and data files that lie under its own name
    frozen_from: tuple[str, ...] = ()  # The frozen files under these names must be kept with it.


@dataclass(frozen=True)
class Contents:
    position: DataPosition
    state: Any  # This is the codec's tree, whose indices refer to `tensors`.
    tensors: tuple[TensorInfo, ...]
    files: tuple[DataFile, ...]  # In a manifest, these hold the tensors that have no sharding.
    shardings: tuple[Sharding, ...] = ()
    shards: Shards | None = None

    @property
    def size_bytes(self) -> int:
        return sum(file.size_bytes for file in self.files) + (self.shards.size_bytes if self.shards else 0)


@dataclass(frozen=True)
class ShardIndex:
    """Lists the files in which one share keeps its parts of the sharded tensors."""

    files: tuple[DataFile, ...]


@dataclass(frozen=True)
class Manifest:
    id: CheckpointId
    job: str  # This is written `namespace/name`.
    job_uid: str
    committed_at: float  # This counts seconds since 1970.
    upload_seconds: float
    contents: Contents


@collection_paused()
def seal(document: object) -> bytes:
    """Returns JSON whose first member is the SHA-256 of all that follows it.

    Raises Damaged rather than make what `unseal` would refuse.
    """
    rest = wire.to_json({"format": FORMAT, **vars(document)}).encode()[1:]
    if (size_bytes := _SEAL_BYTES + len(rest)) > MAX_BYTES:
        raise Damaged(
            f"its manifest would have {size_bytes:,} bytes, and the limit is {MAX_BYTES:,}. Keep long "
            "lists in job.state as tensors"
        )
    return _seal_for(rest) + rest


@collection_paused()
def unseal(kind: type[T], data: bytes, key: str) -> T:
    """Raises Damaged or NewerFormat."""
    if len(data) > MAX_BYTES:
        raise Damaged(f"{key} has {len(data):,} bytes, and the limit is {MAX_BYTES:,}")
    try:
        plain = json.loads(data)
        version = plain["format"]
    except (ValueError, TypeError, KeyError, RecursionError):
        raise Damaged(f"{key} is cut short or is not Seawall's JSON") from None
    if isinstance(version, int) and version > FORMAT:
        raise NewerFormat(
            f"{key} has checkpoint format {version}, and this release of Seawall reads up to format "
            f"{FORMAT}. Upgrade Seawall, or use another checkpoint URI."
        )
    if data[:_SEAL_BYTES] != _seal_for(data[_SEAL_BYTES:]):
        raise Damaged(f"{key} does not match its checksum")
    try:
        return wire.from_plain(kind, plain)
    except wire.ProtocolError as error:
        raise Damaged(f"{key} is {error}") from None


@collection_paused()
def parse_manifest(data: bytes, checkpoint: CheckpointId) -> Manifest:
    """Raises Damaged or NewerFormat."""
    key = keys.manifest(checkpoint)
    manifest = unseal(Manifest, data, key)
    if manifest.id != checkpoint:
        raise Damaged(f"{key} is the manifest of {manifest.id}")
    if not (0 <= manifest.committed_at < _LAST_SECOND and 0 <= manifest.upload_seconds < _LAST_SECOND):
        raise Damaged(f"{key} has a time that cannot be")
    for file in manifest.contents.files:
        if keys.parse_part(file.key) is None:
            raise Damaged(f"{key} refers to {file.key[:200]!r}, which is no data file")
    shards = manifest.contents.shards
    if shards and not (
        keys.parse_name(shards.saved_as) and 0 < shards.shares <= _MOST_SHARES and shards.size_bytes in _INT64
    ):
        raise Damaged(f"{key} does not say where its shards are")
    check_contents(manifest.contents)
    return manifest


def parse_index(data: bytes, key: str) -> tuple[DataFile, ...]:
    """Raises Damaged or NewerFormat."""
    files = unseal(ShardIndex, data, key).files
    for file in files:
        if keys.parse_shard(file.key) is None:
            raise Damaged(f"{key} refers to {file.key[:200]!r}, which is no data file")
    return files


def data_bytes(file: DataFile) -> int:
    """Returns the size of a file without its header."""
    return file.size_bytes - min((chunk.start for chunk in file.chunks), default=file.size_bytes)


def check_contents(contents: Contents) -> None:
    """Raises Damaged unless the chunks lie within their files and tensors, and add up to the tensors.

    The chunks of sharded tensors are checked by whoever reads their indexes.
    """
    tensors = {tensor.name: tensor for tensor in contents.tensors}
    if len(tensors) < len(contents.tensors):
        raise Damaged("two tensors have one name")
    for sharding in contents.shardings:
        _check_sharding(sharding, contents.shards.shares if contents.shards else 0)
    for each in contents.tensors:
        _check_tensor(each)
        if each.sharding is not None and not (
            0 <= each.sharding < len(contents.shardings)
            and all(cut.dim < len(each.shape) for cut in contents.shardings[each.sharding].cuts)
        ):
            raise Damaged(f"{each.name!r} is sharded in a way that cannot be")
    elements = count_elements(tensors, contents.files)
    for tensor in contents.tensors:
        if elements[tensor.name] != (math.prod(tensor.shape) if tensor.sharding is None else 0):
            raise Damaged(f"its chunks do not add up to {tensor.name!r}")


def count_elements(tensors: Mapping[str, TensorInfo], files: Iterable[DataFile]) -> Counter[str]:
    """Returns how much of each tensor the files hold. Raises Damaged if a chunk is out of place."""
    elements: Counter[str] = Counter()
    corners = set()
    for file in files:
        if file.size_bytes not in _INT64:
            raise Damaged("a file has a size that cannot be")
        for chunk in file.chunks:
            tensor = tensors.get(chunk.tensor)
            if tensor is None or not _fits(chunk, tensor, file) or (chunk.tensor, chunk.offsets) in corners:
                raise Damaged(f"a chunk of {chunk.tensor!r} is out of place")
            corners.add((chunk.tensor, chunk.offsets))
            elements[chunk.tensor] += math.prod(chunk.sizes)
    return elements


def _check_sharding(sharding: Sharding, shares: int) -> None:
    cuts, listed = sharding.cuts, sharding.shares
    if not (
        len(cuts) <= MAX_DIMENSIONS
        and all(cut.dim >= 0 and 0 < cut.parts <= _MOST_SHARES and cut.stride >= 0 for cut in cuts)
        and math.prod(cut.parts for cut in cuts) <= _MOST_SHARES**2
        and all(0 <= share < shares for share in (sharding.first, *listed))
        and sharding.places <= (len(listed) or shares - sharding.first)
    ):
        raise Damaged("it has a sharding that cannot be")


def _check_tensor(tensor: TensorInfo) -> None:
    if tensor.dtype not in DTYPES:
        raise Damaged(f"{tensor.name!r} has an unknown type")
    if len(tensor.shape) > MAX_DIMENSIONS:
        raise Damaged(f"{tensor.name!r} has over {MAX_DIMENSIONS} dimensions")
    if any(size not in _INT64 for size in tensor.shape):
        raise Damaged(f"{tensor.name!r} has a shape that cannot be")


def _fits(chunk: Chunk, tensor: TensorInfo, file: DataFile) -> bool:
    # The product comes last: only sizes within a checked shape are sure to multiply quickly.
    return (
        len(chunk.offsets) == len(chunk.sizes) == len(tensor.shape)
        and all(
            0 <= offset < offset + size <= whole
            for offset, size, whole in zip(chunk.offsets, chunk.sizes, tensor.shape, strict=True)
        )
        and 0 <= chunk.start <= file.size_bytes - math.prod(chunk.sizes) * DTYPES[tensor.dtype].size_bytes
    )


def _seal_for(rest: bytes) -> bytes:
    return b'{"sha256":"%s",' % hashlib.sha256(rest).hexdigest().encode()
