"""The names of the objects under a checkpoint URI. Whatever has another name is not Seawall's."""

import re
from dataclasses import dataclass

from seawall.checkpoint.stores.base import PARTIAL
from seawall.protocol.snapshots import SaveId

OWNERS = "owners"
MANIFESTS = "manifests"
RECEIPTS = "receipts"
DATA = "data"
SHARDS = "shards"
COMMITTED = "committed"
LATEST = f"{COMMITTED}/latest"  # It shows that there was a checkpoint, should every manifest go missing.

GROUP_SHARES = 64  # The shards of this many shares lie below one prefix, which one pod lists and prunes.

_NUMBER = "(0|[1-9][0-9]{0,18})"
_NAME = f"owner{_NUMBER}-roster{_NUMBER}-step{_NUMBER}-save{_NUMBER}"
_OWNER = re.compile(f"{OWNERS}/{_NUMBER}")
_MANIFEST = re.compile(rf"{MANIFESTS}/{_NAME}\.json")
_SHARD = re.compile(
    rf"{SHARDS}/[0-9]+/{_NAME}/share[0-9]+"
    rf"(?:-[0-9]+(?:-frozen)?\.safetensors|(?:-receipt[0-9]+)?\.json)(?:{PARTIAL})?"
)
_PARTS = (
    re.compile(rf"{DATA}/{_NAME}/share[0-9]+-[0-9]+\.safetensors(?:{PARTIAL})?"),
    re.compile(rf"{RECEIPTS}/{_NAME}/share[0-9]+\.json(?:{PARTIAL})?"),
    re.compile(rf"{MANIFESTS}/{_NAME}\.json{PARTIAL}"),
)


@dataclass(frozen=True, order=True)
class CheckpointId:
    """Names a checkpoint under a URI. A greater one is newer."""

    owner: int
    save: SaveId

    def __str__(self) -> str:
        return f"owner{self.owner}-{save_name(self.save)}"


def save_name(save: SaveId) -> str:
    return f"roster{save.roster}-step{save.step}-save{save.sequence}"


def owner(number: int) -> str:
    return f"{OWNERS}/{number}"


def output(owner: int) -> str:
    return f"output/{owner}"


def former_output(owner: int) -> str:
    """It is no longer than `output`, so every name that fits there fits here."""
    return f"former/{owner}"


def manifest(checkpoint: CheckpointId) -> str:
    return f"{MANIFESTS}/{checkpoint}.json"


def receipts(checkpoint: CheckpointId) -> str:
    return f"{RECEIPTS}/{checkpoint}"


def receipt(checkpoint: CheckpointId, share: int) -> str:
    return f"{receipts(checkpoint)}/share{share}.json"


def data(checkpoint: CheckpointId, share: int, number: int) -> str:
    return f"{DATA}/{checkpoint}/share{share}-{number}.safetensors"


def shard_group(group: int) -> str:
    return f"{SHARDS}/{group}"


def _shard_stem(checkpoint: CheckpointId | str, share: int, *, beside: int | None = None) -> str:
    group = (share if beside is None else beside) // GROUP_SHARES
    return f"{shard_group(group)}/{checkpoint}/share{share}"


def shard_file(checkpoint: CheckpointId, share: int, number: int, *, frozen: bool) -> str:
    return f"{_shard_stem(checkpoint, share)}-{number}{'-frozen' if frozen else ''}.safetensors"


def shard_index(checkpoint: CheckpointId | str, share: int) -> str:
    return f"{_shard_stem(checkpoint, share)}.json"


def lower_receipt(checkpoint: CheckpointId, first: int, level: int, share: int) -> str:
    """Names a receipt that is not at the top of its tree. It lies with the first share of its group."""
    return f"{_shard_stem(checkpoint, share, beside=first)}-receipt{level}.json"


def is_frozen_shard(key: str) -> bool:
    return key.endswith("-frozen.safetensors")


def is_shard_data(key: str) -> bool:
    """Says whether it is a data file or an index, and so neither a receipt nor a half-written file."""
    name = key.rpartition("/")[2]
    return parse_shard(key) is not None and "-receipt" not in name and not name.endswith(".partial")


def parse_shard(key: str) -> CheckpointId | None:
    """Returns the save that wrote `key`, if it is any of the objects below `SHARDS`."""
    return _checkpoint(_SHARD.fullmatch(key))


def parse_name(name: str) -> CheckpointId | None:
    return _checkpoint(re.fullmatch(_NAME, name))


def parse_owner(key: str) -> int | None:
    match = _OWNER.fullmatch(key)
    return int(match[1]) if match else None


def parse_manifest(key: str) -> CheckpointId | None:
    return _checkpoint(_MANIFEST.fullmatch(key))


def parse_part(key: str) -> CheckpointId | None:
    """Returns the save that wrote `key`, if it is a data file, a receipt or a half-written file."""
    return _checkpoint(next(filter(None, (pattern.fullmatch(key) for pattern in _PARTS)), None))


def _checkpoint(match: re.Match[str] | None) -> CheckpointId | None:
    if match is None:
        return None
    number, roster, step, sequence = map(int, match.groups())
    return CheckpointId(number, SaveId(roster, step, sequence))
