"""Copies one rank's share of the state into a slot."""

import json
from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from seawall.checkpoint.format.geometry import Block, Sharding
from seawall.checkpoint.format.tensorfile import TensorInfo
from seawall.protocol import wire
from seawall.training.saving.snapshots import shards
from seawall.training.saving.snapshots.copying import copy_all
from seawall.training.saving.snapshots.memory import Mapped
from seawall.training.saving.snapshots.plan import Entry, Plan, plan
from seawall.training.state import codec, tables
from seawall.training.state.tracked import Tracked

Index = tuple[slice, ...] | None  # None: all of the tensor

_to_json = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode  # The codec refuses cycles.


@dataclass
class _Prepared:
    """All that stays the same from save to save while the tensors keep their names and shapes."""

    signature: Hashable
    plan: Plan
    files_json: str
    tensors_json: str
    shardings_json: str
    listed: bool  # The manifest needs something of this share.
    sources: list[tuple[int, Index]]
    targets: dict[str, list[Tensor]] = field(default_factory=dict)  # by the slot's path


@dataclass(frozen=True)
class Draft:
    """A share that is planned and not yet copied."""

    prepared: _Prepared
    tensors: list[Tensor]
    state_json: str


class Writer:
    def __init__(self, tracked: Tracked, stage: int | None = None) -> None:
        """In a pipeline, `stage` is the first share of this rank's stage."""
        self._tracked, self._stage = tracked, stage
        self._prepared: _Prepared | None = None
        self._slots: dict[str, Mapped] = {}
        self._streams: dict[torch.device, Any] = {}

    def draft(self, share: int, shares: int) -> Draft:
        """Raises Unstorable."""
        state, held = self._tracked.state_dict(), self._tracked.tables.values()
        tables.add_rows(state, self._tracked.tables)
        encoded = codec.encode_with_paths(state)
        rows = {id(array): tuple(table.rows_to_save) for table in held for array in table.arrays.values()}
        frozen = {codec.identity(one) for one in self._tracked.parameters() if not one.requires_grad}
        traits = [
            (tensor.shape, tensor.dtype, bool(frozen) and codec.identity(tensor) in frozen, _spec(tensor))
            for tensor in encoded.tensors
        ]
        signature = (share, shares, tuple(encoded.paths), tuple(traits), tuple(rows.values()))
        if self._prepared is None or self._prepared.signature != signature:
            objects = self._tracked.objects
            leaders = {name for name, obj in objects.items() if getattr(obj, "saved_by_leader", False)}
            entries = _entries(encoded, frozen, leaders | {"job.state"}, self._stage, rows)
            self._prepared = _prepare(signature, entries, share, shares, self._stage)
        state_json = _to_json(encoded.tree if share == (self._stage or 0) else None)
        return Draft(self._prepared, encoded.tensors, state_json)

    def write(self, draft: Draft, path: str, live_paths: Collection[str]) -> None:
        """Returns when every byte is in the slot, so the script may go on to change its tensors."""
        prepared = draft.prepared
        for gone in self._slots.keys() - {path, *live_paths}:
            prepared.targets.pop(gone, None)
            self._slots.pop(gone).release()
        if path not in self._slots:
            self._slots[path] = Mapped(path, lasting=True)
        slot = self._slots[path]
        if path not in prepared.targets:
            prepared.targets[path] = [
                slot.tensor(planned.offset + chunk.start, draft.tensors[piece.entry].dtype, chunk.sizes)
                for planned in prepared.plan.files
                for piece, chunk in zip(planned.pieces, planned.file.chunks, strict=True)
            ]
        for planned in prepared.plan.files:
            slot.map[planned.offset : planned.offset + len(planned.header)] = planned.header
        with torch.no_grad():
            sources = [_part(draft.tensors[entry], index) for entry, index in prepared.sources]
            self._copy(slot, prepared.targets[path], sources)

    def _copy(self, slot: Mapped, targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
        streams = []
        for device in {source.device for source in sources if source.is_cuda}:
            slot.pin()
            if device not in self._streams:
                self._streams[device] = torch.cuda.Stream(device)
            stream = self._streams[device]
            stream.wait_stream(torch.cuda.current_stream(device))
            with torch.cuda.stream(stream):
                for target, source in zip(targets, sources, strict=True):
                    if source.device == device:
                        target.copy_(source, non_blocking=True)
            streams.append(stream)
        pairs = zip(targets, sources, strict=True)
        copy_all((pair for pair in pairs if not pair[1].is_cuda), threads=torch.get_num_threads())
        for stream in streams:
            stream.synchronize()


def _spec(tensor: Tensor) -> Hashable:
    return (tensor.device_mesh, tuple(tensor.placements)) if codec.is_dtensor(tensor) else None


def _part(tensor: Tensor, index: Index) -> Tensor:
    local = tensor.to_local() if codec.is_dtensor(tensor) else tensor
    return local if index is None else local[index]


def _entries(
    encoded: codec.Encoded,
    frozen: Collection[Hashable],
    leaders: Collection[str],
    stage: int | None,
    rows: Mapping[int, Sequence[range]],
) -> list[Entry]:
    """`leaders` names the objects whose tensors may differ between ranks, so that one rank saves them all.

    `rows` says, by the id of each array of a sharded table, which of its rows this rank writes.
    """
    entries: list[Entry] = []
    taken: set[str] = set()
    for tensor, path in zip(encoded.tensors, encoded.paths, strict=True):
        parts = path[1:] if path[0] == "objects" else path
        # '@' marks a chunk's corner in a file, and two paths can read the same (keys 1 and "1").
        name = "/".join(map(str, parts)).replace("@", "_").encode(errors="replace").decode()
        while name in taken:
            name += "'"
        taken.add(name)
        sharding, blocks = _blocks_to_write(tensor, stage or 0)
        if id(tensor) in rows:
            blocks = shards.blocks_of_rows(tensor, rows[id(tensor)])
        if stage and (origin := min(stage, sharding.first) if sharding else stage):
            name += f"#{origin}"  # The optimizer of every stage numbers its parameters from 0.
        entries.append(
            Entry(
                TensorInfo(name, codec.DTYPE_CODES[tensor.dtype], tuple(tensor.shape)),
                group=str(parts[0]),
                frozen=bool(frozen) and codec.identity(tensor) in frozen,
                first_share_only=parts[0] in leaders and sharding is None,
                blocks=blocks,
                sharding=sharding,
            )
        )
    return entries


def _blocks_to_write(tensor: Tensor, first: int) -> tuple[Sharding | None, tuple[Block, ...] | None]:
    """Several meshes may each hold a copy, as under tensor parallelism alone. That of `first` writes."""
    if not codec.is_dtensor(tensor) or (shard := shards.shard_of(tensor)).sharding is None:
        return None, None
    return shard.sharding, shard.blocks if shard.first_copy and shards.has_rank(tensor, first) else ()


def _prepare(
    signature: Hashable, entries: list[Entry], share: int, shares: int, stage: int | None
) -> _Prepared:
    planned = plan(entries, share, shares, stage)
    sources: list[tuple[int, Index]] = []
    for piece in (piece for file in planned.files for piece in file.pieces):
        is_all = piece.box.sizes == entries[piece.entry].info.shape
        sources.append((piece.entry, None if is_all else piece.block.index(piece.box)))
    described = entries if share == (stage or 0) else []
    shardings = {each: n for n, each in enumerate(dict.fromkeys(e.sharding for e in described if e.sharding))}
    tensors = [replace(e.info, sharding=shardings[e.sharding]) if e.sharding else e.info for e in described]
    files = [file.file for file in planned.files]
    listed = share == (stage or 0) or not all(file.sharded for file in files)
    texts = wire.to_json(files), wire.to_json(tensors), wire.to_json(list(shardings))
    return _Prepared(signature, planned, *texts, listed, sources)
