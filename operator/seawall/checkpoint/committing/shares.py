"""Joins the shares of a save into one checkpoint.

A *stage* is a set of ranks that track the same keys. A job has one stage unless it is a pipeline. The first
share of each stage describes that stage's state, and the other shares bring only files.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from seawall.checkpoint.format.geometry import Sharding
from seawall.checkpoint.format.manifest import Contents, Damaged, Shards, check_contents
from seawall.checkpoint.format.tensorfile import TensorInfo
from seawall.checkpoint.garbage import collection_paused


@dataclass(frozen=True)
class Share:
    """One rank's part of a save."""

    share: int
    shares: int
    layout: str  # This digest of its tensors is equal in all shares of a stage.
    contents: Contents  # Only the first share of a stage fills in more than `position` and `files`.
    stage: int = 0  # This is the first share of its stage.

    def for_manifest(self) -> "Share | None":
        """Returns what the manifest needs of it. Of most shares of sharded state, that is nothing."""
        files = tuple(file for file in self.contents.files if not file.sharded)
        if not files and self.share != self.stage:
            return None
        return replace(self, contents=replace(self.contents, files=files))


def agreed_layouts(claims: Iterable[tuple[int, str, str]]) -> dict[str, str]:
    """Takes a share, its stage and its layout at a time, and returns each stage's. Raises Damaged."""
    layouts: dict[str, str] = {}
    for share, stage, layout in claims:
        if layouts.setdefault(stage, layout) != layout:
            raise Damaged(
                f"shares {stage} and {share} come from state with different tensors. Every rank must hold "
                "the same tracked state; keep what only the leader has in job.state"
            )
    return layouts


@collection_paused()
def combine(shares: Sequence[Share]) -> Contents:
    """Joins what `for_manifest` gives of a save's shares. Raises Damaged if they do not belong together."""
    ordered = sorted(shares, key=lambda share: share.share)
    stages = [share.contents for share in ordered if share.share == share.stage]
    if not ordered or ordered[0].share or not stages:
        raise Damaged("its first share is missing")
    contents = stages[0] if len(stages) == 1 else _join_stages(stages)
    files = tuple(file for share in ordered for file in share.contents.files)
    shards = Shards(ordered[0].shares) if contents.shardings else None
    contents = replace(contents, files=files, shards=shards)
    check_contents(contents)
    return contents


def _join_stages(stages: Sequence[Contents]) -> Contents:
    """Makes each module whole again. What else the stages saved is kept apart, for a load to choose from."""
    tensors: dict[str, tuple[int, TensorInfo]] = {}
    shardings: dict[Sharding, int] = {}
    trees = []
    for stage in stages:
        indices = []
        for tensor in stage.tensors:
            if tensor.sharding is not None:
                index = shardings.setdefault(stage.shardings[tensor.sharding], len(shardings))
                tensor = replace(tensor, sharding=index)
            indices.append(tensors.setdefault(tensor.name, (len(tensors), tensor))[0])
        trees.append(_renumbered(stage.state, indices))
    state = trees[0] | {"kinds": {}, "objects": {}, "stages": []}
    for tree in trees:
        modules = {name for name, kind in tree["kinds"].items() if kind == "Module"}
        for name, node in tree["objects"].items():
            state["kinds"].setdefault(name, tree["kinds"][name])
            before = state["objects"].setdefault(name, node)
            if name in modules and before is not node:
                state["objects"][name] = _united(before, node)
        others = {name: node for name, node in tree["objects"].items() if name not in modules}
        keys = {name: [key for key, _ in tree["objects"][name]["items"]] for name in sorted(modules)}
        own = {key: value for key, value in tree.items() if key not in ("kinds", "job.state")}
        state["stages"].append(own | {"objects": others, "keys": keys})
    joined = tuple(tensor for _, tensor in tensors.values())
    return replace(stages[0], state=state, tensors=joined, shardings=tuple(shardings))


def _united(first: Mapping[str, Any], second: Mapping[str, Any]) -> dict[str, Any]:
    """Of a key that both modules have, such as a constant buffer, the first one's value stands."""
    known = {key for key, _ in first["items"]}
    items = [*first["items"], *(item for item in second["items"] if item[0] not in known)]
    return {**first, "items": items, "metadata": second.get("metadata", {}) | first.get("metadata", {})}


def _renumbered(node: Any, indices: Sequence[int]) -> Any:
    if isinstance(node, list):
        return [_renumbered(item, indices) for item in node]
    if not isinstance(node, dict):
        return node
    if node.get("$") in ("tensor", "ndarray"):
        return node | {"index": indices[node["index"]]}
    return {key: _renumbered(value, indices) for key, value in node.items()}
